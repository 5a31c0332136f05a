"""LU for determinants. Rows far below the largest are scaled up first, or their multipliers would underflow.

Scaling up by powers of two is exact. Most matrices have no such row, and keep their usual factors.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._ops.getrf.build import build as getrf
from trilith._rounding import divide_up, next_power_of_2
from trilith._tensor.dtypes import power_of_two_below
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_MARGIN = 64  # over the least normal number, for a typical multiplier
_THREADS, _ENTRIES_FOR_A_LANE = 128, 4


class RowScales(NamedTuple):
    """The argument of both kernels in lift.cu."""

    a: Views
    scales: Annotated[Pointer, "Real*"]
    batch: int
    lanes: int


def lanes_for(entries: int) -> int:
    """How many of a warp should share the work on so many."""
    return min(WARP, next_power_of_2(entries // _ENTRIES_FOR_A_LANE))


def build(
    device: DeviceInfo, LU: Operand, pivots: Operand, scales: Operand, info: Operand, a: Operand
) -> Program | None:
    """For new results, and an evenly spaced batch."""
    operands, factoring = Operands(scales, a=a), getrf(device, LU, pivots, info, LU, True, needs_marks=False)
    if (batch := operands.as_one(operands.batch)) is None or factoring is None:
        return None
    n, matrices = a.shape[-1], Views.of(a, batch.strides["a"])
    lanes = lanes_for(n)

    def launch_of(entry: str, tasks: int, lanes: int) -> Launch:
        kernel = kernel_of("_ops/getrf/lift.cu", entry, RowScales, a.dtype, device, MARGIN=_MARGIN)
        problem = RowScales(matrices, scales.data, batch.size, lanes)
        return Launch(kernel, divide_up(tasks * lanes, _THREADS), _THREADS, 0).given(problem)

    measuring = launch_of("row_sizes", batch.size * n, lanes if a.stride(-1) < a.stride(-2) else 1)
    scaling = launch_of("row_scales", batch.size, lanes), build_geam(device, LU, a, alpha=scales)
    return Program(measuring, *scaling, factoring)


def restage(a: Tensor, **results: Tensor) -> None:
    """From a copy."""
    launch(build, **results, a=a.clone(memory_format=torch.contiguous_format))


def reference(a: Tensor) -> tuple[Tensor, ...]:
    """The factors, pivots, scales and info."""
    scales = _scales_of(a) if a.numel() else a.new_empty(*a.shape[:-1], 1)
    factors, pivots, info = torch.linalg.lu_factor_ex(scales * a)
    return factors, pivots, scales, info


def _scales_of(a: Tensor) -> Tensor:
    tiny, sizes = torch.finfo(a.dtype).tiny, torch.linalg.vector_norm(a, torch.inf, -1, keepdim=True)
    least = sizes.amax(-2, keepdim=True).nan_to_num(0, 0) * (_MARGIN * tiny)
    return power_of_two_below((least / sizes).clamp(max=1 / tiny).where(sizes < least, 1))

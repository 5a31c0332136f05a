"""LU for determinants. A matrix may first be transposed, and its rows are scaled by powers of two. Both are exact.

Pivoting leaves an upper triangular matrix as it is, but mixes a lower one's rows, which can cost every digit.
Elimination skips a row's leading zeros, so a matrix is transposed if its columns have more of them.

Pivoting ignores the columns' units but not the rows': what rounding leaves of a zero in a large row can beat a small
row's true pivot. So small rows are lifted to near the largest. If the columns' sizes are spread more than the rows',
the units are theirs, and that would do harm. Then only rows whose multipliers would underflow are lifted.

All rows are also scaled alike, to bring the least column up to 1, and to leave room above the largest entry.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._ops.getrf.build import build as getrf
from trilith._rounding import divide_up, next_power_of_2
from trilith._tensor.dtypes import exponents_of, ldexp
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

# In bits: how far a row may stay below the largest, or a multiplier above underflow; and room for the entries' growth.
_MARGIN, _HEADROOM = 6, 16
_ROW_WEIGHT, _COLUMN_WEIGHT = 5, 4  # where both have units, lifting is the better way
_THREADS, _ENTRIES_FOR_A_LANE = 128, 4
_LANES_ACROSS_STRIDES = 4  # a warp still reads whole sectors


class LineSizes(NamedTuple):
    """The rows of `a`, and the thread blocks that measure them."""

    a: Views
    sizes: Annotated[Pointer, "int*"]
    zeros: Annotated[Pointer, "int*"]
    lanes: int
    blocks: int


class RowScales(NamedTuple):
    """The argument of both kernels in lift.cu."""

    rows: LineSizes
    columns: LineSizes
    scales: Annotated[Pointer, "Real*"]
    is_transposed: Annotated[Pointer, "bool*"]
    of_matrix: Annotated[Pointer, "Real*"]
    of_transpose: Annotated[Pointer, "Real*"]
    """One of these two has the scales, and the other zeros."""
    batch: int
    lanes: int


def lanes_for(entries: int) -> int:
    """How many of a warp should share the work on so many."""
    return min(WARP, next_power_of_2(entries // _ENTRIES_FOR_A_LANE))


def build(
    device: DeviceInfo, LU: Operand, pivots: Operand, scales: Operand, is_transposed: Operand, info: Operand, a: Operand
) -> Program | None:
    """For new results, and an evenly spaced batch."""
    operands, factoring = Operands(scales, a=a), getrf(device, LU, pivots, info, LU, True, needs_marks=False)
    if (batch := operands.as_one(operands.batch)) is None or factoring is None:
        return None
    n, matrices, workspace = a.shape[-1], Views.of(a, batch.strides["a"]), Workspace()

    def sizes_of(lines: Views) -> LineSizes:
        lanes = min(lanes_for(n), WARP if lines.column_stride < lines.row_stride else _LANES_ACROSS_STRIDES)
        sizes, zeros = (workspace.take(torch.int32, batch.size * n) for _ in range(2))
        return LineSizes(lines, sizes, zeros, lanes, divide_up(batch.size * n * lanes, _THREADS))

    alpha, beta = (Operand.in_workspace(workspace, scales.shape, a.dtype) for _ in range(2))
    results = scales.data, is_transposed.data, alpha.data, beta.data
    problem = RowScales(sizes_of(matrices), sizes_of(matrices.transposed()), *results, batch.size, lanes_for(n))
    defines = {"MARGIN": _MARGIN, "HEADROOM": _HEADROOM, "ROW_WEIGHT": _ROW_WEIGHT, "COLUMN_WEIGHT": _COLUMN_WEIGHT}

    def launch_of(entry: str, blocks: int) -> Launch:
        kernel = kernel_of("_ops/getrf/lift.cu", entry, RowScales, a.dtype, device, **defines)
        return Launch(kernel, blocks, _THREADS, 0).given(problem)

    measuring = launch_of("line_sizes", problem.rows.blocks + problem.columns.blocks)
    choosing = launch_of("row_scales", divide_up(batch.size * problem.lanes, _THREADS))
    scaling = build_geam(device, LU, a, a.mT, alpha, beta)
    return Program(Program(measuring, choosing, scaling, workspaces=[workspace]), factoring)


def restage(a: Tensor, **results: Tensor) -> None:
    """From a copy."""
    launch(build, **results, a=a.clone(memory_format=torch.contiguous_format))


def reference(a: Tensor) -> tuple[Tensor, ...]:
    """The factors, pivots, scales, which matrices are transposed, and info."""
    is_zero = a == 0
    of_columns, of_rows = (is_zero.cummin(axis).values.sum((-2, -1), keepdim=True) for axis in (-2, -1))
    is_transposed = of_columns > of_rows
    a = turned(a, is_transposed)
    scales = _scales_of(a) if a.numel() else a.new_empty(*a.shape[:-1], 1)
    factors, pivots, info = torch.linalg.lu_factor_ex(scales * a)
    return factors, pivots, scales, is_transposed, info


def turned(x: Tensor, is_transposed: Tensor) -> Tensor:
    """With some of its matrices transposed."""
    return x.mT.where(is_transposed, x)


def _scales_of(a: Tensor) -> Tensor:
    magnitudes, most = a.abs(), -int(math.log2(torch.finfo(a.dtype).tiny))
    row_sizes, column_sizes = magnitudes.amax(-1, keepdim=True), magnitudes.amax(-2)[..., None]
    largest = exponents_of(row_sizes.amax(-2, keepdim=True))
    # In bits below the largest.
    rows, columns = ((largest - exponents_of(each)).where(each > 0, 0) for each in (row_sizes, column_sizes))
    are_units = _ROW_WEIGHT * rows.sum(-2, keepdim=True) >= _COLUMN_WEIGHT * columns.sum(-2, keepdim=True)
    lifts = (rows - torch.where(are_units, _MARGIN, most - _MARGIN)).clamp(min=0)
    wanted = (columns.amax(-2, keepdim=True) - largest).minimum(most - lifts.amax(-2, keepdim=True)).clamp(min=0)
    exponents = (lifts + wanted.minimum(most + 1 - _HEADROOM - largest)).clamp(max=most)
    if (exponents < 0).any():
        least = exponents_of(magnitudes.where(a != 0, 1).amin(-1, keepdim=True))
        exponents = exponents.maximum((-most - least).clamp(max=0))
    is_scaled = (row_sizes > 0) & row_sizes.isfinite().all(-2, keepdim=True)
    return ldexp(torch.ones_like(row_sizes), exponents.where(is_scaled, 0)).to(a.dtype)

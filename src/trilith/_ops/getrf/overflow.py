"""LU for solves, whose caller never sees the factors. A pivot that has overflowed becomes NaN, or it would give zeros.

One whose column of the matrix has Inf is left, since an infinite variance is a usual way to leave a measurement out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import kernel_of
from trilith._kernels.views import Views
from trilith._ops.getrf.build import build as getrf
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_THREADS = 128


class Pivots(NamedTuple):
    """The argument of overflow.cu."""

    a: Views
    lu: Views
    batch: int


def build(device: DeviceInfo, LU: Operand, pivots: Operand, info: Operand, A: Operand) -> Program | None:
    """For new results, and an evenly spaced batch."""
    operands, factoring = Operands(LU, a=A), getrf(device, LU, pivots, info, A, True)
    if (batch := operands.as_one(operands.batch)) is None or factoring is None:
        return None
    kernel = kernel_of("_ops/getrf/overflow.cu", "mark_overflows", Pivots, A.dtype, device)
    problem = Pivots(Views.of(A, batch.strides["a"]), Views.of(LU, batch.strides["out"]), batch.size)
    return Program(factoring, Launch(kernel, divide_up(batch.size * A.shape[-1], _THREADS), _THREADS, 0).given(problem))


def restage(A: Tensor, **results: Tensor) -> None:
    """From a copy."""
    launch(build, **results, A=A.clone(memory_format=torch.contiguous_format))


def reference(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factors, pivots and info."""
    factors, pivots, info = torch.linalg.lu_factor_ex(A)
    diagonal = factors.diagonal(dim1=-2, dim2=-1)
    if (is_infinite := diagonal.isinf()).any():
        diagonal.masked_fill_(is_infinite & A.isfinite().all(-2), torch.nan)
    return factors, pivots, info

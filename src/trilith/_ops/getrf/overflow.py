"""A pivot that has overflowed becomes NaN, or every solve with the factors would give zeros.

The steps after it are wrong too. So the last pivot becomes NaN as well, which reaches all of a solution.

One whose column of the matrix has Inf is left, since an infinite variance is a usual way to leave a measurement out.
The factors alone do not tell the two apart, so the factorisation must. A kernel that holds a whole matrix does it too.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import kernel_of
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand

_THREADS = 128


class Pivots(NamedTuple):
    """The argument of overflow.cu."""

    a: Views  # the columns that have pivots
    lu: Views
    batch: int


def with_marks(device: DeviceInfo, factoring: Program, LU: Operand, A: Operand) -> Program:
    """If `A` is overwritten or unevenly spaced, a copy of its diagonal stands for it."""
    batch, steps = math.prod(A.shape[:-2]), min(A.shape[-2:])
    lu, workspace, keeping = Views.if_evenly_spaced(LU), Workspace(), []
    assert lu
    if LU.starts_as(A) or (given := Views.if_evenly_spaced(A)) is None:
        kept = Operand.in_workspace(workspace, (*A.shape[:-2], 1, steps), A.dtype)
        keeping.append(build_geam(device, kept, A.viewed(lambda x: x.diagonal(dim1=-2, dim2=-1)[..., None, :])))
        given = Views.of_flat(kept.flat())
    kernel = kernel_of("_ops/getrf/overflow.cu", "mark_overflows", Pivots, A.dtype, device)
    marking = Launch(kernel, divide_up(batch * steps, _THREADS), _THREADS, 0)
    pivots = Pivots(given._replace(columns=steps), lu, batch)
    return Program(*keeping, factoring, marking.given(pivots), workspaces=[workspace])


def marked(factors: Tensor, A: Tensor) -> Tensor:
    """The same in plain PyTorch, in place."""
    diagonal = factors.diagonal(dim1=-2, dim2=-1)
    if (is_infinite := diagonal.isinf()).any():
        is_marked = is_infinite & A[..., : diagonal.shape[-1]].isfinite().all(-2)
        is_marked[..., -1] = is_marked.any(-1)
        diagonal.masked_fill_(is_marked, torch.nan)
    return factors

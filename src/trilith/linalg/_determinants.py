"""`det` and `slogdet`. Their operations take a matrix and its `lifted_lu`, and derivatives go to the matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._ops.getrf import determinant
from trilith._ops.getrf.lift import turned
from trilith._tensor.checks import Array, as_square
from trilith._tensor.dtypes import power_of_two_below
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._cofactors import COFACTORS
from trilith.linalg._general import SOLVE
from trilith.linalg._lifted_lu import lifted_lu
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._pinv import largest_entries

_HEADROOM = 2.0**40  # for the condition number


class SignedLogarithm(NamedTuple):
    """What `slogdet` returns. Its fields have PyTorch's names."""

    sign: Tensor
    """1 or -1; or 0 if a pivot is zero."""
    logabsdet: Tensor


@writes("out")
def det(A: Array, *, out: Array | None = None) -> Tensor:
    """Return the determinants of square matrices, as `torch.linalg.det` does.

    The pivots' product cannot overflow or underflow on the way. Derivatives are right at singular matrices too.

    Args:
        A: float32 or float64, of shape (..., n, n).
        out: Where to write the result.
    """
    a = as_square("A", A)
    outputs = checked_outputs(out, _one_for_each_matrix(a, "out"), A=a)
    return delivered(outputs, _DET(a, *lifted_lu(a)))[0]


@writes("out")
def slogdet(A: Array, *, out: tuple[Array, Array] | None = None) -> SignedLogarithm:
    """Return the determinants' signs, and the logarithms of their magnitudes, as `torch.linalg.slogdet` does.

    Args:
        A: float32 or float64, of shape (..., n, n).
        out: A pair `(sign, logabsdet)` to write to.
    """
    a = as_square("A", A)
    outputs = checked_outputs(out, _one_for_each_matrix(a, *SignedLogarithm._fields), A=a)
    return SignedLogarithm(*delivered(outputs, *_SLOGDET(a, *lifted_lu(a))))


def _one_for_each_matrix(a: Tensor, *names: str) -> dict[str, Result]:
    return dict.fromkeys(names, Result(a.shape[:-2], a.dtype))


def _from_factors(factors: Tensor, *columns: Tensor) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _FROM_DIAGONAL.compute(factors.diagonal(dim1=-2, dim2=-1)[..., None], *columns)
    return results


def _transposed_inverse(a: Tensor, factors: Tensor, pivots: Tensor, scales: Tensor, is_transposed: Tensor) -> Tensor:
    """The scales come before the solve, or its result could underflow; but not so far that its sums would overflow."""
    scaled = scales * turned(a, is_transposed)
    if not a.shape[-1]:
        return scaled
    sizes = largest_entries(scaled.detach(), (-1,))
    room = sizes / largest_entries(sizes) * (torch.finfo(a.dtype).max / _HEADROOM)
    early = power_of_two_below(room).nan_to_num(1).clamp(min=1).minimum(scales)
    inverse = SOLVE(scaled, factors, pivots, early[..., 0].diag_embed(), False)
    return turned(inverse.mT * (scales / early), is_transposed)


def _det_gradient(_: Wanted, gradient: Tensor, *factored: Tensor) -> Changes:
    return (COFACTORS(*factored) * gradient[..., None, None],)


def _det_tangent(tangents: Sequence[Tensor], *factored: Tensor) -> Tensor:
    change: Tensor = (COFACTORS(*factored) * tangents[0]).sum((-2, -1))
    return change


def _slogdet_gradient(_: Wanted, _of_sign: Tensor | None, gradient: Tensor | None, *factored: Tensor) -> Changes:
    """G A^-T. The sign is constant wherever it has a derivative."""
    if gradient is None:
        return (torch.zeros_like(factored[0]),)
    return (_transposed_inverse(*factored) * gradient[..., None, None],)


def _slogdet_tangents(tangents: Sequence[Tensor], *factored: Tensor) -> tuple[Tensor, Tensor]:
    change = (_transposed_inverse(*factored) * tangents[0]).sum((-2, -1))
    return torch.zeros_like(change), change


_FROM_DIAGONAL = Operation(
    name="determinants_from_diagonal",
    schema="(Tensor diagonal, Tensor pivots, Tensor scales) -> (Tensor det, Tensor sign, Tensor logabsdet)",
    results=lambda diagonal, **_: _one_for_each_matrix(diagonal, "det", *SignedLogarithm._fields),
    reference=determinant.reference,
    build=determinant.build,
    restage=determinant.restage,
)
_DET: Operation = Operation(
    name="det",
    schema="(Tensor a, Tensor factors, Tensor pivots, Tensor scales, Tensor is_transposed) -> Tensor",
    results=lambda factors, **_: _one_for_each_matrix(factors, "out"),
    reference=lambda factors, pivots, scales, **_: _from_factors(factors, pivots, scales)[0],
    build=None,
    derivatives=Derivatives(lambda _, *factored: factored, _det_gradient, _det_tangent),
)
_SLOGDET: Operation = Operation(
    name="slogdet",
    schema="(Tensor a, Tensor factors, Tensor pivots, Tensor scales, Tensor is_transposed) -> (Tensor, Tensor)",
    results=lambda factors, **_: _one_for_each_matrix(factors, *SignedLogarithm._fields),
    reference=lambda factors, pivots, scales, **_: _from_factors(factors, pivots, scales)[1:],
    build=None,
    derivatives=Derivatives(lambda _, *factored: factored, _slogdet_gradient, _slogdet_tangents),
)

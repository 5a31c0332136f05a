"""The matrix of cofactors, which is the determinant's gradient.

The usual det(A) A^-T is 0 x Inf at a singular matrix, and near one its own derivative is a difference of huge terms.
"""

import torch
from torch import Tensor

from trilith._ops.getrf.determinant import signed_product
from trilith._ops.getrf.lift import turned
from trilith._tensor.dtypes import exponents_of, ldexp
from trilith._torch.autograd import Derivatives
from trilith._torch.library import on_own_shards
from trilith._torch.operation import Operation, Result
from trilith.linalg._lifted_lu import lifted_lu
from trilith.linalg._lu import LASWP
from trilith.linalg._solves import SOLVE_TRIANGULAR

_ENTRIES_AT_ONCE = 1 << 22
_LEAST_EXPONENT = -960  # it leaves all digits above underflow


def _cofactors(a: Tensor, factors: Tensor, pivots: Tensor, scales: Tensor, is_transposed: Tensor) -> Tensor:
    """With S A = P L U, det(P / S) S P L^-T adj(U)^T. In float64, since it divides by pivots that may be rounding."""
    if not factors.numel():
        return factors.new_empty(factors.shape)
    wide = factors.double()
    adjugate, shift = _signed_adjugate(wide, pivots, scales)
    unscaled = LASWP(SOLVE_TRIANGULAR(wide.mT, adjugate.mT, True, True, True), pivots, True)
    cofactors = unscaled.mul_(scales) if shift is None else ldexp(unscaled, exponents_of(scales) - shift[..., None])
    return factors.new_empty(factors.shape).copy_(turned(cofactors, is_transposed))


def _signed_adjugate(factors: Tensor, pivots: Tensor, scales: Tensor) -> tuple[Tensor, Tensor | None]:
    """det(P / S) adj(U) 2^shift, and the shift. Where S is float64, the result could be out of range without one.

    With U = D V and a unit diagonal in V, adj(U) is W det(D) D^-1, where W = V^-1. Zero pivots count as 1 in D, in
    A's units. They leave rank one: W's column at the first, times its row at the last, times its entries from each to
    the next.
    """
    diagonal, positions = factors.diagonal(dim1=-2, dim2=-1), torch.arange(factors.shape[-1], device=factors.device)
    is_zero, unit = diagonal == 0, scales.amin(-2).double()
    divisors = unit.where(is_zero, diagonal)
    latest_zero = positions.where(is_zero, -1).cummax(-1).values
    own_mantissas, own_exponents = divisors.frexp()
    # Small weights come before the solve, since W alone may overflow.
    early, shift = signed_product(divisors, pivots, scales)[1][..., None] - own_exponents, None
    if scales.dtype == torch.float64:
        shift = (-early.amax(-1, keepdim=True)).clamp(*exponents_of(scales).aminmax(dim=-2))
        early, own_exponents = early + shift, own_exponents - shift
    early = early.clamp(_LEAST_EXPONENT, 0).where(latest_zero[..., -1:] < 0, 0)
    sides = ldexp(torch.ones_like(divisors), early).diag_embed()
    inverse: Tensor = SOLVE_TRIANGULAR(factors / divisors[..., None], sides, True, True, True)

    zero_before = torch.nn.functional.pad(latest_zero[..., :-1], (1, 0), value=-1)
    links = inverse.gather(-2, zero_before.clamp(min=0)[..., None, :])[..., 0, :] * unit
    first, last = is_zero.byte().argmax(-1)[..., None, None], latest_zero[..., -1:, None]
    rank_one = inverse.take_along_dim(first, -1) * inverse.take_along_dim(last.clamp(min=0), -2)

    mantissa, exponent = signed_product(links.where(is_zero & (zero_before >= 0), divisors), pivots, scales)
    weights = ldexp(mantissa[..., None] / own_mantissas, exponent[..., None] - own_exponents - early)
    return inverse.where(last < 0, rank_one).mul_(weights[..., None, :]), shift


def _change_of_cofactors(change: Tensor, a: Tensor) -> Tensor:
    """A cofactor is linear in each column but its own. So its change is a sum, with each column replaced in turn.

    The map is its own adjoint, so it serves both modes.
    """
    positions, total = torch.arange(a.shape[-1], device=a.device), torch.zeros_like(change)
    for columns in positions.split(max(1, _ENTRIES_AT_ONCE // max(1, a.numel()))):
        is_replaced = positions == columns[:, None, None]
        replaced = change[..., None, :, :].where(is_replaced, a[..., None, :, :])
        total = total + _FACTORING_COFACTORS(replaced).masked_fill(is_replaced, 0).sum(-3)
    return total


def _results(a: Tensor, **_: Tensor) -> dict[str, Result]:
    return {"out": Result(a.shape, a.dtype)}


_DERIVATIVES = Derivatives(
    lambda _cofactors, a, *_factored: (a,),
    lambda _wanted, gradient, a: (on_own_shards(_change_of_cofactors, gradient, a),),
    lambda tangents, a: on_own_shards(_change_of_cofactors, tangents[0], a),
)
COFACTORS: Operation = Operation(
    name="cofactors",
    schema="(Tensor a, Tensor factors, Tensor pivots, Tensor scales, Tensor is_transposed) -> Tensor",
    results=_results,
    reference=_cofactors,
    build=None,
    derivatives=_DERIVATIVES,
)
# It factors below autograd: `autograd.functional` vectorises with tensors that cannot be detached.
_FACTORING_COFACTORS: Operation = Operation(
    name="factoring_cofactors",
    schema="(Tensor a) -> Tensor",
    results=_results,
    reference=lambda a: _cofactors(a, *lifted_lu(a)),
    build=None,
    derivatives=_DERIVATIVES,
)

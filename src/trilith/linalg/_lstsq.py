"""Least squares at any rank, by the QR factorisations of two factors that have full rank."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._tensor.checks import Array, as_input, as_operand
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._tensor.layouts import distinct_members
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import note, only_reads
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import constant_factors, minus, outer_operands, product
from trilith.linalg._general import is_taken_for_vectors
from trilith.linalg._graded import PivotedQr, graded_qr, unweighted_qr
from trilith.linalg._rank import rank_factors
from trilith.linalg._solves import as_right_hand_side, solution_of

_SIDES, _SIDE = ("left", "right", "spare"), len(PivotedQr._fields)
_NOISE, _MOST_NOISE = 64, 0.02  # by which two solutions' fits may differ: in eps of their terms, and as a share of b
_SAME_SOLUTION = 1e-3  # relative; a repeat of a call is far closer, and the spare solution far from it


class LstsqResult(NamedTuple):
    """What `lstsq` returns. Its fields have PyTorch's names."""

    solution: Tensor
    residuals: Tensor
    """Each right-hand side's sum of squared residuals, if A has more rows than columns. Otherwise it is empty."""
    rank: Tensor
    """int64, of A's batch shape."""
    singular_values: Tensor
    """A's, in falling order, if there is an `rcond`. Otherwise it is empty. As in PyTorch, it has no derivative."""


@only_reads
def lstsq(A: Array, B: Array, rcond: float | None = None) -> LstsqResult:
    """Return the shortest `X` that minimises the norm of `A @ X - B`, at any rank. This never waits for the GPU.

    Args:
        A: float32 or float64, of shape (..., m, n). Without `rcond`, its rank is judged with its columns scaled to unit
            norm, so their units do not matter. Inf or NaN gives NaN.
        B: (..., m, k), with a batch that broadcasts with that of `A`; or vectors: (m,), or of shape `A.shape[:-1]`.
        rcond: Judge `A` as it is: singular values up to this share of the largest are zero. A negative one means eps.
    """
    if rcond is not None and (isinstance(rcond, bool) or not isinstance(rcond, Real) or math.isnan(rcond)):
        raise ArgumentError(f"rcond is {rcond!r}, but a number or None is needed")
    a, given = as_operand("A", A, 2, WIDE_TYPES), as_input("B", B)
    are_vectors, (rows, columns) = is_taken_for_vectors(given.shape, a), a.shape[-2:]
    b = as_right_hand_side(given[..., None] if are_vectors else given, "A", a.mT)
    note(None)
    share = None if rcond is None else torch.finfo(a.dtype).eps if rcond < 0 else float(rcond)
    *factors, values, rank = constant_factors(_FACTORED, a, share)
    x = _BY_PSEUDOINVERSE(a, b, rank[..., None, None], *factors)
    residuals = _squared_residuals(a, x, b) if rows > columns else a.new_empty(0)
    values = a.new_empty(0) if rcond is None else values.contiguous()
    return LstsqResult(x[..., 0] if are_vectors else x, residuals, rank, values)


def _squared_residuals(a: Tensor, x: Tensor, b: Tensor) -> Tensor:
    """Their slope in x is zero. What rounding leaves of it is taken out, since x's own derivative would magnify it."""
    r = product(a, x) - b
    slope = product(a.detach().mT, 2 * r.detach()).nan_to_num(0, 0, 0)
    return r.square().sum(-2) - (slope * (x - x.detach())).sum(-2)


def _factor_layouts(a: Tensor, **_: float | None) -> dict[str, Result]:
    *batch, rows, columns = a.shape
    count = min(rows, columns)

    def side(name: str, length: int) -> dict[str, Result]:
        return {
            f"{name}_scales": Result((*batch, length, 1), a.dtype),
            f"{name}_pivots": Result((*batch, count, 1), torch.int32),
            f"{name}_packed": Result((*batch, length, count), a.dtype, is_column_major=True),
            f"{name}_tau": Result((*batch, 1, count), a.dtype),
        }

    middle = dict.fromkeys(("middle", "spare_middle"), Result((*batch, count, count), a.dtype))
    verdict = {"values": Result((*batch, count), a.dtype), "rank": Result(batch, torch.int64)}
    return side("left", rows) | side("right", columns) | side("spare", columns) | middle | verdict


def _factored(a: Tensor, rcond: float | None = None) -> Sequence[Tensor]:
    """The pseudoinverse is right^+T @ middle @ left^+. With the spare ones, it is shortest in the scaled units."""
    if not a.numel():
        return tuple(layout.allocate(a).fill_(name != "rank") for name, layout in _factor_layouts(a).items())
    left, right, kept, values = rank_factors(a, rcond)
    has_row_weights = rcond is None and a.shape[-2] < a.shape[-1]
    of_left, left_change = (graded_qr if has_row_weights else unweighted_qr)(left, kept)
    del left
    of_spare, spare_change = unweighted_qr(right, kept)
    of_right, right_change = graded_qr(right, kept) if rcond is None else (map(torch.clone, of_spare), spare_change)
    factors = *of_left, *of_right, *of_spare, *(product(each.mT, left_change) for each in (right_change, spare_change))
    return *factors, values[..., 0, :].contiguous(), kept.sum((-2, -1))


def _solved(a: Tensor, b: Tensor, rank: Tensor, middle: Tensor, spare_middle: Tensor, **sides: Tensor) -> Tensor:
    """Among large columns that are nearly dependent, the shortest solution cancels itself. A good fit comes first."""
    left, right, spare = (PivotedQr(*(sides[f"{side}_{name}"] for name in PivotedQr._fields)) for side in _SIDES)
    fitted, eps = left.fitted(b), torch.finfo(a.dtype).eps
    x, safe = right.shortest(product(middle, fitted)), spare.shortest(product(spare_middle, fitted))
    if not a.numel():
        return x
    noise = (_NOISE * eps * product(distinct_members(a).abs(), safe.abs())).amax(-2, True)
    sizes = b.abs().amax(-2, True)
    allowed = noise.clamp_(eps ** (1 / 3) * sizes, _MOST_NOISE * sizes)
    return x.copy_(x.where(product(a, x - safe).abs_().amax(-2, True) <= allowed, safe))


def _solution_layout(a: Tensor, b: Tensor, **_: Tensor) -> dict[str, Result]:
    return {"out": Result((*solution_of(a, b).shape[:-2], a.shape[-1], b.shape[-1]), b.dtype, is_column_major=True)}


class _Pseudoinverse:
    """Products with it, which are differentiable in the matrix. They never turn to the spare factors by themselves."""

    def __init__(self, a: Tensor, rank: Tensor, *factors: Tensor, is_spare: bool = False) -> None:
        left, right, spare = (PivotedQr(*factors[first : first + _SIDE]) for first in range(0, 3 * _SIDE, _SIDE))
        self._a, self._rank, self._left = a, rank, left
        self._right, self._middle = (spare, factors[-1]) if is_spare else (right, factors[-2])
        # At full rank a projection is zero, and computing it would only add its rounding errors.
        self.has_residual, self.has_null_space = rank < a.shape[-2], rank < a.shape[-1]

    def times(self, b: Tensor) -> Tensor:
        return self._product(self._a, b, self._left, self._right, self._middle)

    def transposed_times(self, b: Tensor) -> Tensor:
        return self._product(self._a.mT, b, self._right, self._left, self._middle.mT)

    def null_part(self, vectors: Tensor, spanned: Tensor) -> Tensor:
        """`vectors - spanned` cancels in large columns, so it gives only the derivatives."""
        plain = vectors - spanned
        return self._right.complement(vectors.detach(), self._rank) + (plain - plain.detach())

    def misses(self, x: Tensor, b: Tensor) -> Tensor:
        """A row of flags, for the solutions that came from the spare factors."""
        x = x.detach()
        unit = x.abs().sum(-2, keepdim=True)
        return (self.times(b).detach() - x).abs().sum(-2, keepdim=True) > _SAME_SOLUTION * unit

    def _product(self, a: Tensor, b: Tensor, left: PivotedQr, right: PivotedQr, middle: Tensor) -> Tensor:
        x: Tensor = _BY_PSEUDOINVERSE(a, b, self._rank, *left, *right, *right, middle, middle)
        return x


def _tangent(tangents: Changes, x: Tensor, a: Tensor, b: Tensor, *rest: Tensor) -> Tensor:
    """Golub and Pereyra's formula. A spare solution has none in the matrix, since its units move with that."""
    inverse, (of_a, of_b) = _Pseudoinverse(a, *rest), tangents[:2]
    is_spare = inverse.misses(x, b)
    if of_a is None:
        return (
            _Pseudoinverse(a, *rest, is_spare=True)
            .times(side := minus(of_b, None))
            .where(is_spare, inverse.times(side))
        )
    turn = product(of_a.mT, inverse.transposed_times(x * inverse.has_null_space))
    tilt = inverse.transposed_times(product(of_a.mT, (b - product(a, x)) * inverse.has_residual))
    within = inverse.times(minus(of_b, product(of_a, x)) + tilt)
    return (within + inverse.null_part(turn, inverse.times(product(a, turn)))).masked_fill(is_spare, torch.nan)


def _gradients(wanted: Wanted, gradient: Tensor, x: Tensor, a: Tensor, b: Tensor, *rest: Tensor) -> Changes:
    """The adjoint of `_tangent`."""
    inverse = _Pseudoinverse(a, *rest)
    is_spare, y = inverse.misses(x, b), inverse.transposed_times(gradient)
    of_b = _Pseudoinverse(a, *rest, is_spare=True).transposed_times(gradient).where(is_spare, y)
    if not wanted[0]:
        return None, of_b
    first = -y.masked_fill(is_spare & (gradient != 0).any(-2, keepdim=True), torch.nan)
    left = first, b - product(a, x), inverse.transposed_times(x * inverse.has_null_space)
    right = x, inverse.times(y * inverse.has_residual), inverse.null_part(gradient, product(a.mT, y))
    return product(*outer_operands(torch.cat(left, -1), torch.cat(right, -1), a)), of_b


_FACTORS = ", ".join(
    [*(f"Tensor {side}_{name}" for side in _SIDES for name in PivotedQr._fields), "Tensor middle, Tensor spare_middle"]
)
_FACTORED = Operation(
    name="lstsq_factors",
    schema=f"(Tensor a, float? rcond) -> ({_FACTORS}, Tensor values, Tensor rank)",
    results=_factor_layouts,
    reference=_factored,
    build=None,
)
_BY_PSEUDOINVERSE: Operation = Operation(  # derivatives go to the matrix, and not to its factors
    name="lstsq",
    schema=f"(Tensor a, Tensor b, Tensor rank, {_FACTORS}) -> Tensor",
    results=_solution_layout,
    reference=_solved,
    build=None,
    derivatives=Derivatives(lambda x, *given: (x, *given), _gradients, _tangent),
)

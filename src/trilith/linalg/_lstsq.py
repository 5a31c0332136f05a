"""Least squares at any rank, by the QR factorisations of two factors that have full rank."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._tensor.checks import Array, as_input, as_operand, check_choice
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._tensor.layouts import distinct_members
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import note, only_reads
from trilith._torch.internals import is_plain_call
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import constant_factors, minus, outer_operands, product
from trilith.linalg._general import is_taken_for_vectors
from trilith.linalg._graded import PivotedQr, plain_qr
from trilith.linalg._lu import LASWP
from trilith.linalg._pinv import largest_entries
from trilith.linalg._rank import factors_as_given, factors_in_any_units
from trilith.linalg._solves import as_right_hand_side, check_lone_vector, solution_of

_DRIVERS = None, "gels", "gelsy", "gelsd", "gelss"
_NOISE, _MOST_NOISE = 64, 0.02  # by which two solutions' fits may differ: in eps of their terms, and as a share of b
_MOST_GROWTH = 4  # of the shortest solution's terms over the spare one's, before their roundings count against it
_ROOM = 2.0**-10  # of the range, for the last unknown of a fit that is cut short; those before it may be larger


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
def lstsq(A: Array, B: Array, rcond: float | None = None, *, driver: str | None = None) -> LstsqResult:
    """Return the shortest `X` that minimises the norm of `A @ X - B`, at any rank. This never waits for the GPU.

    Args:
        A: float32 or float64, of shape (..., m, n). Without `rcond`, its rank is judged with its columns scaled to unit
            norm, so their units do not matter. Inf or NaN gives NaN.
        B: (..., m, k), with a batch that broadcasts with that of `A`; or vectors: (m,), or of shape `A.shape[:-1]`.
        rcond: Judge `A` as it is: singular values up to this share of the largest are zero. A negative one means eps.
        driver: Any that PyTorch knows. It changes nothing.
    """
    check_choice("driver", driver, _DRIVERS)
    if rcond is not None and (isinstance(rcond, bool) or not isinstance(rcond, Real) or math.isnan(rcond)):
        raise ArgumentError(f"rcond is {rcond!r}, but a number or None is needed")
    a, given = as_operand("A", A, 2, WIDE_TYPES), as_input("B", B)
    are_vectors, (rows, columns) = is_taken_for_vectors(given.shape, a), a.shape[-2:]
    check_lone_vector(given, a.mT)
    b = as_right_hand_side(given[..., None] if are_vectors else given, "A", a.mT)
    note(None)
    if rcond is None:
        *factors, rank = constant_factors(_IN_ANY_UNITS, a)
        x, values = _CHOSEN(a, b, rank[..., None, None], *factors)[0], a.new_empty(0)
    else:
        *factors, values, rank = constant_factors(_AS_GIVEN, a, torch.finfo(a.dtype).eps if rcond < 0 else float(rcond))
        x = _SHORTEST(a, b, rank[..., None, None], *factors)
    residuals = _RESIDUALS(a, b, x) if rows > columns else a.new_empty(0)
    return LstsqResult(x[..., 0] if are_vectors else x, residuals, rank, values.contiguous())


def _side_layouts(name: str, a: Tensor, length: int, is_graded: bool) -> dict[str, Result]:
    batch, count = a.shape[:-2], min(a.shape[-2], a.shape[-1])
    steps = count if is_graded else 0
    return {
        f"{name}_pivots": Result((*batch, steps, 1), torch.int32),
        f"{name}_packed": Result((*batch, length, count), a.dtype, is_column_major=True),
        f"{name}_tau": Result((*batch, 1, count), a.dtype),
        f"{name}_lu": Result((*batch, steps, steps), a.dtype, is_column_major=True),
        f"{name}_scales": Result((*batch, count, 1), a.dtype),
    }


def _factor_layouts(a: Tensor, rcond: float | None = None) -> dict[str, Result]:
    *batch, rows, columns = a.shape
    sides = _side_layouts("left", a, rows, rcond is None and rows < columns)
    sides |= _side_layouts("right", a, columns, rcond is None)
    if rcond is None:
        others = _side_layouts("spare", a, columns, False) | {"units": Result((*batch, columns, 1), a.dtype)}
    else:
        others = {"values": Result((*batch, min(rows, columns)), a.dtype)}
    return sides | others | {"rank": Result(batch, torch.int64)}


def _factored(a: Tensor, rcond: float | None = None) -> tuple[Tensor, ...]:
    if not a.numel():
        return tuple(layout.allocate(a).fill_(name != "rank") for name, layout in _factor_layouts(a, rcond).items())
    return factors_in_any_units(a) if rcond is None else factors_as_given(a, rcond)


def _sides(*factors: Tensor) -> list[PivotedQr]:
    size = len(PivotedQr._fields)
    return [PivotedQr(*factors[first : first + size]) for first in range(0, len(factors), size)]


def _solution_layout(a: Tensor, b: Tensor, **_: Tensor) -> dict[str, Result]:
    return {"out": Result((*solution_of(a, b).shape[:-2], a.shape[-1], b.shape[-1]), b.dtype, is_column_major=True)}


def _shortest(a: Tensor, b: Tensor, rank: Tensor, **factors: Tensor) -> Tensor:
    left, right = _sides(*factors.values())
    return right.shortest(left.fitted(b))


def _row_layout(a: Tensor, b: Tensor, dtype: torch.dtype) -> Result:
    return Result((*solution_of(a, b).shape[:-2], b.shape[-1]), dtype)


def _chosen(a: Tensor, b: Tensor, rank: Tensor, units: Tensor, **factors: Tensor) -> tuple[Tensor, ...]:
    """The solutions; which are the spare ones, that are shortest in the columns' own units; and which are cut short.

    Among large columns that are nearly dependent, the shortest solution cancels itself. A good fit comes first. The
    fits are compared in those units, so that a spare solution that overflows in the caller's lets no bad one pass.
    """
    left, right, spare = _sides(*factors.values())
    if not a.numel():
        return right.shortest(left.fitted(b)), *(_row_layout(a, b, torch.bool).allocate(a).zero_() for _ in range(2))
    sizes, eps = largest_entries(b, (-2,)), torch.finfo(a.dtype).eps
    # In those units an unknown can be far larger than b, which must leave it room.
    b_unit = (sizes / (torch.finfo(a.dtype).max * eps**2)).clamp_(min=1)
    b, sizes = b / b_unit, sizes.div_(b_unit)
    x = right.shortest(fitted := left.fitted(b))
    own, safe, scaled = x * units, spare.shortest(fitted), _scaled(a, units)
    gap = largest_entries(product(scaled, own - safe), (-2,))
    cut = _by_large_columns(scaled, b, b_unit, *map(distinct_members, (spare.scales, units, right.pivots)))
    cut_misfit, misfit = (largest_entries(product(scaled, each).sub_(b), (-2,)) for each in (cut, safe))
    terms = product(scaled.abs_(), torch.cat([own, safe], -1).abs_().mul_(eps))
    roundings, safe_roundings = terms.amax(-2, keepdim=True).tensor_split(2, -1)
    # The gap is rounded as those terms are, and can come out as zero by chance.
    gap.clamp_(min=(excess := roundings.sub(safe_roundings, alpha=_MOST_GROWTH)))
    # In heavy rows both solutions may round by more than that share, and then the spare one gains nothing.
    may_gain = (excess > 0).logical_or_(rank < a.shape[-2]).logical_and_(safe_roundings < sizes)
    most = (_MOST_NOISE * sizes).where(may_gain, torch.inf)
    fits = gap <= (_NOISE * safe_roundings).clamp_(eps ** (1 / 3) * sizes, most)
    is_spare = (safe_roundings < torch.inf).logical_and_(rank < a.shape[-1]).masked_fill_(fits, False)
    torch.where(is_spare, safe.div_(units), x, out=x).mul_(b_unit)
    is_cut = cut_misfit <= misfit.mul_(2).add_(sizes, alpha=_MOST_NOISE)
    is_cut.masked_fill_(largest_entries(x, (-2,)) < torch.inf, False)
    return torch.where(is_cut, cut.div(units).mul_(b_unit), x, out=x), is_spare[..., 0, :], is_cut[..., 0, :]


def _by_large_columns(scaled: Tensor, b: Tensor, b_unit: Tensor, kept: Tensor, units: Tensor, pivots: Tensor) -> Tensor:
    """A fit by independent columns, in falling order of their units, that stops before an unknown would overflow.

    It leaves out only columns that `gelsd` would not see. `kept` is a column, with as many leading ones as the rank.
    """
    is_leading = torch.nn.functional.pad(kept, (0, 0, 0, units.shape[-2] - kept.shape[-2]))
    sizes = units * LASWP(is_leading, pivots, True)
    sizes, order = (each[..., : pivots.shape[-2], :] for each in sizes.sort(dim=-2, descending=True, stable=True))
    columns = plain_qr(scaled.take_along_dim(order.mT, -1), sizes.mT > 0)
    sizes = sizes.masked_fill(sizes > torch.finfo(b.dtype).eps * sizes[..., :1, :], torch.inf)
    z = columns.fitted_in_part(b, sizes * (_ROOM * torch.finfo(b.dtype).max / b_unit))
    return z.new_zeros(*z.shape[:-2], units.shape[-2], z.shape[-1]).scatter_(-2, order.expand_as(z), z)


def _scaled(a: Tensor, units: Tensor) -> Tensor:
    return distinct_members(a) / distinct_members(units).mT


class _Pseudoinverse(NamedTuple):
    """Of `a = left @ right.mT`. Products with it are differentiable in `a`."""

    a: Tensor
    rank: Tensor
    left: PivotedQr
    right: PivotedQr

    def times(self, b: Tensor) -> Tensor:
        x: Tensor = _SHORTEST(self.a, b, self.rank, *self.left, *self.right)
        return x

    def transposed_times(self, b: Tensor) -> Tensor:
        return _Pseudoinverse(self.a.mT, self.rank, self.right, self.left).times(b)

    def tangent(self, of_a: Tensor | None, of_b: Tensor | None, b: Tensor, x: Tensor) -> Tensor:
        """Of x = A^+ b, by Golub and Pereyra's formula."""
        if of_a is None:
            return self.times(minus(of_b, None))
        room = self._room()
        residual, residual_unit = _normalised(b - product(self.a, x), self.rank < self.a.shape[-2])
        direction, unit = _normalised(x, self.rank < self.a.shape[-1])
        turn = product(of_a.mT, self.transposed_times(direction * room))
        tilt = self.transposed_times(product(of_a.mT, residual)) * residual_unit
        within = self.times(minus(of_b, product(of_a, x)) + tilt)
        return within + self._null_part(turn, self.times(product(self.a, turn))) * unit / room

    def gradients(self, wanted: Wanted, gradient: Tensor, b: Tensor, x: Tensor) -> tuple[Tensor | None, Tensor]:
        """The adjoint of `tangent`."""
        if not wanted[0]:
            return None, self.transposed_times(gradient)
        room, (direction, unit) = self._room(), _normalised(x, self.rank < self.a.shape[-1])
        both = self.transposed_times(torch.cat([gradient, direction * room], -1))
        y = both.narrow(-1, 0, x.shape[-1])
        y_direction, y_unit = _normalised(y, self.rank < self.a.shape[-2])
        left = both, (b - product(self.a, x)) * y_unit / room
        right = -x, self._null_part(gradient, product(self.a.mT, y)) * unit / room, self.times(y_direction * room)
        return product(*outer_operands(torch.cat(left, -1), torch.cat(right, -1), self.a)), y

    def _room(self) -> Tensor:
        """A size for vectors, at which the pseudoinverse of a tiny matrix does not make them overflow."""
        sizes: Tensor = torch.linalg.vector_norm(self.a.detach(), 1, (-2, -1), keepdim=True)
        return sizes.clamp(torch.finfo(sizes.dtype).tiny, 1).sqrt()

    def _null_part(self, vectors: Tensor, spanned: Tensor) -> Tensor:
        """`vectors - spanned` cancels in large columns, so it gives only the derivatives."""
        plain = vectors - spanned
        return self.right.complement(vectors.detach(), self.rank) + (plain - plain.detach())


def _normalised(vectors: Tensor, is_needed: Tensor) -> tuple[Tensor, Tensor]:
    """Over their sizes, and those; or a term with two pseudoinverses would leave the range long before the result.

    At full rank such a term is zero, and is not needed: computing it would only add its rounding errors.
    """
    sizes = vectors.detach().abs().sum(-2, keepdim=True)
    sizes = sizes.masked_fill(sizes == 0, 1)
    return vectors / sizes * is_needed, sizes * is_needed


def _shortest_tangent(tangents: Changes, x: Tensor, a: Tensor, b: Tensor, rank: Tensor, *factors: Tensor) -> Tensor:
    return _Pseudoinverse(a, rank, *_sides(*factors)).tangent(tangents[0], tangents[1], b, x)


def _shortest_gradients(
    wanted: Wanted, gradient: Tensor, x: Tensor, a: Tensor, b: Tensor, rank: Tensor, *factors: Tensor
) -> Changes:
    return _Pseudoinverse(a, rank, *_sides(*factors)).gradients(wanted, gradient, b, x)


def _both_inverses(a: Tensor, rank: Tensor, *factors: Tensor) -> tuple[_Pseudoinverse, _Pseudoinverse, Tensor]:
    """Of `a` and of `a / units.mT`; and those units, which a second derivative follows as `a` moves."""
    (left, right, spare), units = _sides(*factors[:-1]), factors[-1]
    if is_plain_call(a, units):
        scaled = _scaled(a, units).expand_as(a)
    else:
        squares = (a / units.mT).square().mean(-2)[..., None]
        units = units * (squares - squares.detach() + 1).sqrt()
        scaled = a / units.mT
    return _Pseudoinverse(a, rank, left, right), _Pseudoinverse(scaled, rank, left, spare), units


def _chosen_tangent(
    tangents: Changes, x: Tensor, choice: Tensor, is_cut: Tensor, a: Tensor, b: Tensor, *rest: Tensor
) -> Any:
    """A solution that is cut short has none."""
    (of_a, of_b), is_spare = tangents[:2], choice[..., None, :]
    inverse, scaled, units = _both_inverses(a, *rest)
    z = x.where(is_spare, 0) * units
    if of_a is None:
        of_z = scaled.tangent(None, of_b, b, z)
    else:
        moved = of_a / units.mT
        growth = (scaled.a * moved).mean(-2, keepdim=True)  # of the units, as a share of them
        of_z = scaled.tangent(moved - scaled.a * growth, of_b, b, z) - z * growth.mT
    of_x = torch.where(is_spare, of_z / units, inverse.tangent(of_a, of_b, b, x.masked_fill(is_spare, 0)))
    return of_x.masked_fill(is_cut[..., None, :], torch.nan), None, None


def _chosen_gradients(
    wanted: Wanted, gradient: Tensor, x: Tensor, choice: Tensor, is_cut: Tensor, a: Tensor, b: Tensor, *rest: Tensor
) -> Changes:
    """The adjoint of `_chosen_tangent`."""
    is_spare, gradient = choice[..., None, :], gradient.masked_fill(is_cut[..., None, :], torch.nan)
    inverse, scaled, units = _both_inverses(a, *rest)
    z, of_z = x.where(is_spare, 0) * units, gradient.where(is_spare, 0) / units
    of_scaled, of_spare_b = scaled.gradients(wanted, of_z, b, z)
    of_a, of_b = inverse.gradients(wanted, gradient.masked_fill(is_spare, 0), b, x.masked_fill(is_spare, 0))
    if of_a is not None and of_scaled is not None:
        shrinking = (of_scaled * scaled.a).sum(-2, keepdim=True) + (of_z * z).sum_to_size(units.shape).mT
        of_a = of_a + (of_scaled - scaled.a * (shrinking / a.shape[-2])) / units.mT
    return of_a, of_b + of_spare_b


def _residuals_tangent(tangents: Changes, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """Their slope in x is zero. It is left out, since x's own derivative would magnify what rounding leaves of it."""
    of_a, of_b = tangents[:2]
    return 2 * ((b - product(a, x)) * minus(of_b, None if of_a is None else product(of_a, x))).sum(-2)


def _residuals_gradients(wanted: Wanted, gradient: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Changes:
    of_b = (b - product(a, x)) * (2 * gradient[..., None, :])
    return product(*outer_operands(of_b, -x, a)) if wanted[0] else None, of_b


def _declared(*sides: str) -> str:
    return ", ".join(f"Tensor {side}_{name}" for side in sides for name in PivotedQr._fields)


_WITH_SPARE = f"{_declared('left', 'right', 'spare')}, Tensor units"
_AS_GIVEN = Operation(
    name="lstsq_factors_as_given",
    schema=f"(Tensor a, float rcond) -> ({_declared('left', 'right')}, Tensor values, Tensor rank)",
    results=_factor_layouts,
    reference=_factored,
    build=None,
)
_IN_ANY_UNITS = Operation(
    name="lstsq_factors",
    schema=f"(Tensor a) -> ({_WITH_SPARE}, Tensor rank)",
    results=_factor_layouts,
    reference=_factored,
    build=None,
)
_SHORTEST: Operation = Operation(  # derivatives go to the matrix, and not to its factors
    name="lstsq_shortest",
    schema=f"(Tensor a, Tensor b, Tensor rank, {_declared('left', 'right')}) -> Tensor",
    results=_solution_layout,
    reference=_shortest,
    build=None,
    derivatives=Derivatives(lambda x, *given: (x, *given), _shortest_gradients, _shortest_tangent),
)
_CHOSEN = Operation(
    name="lstsq",
    schema=f"(Tensor a, Tensor b, Tensor rank, {_WITH_SPARE}) -> (Tensor, Tensor, Tensor)",
    results=lambda a, b, **_: (
        _solution_layout(a, b) | dict.fromkeys(("is_spare", "is_cut"), _row_layout(a, b, torch.bool))
    ),
    reference=_chosen,
    build=None,
    derivatives=Derivatives(lambda results, *given: (*results, *given), _chosen_gradients, _chosen_tangent),
)
_RESIDUALS = Operation(
    name="lstsq_residuals",
    schema="(Tensor a, Tensor b, Tensor x) -> Tensor",
    results=lambda a, b, x: {"out": _row_layout(a, b, b.dtype)},
    reference=lambda a, b, x: product(a, x).sub_(b).square_().sum(-2),
    build=None,
    derivatives=Derivatives(lambda _, *given: given, _residuals_gradients, _residuals_tangent),
)

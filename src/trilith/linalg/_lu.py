"""The LU factorisation with partial pivoting, A = P L U, and solves with its factors. Pivots are LAPACK's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError, UnsupportedArgumentError
from trilith._ops.getrf import build, laswp
from trilith._ops.getrf.reference import reference, swapped
from trilith._tensor.checks import Array, as_input, as_operand, as_square, check_flag
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.library import on_own_shards
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import SINGULAR
from trilith.linalg._formulas import constant_factors, identity_like, product, transposed_if
from trilith.linalg._outputs import checked_outputs, delivered, named_outputs
from trilith.linalg._solves import SOLVE_TRIANGULAR, as_right_hand_side, solution_of

_MAX_ROWS = 2**31 - 1
_NEEDS_PIVOTING = SINGULAR._replace(problem="A is singular, or needs pivoting: its pivot number {} is zero")


class LuFactors(NamedTuple):
    """What `lu_factor` returns."""

    LU: Tensor
    """U, and below the diagonal L, whose own diagonal is ones."""
    pivots: Tensor
    """int32, counted from 1: step i swapped row i with row `pivots[i] - 1`."""


class LuResult(NamedTuple):
    """What `lu_factor_ex` returns."""

    LU: Tensor
    pivots: Tensor
    info: Tensor
    """int32, of the batch's shape: 0, or the number of the first zero pivot. Pivoted factors are right even so."""


class LuMatrices(NamedTuple):
    """What `lu` returns."""

    P: Tensor
    L: Tensor
    U: Tensor


@writes("out")
def lu_factor(A: Array, *, pivot: bool = True, out: tuple[Array, Array] | None = None) -> LuFactors:
    """Factor matrices as `P @ L @ U`, in the packed form of `torch.linalg.lu_factor`.

    This waits for the GPU, to learn whether to raise; `lu_factor_ex` does not.

    Args:
        A: float32 or float64, of shape (..., m, n), with any strides.
        pivot: If not, rows are never swapped, which is stable only for some matrices.
        out: A pair `(LU, pivots)` to write to. `LU` may be `A` itself.

    Raises:
        SingularMatrixError: A pivot is zero.
    """
    return LuFactors(*_factored(A, pivot, out, LuFactors._fields, check_errors=True)[:2])


@writes("out")
def lu_factor_ex(
    A: Array, *, pivot: bool = True, check_errors: bool = False, out: tuple[Array, Array, Array] | None = None
) -> LuResult:
    """As `lu_factor`, but report a zero pivot in `info`. Only with `check_errors` does it wait and raise."""
    check_flag("check_errors", check_errors)
    return _factored(A, pivot, out, LuResult._fields, check_errors=check_errors)


@writes("out")
def lu(A: Array, *, pivot: bool = True, out: tuple[Array, Array, Array] | None = None) -> LuMatrices:
    """Return `P`, `L` and `U` with `A = P @ L @ U`, as `torch.linalg.lu` does.

    Without `pivot`, `P` is empty. A zero pivot then leaves no factors, so it waits and raises as `lu_factor` does.
    """
    a = _checked(A, pivot)
    *batch, rows, columns = a.shape
    steps = min(rows, columns)
    shapes = {"P": (*batch, rows, rows) if pivot else (0,), "L": (*batch, rows, steps), "U": (*batch, steps, columns)}
    outputs = checked_outputs(out, {name: Result(shape, a.dtype) for name, shape in shapes.items()}, A=a)
    factors, pivots, info = GETRF(a, pivot)
    if pivot:
        permutation = LASWP(torch.eye(rows, dtype=a.dtype, device=a.device), pivots[..., None], True)
    else:
        _NEEDS_PIVOTING.raise_first(info, "lu(pivot=False)", "lu_factor_ex")
        permutation = a.new_empty(0)
    return LuMatrices(*delivered(outputs, permutation, *on_own_shards(_triangles, factors)))


@writes("out")
def lu_solve(
    LU: Array, pivots: Array, B: Array, *, left: bool = True, adjoint: bool = False, out: Array | None = None
) -> Tensor:
    """Return `X` with `A @ X = B`, from A's factors, as `torch.linalg.lu_solve` does.

    Args:
        LU: From `lu_factor`, ours or PyTorch's: (..., n, n). A zero on the diagonal gives Inf or NaN.
        pivots: From the same: int32, of shape (..., n). One that names no row gives NaN.
        B: (..., n, k). Its batch broadcasts with that of `LU`.
        left: If not, solve `X @ A = B`, for a `B` of shape (..., k, n).
        adjoint: Solve with `A.mT` in place of `A`.
        out: Where to write the result. It may be `B` itself.
    """
    check_flag("left", left)
    check_flag("adjoint", adjoint)
    factors, swaps = as_square("LU", LU), as_input("pivots", pivots)
    if swaps.device != factors.device:
        raise ArgumentError(f"pivots is on {swaps.device}, but LU is on {factors.device}")
    if (swaps.dtype, swaps.shape) != (torch.int32, factors.shape[:-1]):
        given, needed = tuple(swaps.shape), tuple(factors.shape[:-1])
        raise ArgumentError(f"pivots is {swaps.dtype} of shape {given}, but LU needs torch.int32 of shape {needed}")
    b = as_right_hand_side(B, "LU", factors, left)
    outputs = checked_outputs(out, {"out": solution_of(factors, b)}, LU=factors, pivots=swaps, B=b)
    x = solved_by(factors, swaps[..., None], transposed_if(not left, b), adjoint == left)
    return delivered(outputs, transposed_if(not left, x))[0]


def constant_lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For solves: the factors, which no derivative follows, the pivots as columns, and info."""
    factors, pivots, info = constant_factors(GETRF, a, True)
    return factors, pivots[..., None], info


def solved_by(factors: Tensor, pivots: Tensor, b: Tensor, is_transposed: bool) -> Tensor:
    """A^-1 B, or A^-T B. The pivots are columns."""
    if is_transposed:
        x: Tensor = LASWP(_by_lower(factors, _by_upper(factors, b, True, True), True, True), pivots, True)
        return x
    return _by_upper(factors, _by_lower(factors, LASWP(b, pivots, False), True, False), True, False)


def _factored(A: Array, pivot: bool, out: Any, written: Sequence[str], *, check_errors: bool) -> LuResult:
    result = LuResult(*GETRF.into(named_outputs(out, written), _checked(A, pivot), pivot))
    if check_errors:
        failure, function = (SINGULAR, "lu_factor") if pivot else (_NEEDS_PIVOTING, "lu_factor(pivot=False)")
        failure.raise_first(result.info, function, "lu_factor_ex")
    return result


def _checked(A: Array, pivot: bool) -> Tensor:
    check_flag("pivot", pivot)
    a = as_operand("A", A, 2, WIDE_TYPES)
    if a.shape[-2] > _MAX_ROWS:
        raise UnsupportedArgumentError(f"A has {a.shape[-2]} rows, but int32 pivots can name only {_MAX_ROWS}")
    return a


def _lower(factors: Tensor) -> Tensor:
    return factors.tril(-1) + identity_like(factors)


def _triangles(factors: Tensor) -> tuple[Tensor, Tensor]:
    steps = min(factors.shape[-2], factors.shape[-1])
    return _lower(factors[..., :steps]), factors[..., :steps, :].triu()


def _by_lower(factors: Tensor, b: Tensor, left: bool, is_transposed: bool) -> Tensor:
    x: Tensor = SOLVE_TRIANGULAR(transposed_if(is_transposed, factors), b, is_transposed, left, True)
    return x


def _by_upper(factors: Tensor, b: Tensor, left: bool, is_transposed: bool) -> Tensor:
    x: Tensor = SOLVE_TRIANGULAR(transposed_if(is_transposed, factors), b, not is_transposed, left, False)
    return x


def _blocks(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The leading square, what lies beside it, and what lies below it. One of those is empty."""
    steps = min(matrices.shape[-2:])
    return matrices[..., :steps, :steps], matrices[..., :steps, steps:], matrices[..., steps:, :steps]


def _tangent(tangents: Sequence[Tensor], factors: Tensor, pivots: Tensor) -> tuple[Tensor, None, None]:
    """With F = L^-1 P^T dA U^-1 on the leading square, L changes by L tril(F, -1), and U by triu(F) U."""
    square, beside, below = _blocks(factors)
    of_square, of_beside, of_below = _blocks(LASWP(tangents[0], pivots[..., None], False))
    inner = _by_upper(square, _by_lower(square, of_square, True, False), False, False)
    strict, upper = inner.tril(-1), inner.triu()
    change = product(_lower(square), strict).tril(-1) + product(upper, square.triu()).triu()
    if beside.shape[-1]:
        change = torch.cat([change, _by_lower(square, of_beside, True, False) - product(strict, beside)], -1)
    if below.shape[-2]:
        change = torch.cat([change, _by_upper(square, of_below, False, False) - product(below, upper)], -2)
    return change, None, None


def _gradient(_: Wanted, gradient: Tensor, factors: Tensor, pivots: Tensor) -> Changes:
    """The adjoint of `_tangent`."""
    (square, beside, below), (of_square, of_beside, of_below) = _blocks(factors), _blocks(gradient)
    strict, upper = product(_lower(square).mT, of_square.tril(-1)), product(of_square.triu(), square.triu().mT)
    if beside.shape[-1]:
        strict = strict - product(of_beside, beside.mT)
    if below.shape[-2]:
        upper = upper - product(below.mT, of_below)
    whole = _by_upper(square, _by_lower(square, strict.tril(-1) + upper.triu(), True, True), False, True)
    if beside.shape[-1]:
        whole = torch.cat([whole, _by_lower(square, of_beside, True, True)], -1)
    if below.shape[-2]:
        whole = torch.cat([whole, _by_upper(square, of_below, False, True)], -2)
    return (LASWP(whole, pivots[..., None], True),)


def _results(A: Tensor, **_: Any) -> dict[str, Result]:
    batch, factors = A.shape[:-2], Result(A.shape, A.dtype, is_column_major=True)
    steps = min(A.shape[-2], A.shape[-1])
    return {"LU": factors, "pivots": Result((*batch, steps), torch.int32), "info": Result(batch, torch.int32)}


GETRF: Operation = Operation(
    name="lu_factor",
    schema="(Tensor A, bool pivot) -> (Tensor LU, Tensor pivots, Tensor info)",
    results=_results,
    reference=reference,
    build=build.build,
    derivatives=Derivatives(lambda results, *_arguments: results[:2], _gradient, _tangent),
    restage=build.restage,
)
LASWP: Operation = Operation(  # P^T B; or if reversed, P B
    name="laswp",
    schema="(Tensor B, Tensor pivots, bool is_reversed) -> Tensor",
    results=lambda B, pivots, is_reversed: {"out": solution_of(pivots, B)},
    reference=swapped,
    build=laswp.build,
    derivatives=Derivatives(
        lambda _x, _b, *arguments: arguments,
        lambda _wanted, gradient, pivots, is_reversed: (LASWP(gradient, pivots, not is_reversed),),
        lambda tangents, *arguments: LASWP(tangents[0], *arguments),
    ),
    restage=laswp.restage,
)

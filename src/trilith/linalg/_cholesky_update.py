"""The Cholesky factor of L L^T + V V^T, or of L L^T - V V^T, from L."""

from typing import Any

import torch
from torch import Tensor

from trilith._ops.chud.build import build, restage
from trilith._ops.chud.reference import reference
from trilith._tensor.checks import Array, as_square, check_flag
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._cholesky import CholeskyResult, change_of_factor, inner_gradient
from trilith.linalg._failures import not_positive_definite
from trilith.linalg._formulas import minus, product, transposed_if
from trilith.linalg._outputs import named_outputs
from trilith.linalg._solves import SOLVE_TRIANGULAR, as_right_hand_side, solution_of

_FAILURE = not_positive_definite("the changed matrix")


@writes("out")
def cholesky_update(
    L: Array, V: Array, *, downdate: bool = False, upper: bool = False, out: Array | None = None
) -> Tensor:
    """Return the Cholesky factor of `L @ L.mT + V @ V.mT`, in O(k n^2) operations.

    This waits for the GPU, to learn whether to raise; `cholesky_update_ex` does not.

    Args:
        L: float32 or float64, of shape (..., n, n). Only its lower triangle is read. Its diagonal may have any signs.
        V: Of shape (..., n, k), with a batch that broadcasts with that of `L`.
        downdate: Subtract `V @ V.mT` instead.
        upper: The factors are upper triangular, and stand for `L.mT @ L`.
        out: Where to write the result. It may be `L` itself.

    Raises:
        NotPositiveDefiniteError: The changed matrix is not positive definite, or not finite.
    """
    factor, info = _updated(L, V, downdate, upper, named_outputs(out, ["out"]))
    _FAILURE.raise_first(info, "cholesky_update")
    return factor


@writes("out")
def cholesky_update_ex(
    L: Array,
    V: Array,
    *,
    downdate: bool = False,
    upper: bool = False,
    check_errors: bool = False,
    out: tuple[Array, Array] | None = None,
) -> CholeskyResult:
    """As `cholesky_update`, but report failures in `info`. Only with `check_errors` does it wait and raise."""
    check_flag("check_errors", check_errors)
    results = _updated(L, V, downdate, upper, named_outputs(out, ["out", "info"]))
    if check_errors:
        _FAILURE.raise_first(results.info, "cholesky_update")
    return results


def _updated(L: Array, V: Array, downdate: bool, upper: bool, outs: dict[str, tuple[str, Array]]) -> CholeskyResult:
    check_flag("downdate", downdate)
    check_flag("upper", upper)
    factor = as_square("L", L)
    return CholeskyResult(*_UPDATE.into(outs, factor, as_right_hand_side(V, "L", factor, name="V"), downdate, upper))


def _results(L: Tensor, V: Tensor, **_: bool) -> dict[str, Result]:
    factor = solution_of(V, L)
    return {"out": factor, "info": Result(factor.shape[:-2], torch.int32)}


def _over(lower: Tensor, columns: Tensor, is_transposed: bool = False) -> Tensor:
    x: Tensor = SOLVE_TRIANGULAR(transposed_if(is_transposed, lower), columns, is_transposed, True, False)
    return x


def _tangent(tangents: Changes, new: Tensor, old: Tensor, v: Tensor, downdate: bool, upper: bool) -> Any:
    """Columns and their changes are divided by the new factor first. Their own products could leave the range."""
    (of_old, of_v), lower = tangents[:2], transposed_if(upper, new)

    def through(columns: Tensor, change: Tensor) -> Tensor:
        return product(_over(lower, change), _over(lower, columns).mT)

    through_old = None if of_old is None else through(*(transposed_if(upper, x).tril() for x in (old, of_old)))
    half = minus(through_old, None if of_v is None else through(v, of_v if downdate else -of_v))
    return transposed_if(upper, change_of_factor(lower, half + half.mT)), None


def _gradients(
    wanted: Wanted, gradient: Tensor, new: Tensor, old: Tensor, v: Tensor, downdate: bool, upper: bool
) -> Changes:
    """The adjoint of `_tangent`."""
    lower = transposed_if(upper, new)
    inner = inner_gradient(lower, transposed_if(upper, gradient), 1.0)

    def through(columns: Tensor) -> Tensor:
        return _over(lower, product(inner, _over(lower, columns)), is_transposed=True)

    of_old = transposed_if(upper, through(transposed_if(upper, old).tril()).tril()) if wanted[0] else None
    return of_old, through(-v if downdate else v) if wanted[1] else None


_UPDATE = Operation(
    name="cholesky_update",
    schema="(Tensor L, Tensor V, bool downdate, bool upper) -> (Tensor out, Tensor info)",
    results=_results,
    reference=reference,
    build=build,
    derivatives=Derivatives(lambda results, *given: (results[0], *given), _gradients, _tangent),
    restage=restage,
    may_replace=("L",),
)

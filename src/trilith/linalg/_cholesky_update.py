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
from trilith.linalg._cholesky import CholeskyResult, factor_gradient, factor_tangent
from trilith.linalg._failures import not_positive_definite
from trilith.linalg._formulas import minus, product, transposed_if, triangle
from trilith.linalg._outputs import named_outputs
from trilith.linalg._solves import as_right_hand_side, solution_of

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


def _gradients(
    wanted: Wanted, gradient: Tensor, new: Tensor, old: Tensor, v: Tensor, downdate: bool, upper: bool
) -> Changes:
    """Through the changed matrix, whose gradient is symmetric."""
    (of_matrix,) = factor_gradient(wanted, gradient, new, upper)
    assert of_matrix is not None
    lower = transposed_if(upper, triangle(old, upper))
    of_old = transposed_if(upper, 2 * product(of_matrix, lower).tril()) if wanted[0] else None
    return of_old, (-2 if downdate else 2) * product(of_matrix, v) if wanted[1] else None


def _tangent(tangents: Changes, new: Tensor, old: Tensor, v: Tensor, downdate: bool, upper: bool) -> Any:
    of_old, of_v = tangents[:2]

    def lower(factor: Tensor) -> Tensor:
        return transposed_if(upper, triangle(factor, upper))

    through_old = None if of_old is None else product(lower(of_old), lower(old).mT)
    half = minus(through_old, None if of_v is None else product(of_v if downdate else -of_v, v.mT))
    return factor_tangent([half + half.mT], new, upper)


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

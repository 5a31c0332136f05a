"""Cholesky's factorisation. Its derivatives follow PyTorch's convention that A and its changes are symmetric."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._distributed.entry import cut_matrix
from trilith._ops.potrf.build import build, restage
from trilith._ops.potrf.reference import reference
from trilith._tensor.checks import Array, Precision, as_square, check_flag, check_precision
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import cached, writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import NOT_POSITIVE_DEFINITE
from trilith.linalg._formulas import constant_factors, product, transposed_if, triangle_of_product
from trilith.linalg._outputs import checked_outputs, delivered, named_outputs
from trilith.linalg._solves import SOLVE_TRIANGULAR


class CholeskyResult(NamedTuple):
    """What `cholesky_ex` returns."""

    L: Tensor
    """The factors. Those of matrices that failed are unspecified."""
    info: Tensor
    """int32, of the batch's shape: 0, or the order of the first leading minor that is not positive definite."""


@writes("out")
def cholesky(A: Array, *, upper: bool = False, precision: Precision = "full", out: Array | None = None) -> Tensor:
    """Factor symmetric positive definite matrices as `L @ L.mT`.

    This waits for the GPU, to learn whether to raise; `cholesky_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n), with any strides. Only the lower triangle is read.
        upper: Read the upper triangle instead, and return `U` with `A = U.mT @ U`.
        precision: "fast" permits about TF32's accuracy for float32 data.
        out: Where to write the result. It may be `A` itself.

    Returns:
        The factors, with zeros in the other triangle. New ones are column-major, like PyTorch's.

    Raises:
        NotPositiveDefiniteError: A matrix is not positive definite, or not finite.
    """
    factor, info = _factored(A, upper, precision, out)
    NOT_POSITIVE_DEFINITE.raise_first(info, "cholesky")
    return factor


@writes("out")
def cholesky_ex(
    A: Array,
    *,
    upper: bool = False,
    check_errors: bool = False,
    precision: Precision = "full",
    out: tuple[Array, Array] | None = None,
) -> CholeskyResult:
    """Factor as `cholesky` does, but report failures in `info`, without waiting for the GPU.

    Args:
        A: As for `cholesky`.
        upper: As for `cholesky`.
        check_errors: Wait and raise, as `cholesky` does.
        precision: As for `cholesky`.
        out: A pair `(L, info)` to write to. `L` may be `A` itself.
    """
    cut = cut_matrix("cholesky_ex", A, A=A, upper=upper, check_errors=check_errors, precision=precision, out=out)
    check_flag("check_errors", check_errors)
    a = _checked(A, upper, precision)
    if cut:
        results = delivered(checked_outputs(out, _results(a), A=a), *cut.cholesky(upper, precision))
    else:
        results = CHOLESKY.into(named_outputs(out, CholeskyResult._fields), a, upper, precision)
    if check_errors:
        NOT_POSITIVE_DEFINITE.raise_first(results[1], "cholesky")
    return CholeskyResult(*results)


def constant_factor(a: Tensor) -> list[Tensor]:
    """The lower factor, which no derivative follows, and info."""
    return constant_factors(CHOLESKY, a, False, "full")


def _checked(A: Array, upper: bool, precision: Precision) -> Tensor:
    a = as_square("A", A)
    check_flag("upper", upper)
    check_precision(precision)
    return a


@cached
def _factored(A: Array, upper: bool, precision: Precision, out: Array | None) -> tuple[Tensor, Tensor]:
    cut = cut_matrix("cholesky", A, A=A, upper=upper, precision=precision, out=out)
    a = _checked(A, upper, precision)
    if cut:
        outputs = checked_outputs(out, {"L": _results(a)["L"]}, A=a)
        factor, info = cut.cholesky(upper, precision)
        return delivered(outputs, factor)[0], info
    factor, info = CHOLESKY.into(named_outputs(out, ["L"]), a, upper, precision)
    return factor, info


def _results(A: Tensor, **_: Any) -> dict[str, Result]:
    return {"L": Result(A.shape, A.dtype, is_column_major=True), "info": Result(A.shape[:-2], torch.int32)}


def change_of_factor(lower: Tensor, inner: Tensor) -> Tensor:
    """From L^-1 dA L^-T: L times its lower triangle, whose diagonal is halved."""
    return product(lower, (inner.tril() + inner.tril(-1)) / 2)


def inner_gradient(lower: Tensor, gradient: Tensor, alpha: float) -> Tensor:
    """The adjoint of that among symmetric matrices, times 2 alpha."""
    inner = triangle_of_product(lower.mT, gradient, upper=False, alpha=alpha, left_triangle="upper")
    return inner + inner.tril(-1).mT


def _gradient(_: Wanted, gradient: Tensor, factor: Tensor, upper: bool) -> Changes:
    """The adjoint of `_tangent`, and so symmetric."""
    lower, gradient = transposed_if(upper, factor), transposed_if(upper, gradient)
    # Made symmetric before the solves too: a skew part would add to their rounding errors, and then cancel.
    half = _solve_on_both_sides(lower.mT, inner_gradient(lower, gradient, 0.25), upper=True)
    return (half.mT + half,)


def _tangent(tangents: Sequence[Tensor], factor: Tensor, upper: bool) -> tuple[Tensor, None]:
    lower = transposed_if(upper, factor)
    inner = _solve_on_both_sides(lower, transposed_if(upper, tangents[0]), upper=False)
    return transposed_if(upper, change_of_factor(lower, inner)), None


def _solve_on_both_sides(t: Tensor, middle: Tensor, upper: bool) -> Tensor:
    """T^-1 M T^-T."""
    half = SOLVE_TRIANGULAR(t, middle, upper, True, False)
    whole: Tensor = SOLVE_TRIANGULAR(t.mT, half, not upper, False, False)
    return whole


CHOLESKY = Operation(
    name="cholesky",
    schema="(Tensor A, bool upper, str precision) -> (Tensor L, Tensor info)",
    results=_results,
    reference=reference,
    build=build,
    derivatives=Derivatives(lambda results, _a, upper, _precision: (results[0], upper), _gradient, _tangent),
    restage=restage,
)

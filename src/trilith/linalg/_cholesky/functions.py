"""The public functions: they check their arguments, and leave the rest to the operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._runtime import operands
from trilith._runtime.errors import ArgumentError, ArgumentTypeError
from trilith._runtime.layouts import same_view
from trilith._runtime.operands import Array, Precision
from trilith._runtime.operators import is_plain_call, wants_derivative
from trilith.linalg._cholesky.failure import RAISE_FIRST_FAILURE
from trilith.linalg._cholesky.operator import CHOLESKY, factor_into


class CholeskyResult(NamedTuple):
    """What `cholesky_ex` returns."""

    L: Tensor
    """The factors. Those of matrices that failed are unspecified."""
    info: Tensor
    """int32, of the batch's shape: 0, or the order of the first leading minor that is not positive definite."""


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
    a = _checked_input(A, upper, precision)
    result = CholeskyResult(*CHOLESKY(a, upper)) if out is None else _factor_into_outputs(a, upper, {"out": out})
    RAISE_FIRST_FAILURE(result.info)
    return result.L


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
    a = _checked_input(A, upper, precision)
    operands.check_flag("check_errors", check_errors)
    if out is None:
        result = CholeskyResult(*CHOLESKY(a, upper))
    elif isinstance(out, (tuple, list)) and len(out) == 2:
        result = _factor_into_outputs(a, upper, {"out[0]": out[0], "out[1]": out[1]})
    else:
        raise ArgumentTypeError(f"out is a {type(out).__name__}, but a pair (L, info) is needed")
    if check_errors:
        RAISE_FIRST_FAILURE(result.info)
    return result


def _checked_input(A: Array, upper: bool, precision: Precision) -> Tensor:
    a = operands.as_input("A", A)
    operands.check_square_matrices("A", a)
    operands.check_flag("upper", upper)
    operands.check_precision(precision)
    return a


def _factor_into_outputs(a: Tensor, upper: bool, outputs: dict[str, Array]) -> CholeskyResult:
    """`outputs` names the factor, then the info if the caller gave one."""
    given = {name: operands.as_output(name, array) for name, array in outputs.items()}
    results = ((a.shape, a.dtype), (a.shape[:-2], torch.int32))
    for (name, out), (shape, dtype) in zip(given.items(), results, strict=False):
        operands.check_output(name, out, shape, dtype, a.device)
    tensors = list(given.values())
    if any(wants_derivative(tensor) for tensor in (a, *tensors)):
        raise ArgumentError("out is given, but a derivative is wanted, and a call with out has none")
    if len(tensors) == 1:
        tensors.append(a.new_empty(a.shape[:-2], dtype=torch.int32))
    factor, info = tensors

    if is_plain_call(a, factor, info):
        _check_memory(a, given)
        if factor.shape == a.shape and info.shape == a.shape[:-2]:
            torch.autograd.graph.increment_version(tensors)
            factor_into(factor, info, a, upper)
            return CholeskyResult(factor, info)
    for out, result in zip(tensors, CHOLESKY(a, upper), strict=True):
        operands.copy_to_output(out, result)
    return CholeskyResult(factor, info)


def _check_memory(a: Tensor, outputs: dict[str, Tensor]) -> None:
    others = {"A": a}
    for (name, out), shape in zip(outputs.items(), (a.shape, a.shape[:-2]), strict=False):
        operands.check_memory_of_output(name, out, shape, {} if same_view(out, a) else others)
        others[name] = out

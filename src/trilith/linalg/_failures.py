"""From a factorisation's info to an exception."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import ConvergenceError, NotPositiveDefiniteError, SingularMatrixError, TrilithError
from trilith._torch.operation import Operation


class ResultWithInfo(NamedTuple):
    """What the `_ex` forms of the functions that factor a matrix return."""

    result: Tensor
    """Unspecified wherever it depends on a matrix that failed."""
    info: Tensor
    """int32, of the matrices' batch shape: 0, or the column at which the factorisation failed, counted from 1."""


class Failure(NamedTuple):
    """What an info other than 0 means."""

    check: Operation
    problem: str
    """With {} where the info goes; or a line for each info from 1 up."""

    def raise_first(self, info: Tensor, function: str, ex_form: str = "") -> None:
        """Wait for the GPU, and raise in the function's name if a matrix failed."""
        self.check(info, function, ex_form or f"{function}_ex", self.problem)

    def result_or_raise(self, function: str, outcome: ResultWithInfo) -> Tensor:
        """The same, for what the `_ex` form returned."""
        self.raise_first(outcome.info, function)
        return outcome.result


def not_positive_definite(matrix: str = "A", minor: str = "leading minor of order") -> Failure:
    """Of Cholesky."""
    return Failure(
        _RAISE_INDEFINITE, f"{matrix} is not positive-definite: its {minor} {{}} is not positive, or not finite"
    )


def _check(name: str, error: type[TrilithError]) -> Operation:
    def raise_first(info: Tensor, function: str, ex_form: str, problem: str) -> None:
        if info.is_cuda and torch.cuda.is_current_stream_capturing():
            raise TrilithError(f"checking for errors waits for the GPU, which a CUDA graph cannot; use {ex_form}")
        orders = info.cpu().numpy().ravel()
        if orders.any():
            first = orders.nonzero()[0][0]
            which = f"(Batch element {first}): " if info.ndim else ""
            line = problem.splitlines()[: max(orders[first], 1)][-1]
            raise error(f"trilith.{function}: {which}{line.format(orders[first])}")

    schema = "(Tensor info, str function, str ex_form, str problem) -> ()"
    return Operation(name, schema, results=lambda **_: {}, reference=raise_first, build=None, is_a_check=True)


_RAISE_INDEFINITE = _check("raise_if_not_positive_definite", NotPositiveDefiniteError)
_RAISE_SINGULAR = _check("raise_if_singular", SingularMatrixError)
_RAISE_NOT_CONVERGED = _check("raise_if_not_converged", ConvergenceError)

NOT_POSITIVE_DEFINITE = not_positive_definite()
SINGULAR = Failure(_RAISE_SINGULAR, "A is singular: its pivot number {} is zero")
NO_SPECTRUM = Failure(_RAISE_NOT_CONVERGED, "A holds Inf or NaN\nthe iteration on A failed to converge")

UNCHECKED = "check_errors=False"
"""What stands for the `_ex` form of a function that has none."""

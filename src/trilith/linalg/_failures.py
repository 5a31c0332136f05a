"""From a factorisation's info to an exception."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import NotPositiveDefiniteError, SingularMatrixError, TrilithError
from trilith._torch.operation import Operation

_BY_LU = "lu_factor", "solve", "inv"
_UNPIVOTED = "lu_factor(pivot=False)", "lu(pivot=False)"


class ResultWithInfo(NamedTuple):
    """What the `_ex` forms of the functions that factor a matrix return."""

    result: Tensor
    """Unspecified wherever it depends on a matrix that failed."""
    info: Tensor
    """int32, of the matrices' batch shape: 0, or the column at which the factorisation failed, counted from 1."""


def result_or_raise(function: str, outcome: ResultWithInfo) -> Tensor:
    """Wait for the GPU, and raise in the function's name if a matrix failed."""
    RAISE_FIRST_FAILURE(outcome.info, function)
    return outcome.result


def _raise_first_failure(info: Tensor, function: str) -> None:
    if info.is_cuda and torch.cuda.is_current_stream_capturing():
        other = "lu_factor" if function in _UNPIVOTED else function
        raise TrilithError(f"checking for errors waits for the GPU, which a CUDA graph cannot; use {other}_ex")
    orders = info.cpu().numpy().ravel()
    if not orders.any():
        return
    first = orders.nonzero()[0][0]
    which = f"trilith.{function}: " + (f"(Batch element {first}): " if info.ndim else "")
    if function in _UNPIVOTED:
        raise SingularMatrixError(f"{which}A is singular, or needs pivoting: its pivot number {orders[first]} is zero")
    if function in _BY_LU:
        raise SingularMatrixError(f"{which}A is singular: its pivot number {orders[first]} is zero")
    matrix = "covariance" if function == "gaussian_log_prob" else "A"
    minor = "trailing minor from column" if function == "inverse_cholesky" else "leading minor of order"
    raise NotPositiveDefiniteError(
        f"{which}{matrix} is not positive-definite: its {minor} {orders[first]} is not positive, or not finite"
    )


RAISE_FIRST_FAILURE = Operation(
    name="raise_first_failure",
    schema="(Tensor info, str function) -> ()",
    results=lambda **_: {},
    reference=_raise_first_failure,
    build=None,
    is_a_check=True,
)

"""From a factorisation's info to an exception."""

from typing import Any

import torch
from torch import Tensor

from trilith._runtime.errors import NotPositiveDefiniteError, TrilithError
from trilith._runtime.operators import Operator, declare


def _raise_first_failure(info: Tensor) -> None:
    if info.is_cuda and torch.cuda.is_current_stream_capturing():
        raise TrilithError("checking for errors waits for the GPU, which a CUDA graph cannot; use cholesky_ex")
    orders = info.cpu().numpy().ravel()
    if orders.any():
        first = orders.nonzero()[0][0]
        which = f"(Batch element {first}): " if info.ndim else ""
        raise NotPositiveDefiniteError(
            f"trilith.cholesky: {which}A is not positive-definite: "
            f"its leading minor of order {orders[first]} is not positive, or not finite"
        )


def _batch_rule(_: Any, in_dims: tuple[Any, ...], info: Tensor) -> tuple[None, None]:
    return torch.ops.trilith.raise_first_failure(info.movedim(in_dims[0], 0)), None


RAISE_FIRST_FAILURE = declare(
    Operator(
        name="raise_first_failure",
        schema="(Tensor info) -> ()",
        compute=_raise_first_failure,
        allocate=lambda _info: None,
        batch_rule=_batch_rule,
        derivatives=None,
        is_a_check=True,
    )
)

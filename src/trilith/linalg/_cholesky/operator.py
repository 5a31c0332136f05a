"""The operator behind both public functions."""

import functools
from typing import Any

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.errors import ArgumentError, NotPositiveDefiniteError
from trilith._runtime.operators import Operator, declare
from trilith.linalg._cholesky import definition, kernels
from trilith.linalg._cholesky.derivatives import CholeskyDerivatives


def factor_into(factor: Tensor, info: Tensor, a: Tensor, upper: bool, check_errors: bool) -> None:
    """Fill plain tensors that are known to fit. `factor` is `a` itself or apart from it."""
    if check_errors and a.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ArgumentError("checking for errors waits for the GPU, which a CUDA graph cannot; use cholesky_ex")
    if a.numel() == 0:
        info.zero_()
    elif launcher.current.runs_kernels_on(a):
        kernels.factor_into(factor, info, a, upper)
    else:
        definition.factor_into(factor, info, a, upper)
    # Here, and not in an operator of its own, which torch.compile would drop as unused.
    if check_errors:
        _raise_first_failure(info)


def _compute(a: Tensor, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    shape = a.shape
    factor_strides, info_shape, info_strides = _layouts(shape)
    factor = a.new_empty_strided(shape, factor_strides)
    info = a.new_empty_strided(info_shape, info_strides, dtype=torch.int32)
    factor_into(factor, info, a, upper, check_errors)
    return factor, info


def _allocate(a: Tensor, *_flags: bool) -> tuple[Tensor, Tensor]:
    """Room for the factors, column-major like PyTorch's, and their info."""
    return a.new_empty(a.shape).transpose_(-2, -1), a.new_empty(a.shape[:-2], dtype=torch.int32)


@functools.lru_cache(maxsize=1024)
def _layouts(shape: torch.Size) -> tuple[tuple[int, ...], torch.Size, tuple[int, ...]]:
    """With the strides known, allocation takes half the time."""
    factor, info = _allocate(torch.empty(shape, device="meta"))
    return factor.stride(), info.shape, info.stride()


def _raise_first_failure(info: Tensor) -> None:
    orders = info.cpu().numpy().ravel()
    if orders.any():
        first = orders.nonzero()[0][0]
        which = f"(Batch element {first}): " if info.ndim else ""
        raise NotPositiveDefiniteError(
            f"trilith.cholesky: {which}A is not positive-definite: "
            f"its leading minor of order {orders[first]} is not positive, or not finite"
        )


def _batch_rule(_: Any, in_dims: tuple[Any, ...], a: Tensor, *flags: bool) -> tuple[Any, tuple[int, int]]:
    return torch.ops.trilith.cholesky(a.movedim(in_dims[0], 0), *flags), (0, 0)


CHOLESKY = declare(
    Operator(
        name="cholesky",
        schema="(Tensor A, bool upper, bool check_errors) -> (Tensor L, Tensor info)",
        compute=_compute,
        allocate=_allocate,
        batch_rule=_batch_rule,
        derivatives=CholeskyDerivatives,
    )
)

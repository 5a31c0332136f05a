"""The operator behind both public functions."""

import functools
from typing import Any

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.operators import Operator, declare
from trilith.linalg._cholesky import definition, kernels
from trilith.linalg._cholesky.derivatives import CholeskyDerivatives


def _fill(factor: Tensor, info: Tensor, a: Tensor, upper: bool) -> None:
    """Fill plain tensors that are known to fit. `factor` is `a` itself or apart from it."""
    if a.numel() == 0:
        info.zero_()
    elif launcher.current.runs_kernels_on(a):
        kernels.factor_into(factor, info, a, upper)
    else:
        definition.factor_into(factor, info, a, upper)


def _compute(a: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    shape = a.shape
    factor_strides, info_shape, info_strides = _layouts(shape)
    factor = a.new_empty_strided(shape, factor_strides)
    info = a.new_empty_strided(info_shape, info_strides, dtype=torch.int32)
    _fill(factor, info, a, upper)
    return factor, info


def _allocate(a: Tensor, _upper: bool = False) -> tuple[Tensor, Tensor]:
    """Room for the factors, column-major like PyTorch's, and their info."""
    return a.new_empty(a.shape).transpose_(-2, -1), a.new_empty(a.shape[:-2], dtype=torch.int32)


@functools.lru_cache(maxsize=1024)
def _layouts(shape: torch.Size) -> tuple[tuple[int, ...], torch.Size, tuple[int, ...]]:
    """With the strides known, allocation takes half the time."""
    factor, info = _allocate(torch.empty(shape, device="meta"))
    return factor.stride(), info.shape, info.stride()


def _batch_rule(_: Any, in_dims: tuple[Any, ...], a: Tensor, upper: bool) -> tuple[Any, tuple[int, int]]:
    return torch.ops.trilith.cholesky(a.movedim(in_dims[0], 0), upper), (0, 0)


CHOLESKY = declare(
    Operator(
        name="cholesky",
        schema="(Tensor A, bool upper) -> (Tensor L, Tensor info)",
        compute=_compute,
        fill=_fill,
        allocate=_allocate,
        batch_rule=_batch_rule,
        derivatives=CholeskyDerivatives,
    )
)

"""The operator behind both public functions."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.allocation import allocate
from trilith._runtime.layouts import batch_stride
from trilith._runtime.operands import Precision
from trilith._runtime.operators import Operator, declare
from trilith._runtime.sequence import Launches
from trilith.linalg._cholesky import definition, kernels
from trilith.linalg._cholesky.derivatives import CholeskyDerivatives

Room = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int]
"""The arguments of `allocate`."""


def _fill(factor: Tensor, info: Tensor, a: Tensor, upper: bool, precision: Precision) -> None:
    """Fill plain tensors that are known to fit. `factor` is `a` itself or apart from it."""
    if a.numel() == 0:
        info.zero_()
    elif launcher.current.runs_kernels_on(a):
        kernels.factor_into(factor, info, a, upper, precision)
    else:
        definition.factor_into(factor, info, a, upper)


def _compute(a: Tensor, upper: bool, precision: Precision) -> tuple[Tensor, Tensor]:
    through, device = launcher.current, a.get_device()
    call = through.runs_kernels_on(a) and _call_for(a.shape, a.stride(), a.dtype, device, upper, precision, through)
    if not call:
        factor, info = _allocate(a)
        _fill(factor, info, a, upper, precision)
        return factor, info
    factor, info = allocate(*call.factor), allocate(*call.info)
    through.run(call.launches, device, {"a": a.data_ptr(), "l": factor.data_ptr(), "info": info.data_ptr()})
    return factor, info


def _allocate(a: Tensor, *_options: Any) -> tuple[Tensor, Tensor]:
    """Room for the factors, column-major like PyTorch's, and their info."""
    return a.new_empty(a.shape).transpose_(-2, -1), a.new_empty(a.shape[:-2], dtype=torch.int32)


class _Call(NamedTuple):
    """All that a layout's calls have in common: for small matrices the host takes as long as the GPU."""

    factor: Room
    info: Room
    launches: Launches


@functools.lru_cache(maxsize=4096)
def _call_for(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: int,
    upper: bool,
    precision: Precision,
    through: launcher.Launcher,
) -> _Call | None:
    """None if there is more to do, or less, than to launch."""
    if 0 in shape or batch_stride(shape, strides) is None:
        return None
    results = _allocate(torch.empty(shape, dtype=dtype, device="meta"))
    factor, info = ((tuple(result.shape), result.stride(), result.dtype, device) for result in results)
    layout = shape, strides, results[0].stride(), dtype
    return _Call(factor, info, kernels.launches_for(*layout, upper, precision, False, through.describe(device)))


def _batch_rule(_: Any, in_dims: tuple[Any, ...], a: Tensor, *options: Any) -> tuple[Any, tuple[int, int]]:
    return torch.ops.trilith.cholesky(a.movedim(in_dims[0], 0), *options), (0, 0)


CHOLESKY = declare(
    Operator(
        name="cholesky",
        schema="(Tensor A, bool upper, str precision) -> (Tensor L, Tensor info)",
        compute=_compute,
        fill=_fill,
        allocate=_allocate,
        batch_rule=_batch_rule,
        derivatives=CholeskyDerivatives,
    )
)

"""The operator behind both public functions."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.layouts import batch_stride
from trilith._runtime.operands import Precision
from trilith._runtime.operators import Operator, declare
from trilith._runtime.sequence import Launches
from trilith.linalg._cholesky import definition, kernels
from trilith.linalg._cholesky.derivatives import CholeskyDerivatives

Layout = tuple[tuple[int, ...], tuple[int, ...]]


def _fill(factor: Tensor, info: Tensor, a: Tensor, upper: bool, precision: Precision) -> None:
    """Fill plain tensors that are known to fit. `factor` is `a` itself or apart from it."""
    if a.numel() == 0:
        info.zero_()
    elif launcher.current.runs_kernels_on(a):
        kernels.factor_into(factor, info, a, upper, precision)
    else:
        definition.factor_into(factor, info, a, upper)


def _compute(a: Tensor, upper: bool, precision: Precision) -> tuple[Tensor, Tensor]:
    through, device = launcher.current, a.device
    runs_kernels = through.runs_kernels_on(a)
    call = _call_for(a.shape, a.stride(), a.dtype, device, upper, precision, through if runs_kernels else None)
    factor = a.new_empty_strided(*call.factor_layout)
    info = a.new_empty_strided(*call.info_layout, dtype=torch.int32)
    if call.launches:
        values = {"a": a.data_ptr(), "l": factor.data_ptr(), "info": info.data_ptr()}
        through.run(call.launches, device, device.index, values)
    else:
        _fill(factor, info, a, upper, precision)
    return factor, info


def _allocate(a: Tensor, *_options: Any) -> tuple[Tensor, Tensor]:
    """Room for the factors, column-major like PyTorch's, and their info."""
    return a.new_empty(a.shape).transpose_(-2, -1), a.new_empty(a.shape[:-2], dtype=torch.int32)


class _Call(NamedTuple):
    factor_layout: Layout
    info_layout: Layout
    launches: Launches | None
    """If they are all that there is to do."""


@functools.lru_cache(maxsize=4096)
def _call_for(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    upper: bool,
    precision: Precision,
    through: launcher.Launcher | None,
) -> _Call:
    """All that a layout's calls have in common: for small matrices the host takes as long as the GPU."""
    factor, info = ((tuple(x.shape), x.stride()) for x in _allocate(torch.empty(shape, device="meta")))
    if through is None or 0 in shape or batch_stride(shape, strides) is None:
        return _Call(factor, info, None)
    description = through.describe(device.index)
    return _Call(factor, info, kernels.launches_for(shape, strides, factor[1], dtype, upper, precision, False, description))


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

"""From tensors to a launch: strides, workspace, and the kernels' argument structs."""

import functools
import math

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.layouts import batch_stride
from trilith.linalg._cholesky.plan import Plan, plan_cholesky


def factor_into(factor: Tensor, info: Tensor, a: Tensor, upper: bool) -> None:
    """Factor a batch that is not empty. `factor` is `a` itself or apart from it."""
    shape = a.shape
    a_strides, factor_strides = _batch_strides(shape, a.stride(), upper), _batch_strides(shape, factor.stride(), upper)
    if factor_strides is None or not info.is_contiguous():
        dense_factor, dense_info = a.new_empty(shape), info.new_empty(info.shape)
        factor_into(dense_factor, dense_info, a, upper)
        factor.copy_(dense_factor)
        info.copy_(dense_info)
        return
    if a_strides is None:
        a, a_strides = factor.copy_(a), factor_strides

    device = a.get_device()
    plan, batch, n = _plan(shape, a.itemsize, device, launcher.current)
    problem = (a.data_ptr(), *a_strides, factor.data_ptr(), *factor_strides, info.data_ptr(), batch, n)
    if plan.workspace is None:
        launcher.current.launch(plan.launch, device, problem)
        return

    if a.data_ptr() == factor.data_ptr():
        # Tasks take their scales from the diagonal, also after others have overwritten it.
        saved_diagonal = a.diagonal(dim1=-2, dim2=-1).clone(memory_format=torch.contiguous_format)
        diagonal = (saved_diagonal.data_ptr(), n, 1, 0)
    else:
        diagonal = (a.data_ptr(), *a_strides)
    packed = a.new_empty(plan.workspace.packed_elements)
    counters = info.new_zeros(plan.workspace.counter_ints)
    graph = (*problem, *diagonal, packed.data_ptr(), counters.data_ptr(), plan.workspace.group)
    launcher.current.launch(plan.launch, device, graph)


@functools.lru_cache(maxsize=1024)
def _batch_strides(shape: torch.Size, strides: tuple[int, ...], upper: bool) -> tuple[int, int, int] | None:
    """The strides of a kernel's `Batch`, if the matrices are evenly spaced."""
    between_matrices = batch_stride(shape, strides)
    if between_matrices is None:
        return None
    return (between_matrices, strides[-1], strides[-2]) if upper else (between_matrices, strides[-2], strides[-1])


@functools.lru_cache(maxsize=1024)
def _plan(shape: torch.Size, element_bytes: int, device: int, through: launcher.Launcher) -> tuple[Plan, int, int]:
    batch, n = math.prod(shape[:-2]), shape[-1]
    return plan_cholesky(batch, n, element_bytes, through.describe(device)), batch, n

"""The program of a solve or an inverse. `out` is apart from the other tensors, or exactly one of them."""

from typing import Any

import torch
from torch import Tensor

from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._ops.trsm.plan import plan_sweeps
from trilith._ops.trsm.sweeps import Triangle, left_sided, sweeps_for
from trilith._tensor.folding import Operand, Operands
from trilith._tensor.layouts import distinct_members
from trilith._torch.operation import launch


def build(device: DeviceInfo, out: Operand, alpha: Operand | None = None, **arguments: Any) -> Program | None:
    """`arguments` are those of `left_sided`. `alpha` comes first, since the solution for b may be out of range."""
    x, a, b, triangle = left_sided(out, **arguments)
    solving = _solve(device, x, a, b if alpha is None else x, triangle)
    if solving is None or alpha is None:
        return solving
    wiping = [build_geam(device, x, x, alpha=alpha, only_wipes=True)] if alpha.is_tensor else []
    return Program(build_geam(device, x, b, alpha=alpha), solving, *wiping)


def _solve(device: DeviceInfo, x: Operand, a: Operand, b: Operand | None, triangle: Triangle) -> Program | None:
    """Members that share a matrix become further vectors of one system. Both must be evenly spaced."""
    operands, n = Operands(x, a=a, b=b), x.shape[-2]
    shared = [axis for axis in operands.unfolded if b is not None and axis.strides["a"] == 0]
    batch = operands.as_one(axis for axis in operands.unfolded if axis not in shared)
    columns = operands.columns._replace(strides={**operands.columns.strides, "a": 0})
    vectors = operands.as_one([columns, *shared])
    if batch is None or vectors is None or x.starts_as(a):  # every vector needs entries that another overwrites
        return None

    def rows_of(name: str) -> Views:
        # The kernels go along the smaller stride, which for a lone vector must be its entries'.
        strides = (vectors if vectors.size > 1 else operands.rows).strides[name], operands.rows.strides[name]
        return Views(operands.named[name].data, batch.strides[name], *strides, vectors.size, n)

    matrices = Views.of(a, batch.strides["a"])
    sweeps = sweeps_for(batch.size, matrices, None if b is None else rows_of("b"), rows_of("out"), triangle)
    return plan_sweeps(sweeps, device)


def restage(out: Tensor, alpha: Tensor | float | None = None, **arguments: Any) -> None:
    """Solve in place in `out`, or else in a copy that is laid out evenly. A shared matrix is copied at most once."""
    x, a, b, triangle = left_sided(out, **arguments)
    a = a.clone() if a.data_ptr() == x.data_ptr() else a
    if alpha is not None:
        launch(build_geam, out=x, a=b, alpha=alpha)
    elif b is not None:
        x.copy_(b)

    def solve(x: Tensor, a: Tensor) -> bool:
        return launch(_solve, x=x, a=a, b=None if b is None else x, triangle=triangle)

    if not solve(x, a):
        a = a.expand(*x.shape[:-2], -1, -1)
        shared_last = sorted(range(x.ndim - 2), key=lambda axis: b is not None and a.stride(axis) == 0)
        order = [*shared_last, x.ndim - 1, x.ndim - 2]
        even = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
        if not solve(even, a):
            solve(even, (a if b is None else distinct_members(a)).contiguous())
        x.copy_(even)
    if isinstance(alpha, Tensor):
        launch(build_geam, out=x, a=x, alpha=alpha, only_wipes=True)

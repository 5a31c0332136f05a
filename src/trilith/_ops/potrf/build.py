"""The program that factors a batch."""

import torch
from torch import Tensor

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.memory import gather
from trilith._kernels.tile_graph import COUNTER_WORDS
from trilith._kernels.views import Squares, Views
from trilith._ops.potrf.plan import CholeskyGraph, CholeskyProblem, plan_cholesky
from trilith._tensor.checks import Precision
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch


def build(
    device: DeviceInfo, L: Operand, info: Operand, A: Operand, upper: bool, precision: Precision
) -> Program | None:
    """For evenly spaced matrices, and contiguous info. `L` is `A` itself, or apart from it."""
    operands = Operands(L, a=A, info=info.viewed(lambda x: x[..., None, None]))
    batch, n = operands.as_one(operands.batch), A.shape[-1]
    if batch is None or (batch.size > 1 and batch.strides["info"] != 1):
        return None

    def matrices(name: str) -> Squares:
        down, across = operands.named[name].strides[-2:][:: -1 if upper else 1]
        return Squares(operands.named[name].data, batch.strides[name], down, across)

    plan = plan_cholesky(batch.size, n, A.dtype, device, precision)
    problem = CholeskyProblem(matrices("a"), matrices("out"), info.data, batch.size, n)
    if plan.schedule is None:
        return Program(plan.launch.given(problem))

    zeroed, scratch = Workspace(is_zeroed=True), Workspace()
    counters = zeroed.take(torch.int32, plan.counters * COUNTER_WORDS)
    packed = scratch.take(torch.uint8, plan.packed_bytes)
    diagonal, saving = problem.a, []
    if L.starts_as(A):  # tasks take their scales from the diagonal, also after others have overwritten it
        saved = scratch.take(A.dtype, batch.size * n)
        diagonal = Squares(saved, n, 1, 0)
        saving = [gather(device, saved, Views(A.data, 0, batch.strides["a"], sum(A.strides[-2:]), batch.size, n))]
    graph = CholeskyGraph(
        problem, diagonal, packed, counters, plan.schedule.group, plan.schedule.raster, int(plan.is_chain_bound)
    )
    return Program(*saving, plan.launch.given(graph), workspaces=[zeroed, scratch])


def restage(L: Tensor, info: Tensor, A: Tensor, upper: bool, precision: Precision) -> None:
    """Factor in place in `L`, or if that is uneven too, in a copy."""
    if not launch(build, L=L.copy_(A), info=info, A=L, upper=upper, precision=precision):
        even, even_info = L.clone(memory_format=torch.contiguous_format), info.new_empty(info.shape)
        launch(build, L=even, info=even_info, A=even, upper=upper, precision=precision)
        L.copy_(even)
        info.copy_(even_info)

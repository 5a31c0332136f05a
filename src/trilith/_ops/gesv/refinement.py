"""Float64 solves by iterative refinement of a float32 factor. The device decides, and falls back to a float64 one.

Every step is queued, and so is the fallback. Their launches are conditional, and end at once when they are not needed.
"""

import math
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import Pointer, Workspace
from trilith._jit.device import FAST_FP64, DeviceInfo
from trilith._jit.kernel import Kernel, Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.views import LOWER, NOTHING, STRICTLY_UPPER, Views
from trilith._ops.gesv.system import Factors, System, direct
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand, Operands

_MAX_COLUMNS = 7
_MAX_STEPS = 10
# The least order, and that of one matrix which is as much work as the batch must be.
_LEAST_ORDERS = {"fast": (12288, 12288), "slow": (1024, 4096)}
_PASS_WARPS, _STEP_THREADS = 4, 1024
_PROGRESS_BYTES = 40


class Refinement(NamedTuple):
    """The argument of every kernel in residual.cu and steps.cu."""

    a: Views  # the system's matrix is the sum of what counts of these two
    mirror: Views
    b: Views
    out: Views
    info: Annotated[Pointer, "int*"]
    demoted_info: Annotated[Pointer, "const int*"]
    probe: Annotated[Pointer, "double*"]  # its right-hand side
    x: Annotated[Pointer, "double*"]
    residual: Annotated[Pointer, "double*"]
    rounded: Annotated[Pointer, "float*"]
    progress: Annotated[Pointer, "Progress*"]
    status: Annotated[Pointer, "Status*"]
    goes_on: Annotated[Pointer, "int*"]  # the next step's condition
    falls_back: Annotated[Pointer, "int*"]
    step: int = 0


def pays(device: DeviceInfo, system: System) -> bool:
    """Whether the factorisation outweighs the steps, each of which reads the matrix twice."""
    x, _, a, b, _ = system
    if a.dtype != torch.float64 or b is None or x.shape[-1] > _MAX_COLUMNS or x.shape[:-2] != a.shape[:-2]:
        return False
    order, alone = _LEAST_ORDERS["fast" if device.capability in FAST_FP64 else "slow"]
    return a.shape[-1] >= order and math.prod(a.shape) * a.shape[-1] >= alone**3


def build(device: DeviceInfo, system: System) -> Program | None:
    """For an evenly spaced batch, whose systems each have a matrix and a few vectors."""
    x, info, a, b, kind = system
    operands, fallback = Operands(x, a=a, b=b), direct(device, system)
    if (batch := operands.as_one(operands.batch)) is None or fallback is None or b is None:
        return None
    n, vectors = x.shape[-2], x.shape[-1] + 1
    zeroed, lasting, in_float32 = Workspace(is_zeroed=True), Workspace(), Workspace()
    factors = Factors.in_workspace(in_float32, system, torch.float32)
    demoted_info = Operand.in_workspace(in_float32, info.shape, torch.int32)
    rounded = Operand.in_workspace(in_float32, (*x.shape[:-2], vectors, n), torch.float32).mT
    matrices, entries = Views.of(a, batch.strides["a"]), batch.size * vectors * n
    conditions = zeroed.take(torch.int32, _MAX_STEPS + 1)
    problem = Refinement(
        a=matrices.only(LOWER) if kind == "positive definite" else matrices,
        mirror=matrices.transposed().only(STRICTLY_UPPER if kind == "positive definite" else NOTHING),
        b=Views.of(b, batch.strides["b"]),
        out=Views.of(x, batch.strides["out"]),
        info=info.data,
        demoted_info=demoted_info.data,
        probe=in_float32.take(torch.float64, batch.size * n),
        x=lasting.take(torch.float64, entries),
        residual=in_float32.take(torch.float64, entries),
        rounded=rounded.data,
        progress=zeroed.take(torch.uint8, batch.size * vectors * _PROGRESS_BYTES),
        status=zeroed.take(torch.int32, batch.size),
        goes_on=conditions,
        falls_back=zeroed.take(torch.int32, 1),
    )
    kernels = _Kernels(device, batch.size, n, vectors)
    factoring, solving = factors.factor(device, a, demoted_info), factors.solve(device, rounded, rounded)
    assert factoring
    assert solving
    steps = [Program(factoring, kernels.over_vectors("start_refining", problem))]
    if kind == "transposed":
        problem = problem._replace(a=matrices.transposed())
    for step in range(1, _MAX_STEPS + 1):
        each = Program(solving, *kernels.of_a_step(problem._replace(step=step, goes_on=conditions + step)))
        steps.append(each.only_if(conditions + (step - 1)))
    refining, delivering = Program(*steps, workspaces=[in_float32]), kernels.over_vectors("deliver_refined", problem)
    return Program(refining, fallback.only_if(problem.falls_back), delivering, workspaces=[zeroed, lasting])


class _Kernels(NamedTuple):
    device: DeviceInfo
    batch: int
    n: int
    vectors: int

    def of_a_step(self, problem: Refinement) -> list[Launch]:
        correcting, judging = (self.over_vectors(entry, problem) for entry in ("add_correction", "judge_residual"))
        return [correcting, self._residual(problem), judging]

    def _residual(self, problem: Refinement) -> Launch:
        kernel, threads = self._kernel("residual", "residual", WARPS=_PASS_WARPS), _PASS_WARPS * WARP
        return Launch(kernel, self.batch * divide_up(self.n, WARP), threads, threads * (WARP + 1) * 8).given(problem)

    def over_vectors(self, entry: str, problem: Refinement) -> Launch:
        kernel = self._kernel("steps", entry, THREADS=_STEP_THREADS, MAX_STEPS=_MAX_STEPS)
        return Launch(kernel, self.batch, _STEP_THREADS, _STEP_THREADS // WARP * 4).given(problem)

    def _kernel(self, file: str, entry: str, **defines: int) -> Kernel:
        defines |= {"VECTORS": self.vectors, "PROGRESS_BYTES": _PROGRESS_BYTES}
        return kernel_of(f"_ops/gesv/{file}.cu", entry, Refinement, torch.float64, self.device, **defines)

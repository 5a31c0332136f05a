"""The program that updates a batch of factors, eight columns of V at a time."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported, kernel_of
from trilith._kernels.views import Views
from trilith._rounding import divide_up, next_power_of_2, round_up
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_MOST_COLUMNS = 8


class CholeskyUpdate(NamedTuple):
    """The argument of strips.cu. Swapped strides give an upper factor."""

    l: Views  # noqa: E741
    v: Views
    out: Views
    info: Annotated[Pointer, "int*"]
    work_index: Annotated[Pointer, "int*"]
    letters: Annotated[Pointer, "Letter<Real>*"]
    batch: int


def build(
    device: DeviceInfo, out: Operand, info: Operand, L: Operand, V: Operand, downdate: bool, upper: bool
) -> Program | None:
    """For evenly spaced matrices, and contiguous info. `out` is `L` itself, or apart from it."""
    check_supported("an update of a Cholesky factor", L.dtype, device)
    operands = Operands(out, l=L, v=V, info=info.viewed(lambda x: x[..., None, None]))
    batch, size = operands.as_one(operands.batch), L.dtype.itemsize
    if batch is None or (batch.size > 1 and batch.strides["info"] != 1):
        return None
    given, result = (Views.of(x.mT if upper else x, batch.strides[name]) for name, x in (("l", L), ("out", out)))
    strips = divide_up(given.rows, WARP)

    def from_column(first: int) -> Program:
        v, zeroed = V.viewed(lambda x: x[..., first : first + _MOST_COLUMNS]), Workspace(is_zeroed=True)
        rank = next_power_of_2(v.shape[-1])
        work_index = zeroed.take(torch.int32, strips > 1)
        letters = zeroed.take(L.dtype, batch.size * (strips - 1) * 2 * (rank + 2) * WARP)
        shared_bytes = WARP * (round_up((rank + 2) * size, ALIGNMENT) + 2 * (WARP + 1) * size)
        defines = {"RANK": rank, "DOWNDATE": int(downdate), "SHARED_BYTES": shared_bytes}
        kernel = kernel_of("_ops/chud/strips.cu", "cholesky_update", CholeskyUpdate, L.dtype, device, **defines)
        matrices = result if first else given, Views.of(v, batch.strides["v"]), result
        problem = CholeskyUpdate(*matrices, info.data, work_index, letters, batch.size)
        return Program(Launch(kernel, batch.size * strips, WARP, shared_bytes).given(problem), workspaces=[zeroed])

    # A failure stays on the diagonal, so the last pass finds the first of all.
    return Program(*map(from_column, range(0, max(1, V.shape[-1]), _MOST_COLUMNS)))


def restage(out: Tensor, info: Tensor, L: Tensor, V: Tensor, downdate: bool, upper: bool) -> None:
    """In place in `out`, or if that is uneven too, in a copy."""
    v = V.expand(*out.shape[:-2], -1, -1).contiguous()
    if not launch(build, out=out.copy_(L), info=info, L=out, V=v, downdate=downdate, upper=upper):
        even, even_info = out.clone(memory_format=torch.contiguous_format), info.new_empty(info.shape)
        launch(build, out=even, info=even_info, L=even, V=v, downdate=downdate, upper=upper)
        out.copy_(even)
        info.copy_(even_info)

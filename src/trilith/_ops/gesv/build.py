"""Which way solves a batch of systems: one launch, refinement, or a factorisation and its solves."""

from functools import partial
from typing import Annotated, NamedTuple

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported, kernel_of
from trilith._kernels.lines import Lines
from trilith._kernels.views import NOTHING, Views
from trilith._ops.gesv import refinement
from trilith._ops.gesv.system import Kind, System, direct
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand, Operands
from trilith._tensor.layouts import distinct_members


class SmallSystems(NamedTuple):
    """The argument of in_warp.cu."""

    a: Views
    b: Views  # its rows are the vectors, as are those of x. If none of it counts, it is the identity
    x: Views
    info: Annotated[Pointer, "int*"]
    info_stride: int
    is_transposed: int
    batch: int
    groups: int  # of vectors, for each system


def build(device: DeviceInfo, X: Operand, info: Operand, A: Operand, B: Operand | None, kind: Kind) -> Program | None:
    """For new results. It declines what `expand` has repeated, which is better factored once."""
    check_supported("a solve", A.dtype, device)
    system = System(X, info, A, B, kind)
    if A.shape[-1] <= WARP and kind != "positive definite":
        return _in_warp(device, system)
    if A.viewed(distinct_members).shape != A.shape:
        return None
    return (refinement.pays(device, system) and refinement.build(device, system)) or direct(device, system)


def _in_warp(device: DeviceInfo, system: System) -> Program | None:
    x, info, a, b, kind = system
    operands = Operands(x, a=a, b=b, info=info.viewed(lambda each: each[..., None, None]))
    if (batch := operands.as_one(operands.batch)) is None:
        return None
    vectors, lines = x.shape[-1], Lines.of(a.shape[-1], a.dtype)
    groups, solutions = divide_up(vectors, lines.length), Views.of(x, batch.strides["out"]).transposed()
    sides = solutions.only(NOTHING) if b is None else Views.of(b, batch.strides["b"]).transposed()
    kernel = partial(kernel_of, "_ops/gesv/in_warp.cu", "gesv_in_warp", SmallSystems, a.dtype, device)
    launch = lines.launch(kernel, batch.size * groups, (2 + lines.length) * lines.length, ints=lines.width)
    flags = batch.strides["info"], int(kind == "transposed")
    matrices = Views.of(a, batch.strides["a"])
    systems = SmallSystems(matrices, sides, solutions, info.data, *flags, batch.size, groups)
    return Program(launch.given(systems))

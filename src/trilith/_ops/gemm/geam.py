"""The programs that go over a matrix entry by entry: scaled sums, and the whole matrix that a triangle stands for."""

from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.program import Program
from trilith._jit.triton_kernel import triton_launch
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand, Operands, size_along


def build_geam(
    device: DeviceInfo,
    out: Operand,
    a: Operand,
    b: Operand | None = None,
    alpha: Operand | None = None,
    beta: Operand | None = None,
    only_wipes: bool = False,
) -> Program:
    """`out = alpha * a + beta * b`, also in place. With `only_wipes`, an alpha that is not zero counts as 1."""
    from trilith._ops.gemm.kernels.epilogue import Epilogue
    from trilith._ops.gemm.kernels.geam import SIDE, geam_kernel

    operands = Operands(out, a=a, b=b, alpha=alpha, beta=beta)
    source, target, addend = matrices = operands.matrices("a"), operands.matrices("out"), operands.term("b")
    terms = Epilogue(alpha=operands.term("alpha"), beta=operands.term("beta"), addend=addend)
    sizes = (
        size_along(operands.rows.size, *(each.row_stride for each in matrices)),
        size_along(operands.columns.size, *(each.column_stride for each in matrices)),
    )
    goes_down = target.row_stride == 1  # tiles follow each other as the result lies in memory
    arguments = source, target, terms, operands.batch_sizes(), *sizes, goes_down, only_wipes, uses_pdl(device)
    return Program(triton_launch(geam_kernel, _tiles(operands, SIDE.value), *arguments, None, warps=8))


def build_fill_out(
    device: DeviceInfo, out: Operand, a: Operand, structure: str, keeps_the_rest: bool = False
) -> Program:
    """For one of `Product`'s structures. A triangle may be that of a rectangle, or of one number."""
    from trilith._ops.gemm.kernels.geam import SIDE, fill_out_kernel

    operands = Operands(out, a=a)
    source, target = operands.matrices("a"), operands.matrices("out")
    sizes = size_along(operands.rows.size, target.row_stride), size_along(operands.columns.size, target.column_stride)
    arguments = source, target, operands.batch_sizes(), *sizes, *structure.split(), keeps_the_rest, uses_pdl(device)
    return Program(triton_launch(fill_out_kernel, _tiles(operands, SIDE.value), *arguments, warps=8))


def _tiles(operands: Operands, side: int) -> int:
    return operands.members * divide_up(operands.rows.size, side) * divide_up(operands.columns.size, side)

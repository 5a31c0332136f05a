"""Which operands Hopper's copy engine can read, and how."""

from trilith._gemm.kernels.matrices import Matrices
from trilith._runtime.triton_kernel import ALIGNMENT, TileMap

_MAX_SIZE = 1 << 28


def with_tile_map(operand: Matrices, shape: tuple[int, int], tile: tuple[int, int], in_pairs: bool = False) -> Matrices:
    """The operand, with a map if its lines are contiguous and aligned. `in_pairs` takes its two halves in turn."""
    data, row_stride, column_stride = operand.data, operand.row_stride, operand.column_stride
    (rows, columns), (tile_rows, step) = shape, tile

    def has_lines(along: int, across: int) -> bool:
        return along == 1 and 0 < across < _MAX_SIZE and across * data.dtype.itemsize % ALIGNMENT == 0

    if not data.is_aligned or operand.offsets is not None or min(shape) == 0 or max(shape) >= _MAX_SIZE:
        return operand
    if has_lines(column_stride, row_stride):
        if in_pairs:
            strides = row_stride, rows // 2 * row_stride, 1
            return operand._replace(by_pairs=TileMap(data, (rows // 2, 2, columns), strides, (tile_rows // 2, 2, step)))
        return operand._replace(by_rows=TileMap(data, shape, (row_stride, 1), tile))
    if has_lines(row_stride, column_stride) and data.dtype.itemsize > 1 and not in_pairs:
        return operand._replace(by_columns=TileMap(data, (columns, rows), (column_stride, 1), (step, tile_rows)))
    return operand

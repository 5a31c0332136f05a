"""How CUDA kernels see their operands: as the strided views of view.cuh, or through TMA's tensor maps."""

from typing import Annotated, NamedTuple

from trilith._jit.arguments import ALIGNMENT, Pointer, TensorMap
from trilith._tensor.folding import Matrices, Operand, Operands

FAR = 1 << 60
NOTHING = FAR, -FAR  # bands, for `Views.only`
LOWER, STRICTLY_LOWER = (-FAR, 0), (-FAR, -1)
UPPER, STRICTLY_UPPER = (0, FAR), (1, FAR)

_MAX_SIZE = 1 << 28

Shape = tuple[int, int]


class Views(NamedTuple):
    """Matrices at equal distances in memory."""

    data: Annotated[Pointer, "Real*"]
    batch_stride: int
    row_stride: int
    column_stride: int
    rows: int
    columns: int
    lowest: int = -FAR  # of column - row, among the entries that count
    highest: int = FAR

    @classmethod
    def of(cls, matrices: Operand, batch_stride: int) -> "Views":
        """An operand whose batch has been folded."""
        return cls(matrices.data, batch_stride, matrices.stride(-2), matrices.stride(-1), *matrices.shape[-2:])

    @classmethod
    def of_flat(cls, matrices: Operand) -> "Views":
        """Along an operand's first axis."""
        return cls.of(matrices, matrices.strides[0])

    @classmethod
    def if_evenly_spaced(cls, matrices: Operand) -> "Views | None":
        """A whole batch, if it folds into one axis."""
        operands = Operands(matrices)
        batch = operands.as_one(operands.batch)
        return batch and cls.of(matrices, batch.strides["out"])

    def only(self, band: tuple[int, int]) -> "Views":
        """The same, with other entries that count."""
        return self._replace(lowest=band[0], highest=band[1])

    def transposed(self) -> "Views":
        """The transposes, with the band as it was."""
        turned = self._replace(rows=self.columns, columns=self.rows)
        return turned._replace(row_stride=self.column_stride, column_stride=self.row_stride)

    def with_columns_reversed(self) -> "Views":
        """The same matrices, with their columns from last to first."""
        return self._replace(
            data=self.data + (self.columns - 1) * self.column_stride, column_stride=-self.column_stride
        )

    def reversed(self) -> "Views":
        """Square matrices with rows and columns reversed, which makes an upper triangle a lower one."""
        return self.with_columns_reversed().transposed().with_columns_reversed().transposed()


class Squares(NamedTuple):
    """Whole square matrices, with no negative stride. It is short since NVRTC treats a long argument differently."""

    data: Annotated[Pointer, "Real*"]
    batch_stride: int
    row_stride: int
    column_stride: int


def has_mappable_rows(operand: Matrices, shape: Shape) -> bool:
    """Whether its rows are contiguous and aligned."""
    if not operand.data.is_aligned or operand.offsets is not None or operand.column_stride != 1:
        return False
    row_bytes: int = operand.row_stride * operand.data.dtype.itemsize
    return row_bytes % ALIGNMENT == 0 and all(0 < size < _MAX_SIZE for size in (*shape, operand.row_stride))


def interleaved_map(operand: Matrices, shape: Shape, tile: Shape, interleave: int) -> TensorMap:
    """The rows are cut into so many equal parts, which a tile takes from in turn."""
    (rows, columns), (tile_rows, step), row_stride = shape, tile, operand.row_stride
    strides = row_stride, rows // interleave * row_stride if interleave > 1 else row_stride, 1
    return TensorMap(
        operand.data, (rows // interleave, interleave, columns), strides, (tile_rows // interleave, interleave, step)
    )


def with_tensor_map(operand: Matrices, shape: Shape, tile: Shape, in_pairs: bool = False) -> Matrices:
    """The operand, with a map if it can have one. `in_pairs` takes its two halves in turn."""
    if has_mappable_rows(operand, shape):
        if in_pairs:
            return operand._replace(by_pairs=interleaved_map(operand, shape, tile, 2))
        return operand._replace(by_rows=TensorMap(operand.data, shape, (operand.row_stride, 1), tile))
    transposed = operand._replace(row_stride=operand.column_stride, column_stride=operand.row_stride)
    if has_mappable_rows(transposed, shape) and operand.data.dtype.itemsize > 1 and not in_pairs:
        return operand._replace(by_columns=TensorMap(operand.data, shape[::-1], (operand.column_stride, 1), tile[::-1]))
    return operand

"""What the kernels over rows share: a program's tile, and float32 values on their way in and out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.matrices import Matrices, Place, Span, addresses, load, span
from trilith._gemm.kernels.stream import prefetch
from trilith.nn import _definition

LEAST_SCALE = tl.constexpr(_definition.LEAST_SCALE)
_SECTOR = tl.constexpr(16)
"""So many 32-bit elements fill what L2 fetches at once."""


class Tiling(NamedTuple):
    """A batch of matrices, cut into a tile for each program."""

    batch: Any
    rows: Any
    columns: Any
    down: Any
    across: Any
    """How many tiles a member has in each direction."""
    height: Any
    width: Any
    """Of a tile."""
    vector: Any
    """How many neighbours a thread holds. If accesses differed in that, values would pass through shared memory."""
    starts_early: Any


@triton.jit
def place_of(index: tl.tensor, tiling: Tiling) -> Place:
    """The tile with this index, counting along rows and then through the batch."""
    row_tile, member = index // tiling.across, 0
    if len(tiling.batch) > 0:
        row_tile, member = row_tile % tiling.down, row_tile // tiling.down
    rows = span(row_tile.to(tiling.rows.dtype) * tiling.height, tiling.height, tiling.rows)
    first_column = (index % tiling.across).to(tiling.columns.dtype) * tiling.width
    return Place(member, tiling.batch, rows, vector_span(first_column, tiling.width, tiling.columns, tiling.vector))


@triton.jit
def vector_span(first: tl.tensor, count: tl.constexpr, size: tl.tensor, vector: tl.constexpr) -> Span:
    """As `span`, with at most `vector` neighbours to a thread."""
    indices = first + tl.max_contiguous(tl.arange(0, count), vector)
    return Span(indices, indices < size)


@triton.jit
def with_columns(place: Place, columns: Span) -> Place:
    """The same rows."""
    return Place(place.member, place.batch, place.rows, columns)


@triton.jit
def prefetch_shared(term: Matrices, place: Place, tiling: Tiling) -> None:
    """While earlier work still runs, ask L2 for a term that the rows share: a weight, which it has long since lost."""
    if tiling.starts_early and term.data is not None and term.row_stride is None and term.data.dtype.is_ptr():
        at, inside = addresses(term, place)
        if term.column_stride is not None:
            inside &= (place.columns.indices & (_SECTOR - 1) == 0)[None, :]
        prefetch(at, inside)


@triton.jit
def read(matrices: Matrices, place: Place) -> tl.tensor:
    """As `load`, in float32."""
    return load(matrices, place).to(tl.float32)


@triton.jit
def plus(values: tl.tensor, term: Matrices, place: Place) -> tl.tensor:
    """Add a term, unless it is absent."""
    if term.data is not None:
        values += read(term, place)
    return values


@triton.jit
def rounded_like(values: tl.tensor, matrices: Matrices) -> tl.tensor:
    """What would be read back, had the values been stored there."""
    return values.to(matrices.data.dtype.element_ty).to(tl.float32)


@triton.jit
def scale_at(scale: Matrices, place: Place) -> tl.tensor:
    """1 if it is absent."""
    value = tl.full((), 1, tl.float32)
    if scale.data is not None:
        value = read(scale, place)
    return value


@triton.jit
def unscaling(scale: tl.tensor) -> tl.tensor:
    """What a result is multiplied by. It is rounded correctly, so that FP8 values are the definition's."""
    return tl.div_rn(1.0, tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale))

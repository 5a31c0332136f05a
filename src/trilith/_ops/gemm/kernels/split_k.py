"""A split depth: its parts go to memory as plain matrices, and a second kernel adds them up."""

import triton
import triton.language as tl

from trilith._kernels.matrices import Place, Span, addresses, in_triangle, span
from trilith._kernels.pdl import is_skipped, pdl_wait
from trilith._ops.gemm.kernels.epilogue import column_span, finish
from trilith._tensor.folding import Matrices

REDUCED_ROWS = tl.constexpr(8)
REDUCED_COLUMNS = tl.constexpr(128)


@triton.jit
def store_part(
    total: tl.tensor,
    sums: Matrices,
    part: tl.tensor,
    height: tl.tensor,
    place: Place,
    first_column: tl.tensor,
    triangle: tl.constexpr,
) -> None:
    """Parts are counted through the batch, and have `height` rows. Columns keep the order that a tile has."""
    at, inside = _addresses(sums, part, height, place.rows, first_column, total.shape[1])
    if triangle is not None:  # a shifted tile's mirror image has columns that are not its own
        inside &= place.columns.inside[None, :]
        inside &= in_triangle(place.rows.indices[:, None], place.columns.indices[None, :], triangle)
    tl.store(at, total, inside)


@triton.jit
def split_k_reduce_kernel(
    problem: tl.tuple,
    sums: Matrices,
    parts: tl.tensor,
    launches_dependents: tl.constexpr,
    uses_pdl: tl.constexpr,
    condition: tl.tensor,
) -> None:
    """Add up the parts of a few rows, always in the same order."""
    if condition is not None and is_skipped(condition, uses_pdl):
        return
    index = tl.program_id(0)
    across, down = tl.cdiv(problem.columns, REDUCED_COLUMNS), tl.cdiv(problem.rows, REDUCED_ROWS)
    member, first_column = index // across // down, index % across * REDUCED_COLUMNS
    rows = span(index // across % down * REDUCED_ROWS, REDUCED_ROWS, problem.rows)
    columns = column_span(first_column, REDUCED_COLUMNS, problem.columns, problem.epilogue.is_gated)
    at, inside = _addresses(sums, member * parts, problem.rows, rows, first_column, REDUCED_COLUMNS)
    if problem.out_triangle is not None:
        inside &= in_triangle(rows.indices[:, None], columns.indices[None, :], problem.out_triangle)

    pdl_wait(uses_pdl, launches_dependents)
    total = tl.load(at, inside)
    for part in tl.range(1, parts, num_stages=4):
        total += tl.load(at + part * problem.rows * sums.row_stride, inside)
    place = Place(member, problem.batch, rows, columns)
    finish(total, problem.out, problem.epilogue, place, first_column, problem.columns, problem.out_triangle)


@triton.jit
def _addresses(
    sums: Matrices, part: tl.tensor, height: tl.tensor, rows: Span, first_column: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    part_rows = Span(part * height + rows.indices, rows.inside)
    return addresses(sums, Place(0, (), part_rows, span(first_column, width, sums.row_stride)))

"""The product kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._kernels.matrices import Place, Span, addresses, in_triangle, span, transposed
from trilith._kernels.pdl import is_skipped, pdl_wait, prefetch
from trilith._ops.gemm.kernels.epilogue import column_span, finish
from trilith._ops.gemm.kernels.planes import are_equal
from trilith._ops.gemm.kernels.proof import method_for, sum_planes
from trilith._ops.gemm.kernels.ranges import Planes
from trilith._ops.gemm.kernels.split_k import store_part
from trilith._ops.gemm.kernels.sums import Tile, sum_directly, sum_in_triangle

_BAND_TILES = tl.constexpr(8)
_LINE_BITS = tl.constexpr(1024)
_PREFETCHED_LINES = tl.constexpr(1024)
_DIRECT_STEP = tl.constexpr(16)
_REDONE_ROWS = tl.constexpr(16)


class Problem(NamedTuple):
    """out = epilogue(a @ b^T), for a of rows x depth and b of columns x depth."""

    a: Any
    b: Any
    out: Any
    epilogue: Any
    batch: Any
    rows: Any
    columns: Any
    depth: Any
    a_triangle: Any
    """If named, `a` is zero outside it."""
    out_triangle: Any
    """If named, nothing outside it is computed or written."""


class Schedule(NamedTuple):
    """How the work is cut up. A task is one part of the depth of one tile."""

    tile_rows: Any
    tile_columns: Any
    step: Any
    short_step: Any
    """For planes: in the exact split, and where the terms may have one sign."""
    short_stages: Any
    exact_stages: Any
    compute_type: Any
    steps_are_whole: Any
    tasks: Any
    parts: Any
    partial_sums: Any
    """If the depth is split: where the parts go."""
    overlaps_tiles: Any
    """A program loads its next tile while it stores the last."""
    shifts_last_rows: Any
    """The last tile moves up to end at the last row, since TMA is slow beyond an edge."""
    launches_dependents: Any
    """The next kernel may start at once. Beside large tiles its blocks would be placed badly."""
    prefetches_b: Any


@triton.jit
def product_kernel(
    problem: Problem, schedule: Schedule, planes: Planes, uses_pdl: tl.constexpr, condition: tl.tensor
) -> None:
    """A program takes one task; or, with fewer programs than tasks, several in turn."""
    if condition is not None and is_skipped(condition, uses_pdl):
        return
    if schedule.prefetches_b:
        _prefetch_b(problem, schedule)
    pdl_wait(uses_pdl, schedule.launches_dependents)
    if planes.depth is not None:  # a loop would keep the addresses of all its branches in registers
        _run_task(tl.program_id(0), problem, schedule, planes)
    else:
        for task in tl.range(tl.program_id(0), schedule.tasks, tl.num_programs(0), flatten=schedule.overlaps_tiles):
            _run_task(task, problem, schedule, planes)


@triton.jit
def _run_task(task: tl.tensor, problem: Problem, schedule: Schedule, planes: Planes) -> None:
    tile = _tile_for(task, problem, schedule)
    method = () if planes.depth is None else method_for(planes, tile.place)
    if planes.differences.data is not None:
        _compute_or_mirror(problem, schedule, planes, method, tile, task)
    elif problem.out_triangle is None or _reaches(tile, schedule, problem.out_triangle):
        total = _sum(problem, schedule, planes, method, tile)
        if problem.a_triangle is not None and tl.max((total != total).to(tl.int32)) == 1:
            _redo_without_zeros(problem, schedule, tile, task, total.dtype)
        elif problem.out_triangle is not None and _crosses_diagonal(tile, schedule):
            _deliver(total, problem, schedule, tile.place, tile.first_column, task, problem.out_triangle)
        else:
            _deliver(total, problem, schedule, tile.place, tile.first_column, task, None)


@triton.jit
def _compute_or_mirror(
    problem: Problem, schedule: Schedule, planes: Planes, method: tl.tuple, tile: Tile, task: tl.tensor
) -> None:
    """The planes' products are not taken in a symmetric order, so a Gram matrix gets one triangle from the other."""
    is_gram = are_equal(planes, tile.place)
    if ~is_gram | _reaches(tile, schedule, "lower"):
        total = _sum(problem, schedule, planes, method, tile)
        if is_gram & _crosses_diagonal(tile, schedule):
            _deliver(total, problem, schedule, tile.place, tile.first_column, task, "lower")
        else:
            _deliver(total, problem, schedule, tile.place, tile.first_column, task, None)
        if is_gram:
            _deliver(total.T, problem, schedule, transposed(tile.place), tile.first_row, task, "above")


@triton.jit
def _redo_without_zeros(problem: Problem, schedule: Schedule, tile: Tile, task: tl.tensor, dtype: tl.constexpr) -> None:
    """A NaN may come of the zeros outside a's triangle, which are no terms. A few rows at a time save registers."""
    for first_row in range(tile.first_row, tile.first_row + schedule.tile_rows, _REDONE_ROWS):
        place = Place(tile.place.member, problem.batch, span(first_row, _REDONE_ROWS, problem.rows), tile.place.columns)
        strip = Tile(place, first_row, tile.first_column, tile.first_depth, tile.end_depth)
        total = sum_in_triangle(problem.a, problem.b, strip, problem.depth, problem.a_triangle, dtype)
        _deliver(total, problem, schedule, place, tile.first_column, task, problem.out_triangle)


@triton.jit
def _prefetch_b(problem: Problem, schedule: Schedule) -> None:
    """A thin product waits for its weights. They can be on their way to L2 even before earlier work is done."""
    tile = _tile_for(tl.program_id(0), problem, schedule)
    line_entries: tl.constexpr = _LINE_BITS // problem.b.data.dtype.element_ty.primitive_bitwidth
    depths = tile.first_depth + tl.arange(0, _PREFETCHED_LINES // schedule.tile_columns) * line_entries
    lines = Span(depths, depths < tl.minimum(tile.end_depth, problem.depth))
    at, inside = addresses(problem.b, Place(tile.place.member, problem.batch, tile.place.columns, lines))
    prefetch(at, inside)


@triton.jit
def _sum(problem: Problem, schedule: Schedule, planes: Planes, method: tl.tuple, tile: Tile) -> tl.tensor:
    if planes.depth is not None:
        total, is_proven = sum_planes(planes, method, tile, schedule)
        if ~is_proven:
            total = sum_directly(problem.a, problem.b, tile, problem.depth, _DIRECT_STEP, schedule.compute_type).to(
                tl.float32
            )
    else:
        if schedule.steps_are_whole:
            total = sum_directly(problem.a, problem.b, tile, None, schedule.step, schedule.compute_type)
        else:
            total = sum_directly(problem.a, problem.b, tile, problem.depth, schedule.step, schedule.compute_type)
        if problem.a.data.dtype.element_ty == tl.float32:
            total = total.to(tl.float32)
    return total


@triton.jit
def _deliver(
    total: tl.tensor,
    problem: Problem,
    schedule: Schedule,
    place: Place,
    first_column: tl.tensor,
    task: tl.tensor,
    triangle: tl.constexpr,
) -> None:
    """To the result, or with split-K, to the reduction."""
    if schedule.partial_sums.data is None:
        finish(total, problem.out, problem.epilogue, place, first_column, problem.columns, triangle)
    else:
        part = place.member * schedule.parts + task % schedule.parts
        store_part(total, schedule.partial_sums, part, problem.rows, place, first_column, triangle)


@triton.jit
def _tile_for(task: tl.tensor, problem: Problem, schedule: Schedule) -> Tile:
    """Tiles go down a band of rows before they move right, so that those running together share operands in L2."""
    down, across = tl.cdiv(problem.rows, schedule.tile_rows), tl.cdiv(problem.columns, schedule.tile_columns)
    index, part = task // schedule.parts, task % schedule.parts
    member, index = index // (down * across), index % (down * across)
    band, in_band = index // (_BAND_TILES * across) * _BAND_TILES, index % (_BAND_TILES * across)
    height = tl.minimum(down - band, _BAND_TILES)
    row, column = band + in_band % height, in_band // height
    if problem.a_triangle == "lower":
        row = down - 1 - row  # the longest sums first

    first_owned_row, first_column = row * schedule.tile_rows, column * schedule.tile_columns
    first_row = first_owned_row
    if schedule.shifts_last_rows:
        first_row = tl.maximum(0, tl.minimum(first_row, problem.rows - schedule.tile_rows))
    rows = span(first_row, schedule.tile_rows, problem.rows)
    if schedule.shifts_last_rows:
        rows = Span(rows.indices, rows.inside & (rows.indices >= first_owned_row))
    columns = column_span(first_column, schedule.tile_columns, problem.columns, problem.epilogue.is_gated)
    first_depth, end_depth = _depth_range(first_row, part, problem, schedule)
    place = Place(member, problem.batch, rows, columns)
    return Tile(place, first_row, first_column, first_depth, end_depth)


@triton.jit
def _depth_range(first_row: tl.tensor, part: tl.tensor, problem: Problem, schedule: Schedule) -> tl.tuple:
    """In whole steps."""
    first, end = 0, tl.cdiv(problem.depth, schedule.step)
    if problem.a_triangle == "lower":
        end = tl.minimum(end, tl.cdiv(first_row + schedule.tile_rows, schedule.step))
    elif problem.a_triangle == "upper":
        first = first_row // schedule.step
    if schedule.partial_sums.data is not None:
        share = tl.cdiv(end - first, schedule.parts)
        first += part * share
        end = tl.minimum(end, first + share)
    return first * schedule.step, end * schedule.step


@triton.jit
def _reaches(tile: Tile, schedule: Schedule, triangle: tl.constexpr) -> tl.tensor:
    return _crosses_diagonal(tile, schedule) | in_triangle(tile.first_row, tile.first_column, triangle)


@triton.jit
def _crosses_diagonal(tile: Tile, schedule: Schedule) -> tl.tensor:
    offset = tile.first_column - tile.first_row
    return (offset > -schedule.tile_columns) & (offset < schedule.tile_rows)

"""The expert's products: a few rows times a large weight.

Nothing writes the weights while the network runs. So a program takes its share of them while earlier kernels still
work, and only the few rows are left to fetch once those end. The weights are the tensor core's tall operand.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._kernels.matrices import Span, span
from trilith._kernels.pdl import pdl_launch_dependents, pdl_wait, prefetch, prefetch_after
from trilith._ops.gemm.kernels.epilogue import activated
from trilith._ops.gemm.kernels.sums import add_product
from trilith.nn._kernel_steps import pairs_of

_LINE_BITS = tl.constexpr(1024)


class Thin(NamedTuple):
    """x_scale * weight_scale * x @ weight^T. Like the results, they are contiguous."""

    x: Any
    weight: Any
    weight_maps: Any
    """For TMA, if there is one: of two dimensions, and of three."""
    x_scale: Any
    weight_scale: Any
    rows: Any
    columns: Any
    depth: Any


class Cut(NamedTuple):
    """A program takes a tile and one part of the depth, in steps. All but the rows divide their sizes."""

    rows: Any
    columns: Any
    step: Any
    parts: Any
    piece: Any
    """So much of the depth is fetched into L2 at a time. With less than a cache line, it all comes at once."""
    early_steps: Any
    """One or two steps' weights are loaded while earlier work runs."""
    is_held: Any
    """The first step's weights wait in registers, and not in shared memory."""
    compute_type: Any


class _Tile(NamedTuple):
    rows: Any
    first_column: Any
    part: Any
    x_at: Any
    lines: Any
    """Where the tile's rows of the weight start."""
    weights: Any
    """Those of the first one or two steps."""
    scales: Any


@triton.jit
def partial_sums_kernel(problem: Thin, cut: Cut, sums: tl.tensor, uses_pdl: tl.constexpr) -> None:
    """Store each part's sums, for the norm that follows to add up."""
    tile = _start(problem, cut, uses_pdl)
    part = sums + tile.part * problem.rows * problem.columns
    _store(part + tile.first_column, problem.columns, tile.rows, _product(tile, problem, cut))


@triton.jit
def gated_kernel(problem: Thin, cut: Cut, out: tl.tensor, out_scale: tl.tensor, uses_pdl: tl.constexpr) -> None:
    """Store gelu(gate) * up / out_scale, for a weight whose rows are gates and ups in turn."""
    factor = 1.0 if out_scale is None else 1 / tl.load(out_scale)
    tile = _start(problem, cut, uses_pdl)
    gates, ups = pairs_of(_product(tile, problem, cut))
    _store(out + tile.first_column // 2, problem.columns // 2, tile.rows, activated(gates, "gelu_tanh") * ups * factor)


@triton.jit
def rotating_kernel(
    problem: Thin,
    cut: Cut,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    head_size: tl.constexpr,
    uses_pdl: tl.constexpr,
) -> None:
    """Store q and k, rotated, and v, for a weight of [q | k | v] with one key head. A tile lies within a head."""
    tile = _start(problem, cut, uses_pdl)
    channel, query_width = tile.first_column % head_size, problem.columns - 2 * head_size
    cos_sin = tl.load(_addresses(table + channel, head_size, tile.rows, cut.columns), tile.rows.inside[:, None])
    values = _product(tile, problem, cut)

    if tile.first_column < query_width:
        _store(q + tile.first_column, query_width, tile.rows, _rotated(values, cos_sin))
    elif tile.first_column == query_width + channel:
        _store(k + channel, head_size, tile.rows, _rotated(values, cos_sin))
    else:
        _store(v + channel, head_size, tile.rows, values)


@triton.jit
def _start(problem: Thin, cut: Cut, uses_pdl: tl.constexpr) -> _Tile:
    """All that can be done before earlier work ends; then wait for that."""
    pdl_launch_dependents(uses_pdl)
    index, across = tl.program_id(0), problem.columns // cut.columns
    part, first_column = index % cut.parts, index // cut.parts % across * cut.columns
    rows = span(index // cut.parts // across * cut.rows, cut.rows, problem.rows)
    columns = first_column + tl.arange(0, cut.columns)
    part_depth: tl.constexpr = problem.depth // cut.parts
    lines = problem.weight + columns[:, None] * problem.depth

    scales = 1.0 if problem.weight_scale is None else tl.load(problem.weight_scale + columns)[:, None]
    if problem.x_scale is not None:
        scales *= tl.load(problem.x_scale)
    first = part * part_depth
    _prefetch_weights(lines + first, part_depth, cut)
    weights = [_load_weights(problem, cut, lines, first_column, first, cut.is_held)]
    if cut.early_steps > 1:
        weights = [weights[0], _load_weights(problem, cut, lines, first_column, first + cut.step, False)]
    x_at = _addresses(problem.x + first, problem.depth, rows, cut.step)
    pdl_wait(uses_pdl, False)
    return _Tile(rows, first_column, part, x_at, lines, weights, scales)


@triton.jit
def _load_weights(
    problem: Thin, cut: Cut, lines: tl.tensor, first_column: tl.tensor, first: tl.tensor, is_held: tl.constexpr
) -> tl.tensor:
    """Triton leaves a tile from TMA in shared memory for wgmma, but takes one that is reshaped into registers."""
    if problem.weight_maps is None:
        weights = tl.load(lines + first + tl.arange(0, cut.step)[None, :])
    elif is_held:
        weights = problem.weight_maps[1].load([first_column, 0, first]).reshape(cut.columns, cut.step)
    else:
        weights = problem.weight_maps[0].load([first_column, first])
    return weights


@triton.jit
def _prefetch_weights(lines: tl.tensor, depth: tl.constexpr, cut: Cut) -> None:
    """All at once, they fill memory's queues, and the running kernel's loads wait behind them."""
    line: tl.constexpr = _LINE_BITS // lines.dtype.element_ty.primitive_bitwidth
    if cut.piece >= line:
        at = lines + tl.arange(0, cut.piece // line)[None, :] * line
        fetched = tl.zeros(at.shape, tl.int32)
        for first in range(0, depth, cut.piece):
            fetched = prefetch_after(at + first, fetched)
    elif cut.step >= line:
        for first in tl.static_range(cut.step, depth, cut.step):
            at = lines + first + tl.arange(0, cut.step // line)[None, :] * line
            prefetch(at, tl.full(at.shape, True, tl.int1))


@triton.jit
def _product(tile: _Tile, problem: Thin, cut: Cut) -> tl.tensor:
    inside = tile.rows.inside[:, None]
    x = tl.load(tile.x_at, inside)
    if cut.early_steps > 1:
        next_x = tl.load(tile.x_at + cut.step, inside)
    sums = tl.dot(tile.weights[0], x.T)
    if cut.early_steps > 1:
        sums = add_product(sums, tile.weights[1], next_x.T, cut.compute_type)
    part_depth: tl.constexpr = problem.depth // cut.parts
    for first in range(cut.early_steps * cut.step, part_depth, cut.step):
        x = tl.load(tile.x_at + first, inside)
        weights = _load_weights(problem, cut, tile.lines, tile.first_column, tile.part * part_depth + first, True)
        sums = add_product(sums, weights, x.T, cut.compute_type)
    return (sums * tile.scales).T


@triton.jit
def _rotated(values: tl.tensor, cos_sin: tl.tensor) -> tl.tensor:
    a, b = pairs_of(values)
    cos, sin = pairs_of(cos_sin)
    return tl.interleave(a * cos - b * sin, b * cos + a * sin)


@triton.jit
def _addresses(first: tl.tensor, row_stride: tl.constexpr, rows: Span, width: tl.constexpr) -> tl.tensor:
    return first + rows.indices[:, None] * row_stride + tl.arange(0, width)[None, :]


@triton.jit
def _store(first: tl.tensor, row_stride: tl.constexpr, rows: Span, values: tl.tensor) -> None:
    at = _addresses(first, row_stride, rows, values.shape[1])
    tl.store(at, values.to(first.dtype.element_ty), rows.inside[:, None])

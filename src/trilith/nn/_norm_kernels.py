"""The kernels that normalise rows, after adding them to a residual if there is one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.matrices import Place, addresses, store
from trilith._gemm.kernels.stream import await_earlier_work, invite_later_work
from trilith.nn._kernel_steps import (
    Tiling,
    loaded,
    located,
    place_of,
    rounded_like,
    unscaling,
    vector_span,
    with_columns,
)


class Norm(NamedTuple):
    """out = (normalised(residual + gate * x) * weight * (1 + scale) + shift) / out_scale. Each is `Matrices`."""

    x: Any
    """The first of `parts`, which are `part_stride` apart and are added in order."""
    residual: Any
    gate: Any
    weight: Any
    scale: Any
    shift: Any
    style_gate: Any
    out_scale: Any
    eps: Any
    out: Any
    updated: Any
    """Takes the new residual."""
    next_gate: Any
    """Takes a copy of `style_gate`."""
    parts: Any
    part_stride: Any
    is_centred: Any


@triton.jit
def norm_kernel(norm: Norm, tiling: Tiling) -> None:
    """A tile has whole rows, which stay in registers."""
    invite_later_work(tiling.starts_early and tiling.is_small)  # a product can then fetch its weights for longer
    place = place_of(tl.program_id(0), tiling)
    locations = _located(norm, place, tiling.starts_early)
    count = tiling.columns.to(tl.float32)
    await_earlier_work(tiling.starts_early, True)
    inputs = loaded(locations, tiling.starts_early)
    values = _rows_of(norm, place, inputs)
    if norm.is_centred:
        values = _centred(values, _mean(values, count), place)
    _finish(norm, place, inputs, values, tl.sum(values * values, 1, keep_dims=True) * (1 / count))


@triton.jit
def wide_norm_kernel(norm: Norm, tiling: Tiling) -> None:
    """For a row that registers cannot hold. It is read once for each sum, and once more to be written."""
    row = place_of(tl.program_id(0), tiling)
    count = tiling.columns.to(tl.float32)
    await_earlier_work(tiling.starts_early, True)
    mean = tl.zeros((1, 1), tl.float32)
    if norm.is_centred:
        sums = tl.zeros((1, tiling.width), tl.float32)
        for first in range(0, tiling.columns, tiling.width):
            place, inputs = _piece(norm, row, first, tiling)
            sums += _rows_of(norm, place, inputs)
        mean = _mean(sums, count)
    squares = tl.zeros((1, tiling.width), tl.float32)
    for first in range(0, tiling.columns, tiling.width):
        place, inputs = _piece(norm, row, first, tiling)
        values = _centred(_rows_of(norm, place, inputs), mean, place)
        squares += values * values
    mean_square = _mean(squares, count)
    for first in range(0, tiling.columns, tiling.width):
        place, inputs = _piece(norm, row, first, tiling)
        _finish(norm, place, inputs, _rows_of(norm, place, inputs) - mean, mean_square)


@triton.jit
def _piece(norm: Norm, row: Place, first: tl.tensor, tiling: Tiling) -> tl.tuple:
    place = with_columns(row, vector_span(first, tiling.width, tiling.columns, tiling.vector))
    return place, loaded(_located(norm, place, False), False)


@triton.jit
def _located(norm: Norm, place: Place, prefetches: tl.constexpr) -> tl.tuple:
    """The parts of x; residual and gate; and then the six that `_finish` needs."""
    parts = located((norm.x,), place, prefetches)
    at, inside = parts[0]
    for _ in tl.static_range(1, norm.parts):
        at += norm.part_stride
        parts += ((at, inside),)
    terms = located((norm.weight, norm.scale, norm.shift, norm.style_gate, norm.out_scale, norm.eps), place, prefetches)
    return parts + located((norm.residual, norm.gate), place, prefetches) + terms


@triton.jit
def _rows_of(norm: Norm, place: Place, inputs: tl.tuple) -> tl.tensor:
    """What is to be normalised, with zeros beyond the last column."""
    values, residual, gate = inputs[0], inputs[norm.parts], inputs[norm.parts + 1]
    for part in tl.static_range(1, norm.parts):
        values += inputs[part]
    if norm.gate.data is not None:
        values *= gate
        if norm.gate.column_stride is None:  # an infinite one would spoil the zeros
            values = tl.where(place.columns.inside[None, :], values, 0)
    if norm.residual.data is not None:
        values += residual
    return values


@triton.jit
def _mean(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A true division, so that a constant row is its own mean."""
    return tl.div_rn(tl.sum(values, 1, keep_dims=True), count)


@triton.jit
def _centred(values: tl.tensor, mean: tl.tensor, place: Place) -> tl.tensor:
    return tl.where(place.columns.inside[None, :], values - mean, 0)


@triton.jit
def _finish(norm: Norm, place: Place, inputs: tl.tuple, values: tl.tensor, mean_square: tl.tensor) -> None:
    weight, scale, shift, style_gate, out_scale, eps = inputs[norm.parts + 2 :]
    if norm.updated.data is not None:
        store(norm.updated, place, values, None)
        if norm.scale.data is not None:
            values = rounded_like(values, norm.updated)
    values *= tl.rsqrt(mean_square + eps)
    if norm.weight.data is not None:
        values *= weight
    values = values * (1 + scale) + shift
    if norm.out_scale.data is not None:
        values *= unscaling(out_scale)
    store(norm.out, place, values, None)
    if norm.next_gate.data is not None:
        at, inside = addresses(norm.next_gate, place)
        writers = place.rows.indices == 0 if norm.next_gate.row_stride is None else place.rows.inside
        everywhere = tl.broadcast(at, writers[:, None])[0]
        tl.store(everywhere, style_gate.to(at.dtype.element_ty), inside & writers[:, None])

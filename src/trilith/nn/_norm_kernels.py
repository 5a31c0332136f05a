"""The kernels that normalise rows, after adding them to a residual if there is one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.epilogue import times
from trilith._gemm.kernels.matrices import Place, addresses, load, store
from trilith._gemm.kernels.stream import await_earlier_work
from trilith.nn._kernel_steps import (
    Tiling,
    place_of,
    prefetch_shared,
    read,
    rounded_like,
    scale_at,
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


class _Terms(NamedTuple):
    """All that is read besides the rows themselves."""

    gain: Any
    shift: Any
    style_gate: Any
    out_scale: Any


@triton.jit
def norm_kernel(norm: Norm, tiling: Tiling) -> None:
    """A tile has whole rows, which stay in registers. Everything is read before the first sum."""
    place = place_of(tl.program_id(0), tiling)
    prefetch_shared(norm.gate, place, tiling)
    prefetch_shared(norm.weight, place, tiling)
    prefetch_shared(norm.scale, place, tiling)
    prefetch_shared(norm.shift, place, tiling)
    prefetch_shared(norm.style_gate, place, tiling)
    prefetch_shared(norm.out_scale, place, tiling)
    count = tiling.columns.to(tl.float32)
    per_column = 1 / count
    await_earlier_work(tiling.starts_early, True)
    values, terms = _rows_at(norm, place), _terms_at(norm, place)
    if norm.is_centred:
        values = _centred(values, _mean(values, count), place)
    mean_square = tl.sum(values * values, 1, keep_dims=True) * per_column
    _finish(norm, place, values, mean_square, terms)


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
            sums += _rows_at(norm, _piece(row, first, tiling))
        mean = _mean(sums, count)
    squares = tl.zeros((1, tiling.width), tl.float32)
    for first in range(0, tiling.columns, tiling.width):
        place = _piece(row, first, tiling)
        values = _centred(_rows_at(norm, place), mean, place)
        squares += values * values
    mean_square = _mean(squares, count)
    for first in range(0, tiling.columns, tiling.width):
        place = _piece(row, first, tiling)
        _finish(norm, place, _rows_at(norm, place) - mean, mean_square, _terms_at(norm, place))


@triton.jit
def _piece(row: Place, first: tl.tensor, tiling: Tiling) -> Place:
    return with_columns(row, vector_span(first, tiling.width, tiling.columns, tiling.vector))


@triton.jit
def _rows_at(norm: Norm, place: Place) -> tl.tensor:
    """What is to be normalised, with zeros beyond the last column."""
    at, inside = addresses(norm.x, place)
    values = tl.load(at, inside, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, norm.parts):
        at += norm.part_stride
        values += tl.load(at, inside, other=0.0).to(tl.float32)
    if norm.residual.data is not None:
        values = read(norm.residual, place) + times(values, norm.gate, place)
        if norm.gate.data is not None and norm.gate.column_stride is None:  # an infinite one would spoil the zeros
            values = tl.where(inside, values, 0)
    return values


@triton.jit
def _terms_at(norm: Norm, place: Place) -> _Terms:
    gain = times(tl.full((), 1, tl.float32), norm.weight, place)
    if norm.scale.data is not None:
        gain *= 1 + read(norm.scale, place)
    style_gate = tl.zeros((), tl.float32)
    if norm.style_gate.data is not None:
        style_gate = load(norm.style_gate, place)
    shift = tl.zeros((), tl.float32)
    if norm.shift.data is not None:
        shift = read(norm.shift, place)
    return _Terms(gain, shift, style_gate, scale_at(norm.out_scale, place))


@triton.jit
def _mean(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A true division, so that a constant row is its own mean."""
    return tl.div_rn(tl.sum(values, 1, keep_dims=True), count)


@triton.jit
def _centred(values: tl.tensor, mean: tl.tensor, place: Place) -> tl.tensor:
    return tl.where(place.columns.inside[None, :], values - mean, 0)


@triton.jit
def _finish(norm: Norm, place: Place, values: tl.tensor, mean_square: tl.tensor, terms: _Terms) -> None:
    if norm.updated.data is not None:
        store(norm.updated, place, values, None)
        if norm.scale.data is not None:
            values = rounded_like(values, norm.updated)
    values = values * tl.rsqrt(mean_square + read(norm.eps, place)) * terms.gain
    if norm.shift.data is not None:
        values += terms.shift
    if norm.out_scale.data is not None:
        values *= unscaling(terms.out_scale)
    store(norm.out, place, values, None)
    if norm.next_gate.data is not None:
        at, inside = addresses(norm.next_gate, place)
        if norm.next_gate.row_stride is None:  # the first tile writes it for all
            inside &= tl.min(place.rows.indices) == 0
        tl.store(at, terms.style_gate, inside)

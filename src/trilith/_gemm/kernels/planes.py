"""FP32 operands as FP16 planes: each row is scaled by a power of two, then split into high + low.

A row's scale follows its largest entry, so entries some 2^20 below that begin to lose bits. That is harmless
unless the other operand is large just there. Such a pair, and any with Inf or NaN, is sent the exact way.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.matrices import Place, Span, addresses, load, span, start_of, tile_place
from trilith._gemm.kernels.stream import await_earlier_work

SIDE = tl.constexpr(64)
"""Of the tiles that these kernels work on. Planes are padded with zeros to a multiple of it."""

_VERDICT_STEP = tl.constexpr(2048)
_ROW_GROUPS = tl.constexpr(8)
_IMBALANCE_BITS = tl.constexpr(8)
_NOT_FINITE = tl.constexpr(255)


class Packing(NamedTuple):
    """One operand of `rows` x depth on its way into planes. A peak is the largest biased exponent in a line."""

    source: Any
    planes: Any
    """Each row holds its high plane, then its low one."""
    row_peaks: Any
    depth_peaks: Any
    common_peaks: Any
    """Also along the depth: what many of a tile's rows reach, so that a few outliers do not count."""
    rows: Any
    batch: Any
    """With 1 where the operand is broadcast, so that it is packed once."""
    tiles: Any


class Planes(NamedTuple):
    """Both operands of a product; all None if they are not packed."""

    a: Any = None
    b: Any = None
    verdicts: Any = None
    """For each member of the product's batch: whether it must go the exact way."""
    depth: Any = None
    padded_depth: Any = None
    has_low: Any = None


@triton.jit
def measure_kernel(planes: Planes, starts_early: tl.constexpr) -> None:
    """Raise the peaks, which start at zero."""
    await_earlier_work(starts_early, True)
    tile = tl.program_id(0)
    if tile < planes.a.tiles:
        _measure(planes.a, tile, planes.depth)
    else:
        _measure(planes.b, tile - planes.a.tiles, planes.depth)


@triton.jit
def pack_kernel(planes: Planes, batch: tl.tuple, starts_early: tl.constexpr) -> None:
    """Write the verdicts and the planes. It goes backwards, to start with what is still in the cache."""
    await_earlier_work(starts_early, True)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    if tile < planes.a.tiles:
        _pack(planes.a, tile, planes)
    elif tile < planes.a.tiles + planes.b.tiles:
        _pack(planes.b, tile - planes.a.tiles, planes)
    else:
        _judge(planes, tile - planes.a.tiles - planes.b.tiles, batch)


@triton.jit
def unscaled(total: tl.tensor, planes: Planes, place: Place) -> tl.tensor:
    """A product of planes, as the product of the operands. One factor could leave the range, so there are two."""
    transposed = Place(place.member, place.batch, place.columns, place.rows)
    rows, columns = -_scale_exponent(planes.a, place), -_scale_exponent(planes.b, transposed).T
    row_half, column_half = rows >> 1, columns >> 1
    total *= _power_of_two(row_half) * _power_of_two(column_half)
    return total * (_power_of_two(rows - row_half) * _power_of_two(columns - column_half))


@triton.jit
def _measure(packing: Packing, tile: tl.tensor, depth: tl.tensor) -> None:
    place = tile_place(tile, packing.batch, packing.rows, depth, SIDE)
    exponents = (load(packing.source, place).to(tl.int32, bitcast=True) >> 23) & 0xFF
    _raise_peaks(packing.row_peaks, place, place.rows, tl.max(exponents, 1))
    group_peaks = tl.max(exponents.reshape(SIDE // _ROW_GROUPS, _ROW_GROUPS, SIDE), 0)
    _raise_peaks(packing.depth_peaks, place, place.columns, tl.max(group_peaks, 0))
    _raise_peaks(packing.common_peaks, place, place.columns, tl.min(group_peaks, 0))


@triton.jit
def _raise_peaks(peaks: tl.tuple, place: Place, lines: Span, values: tl.tensor) -> None:
    tl.atomic_max(start_of(peaks, place.member, place.batch) + lines.indices, values, lines.inside, sem="relaxed")


@triton.jit
def _pack(packing: Packing, tile: tl.tensor, planes: Planes) -> None:
    place = tile_place(tile, packing.batch, packing.rows, planes.depth, SIDE)
    scaled = load(packing.source, place) * _power_of_two(_scale_exponent(packing, place))
    high = scaled.to(tl.float16)
    at, _ = addresses(packing.planes, place)
    tl.store(at, high, place.rows.inside[:, None])
    if planes.has_low:
        tl.store(at + planes.padded_depth, (scaled - high.to(tl.float32)).to(tl.float16), place.rows.inside[:, None])


@triton.jit
def _judge(planes: Planes, member: tl.tensor, batch: tl.tuple) -> None:
    a, b = planes.a, planes.b
    is_unfit = _is_unfit(start_of(a.depth_peaks, member, batch), start_of(b.depth_peaks, member, batch), planes.depth)
    is_unfit |= _is_unfit(
        start_of(a.common_peaks, member, batch), start_of(b.common_peaks, member, batch), planes.depth
    )
    tl.store(planes.verdicts + member, is_unfit.to(tl.int32))


@triton.jit
def _is_unfit(a_peaks: tl.tensor, b_peaks: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Planes will do if the largest term of the product is about as large as the operands' peaks suggest."""
    a_top = tl.zeros((_VERDICT_STEP,), tl.int32)
    b_top, term_top = a_top, a_top
    for first in range(0, depth, _VERDICT_STEP):
        part = span(first, _VERDICT_STEP, depth)
        a_peak = tl.load(a_peaks + part.indices, part.inside, other=0)
        b_peak = tl.load(b_peaks + part.indices, part.inside, other=0)
        a_top, b_top = tl.maximum(a_top, a_peak), tl.maximum(b_top, b_peak)
        term_top = tl.maximum(term_top, a_peak + b_peak)
    a_largest, b_largest = tl.max(a_top), tl.max(b_top)
    is_lopsided = tl.max(term_top) < a_largest + b_largest - _IMBALANCE_BITS
    return is_lopsided | (tl.maximum(a_largest, b_largest) == _NOT_FINITE)


@triton.jit
def _scale_exponent(packing: Packing, place: Place) -> tl.tensor:
    """Takes each row's largest entry to between 2^14 and 2^15, as far as one FP32 factor can."""
    return tl.minimum(14 + 127 - load(packing.row_peaks, place), 126)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)

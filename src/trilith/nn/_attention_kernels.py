"""Attention with a running softmax, so that no logits go to memory.

The query heads that share a key head are further rows of one problem. Where that leaves too few programs the keys are
split into parts, whose results a second kernel weighs against each other.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.matrices import Span, span
from trilith._gemm.kernels.stream import await_earlier_work, invite_later_work, prefetch

_LOG2_E = tl.constexpr(1.4426950408889634)
_LINE_CHANNELS = tl.constexpr(64)
_LOWEST = tl.constexpr(-3.0e38)  # finite, so that a row without keys gets no NaN from -inf + inf


class Heads(NamedTuple):
    """An array of (members, tokens, heads, channels). Strides are in elements."""

    data: Any
    member_stride: Any
    token_stride: Any
    head_stride: Any
    channel_stride: Any


class Attention(NamedTuple):
    """out = softmax(scale q k^T) v / out_scale, over a member's first `valid` keys."""

    q: Any
    k: Any
    v: Any
    out: Any
    valid: Any
    valid_stride: Any
    scale: Any
    out_scale: Any
    queries: Any
    keys: Any
    key_heads: Any
    group: Any
    """How many query heads share a key head."""
    channels: Any


class Tiling(NamedTuple):
    """A program takes some rows, and one part of the keys."""

    rows: Any
    step: Any
    """So many keys at a time."""
    width: Any
    extra_width: Any
    """A head is read in two pieces, since each must be a power of two: 72 channels as 64 and 16. It may be 0."""
    part_keys: Any
    is_one_step: Any


class Parts(NamedTuple):
    """Where each part's own result goes. Parts count as further members."""

    count: Any
    results: Any
    log_totals: Any
    """The base-2 logarithms of their softmax denominators, as heads of one channel."""


class _Softmax(NamedTuple):
    largest: Any
    total: Any
    sums: Any


@triton.jit
def attention_kernel(problem: Attention, tiling: Tiling, parts: Parts, starts_early: tl.constexpr) -> None:
    """Attend from a tile of rows to a part of the keys."""
    index, row_count = tl.program_id(0), problem.queries * problem.group
    tiles = tl.cdiv(row_count, tiling.rows)
    rows, index = span(index % tiles * tiling.rows, tiling.rows, row_count), index // tiles
    part, index = index % parts.count, index // parts.count
    key_head, member = index % problem.key_heads, index // problem.key_heads
    tokens, heads = rows.indices // problem.group, key_head * problem.group + rows.indices % problem.group

    q_starts = _starts(problem.q, member, tokens, heads)
    if starts_early and tiling.is_one_step:
        invite_later_work(starts_early)
        keys = span(part * tiling.part_keys, tiling.step, problem.keys)
        _prefetch(problem.k, _starts(problem.k, member, keys.indices, key_head), keys.inside, problem, tiling)
        _prefetch(problem.v, _starts(problem.v, member, keys.indices, key_head), keys.inside, problem, tiling)
    await_earlier_work(starts_early, not tiling.is_one_step)
    out_scale = 1.0 if problem.out_scale is None else tl.load(problem.out_scale)
    q = _load(problem.q, q_starts, rows.inside, problem, tiling)
    softmax = _attend(q, member, key_head, part * tiling.part_keys, problem, tiling)

    inverse_total = tl.where(softmax.total == 0, 0.0, 1 / softmax.total)
    if parts.results.data is None:
        starts = _starts(problem.out, member, tokens, heads)
        _store(problem.out, starts, rows.inside, softmax.sums, inverse_total / out_scale, problem, tiling)
    else:
        member = member * parts.count + part
        starts = _starts(parts.results, member, tokens, heads)
        _store(parts.results, starts, rows.inside, softmax.sums, inverse_total, problem, tiling)
        log_total = softmax.largest + tl.log2(tl.where(softmax.total == 0, 1.0, softmax.total))
        tl.store(_starts(parts.log_totals, member, tokens, heads), log_total, rows.inside)


@triton.jit
def join_kernel(
    problem: Attention, parts: Parts, most_parts: tl.constexpr, width: tl.constexpr, starts_early: tl.constexpr
) -> None:
    """Weigh the parts' results for one head of one token."""
    index, head_count = tl.program_id(0), problem.key_heads * problem.group
    head, index = index % head_count, index // head_count
    token, member = index % problem.queries, index // problem.queries
    each, channels = span(0, most_parts, parts.count), span(0, width, problem.channels)
    members = (member * parts.count + each.indices)[:, None]
    results_at = _starts(parts.results, members, token, head) + channels.indices[None, :]
    log_totals_at = _starts(parts.log_totals, members, token, head)

    invite_later_work(starts_early)
    await_earlier_work(starts_early, False)
    out_scale = 1.0 if problem.out_scale is None else tl.load(problem.out_scale)
    results = tl.load(results_at, each.inside[:, None] & channels.inside[None, :], other=0.0)
    log_totals = tl.load(log_totals_at, each.inside[:, None], other=_LOWEST)
    weights = tl.exp2(log_totals - tl.max(log_totals))
    joined = tl.sum(results * weights, 0) * (1 / (out_scale * tl.sum(weights)))
    out_at = _starts(problem.out, member, token, head) + channels.indices.to(tl.int64) * problem.out.channel_stride
    tl.store(out_at, joined.to(problem.out.data.dtype.element_ty), channels.inside)


@triton.jit
def _attend(
    q: tl.tuple, member: tl.tensor, key_head: tl.tensor, first: tl.tensor, problem: Attention, tiling: Tiling
) -> _Softmax:
    end = tl.minimum(first + tiling.part_keys, problem.keys)
    valid_end = end
    if problem.valid is not None:
        valid = tl.load(problem.valid + member * problem.valid_stride)
        valid_end = tl.minimum(tl.maximum(valid, 0), end).to(end.dtype)

    sums = [tl.zeros(piece.shape, tl.float32) for piece in q]
    softmax = _Softmax(tl.full((tiling.rows,), _LOWEST, tl.float32), tl.zeros((tiling.rows,), tl.float32), sums)
    if tiling.is_one_step:
        # These loads need not wait for the valid length, but may then bring NaN from beyond it.
        k, v = _load_step(member, key_head, span(first, tiling.step, end), problem, tiling)
        keys = span(first, tiling.step, valid_end)
        if problem.valid is not None:
            v = [tl.where(keys.inside[:, None], piece, tl.zeros_like(piece)) for piece in v]
        softmax = _with_step(softmax, q, k, v, keys, problem.scale)
    else:
        for start in range(first, valid_end, tiling.step):
            keys = span(start, tiling.step, valid_end)
            k, v = _load_step(member, key_head, keys, problem, tiling)
            softmax = _with_step(softmax, q, k, v, keys, problem.scale)
    return softmax


@triton.jit
def _with_step(softmax: _Softmax, q: tl.tuple, k: tl.tuple, v: tl.tuple, keys: Span, scale: tl.tensor) -> _Softmax:
    logits = _product(q[0], k[0].T, None)
    if len(q) > 1:
        logits = _product(q[1], k[1].T, logits)
    logits = tl.where(keys.inside[None, :], logits * (scale * _LOG2_E).to(tl.float32), -float("inf"))

    largest = tl.maximum(softmax.largest, tl.max(logits, 1))
    weights, fading = tl.exp2(logits - largest[:, None]), tl.exp2(softmax.largest - largest)
    total = softmax.total * fading + tl.sum(weights, 1)
    weights = weights.to(v[0].dtype)
    sums = [_product(weights, v[0], softmax.sums[0] * fading[:, None])]
    if len(q) > 1:
        sums = [sums[0], _product(weights, v[1], softmax.sums[1] * fading[:, None])]
    return _Softmax(largest, total, sums)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def _load_step(member: tl.tensor, key_head: tl.tensor, keys: Span, problem: Attention, tiling: Tiling) -> tl.tuple:
    k = _load(problem.k, _starts(problem.k, member, keys.indices, key_head), keys.inside, problem, tiling)
    v = _load(problem.v, _starts(problem.v, member, keys.indices, key_head), keys.inside, problem, tiling)
    return k, v


@triton.jit
def _starts(array: Heads, member: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The addresses of heads' first channels."""
    start = array.data + tl.cast(member, tl.int64) * array.member_stride + tl.cast(head, tl.int64) * array.head_stride
    return start + tl.cast(token, tl.int64) * array.token_stride


@triton.jit
def _pieces(problem: Attention, tiling: Tiling) -> tl.tuple:
    pieces = [span(0, tiling.width, problem.channels)]
    if tiling.extra_width > 0:
        pieces = [pieces[0], span(tiling.width, tiling.extra_width, problem.channels)]
    return pieces


@triton.jit
def _addresses(array: Heads, starts: tl.tensor, channels: Span) -> tl.tensor:
    return starts[:, None] + channels.indices.to(tl.int64)[None, :] * array.channel_stride


@triton.jit
def _load(array: Heads, starts: tl.tensor, inside: tl.tensor, problem: Attention, tiling: Tiling) -> tl.tuple:
    return [
        tl.load(_addresses(array, starts, channels), inside[:, None] & channels.inside[None, :], other=0.0)
        for channels in _pieces(problem, tiling)
    ]


@triton.jit
def _prefetch(array: Heads, starts: tl.tensor, inside: tl.tensor, problem: Attention, tiling: Tiling) -> None:
    """A cache of keys has often left L2 since it was last read."""
    firsts = tl.arange(0, max(1, tiling.width // _LINE_CHANNELS)) * _LINE_CHANNELS
    prefetch(_addresses(array, starts, Span(firsts, firsts < problem.channels)), inside[:, None])


@triton.jit
def _store(
    array: Heads,
    starts: tl.tensor,
    inside: tl.tensor,
    sums: tl.tuple,
    factors: tl.tensor,
    problem: Attention,
    tiling: Tiling,
) -> None:
    pieces = _pieces(problem, tiling)
    for piece in tl.static_range(len(pieces)):
        values, channels = (sums[piece] * factors[:, None]).to(array.data.dtype.element_ty), pieces[piece]
        tl.store(_addresses(array, starts, channels), values, inside[:, None] & channels.inside[None, :])

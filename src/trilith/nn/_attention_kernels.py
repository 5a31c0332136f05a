"""Attention with a running softmax, so that no logits go to memory.

The query heads that share a key head are further rows of one problem. Where that leaves too few programs the keys are
split into parts, whose results a second kernel weighs against each other.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from trilith._gemm.kernels.matrices import Span, span
from trilith._gemm.kernels.stream import await_earlier_work, invite_later_work, prefetch
from trilith.nn._kernel_steps import unscaling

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
    maps: Any = None
    """If the copy engine reads it: for each piece of a head, a map of (members, heads, tokens, channels)."""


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
    fresh_keys: Any
    """Recent kernels may write so many of the first keys and values, but neither the others nor `valid`."""


class Tiling(NamedTuple):
    """A program takes some rows, and one part of the keys."""

    rows: Any
    step: Any
    """So many keys at a time."""
    fresh_step: Any
    """If not 0, each part is one step, and the first is one of this size that has the `fresh_keys` alone."""
    width: Any
    extra_width: Any
    """A head is read in two pieces, since each must be a power of two: 72 channels as 64 and 16. It may be 0."""
    part_keys: Any


class Parts(NamedTuple):
    """Where each part's own result goes. Parts count as further members."""

    count: Any
    results: Any
    log_totals: Any
    """The base-2 logarithms of their softmax denominators, as heads of one channel."""


class _Task(NamedTuple):
    member: Any
    key_head: Any
    part: Any
    q_starts: Any
    has_query: Any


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

    task = _Task(member, key_head, part, _starts(problem.q, member, tokens, heads), rows.inside)
    if tiling.fresh_step == 0:
        softmax = _attend_in_steps(task, problem, tiling, parts.results.data is not None, starts_early)
    else:
        softmax = _attend_at_once(task, problem, tiling, starts_early)

    if parts.results.data is None:
        factors = _divided(_out_factor(member, problem), softmax.total)
        _store(
            problem.out,
            _starts(problem.out, member, tokens, heads),
            rows.inside,
            softmax.sums,
            factors,
            problem,
            tiling,
        )
    else:
        member = member * parts.count + part
        factors = tl.where(softmax.total == 0, 0.0, 1 / softmax.total)
        _store(
            parts.results,
            _starts(parts.results, member, tokens, heads),
            rows.inside,
            softmax.sums,
            factors,
            problem,
            tiling,
        )
        log_totals = softmax.largest + tl.log2(softmax.total)
        tl.store(_starts(parts.log_totals, member, tokens, heads), log_totals, rows.inside)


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
    if starts_early and problem.out_scale is not None:
        prefetch(problem.out_scale, tl.program_id(0) == 0)
    await_earlier_work(starts_early, False)
    factor = _out_factor(member, problem)
    results = tl.load(results_at, each.inside[:, None] & channels.inside[None, :], other=0.0)
    log_totals = tl.load(log_totals_at, each.inside[:, None], other=-float("inf"))
    weights = tl.exp2(log_totals - tl.maximum(tl.max(log_totals), _LOWEST))
    joined = tl.sum(results * weights, 0) * _divided(factor, tl.sum(weights))
    out_at = _starts(problem.out, member, token, head) + channels.indices.to(tl.int64) * problem.out.channel_stride
    tl.store(out_at, joined.to(problem.out.data.dtype.element_ty), channels.inside)


@triton.jit
def _attend_in_steps(
    task: _Task, problem: Attention, tiling: Tiling, is_split: tl.constexpr, starts_early: tl.constexpr
) -> _Softmax:
    first = task.part * tiling.part_keys
    if starts_early and is_split:
        invite_later_work(starts_early)
        _prefetch(problem.k, task, span(first, tiling.step, problem.keys), problem, tiling)
        _prefetch(problem.v, task, span(first, tiling.step, problem.keys), problem, tiling)
    if starts_early and problem.out_scale is not None:
        prefetch(problem.out_scale, tl.program_id(0) == 0)
    await_earlier_work(starts_early, not is_split)
    q = _load(problem.q, task.q_starts, task.has_query, problem, tiling)
    softmax, end = _without_keys(q), _valid_end(task.member, first + tiling.part_keys, problem)

    # It is the first step that is short, so that none reads beyond the valid keys, where NaN may be.
    steps = tl.cdiv(tl.maximum(end - first, 0), tiling.step)
    for start in range(end - steps * tiling.step, end, tiling.step):
        indices = start + tl.arange(0, tiling.step)
        keys = Span(indices, indices >= first)
        if problem.k.maps is None:
            k, v = _load_keys(task, keys, problem, tiling)
        else:
            k, v = _copy(problem.k, task, start, tiling), _copy(problem.v, task, start, tiling)
        softmax = _with_step(softmax, q, k, v, keys, problem.scale)
    return softmax


@triton.jit
def _attend_at_once(task: _Task, problem: Attention, tiling: Tiling, starts_early: tl.constexpr) -> _Softmax:
    """All parts but the first load their keys while earlier work still runs."""
    invite_later_work(starts_early)
    if task.part == 0:
        fresh = span(0, tiling.fresh_step, _valid_end(task.member, problem.fresh_keys, problem))
        await_earlier_work(starts_early, False)
        fresh_k, fresh_v = _load_keys(task, fresh, problem, tiling)
        softmax = _only_step(task, fresh_k, fresh_v, fresh, problem, tiling)
    else:
        first = problem.fresh_keys + (task.part - 1) * tiling.step
        keys = span(first, tiling.step, _valid_end(task.member, problem.keys, problem))
        k, v = _load_keys(task, keys, problem, tiling)
        await_earlier_work(starts_early, False)
        softmax = _only_step(task, k, v, keys, problem, tiling)
    return softmax


@triton.jit
def _only_step(task: _Task, k: tl.tuple, v: tl.tuple, keys: Span, problem: Attention, tiling: Tiling) -> _Softmax:
    q = _load(problem.q, task.q_starts, task.has_query, problem, tiling)
    return _with_step(_without_keys(q), q, k, v, keys, problem.scale)


@triton.jit
def _out_factor(member: tl.tensor, problem: Attention) -> tl.tensor:
    """It is 0 if the member has no valid key."""
    factor = 1.0 if problem.out_scale is None else unscaling(tl.load(problem.out_scale))
    return tl.where(_valid_end(member, problem.keys, problem) > 0, factor, 0.0)


@triton.jit
def _divided(factor: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Valid keys whose logits are all -Inf give NaN, as a plain softmax does."""
    return tl.where(factor == 0, 0.0, factor / total)


@triton.jit
def _valid_end(member: tl.tensor, end: tl.tensor, problem: Attention) -> tl.tensor:
    end = tl.minimum(end, problem.keys)
    if problem.valid is not None:
        valid = tl.load(problem.valid + member * problem.valid_stride)
        end = tl.minimum(tl.maximum(valid, 0), end).to(end.dtype)
    return end


@triton.jit
def _without_keys(q: tl.tuple) -> _Softmax:
    rows: tl.constexpr = q[0].shape[0]
    sums = [tl.zeros(piece.shape, tl.float32) for piece in q]
    return _Softmax(tl.full((rows,), _LOWEST, tl.float32), tl.zeros((rows,), tl.float32), sums)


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
def _load_keys(task: _Task, keys: Span, problem: Attention, tiling: Tiling) -> tl.tuple:
    k = _load(problem.k, _starts(problem.k, task.member, keys.indices, task.key_head), keys.inside, problem, tiling)
    v = _load(problem.v, _starts(problem.v, task.member, keys.indices, task.key_head), keys.inside, problem, tiling)
    return k, v


@triton.jit
def _copy(array: Heads, task: _Task, token: tl.tensor, tiling: Tiling) -> tl.tuple:
    pieces = [array.maps[0].load([task.member, task.key_head, token, 0]).reshape(tiling.step, tiling.width)]
    if tiling.extra_width > 0:
        extra = array.maps[1].load([task.member, task.key_head, token, tiling.width])
        pieces = [pieces[0], extra.reshape(tiling.step, tiling.extra_width)]
    return pieces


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
def _prefetch(array: Heads, task: _Task, keys: Span, problem: Attention, tiling: Tiling) -> None:
    """A cache of keys has often left L2 since it was last read."""
    firsts = tl.arange(0, max(1, tiling.width // _LINE_CHANNELS)) * _LINE_CHANNELS
    starts = _starts(array, task.member, keys.indices, task.key_head)
    prefetch(_addresses(array, starts, Span(firsts, True)), keys.inside[:, None] & (firsts < problem.channels)[None, :])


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

"""The launch of split_kv.cu."""

from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import PORTABLE_CLUSTER, Launch
from trilith._jit.program import Program
from trilith._kernels.block_group import largest_cluster
from trilith._kernels.launches import BLOCK, C_TYPES, WARP, kernel_of
from trilith._rounding import divide_up
from trilith._tensor.dtypes import HALF_TYPES
from trilith._tensor.folding import Operand

_SOURCE = "pi05/_network/decoding/split_kv.cu"
_RANKS = PORTABLE_CLUSTER  # also the warps of each, and the most slots
_HEAD_SIZE, _SLOT_KEYS = _RANKS * WARP, _RANKS * BLOCK
_MAX_ROWS = 8 * BLOCK  # more clusters would leave the next products no registers for their weights
_FRAGMENT_BYTES, _PART_BYTES = 512, 2176


class SplitKv(NamedTuple):
    """All arrays are rows of one head, and contiguous."""

    q: Annotated[Pointer, "const Head*"]
    keys: Annotated[Pointer, "const Head*"]
    values: Annotated[Pointer, "const Head*"]
    valid: Annotated[Pointer, "const Index*"]
    out: Annotated[Pointer, "OUT_ENTRY*"]
    out_scale: Annotated[Pointer | int, "const float*"]
    rows: int
    fresh_keys: int


def build(
    device: DeviceInfo,
    out: Operand,
    q: Operand,
    k: Operand,
    v: Operand,
    valid: Operand,
    out_scale: Operand | None,
    fresh_keys: int,
) -> Program | None:
    """As attention's, for one member and one key head, and the usual scale.

    `valid` is from 1 to the number of keys, and no recent kernel writes `out_scale`.
    """
    (_, tokens, heads, head_size), capacity = q.shape, k.shape[1]
    rows = tokens * heads
    slots = divide_up(capacity, _SLOT_KEYS)
    fits = head_size == _HEAD_SIZE and rows <= _MAX_ROWS and slots <= _RANKS and fresh_keys <= _SLOT_KEYS
    if not fits or q.dtype not in HALF_TYPES or largest_cluster(device) < _RANKS:
        return None

    shared_bytes = 2 * (_RANKS + slots) * _FRAGMENT_BYTES + _RANKS * _PART_BYTES + ALIGNMENT
    sizes = {"SLOTS": slots, "SHARED_BYTES": shared_bytes}
    types = {"ENTRY": C_TYPES[q.dtype], "OUT_ENTRY": C_TYPES[out.dtype]}
    kernel = kernel_of(_SOURCE, "split_kv", SplitKv, torch.float32, device, **sizes, **types)
    arrays = q.data, k.data, v.data, valid.data, out.data, out_scale.data if out_scale else 0
    launch = Launch(kernel, divide_up(rows, BLOCK) * _RANKS, _RANKS * WARP, shared_bytes, cluster=_RANKS)
    return Program(launch.given(SplitKv(*arrays, rows, fresh_keys)))

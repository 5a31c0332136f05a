"""How attention is cut into tiles. A pure function of sizes and the device."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from trilith._runtime.device import DeviceInfo

_SMALLEST_SIDE = 16
_WARPGROUP_ROWS = 64
_STEP = 64
_SMALL_HEAD_BYTES = 192  # such heads take steps twice as long
_MAX_PARTS = 32
_MAX_STAGES = 3


class AttentionPlan(NamedTuple):
    """The first five are as in the kernels' `Tiling`."""

    rows: int
    step: int
    width: int
    extra_width: int
    fresh_step: int
    parts: int
    warps: int
    stages: int


def plan_attention(
    problems: int, rows: int, keys: int, fresh_keys: int | None, channels: int, itemsize: int, device: DeviceInfo
) -> AttentionPlan:
    """`problems` counts key heads through the batch, each with so many `rows` of queries."""
    width = max(_SMALLEST_SIDE, 1 << channels.bit_length() - 1)
    extra_width = _side_for(channels - width) if channels > width else 0
    head_bytes = (width + extra_width) * itemsize
    lines = device.shared_memory // head_bytes
    tile_rows = min(_WARPGROUP_ROWS if itemsize == 2 else 32, _side_for(rows))
    step = min(2 * _STEP if head_bytes <= _SMALL_HEAD_BYTES and device.has_wgmma else _STEP, _side_for(keys))
    while step > _SMALLEST_SIDE and tile_rows + 4 * step > lines:
        step //= 2

    parts, fresh_step = _parts_for(keys, fresh_keys, step, device.sm_count // (problems * cdiv(rows, tile_rows)))
    while tile_rows > _SMALLEST_SIDE and problems * cdiv(rows, tile_rows // 2) * parts <= device.sm_count:
        tile_rows //= 2
    if problems * cdiv(rows, tile_rows) > device.sm_count and step > _STEP:
        lines //= 2  # for two programs on an SM
    stages = min(_MAX_STAGES, cdiv(keys, step * parts) + 1, max(1, (lines - tile_rows) // (2 * step)))
    return AttentionPlan(tile_rows, step, width, extra_width, fresh_step, parts, 4, stages)


def _parts_for(keys: int, fresh_keys: int | None, step: int, room: int) -> tuple[int, int]:
    """How many there are, and the fresh keys' step. `room` is the number of SMs for each tile of rows."""
    room = max(1, min(room, _MAX_PARTS))
    if fresh_keys and fresh_keys <= step and 1 < (parts := 1 + cdiv(keys - fresh_keys, step)) <= room:
        return parts, _side_for(fresh_keys)
    return cdiv(keys, step * cdiv(keys, step * room)), 0


def _side_for(size: int) -> int:
    return max(_SMALLEST_SIDE, int(next_power_of_2(size)))

"""How attention is cut into tiles. A pure function of sizes and the device."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from trilith._runtime.device import DeviceInfo

_SMALLEST_SIDE = 16
_WARPGROUP_ROWS = 64
_STEP = 64
_MAX_PARTS = 32
_MAX_STAGES = 3


class AttentionPlan(NamedTuple):
    """The first four are as in the kernels' `Tiling`."""

    rows: int
    step: int
    width: int
    extra_width: int
    parts: int
    warps: int
    stages: int
    join_warps: int = 4


def plan_attention(
    problems: int, rows: int, keys: int, channels: int, itemsize: int, device: DeviceInfo
) -> AttentionPlan:
    """`problems` counts key heads through the batch, each with so many `rows` of queries."""
    width = max(_SMALLEST_SIDE, 1 << channels.bit_length() - 1)
    extra_width = max(_SMALLEST_SIDE, next_power_of_2(channels - width)) if channels > width else 0
    lines = device.shared_memory // ((width + extra_width) * itemsize)
    tile_rows = min(_WARPGROUP_ROWS if itemsize == 2 else 32, max(_SMALLEST_SIDE, next_power_of_2(rows)))
    step = _STEP
    while step > _SMALLEST_SIDE and tile_rows + 4 * step > lines:
        step //= 2

    parts = 1
    if 2 * problems * cdiv(rows, tile_rows) <= device.sm_count:
        parts = max(1, min(cdiv(keys, step), device.sm_count // (problems * cdiv(rows, tile_rows)), _MAX_PARTS))
        parts = max(1, cdiv(keys, step * cdiv(max(keys, 1), step * parts)))
        while tile_rows > _SMALLEST_SIDE and problems * cdiv(rows, tile_rows // 2) * parts <= device.sm_count:
            tile_rows //= 2
    stages = min(_MAX_STAGES, max(1, (lines - tile_rows) // (2 * step)))
    return AttentionPlan(tile_rows, step, width, extra_width, parts, 4, stages)

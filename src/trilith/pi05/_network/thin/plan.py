"""How a thin product is cut into tiles. A pure function of sizes and the device."""

import math
from typing import NamedTuple

from trilith._jit.device import DeviceInfo
from trilith._ops.gemm.compute_types import FP8_PRECISE_DEPTH
from trilith._rounding import divide_up, next_power_of_2
from trilith.pi05._network.projection import precision_for

_SMALLEST_SIDE, _LARGEST_SIDE = 16, 64
_SHORTEST_STEP, _LONGEST_STEP_BYTES = 32, 1024
_MAX_PARTS = 8
_ENTRIES_IN_FLIGHT = 1 << 20  # about what memory delivers in the time of one load
_PART_MULTIPLE = 128  # of the depth, where that is split


class ThinPlan(NamedTuple):
    """All but the last are as in the kernels' `Cut`."""

    rows: int
    columns: int
    step: int
    parts: int
    piece: int
    early_steps: int
    is_held: bool
    warps: int


def plan_thin(
    rows: int, depth: int, columns: int, section: int, itemsize: int, may_split: bool, device: DeviceInfo
) -> ThinPlan | None:
    """No tile crosses a multiple of `section` columns. None if the sizes have no tiles that divide them."""
    tile_rows = min(_LARGEST_SIDE // itemsize, max(_SMALLEST_SIDE, next_power_of_2(rows)))
    tile_columns = math.gcd(section, _LARGEST_SIDE)
    if tile_columns < _SMALLEST_SIDE or depth % _SHORTEST_STEP:
        return None
    tiles, parts = divide_up(rows, tile_rows) * columns // tile_columns, 1
    most_parts = min(_MAX_PARTS, device.sm_count // tiles) if may_split else 1
    while 2 * parts <= most_parts and depth % (2 * parts * _PART_MULTIPLE) == 0:
        parts *= 2
    is_promoted = itemsize == 1 and precision_for(device) == "full"
    step = math.gcd(depth // parts, FP8_PRECISE_DEPTH if is_promoted else _LONGEST_STEP_BYTES // itemsize)
    while (tile_rows + tile_columns) * step * itemsize > device.shared_memory * 2 // 3:
        step //= 2
    plan = ThinPlan(tile_rows, tile_columns, step, parts, 0, 1, True, 8 if tile_rows == _LARGEST_SIDE else 4)
    return _with_early_loads(plan, rows, depth // parts, columns, itemsize, device) if device.has_wgmma else plan


def _with_early_loads(
    plan: ThinPlan, rows: int, depth: int, columns: int, itemsize: int, device: DeviceInfo
) -> ThinPlan:
    """With one low tile of rows, a whole layer's programs wait on the SMs together, long before their turn."""
    early_steps = min(2, depth // plan.step)
    if rows > _SMALLEST_SIDE:
        programs = divide_up(rows, plan.rows) * columns // plan.columns * plan.parts
        leaves_sms = itemsize == 2 and programs <= device.sm_count * 2 // 3
        return plan._replace(early_steps=early_steps) if leaves_sms else plan
    piece = math.gcd(depth, next_power_of_2(max(1, _ENTRIES_IN_FLIGHT // (columns * plan.parts))))
    # A layer's 16-bit weights do not all fit in registers, so only those wait there that would fill shared memory.
    return plan._replace(piece=piece, early_steps=early_steps, is_held=itemsize == 1 or early_steps > 1)

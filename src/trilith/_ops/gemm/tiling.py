"""The tiles that Triton's product kernel can have, and what each costs."""

import itertools

from trilith._jit.device import KIB, DeviceInfo
from trilith._ops.gemm.compute_types import Arithmetic
from trilith._ops.gemm.product import Sizes, Tile
from trilith._rounding import divide_up

TILE_SIDES = (16, 32, 64, 128, 256)
TILE_SHAPES = {"square": int.__eq__, "tall": int.__gt__, "wide": int.__lt__}
RESERVED_SHARED_BYTES = 2 * KIB  # Triton's barriers

# The cost model, in clocks of one SM, as measured on an H100.
_UNHIDDEN_SHARE = 0.33
_STEP_CLOCKS = 100
_TASK_CLOCKS = 3000
_STORE_CLOCKS = 0.125
_REDUCE_CLOCKS = 2000
_REDUCE_CLOCKS_PER_ENTRY = 1
_RESIDENT_WARPS = 12


def is_allowed(tile: Tile, arithmetic: Arithmetic) -> bool:
    """Whether a caller may ask for this tile."""
    rows, columns, step = tile
    return {rows, columns} <= {*TILE_SIDES} and rows * columns <= arithmetic.max_entries and step in arithmetic.steps


def tiles(sizes: Sizes, arithmetic: Arithmetic, choice: Tile | str | None) -> list[Tile]:
    """The candidates. `choice` is a tile, or one of `TILE_SHAPES`."""
    if isinstance(choice, tuple):
        return [choice] if is_allowed(choice, arithmetic) else []
    if choice is None and arithmetic.only_tile:
        return [arithmetic.only_tile]
    return [
        (rows, columns, _step(rows, columns, sizes.k, arithmetic))
        for rows, columns in itertools.product(TILE_SIDES, repeat=2)
        if rows * columns <= arithmetic.best_entries and (choice is None or TILE_SHAPES[choice](rows, columns))
    ]


def _step(rows: int, columns: int, depth: int, arithmetic: Arithmetic) -> int:
    """Longer for a smaller tile, so that enough bytes are on their way; but not much longer than the depth."""
    wanted = min(max(arithmetic.usual_step, arithmetic.step_entries // (rows + columns)), 2 * depth - 1)
    return max((step for step in arithmetic.steps if step <= wanted), default=arithmetic.steps[0])


def warps(tile: Tile, arithmetic: Arithmetic) -> int:
    """The warps of a thread block with this tile."""
    entries = tile[0] * tile[1]
    if entries == arithmetic.best_entries:
        return arithmetic.best_warps
    return 8 if entries >= 128 * 128 else 4


def stages(tile: Tile, parts: int, sizes: Sizes, arithmetic: Arithmetic, device: DeviceInfo) -> int:
    """A block alone on its SM needs a long pipeline; others leave room for a second. 0 if the tile is too large."""
    rows, columns, step = tile
    fit = fitting_stages(tile, arithmetic, device)
    if sizes.k <= 2 * step:
        wanted = 2
    elif sizes.tiles(rows, columns) * parts > device.sm_count:
        wanted = 4 if fit >= 8 else 3
    else:
        wanted = 6 if rows + columns >= 128 and sizes.k >= 8 * step * parts else 4
    return min(fit, wanted) if fit >= 2 else 0


def clocks(tile: Tile, parts: int, stages: int, sizes: Sizes, arithmetic: Arithmetic, device: DeviceInfo) -> float:
    """How long the SM with the most tasks takes."""
    rows, columns, step = tile
    multiplying = rows * columns * step / arithmetic.products_per_clock
    settling = rows * columns * step * arithmetic.settling_clocks
    if rows < 64:  # the older instruction is slower, but sums in full
        multiplying, settling = multiplying * arithmetic.short_tile_slowdown, 0
    loading = (rows + columns) * step / arithmetic.loads_per_clock
    step_clocks = max(multiplying, loading) + _UNHIDDEN_SHARE * min(multiplying, loading)
    steps, entries = divide_up(sizes.k, step * parts), rows * columns
    busy = steps * step_clocks + entries * _STORE_CLOCKS
    waiting = steps * (_STEP_CLOCKS + settling) + _TASK_CLOCKS

    # Blocks that share an SM fill each other's waits.
    tasks_per_sm = max(1, divide_up(sizes.tiles(rows, columns) * parts, device.sm_count))
    that_fit = device.shared_memory // (stages * _step_bytes(tile, arithmetic))
    resident = min(_RESIDENT_WARPS // warps(tile, arithmetic), that_fit)
    reduction = _REDUCE_CLOCKS + tasks_per_sm * entries * _REDUCE_CLOCKS_PER_ENTRY if parts > 1 else 0
    return tasks_per_sm * busy + divide_up(tasks_per_sm, max(1, resident)) * waiting + reduction


def fitting_stages(tile: Tile, arithmetic: Arithmetic, device: DeviceInfo) -> int:
    """As many stages as shared memory holds."""
    return (device.shared_memory - RESERVED_SHARED_BYTES) // _step_bytes(tile, arithmetic)


def _step_bytes(tile: Tile, arithmetic: Arithmetic) -> int:
    return (tile[0] + tile[1]) * tile[2] * arithmetic.entry_bytes

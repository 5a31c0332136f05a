"""How a product is cut into tiles. A pure function of sizes, a type and the device: nothing is timed."""

import functools
import itertools
from dataclasses import dataclass, field, replace

import torch

from trilith._gemm.arithmetic import Arithmetic, arithmetic_of
from trilith._gemm.ring import plan as ring
from trilith._gemm.sizes import Sizes, Tile
from trilith._runtime.device import KIB, DeviceInfo
from trilith._runtime.errors import ArgumentError
from trilith._runtime.operands import Precision
from trilith._runtime.rounding import divide_up

_TILE_SIDES = (16, 32, 64, 128, 256)
TILE_SHAPES = {"square": int.__eq__, "tall": int.__gt__, "wide": int.__lt__}
THIN_ROWS = 64
"""Up to here a product's time is that of reading its other operand."""

RESERVED_SHARED_BYTES = 2 * KIB  # Triton's barriers
_MIN_STEPS_IN_A_PART = 4
_MAX_PARTS = 128
_PLANES = {"full": 2, "fast": 1}

# The cost model, in clocks of one SM, as measured on an H100.
_UNHIDDEN_SHARE = 0.33
_STEP_CLOCKS = 100
_TASK_CLOCKS = 3000
_STORE_CLOCKS = 0.125
_GATHER_CLOCKS = 2000
_GATHER_CLOCKS_PER_ENTRY = 1
_RESIDENT_WARPS = 12

# Packing costs launches and three passes over the operands, which only a large and fat product earns back.
_MIN_PRODUCTS_TO_PACK = 1 << 30
_MIN_REUSE_TO_PACK = 192
_MIN_DEPTH_TO_PACK = 128


@dataclass(frozen=True)
class GemmPlan:
    """How a product is computed. `plan_gemm` makes one."""

    tile: Tile
    """The rows and columns that one thread block computes, and the depth that it takes at a step."""
    warps: int
    stages: int
    """How many steps' operands are on their way at once."""
    split_k: int
    """Into how many parts the depth is split. They are added in a fixed order."""
    dtype: torch.dtype
    precision: Precision
    _planes: int = field(repr=False)
    """How many FP16 planes FP32 operands are packed into; 0 if they are not."""
    _capability: tuple[int, int] = field(repr=False)

    @property
    def _is_for_ring(self) -> bool:
        """Triton's kernel has at most 8 warps."""
        return self.warps == ring.WARPS

    def _without_ring(self) -> "GemmPlan":
        """The nearest plan for Triton's kernel, whose sides are powers of two."""
        if not self._is_for_ring:
            return self
        rows, columns, step = self.tile
        return replace(self, tile=(1 << rows.bit_length() - 1, columns, step), warps=8, stages=min(self.stages, 4))

    def _numbers(self) -> tuple[int, ...]:
        """As an operator's argument."""
        return *self.tile, self.warps, self.stages, self.split_k, self._planes, *self._capability


def plan_from(numbers: tuple[int, ...], dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> GemmPlan:
    """The caller's plan, back from `GemmPlan._numbers`."""
    rows, columns, step, warps, stages, split_k, planes, major, minor = numbers
    if (major, minor) != device.capability:
        raise ArgumentError(f"plan is for sm_{major}{minor}, but {device.name} is {device.architecture}")
    plan = GemmPlan((rows, columns, step), warps, stages, split_k, dtype, precision, planes, device.capability)
    if not _can_run(plan, device):
        raise ArgumentError(f"plan is {plan}, but {device.name} cannot run that; use one from plan_gemm")
    return plan


def _can_run(plan: GemmPlan, device: DeviceInfo) -> bool:
    """A caller may have changed its fields."""
    allowed_planes = (0, _PLANES[plan.precision]) if plan.dtype == torch.float32 else (0,)
    if plan.split_k not in range(1, _MAX_PARTS + 1) or plan.stages < 2 or plan._planes not in allowed_planes:
        return False
    if plan._is_for_ring:
        return plan.tile in ring.tiles(plan.dtype, plan.precision, device) and plan.stages <= ring.stages(
            plan.tile, device
        )
    arithmetic = arithmetic_of(plan.dtype, plan.precision, plan._planes, device)
    return (
        plan.warps in (2, 4, 8)
        and _is_allowed(plan.tile, arithmetic)
        and plan.stages <= _fitting_stages(plan.tile, arithmetic, device)
    )


@functools.lru_cache(maxsize=4096)
def choose_plan(
    sizes: Sizes,
    dtype: torch.dtype,
    precision: Precision,
    device: DeviceInfo,
    choice: Tile | str | None = None,
    may_pack: bool = True,
    may_use_ring: bool = True,
) -> GemmPlan:
    """The candidate that the model finds quickest. `choice` is a tile, or one of `TILE_SHAPES`."""
    if may_use_ring and ring.is_worth_a_ring(sizes, dtype, device):
        tiles = [tile for tile in ring.tiles(dtype, precision, device) if choice in (None, tile)]
        if tiles:
            return _ring_plan(tiles, sizes, dtype, precision, device)
    planes = _planes_for(sizes, precision, device) if dtype == torch.float32 and may_pack else 0
    arithmetic = arithmetic_of(dtype, precision, planes, device)
    candidates = [
        GemmPlan(tile, _warps(tile, arithmetic), stages, parts, dtype, precision, planes, device.capability)
        for tile in _tiles(sizes, arithmetic, choice)
        for parts in _splits(tile, sizes, device)
        if (stages := _stages(tile, parts, sizes, arithmetic, device))
    ]
    if not candidates:
        raise ArgumentError(
            f"tile is {choice!r}, but that does not fit this {dtype} product on {device.architecture}; "
            f"try smaller sides from {_TILE_SIDES} and a depth from {arithmetic.steps}"
        )
    return min(candidates, key=lambda plan: _clocks(plan, sizes, arithmetic, device))


def _ring_plan(
    tiles: list[Tile], sizes: Sizes, dtype: torch.dtype, precision: Precision, device: DeviceInfo
) -> GemmPlan:
    candidates = ((tile, parts) for tile in tiles for parts in _splits(tile, sizes, device))
    tile, parts = min(candidates, key=lambda candidate: ring.clocks(candidate[0], candidate[1], sizes, device))
    return GemmPlan(tile, ring.WARPS, ring.stages(tile, device), parts, dtype, precision, 0, device.capability)


def _planes_for(sizes: Sizes, precision: Precision, device: DeviceInfo) -> int:
    m, n, k, batch = sizes
    is_fat = m * n >= _MIN_REUSE_TO_PACK * (m + n) and k >= _MIN_DEPTH_TO_PACK
    if not is_fat or batch * m * n * k < _MIN_PRODUCTS_TO_PACK or device.capability < (8, 0):
        return 0
    return _PLANES[precision]


def _is_allowed(tile: Tile, arithmetic: Arithmetic) -> bool:
    rows, columns, step = tile
    return {rows, columns} <= {*_TILE_SIDES} and rows * columns <= arithmetic.max_entries and step in arithmetic.steps


def _tiles(sizes: Sizes, arithmetic: Arithmetic, choice: Tile | str | None) -> list[Tile]:
    if isinstance(choice, tuple):
        return [choice] if _is_allowed(choice, arithmetic) else []
    return [
        (rows, columns, _step(rows, columns, sizes.k, arithmetic))
        for rows, columns in itertools.product(_TILE_SIDES, repeat=2)
        if rows * columns <= arithmetic.best_entries and (choice is None or TILE_SHAPES[choice](rows, columns))
    ]


def _step(rows: int, columns: int, depth: int, arithmetic: Arithmetic) -> int:
    """Longer for a smaller tile, so that enough bytes are on their way; but not much longer than the depth."""
    wanted = min(max(arithmetic.usual_step, arithmetic.step_entries // (rows + columns)), 2 * depth - 1)
    return max((step for step in arithmetic.steps if step <= wanted), default=arithmetic.steps[0])


def _warps(tile: Tile, arithmetic: Arithmetic) -> int:
    entries = tile[0] * tile[1]
    if entries == arithmetic.best_entries:
        return arithmetic.best_warps
    return 8 if entries >= 128 * 128 else 4


def _splits(tile: Tile, sizes: Sizes, device: DeviceInfo) -> list[int]:
    """No split, or as many parts as give each SM one or two."""
    most = min(sizes.k // (_MIN_STEPS_IN_A_PART * tile[2]), _MAX_PARTS)
    tiles = max(1, sizes.tiles(*tile[:2]))
    return [max(1, min(each * device.sm_count // tiles, most)) for each in (0, 1, 2)]


def _stages(tile: Tile, parts: int, sizes: Sizes, arithmetic: Arithmetic, device: DeviceInfo) -> int:
    """A block alone on its SM needs a long pipeline; others leave room for a second. 0 if the tile is too large."""
    rows, columns, step = tile
    fit = _fitting_stages(tile, arithmetic, device)
    if sizes.k <= 2 * step:
        wanted = 2
    elif sizes.tiles(rows, columns) * parts > device.sm_count:
        wanted = 4 if fit >= 8 else 3
    else:
        wanted = 6 if rows + columns >= 128 and sizes.k >= 8 * step * parts else 4
    return min(fit, wanted) if fit >= 2 else 0


def _clocks(plan: GemmPlan, sizes: Sizes, arithmetic: Arithmetic, device: DeviceInfo) -> float:
    rows, columns, step = plan.tile
    multiplying = rows * columns * step / arithmetic.products_per_clock
    settling = rows * columns * step * arithmetic.settling_clocks
    if rows < 64:  # the older instruction is slower, but sums in full
        multiplying, settling = multiplying * arithmetic.short_tile_slowdown, 0
    loading = (rows + columns) * step / arithmetic.loads_per_clock
    step_clocks = max(multiplying, loading) + _UNHIDDEN_SHARE * min(multiplying, loading)
    steps, entries = divide_up(sizes.k, step * plan.split_k), rows * columns
    busy = steps * step_clocks + entries * _STORE_CLOCKS
    waiting = steps * (_STEP_CLOCKS + settling) + _TASK_CLOCKS

    # Blocks that share an SM fill each other's waits.
    tasks_per_sm = max(1, divide_up(sizes.tiles(rows, columns) * plan.split_k, device.sm_count))
    resident = min(
        _RESIDENT_WARPS // plan.warps, device.shared_memory // (plan.stages * _step_bytes(plan.tile, arithmetic))
    )
    gathering = _GATHER_CLOCKS + tasks_per_sm * entries * _GATHER_CLOCKS_PER_ENTRY if plan.split_k > 1 else 0
    return tasks_per_sm * busy + divide_up(tasks_per_sm, max(1, resident)) * waiting + gathering


def _fitting_stages(tile: Tile, arithmetic: Arithmetic, device: DeviceInfo) -> int:
    return (device.shared_memory - RESERVED_SHARED_BYTES) // _step_bytes(tile, arithmetic)


def _step_bytes(tile: Tile, arithmetic: Arithmetic) -> int:
    return (tile[0] + tile[1]) * tile[2] * arithmetic.entry_bytes

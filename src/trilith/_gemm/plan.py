"""How a product is cut into tiles. A pure function of sizes, a type and the device: nothing is timed."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from trilith._runtime.device import KIB, DeviceInfo
from trilith._runtime.errors import ArgumentError
from trilith._runtime.operands import Precision

TileChoice = tuple[int, int, int] | str | None

TILE_SIDES = (16, 32, 64, 128, 256)
TILE_SHAPES = {"square": int.__eq__, "tall": int.__gt__, "wide": int.__lt__}

_RESERVED_SHARED_BYTES = 2 * KIB  # Triton's barriers
_MIN_STEPS_IN_A_PART = 4
_MAX_PARTS = 128

# The cost model, in clocks of one SM. Only the ratios matter.
_LOADED_BYTES_PER_CLOCK = 48
_TASK_CLOCKS = 1500
_STORED_ENTRIES_PER_CLOCK = 8
_GATHER_CLOCKS = 4000

# Packing costs launches and three passes over the operands, which only a large and fat product earns back.
_MIN_PRODUCTS_TO_PACK = 1 << 28
_MIN_REUSE_TO_PACK = 96


@dataclass(frozen=True)
class GemmPlan:
    """How a product is computed. `plan_gemm` makes one."""

    tile: tuple[int, int, int]
    """The rows and columns that one thread block computes, and the depth that it takes at a step."""
    warps: int
    stages: int
    """How many steps' operands are on their way at once."""
    split_k: int
    """Into how many parts the depth is split. They are added in a fixed order."""
    dtype: torch.dtype
    precision: Precision
    architecture: str
    _planes: int = field(repr=False)
    """How many FP16 planes FP32 operands are packed into; 0 if they are not."""


class Sizes(NamedTuple):
    """Of `batch` products of m x k by k x n."""

    m: int
    n: int
    k: int
    batch: int

    def tiles(self, rows: int, columns: int) -> int:
        """How many tiles cover the results."""
        return self.batch * -(-self.m // rows) * -(-self.n // columns)


class _Arithmetic(NamedTuple):
    """What the tile's size depends on."""

    entry_bytes: int
    """In shared memory."""
    products_per_clock: float
    max_tile_entries: int
    """Whose sums fit in registers."""


def way_of(dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> str:
    """How operands that are not packed are multiplied. FP32 is widened where FP64 has fast tensor cores."""
    if dtype == torch.float64 or (dtype == torch.float32 and _has_fast_fp64(device)):
        return "float64"
    if dtype == torch.float32:
        return "float32"
    return "precise fp8" if dtype.itemsize == 1 and precision == "full" else "tensor cores"


@functools.lru_cache(maxsize=4096)
def choose_plan(
    sizes: Sizes, dtype: torch.dtype, precision: Precision, device: DeviceInfo, tile: TileChoice, may_pack: bool = True
) -> GemmPlan:
    """The candidate that the model finds quickest."""
    planes = _planes_for(sizes, precision, device) if dtype == torch.float32 and may_pack else 0
    arithmetic = _arithmetic_of(dtype, precision, planes, device)
    candidates = [
        GemmPlan(each, _warps(each), stages, parts, dtype, precision, device.architecture, planes)
        for each in _tiles(sizes, arithmetic, planes, tile)
        if each[0] * each[1] <= arithmetic.max_tile_entries and (stages := _stages(each, sizes, arithmetic, device))
        for parts in _splits(each, sizes, device)
    ]
    if not candidates:
        raise ArgumentError(f"tile is {tile!r}, but that is too large for {dtype} on {device.architecture}")
    return min(candidates, key=lambda plan: _clocks(plan, sizes, arithmetic, device))


def _has_fast_fp64(device: DeviceInfo) -> bool:
    return device.capability in ((8, 0), (9, 0))


def _planes_for(sizes: Sizes, precision: Precision, device: DeviceInfo) -> int:
    m, n, k, batch = sizes
    pays = batch * m * n * k >= _MIN_PRODUCTS_TO_PACK and m * n >= _MIN_REUSE_TO_PACK * (m + n) and k >= 64
    if not pays or device.capability < (8, 0):
        return 0
    return 2 if precision == "full" else 1


def _arithmetic_of(dtype: torch.dtype, precision: Precision, planes: int, device: DeviceInfo) -> _Arithmetic:
    half_rate = 2048 if device.capability in ((9, 0), (10, 0)) else 1024 if device.capability == (8, 0) else 512
    widest = 128 * 256 if device.has_wgmma else 128 * 128
    if planes:
        return _Arithmetic(2 * planes, half_rate / (2 * planes - 1), 128 * 128)
    way = way_of(dtype, precision, device)
    if way == "float64" and _has_fast_fp64(device):
        return _Arithmetic(dtype.itemsize, half_rate / 16, 128 * 128)
    if way in ("float64", "float32") or device.capability < (8, 0):  # no tensor cores
        return _Arithmetic(dtype.itemsize, 64, 64 * 64 if way != "float64" else 32 * 64)
    return _Arithmetic(dtype.itemsize, 2 * half_rate / dtype.itemsize, 128 * 128 if way == "precise fp8" else widest)


def _tiles(sizes: Sizes, arithmetic: _Arithmetic, planes: int, choice: TileChoice) -> Iterator[tuple[int, int, int]]:
    if isinstance(choice, tuple):
        yield choice
        return
    for rows, columns in itertools.product(TILE_SIDES, repeat=2):
        if choice is None or TILE_SHAPES[choice](rows, columns):
            yield rows, columns, 64 if planes else _step(rows, columns, sizes.k, arithmetic.entry_bytes)


def _step(rows: int, columns: int, depth: int, entry_bytes: int) -> int:
    """A cache line of each row; more for a small tile, so that enough bytes are on their way."""
    line_bytes = 512 if rows + columns <= 64 else 256 if rows + columns <= 128 else 128
    step, shortest = min(256, line_bytes // entry_bytes), 32 if entry_bytes == 1 else 16
    while step > shortest and step >= 2 * depth:
        step //= 2
    return step


def _warps(tile: tuple[int, int, int]) -> int:
    return 8 if tile[0] * tile[1] >= 128 * 128 else 4


def _stages(tile: tuple[int, int, int], sizes: Sizes, arithmetic: _Arithmetic, device: DeviceInfo) -> int:
    """0 if the tile does not fit."""
    rows, columns, step = tile
    room = device.shared_memory - _RESERVED_SHARED_BYTES
    fit = room // ((rows + columns) * step * arithmetic.entry_bytes)
    return min(fit, 4 if sizes.k > 2 * step else 2) if fit >= 2 else 0


def _splits(tile: tuple[int, int, int], sizes: Sizes, device: DeviceInfo) -> set[int]:
    """No split, or as many parts as give each SM one."""
    idle_share = device.sm_count // max(1, sizes.tiles(*tile[:2]))
    return {1, max(1, min(idle_share, sizes.k // (_MIN_STEPS_IN_A_PART * tile[2]), _MAX_PARTS))}


def _clocks(plan: GemmPlan, sizes: Sizes, arithmetic: _Arithmetic, device: DeviceInfo) -> float:
    rows, columns, step = plan.tile
    multiplying = rows * columns * step / arithmetic.products_per_clock
    loading = (rows + columns) * step * arithmetic.entry_bytes / _LOADED_BYTES_PER_CLOCK
    steps = -(-sizes.k // (step * plan.split_k))
    task = steps * (max(multiplying, loading) + min(multiplying, loading) / 4)
    task += _TASK_CLOCKS + rows * columns / _STORED_ENTRIES_PER_CLOCK
    waves = max(1, -(-sizes.tiles(rows, columns) * plan.split_k // device.sm_count))
    return waves * task + (_GATHER_CLOCKS if plan.split_k > 1 else 0)

"""The tiles that the sm_90 kernel can have, and what each costs."""

import functools

import torch

from trilith._jit.device import DeviceInfo
from trilith._kernels.launches import WARP
from trilith._ops.gemm.compute_types import compute_type_of
from trilith._ops.gemm.product import Sizes, Tile
from trilith._rounding import divide_up, round_up
from trilith._tensor.checks import Precision

CLUSTER_SPLITS = (2, 3, 4)

_LINE_BYTES = 128
_WARPGROUP_COLUMNS = 64
_ROWS_BY_COLUMNS = {64: (16, 32, 64, 80, 144), 128: (16, 64, 80, 96, 128, 144, 176), 256: (64, 80, 128, 144, 176)}
_SUM_REGISTERS = 216
_MAX_STAGES = 12
_MIN_ROWS, _MIN_COLUMNS, _MIN_STEPS = 129, 128, 4
_MIN_THIN_STEPS, _THIN_SMS_PER_TILE = 32, range(4, 17)
_SHARE_IN_CLUSTERS = 0.82  # of the SMs, if a cluster is more than a pair: each GPC has some left over

# The cost model, in clocks of one SM, fitted to times on an H100.
_ENTRIES_PER_STEP_CLOCK = 30
_ADDING_CLOCKS = {8: 40, 4: 150}  # by consumer warps: a lone warpgroup leaves the tensor core idle meanwhile
_LOADED_BYTES_PER_CLOCK = 68
_CLUSTER_BYTES_PER_CLOCK = 48  # neighbouring SMs then read nothing in common
_STRADDLING_COST = 1.35  # where rows start inside a cache line
_STEP_CLOCKS = 40
_STORE_CLOCKS = 0.04
_TASK_CLOCKS = 3800
_REDUCE_CLOCKS = 4800
_REDUCE_CLOCKS_PER_ENTRY = 0.5
_CLUSTER_CLOCKS = 1000
_CLUSTER_CLOCKS_PER_ENTRY = 0.25


def is_worth_it(sizes: Sizes, dtype: torch.dtype, device: DeviceInfo) -> bool:
    """Thin products only wait for memory. Triton's small tiles do that better, unless clusters can share the depth."""
    steps = sizes.k * dtype.itemsize // _LINE_BYTES
    is_fat = sizes.m >= _MIN_ROWS and steps >= _MIN_STEPS
    splits_in_clusters = (
        steps >= _MIN_THIN_STEPS and device.sm_count // max(1, sizes.tiles(64, 64)) in _THIN_SMS_PER_TILE
    )
    return _can_take(dtype, device) and sizes.batch == 1 and sizes.n >= _MIN_COLUMNS and (is_fat or splits_in_clusters)


def _can_take(dtype: torch.dtype, device: DeviceInfo) -> bool:
    return device.has_wgmma and dtype.itemsize <= 2


def sums_in_registers(dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> bool:
    """Whether each step's sums leave the tensor core."""
    return compute_type_of(dtype, precision, device) == "precise fp8"


def tiles(dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> list[Tile]:
    """The tiles whose sums fit in registers, beside one product's terms if the sums are added there."""
    has_terms = sums_in_registers(dtype, precision, device)
    return [
        (rows, columns, _LINE_BYTES // dtype.itemsize)
        for columns, heights in _ROWS_BY_COLUMNS.items()
        for rows in heights
        if _can_take(dtype, device)
        and rows * columns // (WARP * _consumer_warps(columns)) + has_terms * rows // 2 <= _SUM_REGISTERS
    ]


def _consumer_warps(columns: int) -> int:
    return 8 if columns > _WARPGROUP_COLUMNS else 4


def warps(tile: Tile) -> int:
    """Two consumer warpgroups take registers from a third, the producer's. One needs only a warp beside it."""
    return {8: 12, 4: 5}[_consumer_warps(tile[1])]


@functools.cache
def stages(tile: Tile, device: DeviceInfo) -> int:
    """As many stages as shared memory holds."""
    return max(count for count in range(_MAX_STAGES + 1) if shared_bytes(*tile[:2], count) <= device.shared_memory)


def shared_bytes(rows: int, columns: int, stages: int) -> int:
    """The size of sm90.cu's `SharedStorage`: stages with two mbarriers each, padded staging buffers, an mbarrier."""
    return stages * ((rows + columns) * _LINE_BYTES + 16) + 8 * (columns + 4 * _consumer_warps(columns)) * 4 + 16


def adds_in_cluster(tile: Tile, split_k: int, stages: int, sizes: Sizes, device: DeviceInfo) -> bool:
    """Whether a tile's parts add up their sums among themselves, in the room of their stages, or a second kernel."""
    rows, columns, _ = tile
    has_room = round_up(rows, 8 * split_k) * columns * 4 <= stages * (rows + columns) * _LINE_BYTES
    all_run = sizes.tiles(rows, columns) * split_k <= device.sm_count * (1 if split_k == 2 else _SHARE_IN_CLUSTERS)
    if not (split_k in CLUSTER_SPLITS and has_room and all_run):
        return False
    return _clocks(tile, split_k, sizes, device, True) < _clocks(tile, split_k, sizes, device, False)


def clocks(tile: Tile, split_k: int, sizes: Sizes, has_terms: bool, device: DeviceInfo) -> float:
    """How long the SM with the most tasks takes."""
    in_cluster = adds_in_cluster(tile, split_k, stages(tile, device), sizes, device)
    return _clocks(tile, split_k, sizes, device, in_cluster, has_terms)


def _clocks(
    tile: Tile, split_k: int, sizes: Sizes, device: DeviceInfo, in_cluster: bool, has_terms: bool = False
) -> float:
    rows, columns, step = tile
    multiplying = rows * columns / _ENTRIES_PER_STEP_CLOCK
    usual_rate = _LOADED_BYTES_PER_CLOCK / (_STRADDLING_COST if sizes.k % step else 1)
    loading = (rows + columns) * _LINE_BYTES / (_CLUSTER_BYTES_PER_CLOCK if in_cluster else usual_rate)
    steps, tasks = divide_up(sizes.k, step * split_k), divide_up(sizes.tiles(rows, columns) * split_k, device.sm_count)
    waiting = _STEP_CLOCKS + has_terms * _ADDING_CLOCKS[_consumer_warps(columns)]
    task = steps * (max(multiplying, loading) + waiting) + rows * columns * _STORE_CLOCKS + _TASK_CLOCKS
    if in_cluster:
        return task + _CLUSTER_CLOCKS + rows * columns * _CLUSTER_CLOCKS_PER_ENTRY
    partial_sums = sizes.m * sizes.n * split_k / device.sm_count
    return tasks * task + (_REDUCE_CLOCKS + partial_sums * _REDUCE_CLOCKS_PER_ENTRY if split_k > 1 else 0)

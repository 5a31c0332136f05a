"""Which kernel factors a batch, and with what grid and workspace. A pure function of sizes and the device."""

from functools import partial
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._kernels import tile_graph
from trilith._kernels.launches import BLOCK, WARP, check_supported, is_split, kernel_of, share_of, triangular
from trilith._kernels.lines import Lines
from trilith._kernels.tile_graph import NARROW, WIDE, SharedBudget, TileSchedule, slab_bytes
from trilith._kernels.views import Squares
from trilith._rounding import divide_up, round_up
from trilith._tensor.checks import Precision

_IN_BLOCK_WARPS = 16  # so many can have all the registers that they want
_IN_BLOCK_MAX_WARPS = 20
_IN_BLOCK_FIELDS_BYTES = 256
_MIN_ORDER_TO_SPREAD = 225  # from here a matrix gains from further SMs, if they are idle

# Costs of narrow tiles, as measured on an H100, in units of one product of two tiles.
_TASK_COST = 8
_CHAIN_COST_PER_COLUMN = 11


class CholeskyProblem(NamedTuple):
    """What every kernel is given. They all factor the lower triangle; swapped strides give the upper."""

    a: Squares
    l: Squares  # noqa: E741 (it may be a itself)
    info: Annotated[Pointer, "int*"]  # each 0, or the order of the first leading minor that is not positive definite
    batch: int
    n: int


class CholeskyGraph(NamedTuple):
    """The tile graph's argument. `group` and `raster` are those of its `TileSchedule`."""

    problem: CholeskyProblem
    diagonal: Squares  # matrices with the diagonal of `a`, which no task overwrites
    packed: Annotated[Pointer, "Slab*"]  # each matrix's lower tiles, row by row
    work_index: Annotated[Pointer, "Counter*"]  # a counter of finished slabs follows for each row of tiles
    group: int
    raster: int
    is_chain_bound: int  # then diagonal tiles take leading slabs, which shortens the chain but is more work


class Plan(NamedTuple):
    """One launch, and for the tile graph what it needs besides its operands."""

    launch: Launch
    schedule: TileSchedule | None = None
    packed_bytes: int = 0
    counters: int = 0
    is_chain_bound: bool = False


def plan_cholesky(batch: int, n: int, dtype: torch.dtype, device: DeviceInfo, precision: Precision = "full") -> Plan:
    """The smallest unit of the GPU that can hold a matrix factors it: a warp, a thread block, or all of them."""
    check_supported("Cholesky", dtype, device)
    if n <= WARP:
        return _in_warp(batch, n, dtype, device)
    gains_from_idle_sms = n >= _MIN_ORDER_TO_SPREAD and 2 * batch <= device.sm_count
    if n <= _IN_BLOCK_MAX_WARPS * BLOCK and not gains_from_idle_sms:
        in_block = _in_block(batch, n, dtype, device)
        if in_block.launch.shared_bytes <= device.shared_memory:
            return in_block
    return _tile_graph(batch, n, dtype, device, is_fast=precision == "fast" and is_split(dtype))


def _in_warp(batch: int, n: int, dtype: torch.dtype, device: DeviceInfo) -> Plan:
    lines = Lines.of(n, dtype)
    kernel = partial(kernel_of, "_ops/potrf/in_warp.cu", "cholesky_in_warp", CholeskyProblem, dtype, device)
    return Plan(lines.launch(kernel, batch, other_entries=2 * lines.width))


def _in_block(batch: int, n: int, dtype: torch.dtype, device: DeviceInfo) -> Plan:
    side = divide_up(n, BLOCK)
    warps = side + side % 2
    max_warps = _IN_BLOCK_WARPS if warps <= _IN_BLOCK_WARPS else _IN_BLOCK_MAX_WARPS
    storage_bytes = max_warps * BLOCK * dtype.itemsize + _IN_BLOCK_FIELDS_BYTES
    shared_bytes = storage_bytes + (warps + triangular(side)) * BLOCK * BLOCK * dtype.itemsize
    # With half the registers a warp is slower, but twice as many fit. That pays past two waves, and not in FP64.
    is_crowded = batch * warps > 2 * _IN_BLOCK_WARPS * device.sm_count and shared_bytes <= share_of(device, 2)
    has_few_registers = int(is_crowded and dtype == torch.float32)
    defines = {
        "MAX_WARPS": max_warps,
        "FEW_REGISTERS": has_few_registers,
        "STORAGE_BYTES": storage_bytes,
        "DEEP_DMMA": 1,
    }
    kernel = kernel_of("_ops/potrf/in_block.cu", "cholesky_in_block", CholeskyProblem, dtype, device, **defines)
    return Plan(Launch(kernel, batch, warps * WARP, shared_bytes))


def _choose_schedule(batch: int, n: int, dtype: torch.dtype, device: DeviceInfo) -> TileSchedule:
    group = tile_graph.group_of(batch, n * dtype.itemsize // 4)  # in L2, a row of FP64 counts twice
    # Halfway through, each column of tiles reads a quarter of the matrix.
    raster = tile_graph.raster_width(group * n**2 / 4 * dtype.itemsize, device)
    load = _work_over_chain(batch, n, device)
    pads_little = round_up(n, WIDE) <= 1.05 * round_up(n, NARROW)
    # Wide tiles halve the traffic. In FP64 they are slower to factor, and padding costs more.
    if device.has_wgmma and (is_split(dtype) or (pads_little and load > 0.5)):
        return TileSchedule(WIDE, 1, group, raster)
    # Thread blocks that share an SM hide each other's waits, but slow the chain.
    two_fit = _budget_for(NARROW, dtype).can_share_an_sm(device)
    return TileSchedule(NARROW, 2 if two_fit and load > 1 else 1, group, raster)


def _work_over_chain(batch: int, n: int, device: DeviceInfo) -> float:
    """Each SM's share of the work, over the time of the chain of diagonal tiles."""
    side = divide_up(n, NARROW)
    tasks, products = side**2 / 2, side**3 / 6
    return batch * (tasks * _TASK_COST + products) / device.sm_count / (side * _CHAIN_COST_PER_COLUMN)


def _tile_graph(batch: int, n: int, dtype: torch.dtype, device: DeviceInfo, is_fast: bool) -> Plan:
    schedule = _choose_schedule(batch, n, dtype, device)
    side = divide_up(n, schedule.tile)
    tasks = batch * triangular(side)
    defines = {"FAST": int(is_fast), "ROW_UNITS": 0}
    kernel = kernel_of("_ops/potrf/tile_graph.cu", "cholesky_tile_graph", CholeskyGraph, dtype, device, **defines)
    launch = tile_graph.graph_launch(kernel, dtype, schedule, _budget_for(schedule.tile, dtype), tasks, device)
    packed_bytes = tasks * schedule.tile // BLOCK * slab_bytes(schedule.tile, dtype)
    return Plan(launch, schedule, packed_bytes, 1 + batch * side, _work_over_chain(batch, n, device) <= 1)


def _budget_for(tile: int, dtype: torch.dtype) -> SharedBudget:
    """Beside the pipeline are the tile, its staging buffers and its scales."""
    return SharedBudget(2 * slab_bytes(tile, dtype), other_bytes=tile * (tile + BLOCK + 2) * dtype.itemsize)

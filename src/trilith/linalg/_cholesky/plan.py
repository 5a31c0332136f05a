"""Which kernel factors a batch, and with what grid and workspace. A pure function of sizes and the device."""

import math
from dataclasses import dataclass

import torch

from trilith._runtime.device import DeviceInfo, starts_early
from trilith._runtime.errors import UnsupportedDeviceError
from trilith._runtime.kernel import Kernel, Launch
from trilith._runtime.operands import Precision
from trilith._runtime.wgmma import wgmma_defines
from trilith._tiles import BLOCK, WARP

_IN_WARP_THREADS = 128

_IN_BLOCK_WARPS = 16  # so many can have all the registers that they want
_IN_BLOCK_MAX_WARPS = 20
_IN_BLOCK_FIELDS_BYTES = 128
_MIN_ORDER_TO_SPREAD = 225  # from here a matrix gains from further SMs, if they are idle

_NARROW, _WIDE = 64, 128
_HELPER_WARPS, _WARPGROUP = 2, 4
_MAX_STAGES, _MIN_STAGES_TO_SHARE_AN_SM = 10, 3
_GRAPH_FIELDS_BYTES = 512  # barriers and tasks
_RESERVED_BYTES = 1024  # the shared memory that the driver takes for each thread block

# A group of matrices has enough rows to fill the GPU, and few enough that its packed tiles are reused from L2.
_GROUP_ROWS, _GROUP_SLACK = 32768, 0.2

# Costs of narrow tiles, as measured on an H100, in units of one product of two tiles.
_TASK_COST = 8
_CHAIN_COST_PER_COLUMN = 11


@dataclass(frozen=True)
class Graph:
    """How the tile graph cuts up a batch and goes through it."""

    tile: int
    blocks_per_sm: int
    group: int
    """How many matrices are factored together."""
    panel: int
    """How many columns of tiles go down the rows together."""


@dataclass(frozen=True)
class Plan:
    """One launch, and for the tile graph what it needs besides its operands."""

    launch: Launch
    graph: Graph | None = None
    packed_bytes: int = 0
    counters: int = 0


def plan_cholesky(batch: int, n: int, element_bytes: int, device: DeviceInfo, precision: Precision = "full") -> Plan:
    """The smallest unit of the GPU that can hold a matrix factors it: a warp, a thread block, or all of them."""
    if device.capability < (8, 0):
        raise UnsupportedDeviceError(f"Cholesky needs sm_80 or later, but {device.name} is {device.architecture}")
    if n <= WARP:
        return _in_warp(batch, n, element_bytes, device)
    gains_from_idle_sms = n >= _MIN_ORDER_TO_SPREAD and 2 * batch <= device.sm_count
    if n <= _IN_BLOCK_MAX_WARPS * BLOCK and not gains_from_idle_sms:
        in_block = _in_block(batch, n, element_bytes, device)
        if in_block.launch.shared_bytes <= device.shared_memory:
            return in_block
    graph = _choose_graph(batch, n, element_bytes, device)
    return _tile_graph(graph, batch, n, element_bytes, device, is_fast=precision == "fast" and element_bytes == 4)


def _in_warp(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    width = max(2, 1 << (n - 1).bit_length())
    matrices = _IN_WARP_THREADS // width
    scratch_bytes = (2 * width + width * (width + 1)) * element_bytes
    kernel = _kernel("in_warp", element_bytes, device, WIDTH=width, LENGTH=min(width, 4 * _divide_up(n, 4)))
    return Plan(Launch(kernel, _divide_up(batch, matrices), _IN_WARP_THREADS, matrices * scratch_bytes))


def _in_block(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    side = _divide_up(n, BLOCK)
    warps = side + side % 2
    max_warps = _IN_BLOCK_WARPS if warps <= _IN_BLOCK_WARPS else _IN_BLOCK_MAX_WARPS
    shared_bytes = ((warps + _triangular(side)) * BLOCK + max_warps) * BLOCK * element_bytes + _IN_BLOCK_FIELDS_BYTES
    # With half the registers a warp is slower, but twice as many fit. FP64 cannot spare them.
    is_crowded = batch * warps > _IN_BLOCK_WARPS * device.sm_count and shared_bytes <= _share_of(device, 2)
    blocks_per_sm = 2 if is_crowded and element_bytes == 4 else 1
    kernel = _kernel("in_block", element_bytes, device, MAX_WARPS=max_warps, BLOCKS_PER_SM=blocks_per_sm)
    return Plan(Launch(kernel, batch, warps * WARP, shared_bytes))


def _choose_graph(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Graph:
    groups = max(1, math.ceil(batch * n / _GROUP_ROWS - _GROUP_SLACK))
    group = _divide_up(batch, groups)
    # Halfway through, each column of tiles reads a quarter of the matrix.
    times_l2 = group * n**2 / 4 * element_bytes / device.l2_cache
    panel = 1 if times_l2 <= 0.75 else 2 if times_l2 <= 4 else 3
    is_chain_bound = _chain_is_the_limit(batch, n, device)
    pads_little = _divide_up(n, _WIDE) * _WIDE <= 1.05 * _divide_up(n, _NARROW) * _NARROW
    # Wide tiles halve the traffic. In FP64 they are slower to factor, and padding costs more.
    if device.has_wgmma and (element_bytes == 4 or (pads_little and not is_chain_bound)):
        return Graph(_WIDE, 1, group, panel)
    two_fit = _stages(_NARROW, element_bytes, _share_of(device, 2)) >= _MIN_STAGES_TO_SHARE_AN_SM
    return Graph(_NARROW, 2 if two_fit and not is_chain_bound else 1, group, panel)


def _chain_is_the_limit(batch: int, n: int, device: DeviceInfo) -> bool:
    """Thread blocks that share an SM hide each other's waits, but slow the chain of diagonal tiles."""
    side = _divide_up(n, _NARROW)
    tasks, products = side**2 / 2, side**3 / 6
    return batch * (tasks * _TASK_COST + products) / device.sm_count <= side * _CHAIN_COST_PER_COLUMN


def _tile_graph(graph: Graph, batch: int, n: int, element_bytes: int, device: DeviceInfo, is_fast: bool) -> Plan:
    side, is_wide = _divide_up(n, graph.tile), graph.tile == _WIDE
    tasks = batch * _triangular(side)
    threads = (graph.tile // BLOCK + (_WARPGROUP if is_wide else _HELPER_WARPS)) * WARP
    shared_bytes = _share_of(device, graph.blocks_per_sm)  # all of it, which keeps further blocks off the SM
    kernel = _kernel(
        "tile_graph",
        element_bytes,
        device,
        TILE_BLOCKS=graph.tile // BLOCK,
        STAGES=_stages(graph.tile, element_bytes, shared_bytes),
        FAST=int(is_fast),
        THREADS=threads,
        BLOCKS_PER_SM=graph.blocks_per_sm,
        **(wgmma_defines(_WIDE, torch.float16, torch.float16) if is_wide else {}),
    )
    launch = Launch(kernel, min(tasks, graph.blocks_per_sm * device.sm_count), threads, shared_bytes)
    return Plan(launch, graph, packed_bytes=tasks * graph.tile**2 * element_bytes, counters=1 + batch * side)


def _stages(tile: int, element_bytes: int, shared_bytes: int) -> int:
    """The ring gets what the tile, its trays and its scales leave."""
    others = tile * (tile + BLOCK + 2) * element_bytes + _GRAPH_FIELDS_BYTES
    return min(_MAX_STAGES, (shared_bytes - others) // (2 * tile * BLOCK * element_bytes))


def _share_of(device: DeviceInfo, blocks_per_sm: int) -> int:
    return (device.shared_memory + _RESERVED_BYTES) // blocks_per_sm - _RESERVED_BYTES


def _kernel(name: str, element_bytes: int, device: DeviceInfo, **defines: int | str) -> Kernel:
    all_defines = {"REAL_BITS": 8 * element_bytes, **defines}
    path, entry = f"linalg/_cholesky/{name}.cu", f"cholesky_{name}"
    return Kernel(path, entry, tuple(all_defines.items()), waits_for_earlier_work=starts_early(device))


def _triangular(side: int) -> int:
    return side * (side + 1) // 2


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)

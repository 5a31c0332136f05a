"""Which kernel factors a batch, and with what grid and workspace. A pure function of sizes and the device."""

from dataclasses import dataclass

import torch

from trilith._runtime.device import DeviceInfo
from trilith._runtime.errors import UnsupportedDeviceError
from trilith._runtime.kernel import Kernel, Launch
from trilith._runtime.operands import Precision
from trilith._runtime.wgmma import wgmma_defines
from trilith._tiles import BLOCK, WARP

_IN_WARP_THREADS = 128
_IN_BLOCK_MAX_WARPS = 16
_SMALL_FIELDS_BYTES = 128  # the few integers at the end of a kernel's shared memory

_NARROW, _WIDE = 64, 128
_HELPER_WARPS, _WARPGROUP = 2, 4
_MAX_STAGES = 10
_GRAPH_FIELDS_BYTES = 512  # barriers and tasks
_RESERVED_BYTES = 1024  # what the driver takes of shared memory for each further block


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
    gains_from_idle_sms = n > 3 * _NARROW and 2 * batch <= device.sm_count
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
    kernel = _kernel("in_warp", element_bytes, device.has_tma, WIDTH=width)
    return Plan(Launch(kernel, _divide_up(batch, matrices), _IN_WARP_THREADS, matrices * scratch_bytes))


def _in_block(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    side = _divide_up(n, BLOCK)
    warps = side + side % 2
    slots, scales = warps + _triangular(side), max(warps, 16) * BLOCK
    shared_bytes = (slots * BLOCK**2 + scales) * element_bytes + _SMALL_FIELDS_BYTES
    # With half the registers a warp is slower, but twice as many fit. FP64 cannot spare them.
    crowded = element_bytes == 4 and batch * warps > _IN_BLOCK_MAX_WARPS * device.sm_count
    kernel = _kernel("in_block", element_bytes, device.has_tma, MAX_WARPS=max(warps, 16), BLOCKS_PER_SM=2 if crowded and warps <= 12 else 1)
    return Plan(Launch(kernel, batch, warps * WARP, shared_bytes))


def _choose_graph(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Graph:
    is_wide = device.has_wgmma and element_bytes == 4
    return Graph(_WIDE if is_wide else _NARROW, 1 if is_wide or (element_bytes == 8 and device.shared_memory < 200_000) else 2, min(batch, 64), 1 if n < 6000 else 4)


def _tile_graph(graph: Graph, batch: int, n: int, element_bytes: int, device: DeviceInfo, is_fast: bool) -> Plan:
    side, workers = _divide_up(n, graph.tile), graph.tile // BLOCK
    tasks = batch * _triangular(side)
    warps = workers + (_WARPGROUP if graph.tile == _WIDE else _HELPER_WARPS)

    stage_bytes = 2 * graph.tile * BLOCK * element_bytes
    other_bytes = (workers * (workers + 1) * BLOCK**2 + 2 * graph.tile) * element_bytes + _GRAPH_FIELDS_BYTES
    share = (device.shared_memory + _RESERVED_BYTES) // graph.blocks_per_sm - _RESERVED_BYTES
    stages = min(_MAX_STAGES, (share - other_bytes) // stage_bytes)
    kernel = _kernel(
        "tile_graph",
        element_bytes,
        device.has_tma,
        TILE_BLOCKS=workers,
        STAGES=stages,
        FAST=int(is_fast),
        THREADS=warps * WARP,
        BLOCKS_PER_SM=graph.blocks_per_sm,
        **(wgmma_defines(_WIDE, torch.float16, torch.float16) if graph.tile == _WIDE else {}),
    )
    # A block asks for its whole share, which keeps further ones off its SM.
    launch = Launch(kernel, min(tasks, graph.blocks_per_sm * device.sm_count), warps * WARP, share)
    return Plan(launch, graph, tasks * graph.tile**2 * element_bytes, 1 + batch * side)


def _kernel(name: str, element_bytes: int, starts_early: bool, **defines: int | str) -> Kernel:
    all_defines = {"REAL_BITS": 8 * element_bytes, **defines}
    return Kernel(f"linalg/_cholesky/{name}.cu", f"cholesky_{name}", tuple(all_defines.items()), starts_early)


def _triangular(side: int) -> int:
    return side * (side + 1) // 2


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)

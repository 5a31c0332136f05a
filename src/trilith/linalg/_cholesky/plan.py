"""Which kernel factors a batch, and with what grid and workspace. A pure function of sizes and the device."""

from dataclasses import dataclass

from trilith._runtime.device import DeviceInfo
from trilith._runtime.errors import UnsupportedDeviceError
from trilith._runtime.kernel import Kernel, Launch
from trilith._tiles import BLOCK, COUNTER_INTS, RING_BYTES, TILE, WARP

_IN_WARP_THREADS = 128
_IN_BLOCK_MAX_WARPS = 16
_SMALL_FIELDS_BYTES = 16  # the few integers at the end of a kernel's shared memory

# A group of matrices has enough rows to fill the GPU, and few enough that its packed tiles are reused from L2.
_GROUP_ROWS = 32768
_MIN_GROUP = 8

# Costs in the tile graph, as measured on an H100, in units of one product of two tiles.
_TASK_COST = 8
_CHAIN_COST_PER_COLUMN = 6.7


@dataclass(frozen=True)
class Workspace:
    """What the tile graph needs besides its operands."""

    packed_elements: int
    counter_ints: int
    group: int
    """How many matrices are factored together."""


@dataclass(frozen=True)
class Plan:
    """One launch."""

    launch: Launch
    workspace: Workspace | None = None


def plan_cholesky(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    """The smallest unit of the GPU that can hold a matrix factors it: a warp, a thread block, or all of them."""
    if device.capability < (8, 0):
        raise UnsupportedDeviceError(f"Cholesky needs sm_80 or later, but {device.name} is {device.architecture}")
    if n <= WARP:
        return _in_warp(batch, n, element_bytes)
    gains_from_idle_sms = n > 3 * TILE and 2 * batch <= device.sm_count
    if n <= _IN_BLOCK_MAX_WARPS * BLOCK and not gains_from_idle_sms:
        in_block = _in_block(batch, n, element_bytes, device)
        if in_block.launch.shared_bytes <= device.shared_memory:
            return in_block
    return _tile_graph(batch, n, element_bytes, device)


def _in_warp(batch: int, n: int, element_bytes: int) -> Plan:
    width = max(2, 1 << (n - 1).bit_length())
    matrices = _IN_WARP_THREADS // width
    scratch_bytes = (2 * width + width * (width + 1)) * element_bytes
    kernel = _kernel("in_warp", element_bytes, WIDTH=width)
    return Plan(Launch(kernel, _divide_up(batch, matrices), _IN_WARP_THREADS, matrices * scratch_bytes))


def _in_block(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    warps = _divide_up(n, BLOCK)
    triangles, slots, scales = 2, _divide_up(warps, 2) ** 2, _IN_BLOCK_MAX_WARPS * BLOCK
    shared_bytes = ((triangles + slots) * BLOCK**2 + scales) * element_bytes + _SMALL_FIELDS_BYTES
    # With half the registers a warp is slower, but twice as many fit. FP64 cannot spare them.
    crowded = element_bytes == 4 and batch * warps > _IN_BLOCK_MAX_WARPS * device.sm_count
    kernel = _kernel("in_block", element_bytes, WARPS_PER_SM=_IN_BLOCK_MAX_WARPS * (2 if crowded else 1))
    return Plan(Launch(kernel, batch, warps * WARP, shared_bytes))


def _tile_graph(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    side = _divide_up(n, TILE)
    tiles = side * (side + 1) // 2
    tile_bytes, scale_bytes = TILE**2 * element_bytes, 2 * TILE * element_bytes
    needed_bytes = max(RING_BYTES, 2 * tile_bytes) + scale_bytes + _SMALL_FIELDS_BYTES

    blocks_per_sm = _blocks_per_sm(batch, side, element_bytes, device)
    # To ask for more shared memory than is needed is the only way to keep further blocks off an SM.
    shared_bytes = max(needed_bytes, device.shared_memory // (blocks_per_sm + 1) + 1)
    # Two blocks already have all the registers that a thread can use, so one shares their compilation.
    kernel = _kernel("tile_graph", element_bytes, BLOCKS_PER_SM=max(2, blocks_per_sm))
    workspace = Workspace(
        packed_elements=batch * tiles * TILE**2,
        counter_ints=(1 + 2 * batch * side) * COUNTER_INTS,
        group=min(batch, max(_MIN_GROUP, _GROUP_ROWS // n)),
    )
    return Plan(Launch(kernel, batch * tiles, TILE // BLOCK * WARP, shared_bytes), workspace)


def _blocks_per_sm(batch: int, side: int, element_bytes: int, device: DeviceInfo) -> int:
    """Blocks that share an SM hide each other's waits, but slow the chain of diagonal tiles. Which limit is nearer?"""
    tasks, products = side**2 / 2, side**3 / 6
    work_per_sm = batch * (tasks * _TASK_COST + products) / device.sm_count
    load = work_per_sm / (side * _CHAIN_COST_PER_COLUMN)
    if load <= 1:
        return 1
    more_fit = element_bytes == 4 and device.shared_memory > 3 * RING_BYTES
    return 4 if load > 1.6 and more_fit else 2


def _kernel(name: str, element_bytes: int, **defines: int) -> Kernel:
    all_defines = {"REAL_BITS": 8 * element_bytes, **defines}
    return Kernel(f"linalg/_cholesky/{name}.cu", f"cholesky_{name}", tuple(all_defines.items()))


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)

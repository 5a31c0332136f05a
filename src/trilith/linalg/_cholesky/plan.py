"""Which kernel factors a batch, and with what grid and workspace. A pure function of sizes and the device."""

from dataclasses import dataclass

from trilith._runtime.device import DeviceInfo
from trilith._runtime.errors import UnsupportedDeviceError
from trilith._runtime.kernel import Kernel, Launch
from trilith._tiles import BLOCK, COUNTER_INTS, TILE, WARP

_IN_WARP_THREADS = 128
_IN_BLOCK_MAX_WARPS = 16
_RING_BYTES = 3 * 16384
_SMALL_FIELDS_BYTES = 16  # the few integers at the end of a kernel's shared memory
LAB: dict = {}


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
    if n <= LAB.get("warp_max", WARP):
        return _in_warp(batch, n, element_bytes)
    in_block = _in_block(batch, n, element_bytes)
    if n <= LAB.get("block_max", _IN_BLOCK_MAX_WARPS * BLOCK) and in_block.launch.shared_bytes <= device.shared_memory:
        return in_block
    return _tile_graph(batch, n, element_bytes, device)


def _in_warp(batch: int, n: int, element_bytes: int) -> Plan:
    width = max(2, 1 << (n - 1).bit_length())
    matrices = _IN_WARP_THREADS // width
    scratch_bytes = (2 * width + width * (width + 1)) * element_bytes
    kernel = _kernel("in_warp", element_bytes, WIDTH=width)
    return Plan(Launch(kernel, _divide_up(batch, matrices), _IN_WARP_THREADS, matrices * scratch_bytes))


def _in_block(batch: int, n: int, element_bytes: int) -> Plan:
    warps = _divide_up(n, BLOCK)
    triangles, slots, scales = 2, _divide_up(warps, 2) ** 2, _IN_BLOCK_MAX_WARPS * BLOCK
    shared_bytes = ((triangles + slots) * BLOCK**2 + scales) * element_bytes + _SMALL_FIELDS_BYTES
    return Plan(Launch(_kernel("in_block", element_bytes), batch, warps * WARP, shared_bytes))


def _tile_graph(batch: int, n: int, element_bytes: int, device: DeviceInfo) -> Plan:
    side = _divide_up(n, TILE)
    tiles = side * (side + 1) // 2
    tile_bytes, scale_bytes = TILE**2 * element_bytes, 2 * TILE * element_bytes
    shared_bytes = max(LAB.get("ring", _RING_BYTES), 2 * tile_bytes) + scale_bytes + _SMALL_FIELDS_BYTES
    launch = Launch(_kernel("tile_graph", element_bytes), batch * tiles, TILE // BLOCK * WARP, shared_bytes)
    workspace = Workspace(
        packed_elements=batch * tiles * TILE**2,
        counter_ints=(1 + 2 * batch * side) * COUNTER_INTS,
        group=min(batch, max(8, LAB.get("group", 32768) // n)),
    )
    return Plan(launch, workspace)


def _kernel(name: str, element_bytes: int, **defines: int) -> Kernel:
    return Kernel(
        f"linalg/_cholesky/{name}.cu", f"cholesky_{name}", (("REAL_BITS", 8 * element_bytes), *defines.items(), *LAB.get("defines", {}).items())
    )


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)

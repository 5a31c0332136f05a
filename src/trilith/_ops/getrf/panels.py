"""Which kernel factors a panel, how wide that may be, and its launch."""

from functools import partial
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import KIB, DeviceInfo
from trilith._jit.kernel import Kernel, Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.lines import Lines
from trilith._kernels.tile_graph import COUNTER_WORDS
from trilith._kernels.views import Views
from trilith._rounding import divide_up, next_power_of_2, round_up

_MAX_WIDTH = 128
_MAX_DEPTH_IN_BLOCK = 16
_DEPTHS_ACROSS_BLOCKS = 8, 32
_MAX_WARPS = 16
_HELD_BYTES = 256  # of its columns, by a thread of a block that has all its warps
_IN_MEMORY_THREADS = 1024


class LuPanel(NamedTuple):
    """The argument of the kernels that factor a panel."""

    a: Views
    lu: Views
    pivots: Annotated[Pointer, "int*"]  # the panel's own
    pivot_stride: int
    info: Annotated[Pointer, "int*"]
    first: int  # the row and column of its corner in the whole matrix
    is_pivoted: int
    batch: int
    counters: Annotated[Pointer | int, "int*"] = 0  # of tickets, and then of each matrix's published columns


def is_in_block(rows: int) -> bool:
    """Whether a thread block takes a whole panel, and so also makes its swaps."""
    return rows <= WARP * _MAX_DEPTH_IN_BLOCK


def widest_panel(rows: int, dtype: torch.dtype, device: DeviceInfo) -> int:
    """A power of two."""
    if not is_in_block(rows):
        return _MAX_WIDTH
    _, owned, most_warps, team_bytes = _in_block_shape(rows, dtype)
    return min(_MAX_WIDTH, owned << min(most_warps, device.shared_memory // team_bytes).bit_length() - 1)


def panel_program(panel: LuPanel, device: DeviceInfo) -> Program:
    """Unless it is in a thread block, `a` is `lu`, and has no more columns than rows."""
    rows, columns, dtype = panel.a.rows, panel.a.columns, panel.a.data.dtype

    def kernel(name: str, **defines: int) -> Kernel:
        source, entry = f"_ops/getrf/{name}.cu", f"lu_{name}"
        return kernel_of(source, entry, LuPanel, dtype, device, COUNTER_WORDS=COUNTER_WORDS, **defines)

    def launch(name: str, blocks: int, threads: int, shared_bytes: int, **defines: int) -> Launch:
        return Launch(kernel(name, **defines), panel.batch * blocks, threads, shared_bytes)

    if is_in_block(rows) and max(rows, columns) <= WARP and not panel.first:
        lines = Lines.of(max(rows, columns), dtype)
        return Program(lines.launch(partial(kernel, "in_warp"), panel.batch, 2 * lines.length).given(panel))

    if is_in_block(rows):
        depth, owned, most_warps, team_bytes = _in_block_shape(rows, dtype)
        warps = divide_up(columns, owned)
        defines = {"DEPTH": depth, "OWNED": owned, "MOST_WARPS": most_warps, "TEAM_BYTES": team_bytes}
        return Program(launch("in_block", 1, warps * WARP, warps * team_bytes, **defines).given(panel))

    if depth := next((depth for depth in _DEPTHS_ACROSS_BLOCKS if rows <= depth * WARP * _MAX_WARPS), 0):
        owned, threads = _HELD_BYTES // dtype.itemsize // depth, round_up(max(_MAX_WIDTH, divide_up(rows, depth)), WARP)
        defines = {"DEPTH": depth, "OWNED": owned, "MOST_WARPS": _MAX_WARPS}
        spread = launch("across_blocks", divide_up(columns, owned), threads, KIB, **defines)
    else:
        spread = launch("in_memory", columns, _IN_MEMORY_THREADS, 3 * KIB, THREADS=_IN_MEMORY_THREADS, WIDTH=_MAX_WIDTH)
    zeroed = Workspace(is_zeroed=True)
    counters = zeroed.take(torch.int32, (1 + panel.batch) * COUNTER_WORDS)
    return Program(spread.given(panel._replace(counters=counters)), workspaces=[zeroed])


def _in_block_shape(rows: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """A lane's rows, a warp's columns, the most warps that have registers for those, and each one's shared memory."""
    depth = next_power_of_2(divide_up(rows, WARP))
    owned = min(8, 2 * _HELD_BYTES // dtype.itemsize // depth)
    most_warps = _MAX_WARPS if owned * depth * dtype.itemsize <= _HELD_BYTES else _MAX_WARPS // 2
    return depth, owned, most_warps, owned * ((2 + depth * WARP) * dtype.itemsize + ALIGNMENT)

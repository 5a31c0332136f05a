"""Which kernel factors a panel, how wide that may be, and its launch."""

from functools import partial
from itertools import accumulate
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import KIB, DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.block_group import BlockGroup, BlockGroups, largest_cluster, largest_group
from trilith._kernels.launches import WARP, kernel_of, share_of
from trilith._kernels.lines import Lines
from trilith._kernels.tile_graph import COUNTER_WORDS
from trilith._kernels.views import Views
from trilith._rounding import divide_up, round_up

_WIDTHS = {torch.float32: 128, torch.float64: 64}
_NARROW, _MAX_ROWS_WHEN_WIDE = 64, 6144
_SLAB_BYTES = 128
_OFFER_BYTES = ALIGNMENT + _SLAB_BYTES
_DEPTHS, _MOST_WARPS = (1, 2, 4), 8
_SCHEDULERS = 4  # of an SM. Further warps only take turns
_MAX_ROWS_ALONE = 512  # up to here, an exchange at each step would cost more than other SMs save
_LEAST_SHARE = 128  # of the rows, for a thread block of a cluster
_IN_MEMORY_THREADS = 1024


class LuPanel(NamedTuple):
    """What every kernel that factors a panel is given."""

    a: Views
    lu: Views
    pivots: Annotated[Pointer, "int*"]  # the panel's own
    pivot_stride: int
    info: Annotated[Pointer, "int*"]
    first: int  # the row and column of its corner in the whole matrix
    is_pivoted: int
    batch: int


class LuInRegisters(NamedTuple):
    """The argument of in_registers.cu. The offsets are into shared memory."""

    panel: LuPanel
    groups: BlockGroups
    upper_offset: int
    tile_offset: int
    origins_offset: int


class LuInMemory(NamedTuple):
    """The argument of in_memory.cu."""

    panel: LuPanel
    counters: Annotated[Pointer, "int*"]  # of tickets, and then of each matrix's published columns


class Deal(NamedTuple):
    """How in_registers.cu deals a panel's rows among threads."""

    group: BlockGroup
    depth: int
    warps: int
    is_resident: bool

    @property
    def most_warps(self) -> int:
        """What the kernel is compiled for."""
        return next(count for count in (1, _SCHEDULERS, _MOST_WARPS) if self.warps <= count)

    def offsets(self, panel: LuPanel) -> list[int]:
        """Where each part of shared memory ends."""
        size = panel.a.data.dtype.itemsize
        slab, rows = _SLAB_BYTES // size, panel.a.rows if self.is_resident else self.depth * self.warps * WARP
        columns = round_up(panel.a.columns, slab)
        fixed = 2 * (8 * size + self.most_warps * _OFFER_BYTES) + self.group.inbox_bytes
        upper = slab * columns * size * (columns > slab)
        tile = (rows | 1) * (columns if self.is_resident else slab) * size
        return [*accumulate((fixed, upper, tile, 4 * (round_up(rows, slab) if self.is_resident else columns)))]


def widest_panel(batch: int, rows: int, dtype: torch.dtype, device: DeviceInfo) -> int:
    """Of a matrix that has several. Each slab passes over those to its right, in L2 and by one GPC's path to that."""
    running_bytes = min(batch, 2 * device.sm_count) * rows * _WIDTHS[dtype] * dtype.itemsize
    is_large = rows > _MAX_ROWS_WHEN_WIDE or running_bytes > device.l2_cache * 3 // 4
    return min(_WIDTHS[dtype], _NARROW) if is_large else _WIDTHS[dtype]


def makes_its_swaps(panel: LuPanel, device: DeviceInfo) -> bool:
    """Whether shared memory holds it whole. Otherwise `a` must be `lu`, column-major, and no wider than tall."""
    deal = _deal(panel, device)
    return _is_in_warp(panel) or (deal is not None and deal.is_resident)


def panel_program(panel: LuPanel, device: DeviceInfo) -> Program:
    """One launch, after any clearing."""
    dtype, zeroed = panel.a.data.dtype, Workspace(is_zeroed=True)
    if _is_in_warp(panel):
        kernel_with = partial(kernel_of, "_ops/getrf/in_warp.cu", "lu_in_warp", LuPanel, dtype, device)
        lines = Lines.of(max(panel.a.rows, panel.a.columns), dtype)
        launch = lines.launch(kernel_with, panel.batch, 2 * lines.length).given(panel)
    elif deal := _deal(panel, device):
        defines = {
            "DEPTH": deal.depth,
            "WARPS": deal.most_warps,
            "IS_RESIDENT": int(deal.is_resident),
            **deal.group.defines,
        }
        kernel = kernel_of("_ops/getrf/in_registers.cu", "lu_in_registers", LuInRegisters, dtype, device, **defines)
        *offsets, shared_bytes = deal.offsets(panel)
        launch, groups = deal.group.launch(kernel, panel.batch, deal.warps * WARP, shared_bytes, zeroed)
        launch = launch.given(LuInRegisters(panel, groups, *offsets))
    else:
        defines = {"THREADS": _IN_MEMORY_THREADS, "WIDTH": _WIDTHS[dtype], "COUNTER_WORDS": COUNTER_WORDS}
        kernel = kernel_of("_ops/getrf/in_memory.cu", "lu_in_memory", LuInMemory, dtype, device, **defines)
        argument = LuInMemory(panel, zeroed.take(torch.int32, (1 + panel.batch) * COUNTER_WORDS))
        launch = Launch(kernel, panel.batch * panel.a.columns, _IN_MEMORY_THREADS, 3 * KIB).given(argument)
    return Program(launch, workspaces=[zeroed])


def _is_in_warp(panel: LuPanel) -> bool:
    return max(panel.a.rows, panel.a.columns) <= WARP and not panel.first


def _deal(panel: LuPanel, device: DeviceInfo) -> Deal | None:
    """Among the fewest thread blocks that are worth it and have room. None if the whole GPU has not."""
    rows, room = panel.a.rows, _room_to_reside(panel, device)
    least = max(_worthwhile_blocks(panel, device), divide_up(rows, _DEPTHS[-1] * _MOST_WARPS * WARP))
    for blocks in range(least, largest_group(device) + 1):
        share = divide_up(rows, blocks)
        depth = next((depth for depth in _DEPTHS if share <= depth * _SCHEDULERS * WARP), _DEPTHS[-1])
        depth = 2 if WARP < rows <= 2 * WARP else depth  # a lone warp needs no second search
        deal = Deal(BlockGroup(blocks, _OFFER_BYTES, device), depth, divide_up(share, depth * WARP), blocks == 1)
        deal = deal if deal.is_resident and deal.offsets(panel)[-1] <= room else deal._replace(is_resident=False)
        if deal.offsets(panel)[-1] <= device.shared_memory:
            return deal
    return None


def _room_to_reside(panel: LuPanel, device: DeviceInfo) -> int:
    """Where thread blocks queue, an SM should take two, so that one's waits hide behind the other's work."""
    return share_of(device, 1 if panel.batch <= device.sm_count else 2)


def _worthwhile_blocks(panel: LuPanel, device: DeviceInfo) -> int:
    """Clusters leave some SMs of each GPC over, so they may ask for only seven in eight."""
    if panel.a.rows <= _MAX_ROWS_ALONE:
        return 1
    idle = max(1, device.sm_count * 7 // 8 // panel.batch)
    return min(1 << idle.bit_length() - 1, largest_cluster(device), divide_up(panel.a.rows, _LEAST_SHARE))

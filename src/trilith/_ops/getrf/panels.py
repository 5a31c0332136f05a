"""Which kernel factors a panel, how wide that may be, and its launch."""

from functools import partial
from itertools import accumulate
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import KIB, DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.block_group import BlockGroups
from trilith._kernels.deal import SLAB_BYTES, Deal, deals, slab_of
from trilith._kernels.launches import WARP, kernel_of, share_of
from trilith._kernels.lines import Lines
from trilith._kernels.tile_graph import COUNTER_WORDS
from trilith._kernels.views import Views
from trilith._rounding import round_up

_WIDTHS = {torch.float32: 128, torch.float64: 64}
_NARROW, _MAX_ROWS_WHEN_WIDE = 64, 6144
_OFFER_BYTES = ALIGNMENT + SLAB_BYTES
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


class _Layout(NamedTuple):
    """Of in_registers.cu's rows and shared memory."""

    deal: Deal
    is_resident: bool

    def offsets(self, panel: LuPanel) -> list[int]:
        """Where each part of shared memory ends."""
        size = panel.a.data.dtype.itemsize
        slab, rows = slab_of(panel.a.data.dtype), panel.a.rows if self.is_resident else self.deal.rows
        columns = round_up(panel.a.columns, slab)
        fixed = 2 * (8 * size + self.deal.most_warps * _OFFER_BYTES) + self.deal.group.inbox_bytes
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
    layout = _layout_of(panel, device)
    return _is_in_warp(panel) or (layout is not None and layout.is_resident)


def panel_program(panel: LuPanel, device: DeviceInfo) -> Program:
    """One launch, after any clearing."""
    dtype, zeroed = panel.a.data.dtype, Workspace(is_zeroed=True)
    if _is_in_warp(panel):
        kernel_with = partial(kernel_of, "_ops/getrf/in_warp.cu", "lu_in_warp", LuPanel, dtype, device)
        lines = Lines.of(max(panel.a.rows, panel.a.columns), dtype)
        launch = lines.launch(kernel_with, panel.batch, 2 * lines.length).given(panel)
    elif layout := _layout_of(panel, device):
        deal, defines = layout.deal, layout.deal.defines | {"IS_RESIDENT": int(layout.is_resident)}
        kernel = kernel_of("_ops/getrf/in_registers.cu", "lu_in_registers", LuInRegisters, dtype, device, **defines)
        *offsets, shared_bytes = layout.offsets(panel)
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


def _layout_of(panel: LuPanel, device: DeviceInfo) -> _Layout | None:
    """The first that has room. None if the whole GPU has not."""
    for deal in deals(panel.batch, panel.a.rows, _OFFER_BYTES, device):
        can_reside = deal.group.size == 1 and _Layout(deal, True).offsets(panel)[-1] <= _room_to_reside(panel, device)
        if (layout := _Layout(deal, can_reside)).offsets(panel)[-1] <= device.shared_memory:
            return layout
    return None


def _room_to_reside(panel: LuPanel, device: DeviceInfo) -> int:
    """Where thread blocks queue, an SM should take two, so that one's waits hide behind the other's work."""
    return share_of(device, 1 if panel.batch <= device.sm_count else 2)

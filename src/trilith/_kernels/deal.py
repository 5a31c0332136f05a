"""How the panel kernels of LU and QR deal a matrix's rows among the threads of a group of thread blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from trilith._jit.device import DeviceInfo
from trilith._kernels.block_group import BlockGroup, largest_cluster, largest_group
from trilith._kernels.launches import WARP
from trilith._rounding import divide_up

SLAB_BYTES = 128
"""Of each of its rows, a thread holds so many in registers."""

_DEPTHS, _MOST_WARPS = (1, 2, 4), 8
_SCHEDULERS = 4  # of an SM. Further warps only take turns
_MAX_ROWS_ALONE = 512  # up to here, an exchange at each step would cost more than other SMs save
_RECEIVERS = 4  # that a warp sends to at once
_LEAST_SHARE = 128  # of the rows, for a thread block of a cluster


def slab_of(dtype: torch.dtype) -> int:
    """A panel's width."""
    return SLAB_BYTES // dtype.itemsize


class Deal(NamedTuple):
    """As deal.cuh describes it."""

    group: BlockGroup
    depth: int
    warps: int

    @property
    def rows(self) -> int:
        """Of a thread block."""
        return self.depth * self.warps * WARP

    @property
    def most_warps(self) -> int:
        """What the kernel is compiled for."""
        return next(count for count in (1, _SCHEDULERS, _MOST_WARPS) if self.warps <= count)

    @property
    def defines(self) -> dict[str, int]:
        """Those that the headers need."""
        return {"DEPTH": self.depth, "WARPS": self.most_warps, "SLAB_BYTES": SLAB_BYTES, **self.group.defines}


def deals(batch: int, rows: int, message_bytes: int, device: DeviceInfo) -> Iterator[Deal]:
    """From the fewest thread blocks that are worth it and have the registers, to as many as can run at once."""
    least = max(_worthwhile_blocks(batch, rows, device), divide_up(rows, _DEPTHS[-1] * _MOST_WARPS * WARP))
    for blocks in range(least, largest_group(device) + 1):
        share = divide_up(rows, blocks)
        depth = next((depth for depth in _DEPTHS if share <= depth * _SCHEDULERS * WARP), _DEPTHS[-1])
        depth = 2 if WARP < rows <= 2 * WARP else depth  # a lone warp has no others to wait for
        warps = max(divide_up(share, depth * WARP), min(blocks // _RECEIVERS, _SCHEDULERS))
        yield Deal(BlockGroup(blocks, message_bytes, device), depth, warps)


def _worthwhile_blocks(batch: int, rows: int, device: DeviceInfo) -> int:
    """Clusters leave some SMs of each GPC over, so they may ask for only seven in eight."""
    if rows <= _MAX_ROWS_ALONE:
        return 1
    idle = max(1, device.sm_count * 7 // 8 // batch)
    return min(1 << idle.bit_length() - 1, largest_cluster(device), divide_up(rows, _LEAST_SHARE))

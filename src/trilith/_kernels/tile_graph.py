"""What the plans of the tile graphs share: their thread blocks, and the order that keeps their tiles in L2."""

import math
from typing import NamedTuple

import torch

from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Kernel, Launch
from trilith._kernels.launches import BLOCK, WARP, is_split, share_of, wgmma_defines
from trilith._rounding import divide_up

NARROW, WIDE = 64, 128
"""Sides of tiles. Only Hopper has the wide one."""

COUNTER_WORDS = 32
"""From one counter to the next: a cache line."""

_OTHER_WARPS, _WARPGROUP = 2, 4  # a producer and a signalling warp; setmaxnreg takes a whole warpgroup
_MAX_STAGES, _MIN_STAGES_TO_SHARE_AN_SM = 10, 3
_FIELDS_BYTES = 512  # barriers and tasks
_SLAB_FORMS_BYTES = 128

# A group has enough rows to fill the GPU, and few enough that its packed tiles are reused from L2.
_GROUP_ROWS, _GROUP_SLACK = 32768, 0.2


class TileSchedule(NamedTuple):
    """How a tile graph cuts up a batch and goes through it."""

    tile: int
    blocks_per_sm: int
    group: int  # matrices, or bands of vectors, that advance together; the next group follows when these are running
    raster: int  # columns of tiles that go down the rows together, and so read each row from memory once


class SharedBudget(NamedTuple):
    """A thread block's shared memory. Its pipeline gets as many stages as fit beside the rest."""

    stage_bytes: int
    other_bytes: int

    def stages(self, shared_bytes: int) -> int:
        """How many stages the pipeline gets."""
        return min(_MAX_STAGES, (shared_bytes - self.other_bytes - _FIELDS_BYTES) // self.stage_bytes)

    def can_share_an_sm(self, device: DeviceInfo) -> bool:
        """Whether the pipelines of two thread blocks would be long enough."""
        return self.stages(share_of(device, 2)) >= _MIN_STAGES_TO_SHARE_AN_SM


def slab_bytes(tile: int, dtype: torch.dtype) -> int:
    """The size of 16 columns of a tile in the workspace. In FP32 a cache line says which form each block has."""
    return tile * BLOCK * dtype.itemsize + (_SLAB_FORMS_BYTES if is_split(dtype) else 0)


def group_of(members: int, rows_each: int) -> int:
    """How many members a group gets, so that all groups are nearly as large."""
    return divide_up(members, max(1, math.ceil(members * rows_each / _GROUP_ROWS - _GROUP_SLACK)))


def raster_width(bytes_read: float, device: DeviceInfo) -> int:
    """The width of a raster, given what one column of tiles reads."""
    times_l2 = bytes_read / device.l2_cache
    return 1 if times_l2 <= 0.75 else 2 if times_l2 <= 4 else 3


def graph_launch(
    kernel: Kernel, dtype: torch.dtype, schedule: TileSchedule, budget: SharedBudget, tasks: int, device: DeviceInfo
) -> Launch:
    """The launch of a tile graph, whose kernel gets the defines that tile_graph.cuh needs."""
    tile, blocks_per_sm = schedule.tile, schedule.blocks_per_sm
    threads = (tile // BLOCK + (_WARPGROUP if tile == WIDE else _OTHER_WARPS)) * WARP
    shared_bytes = share_of(device, blocks_per_sm)  # all of it, which keeps other thread blocks off the SM
    defines = {"TILE_BLOCKS": tile // BLOCK, "THREADS": threads, "BLOCKS_PER_SM": blocks_per_sm}
    defines["DEEP_DMMA"] = int(tile * blocks_per_sm > NARROW)
    sizes = {"STAGES": budget.stages(shared_bytes), "SHARED_BYTES": shared_bytes, "SLAB_BYTES": slab_bytes(tile, dtype)}
    wgmma = wgmma_defines(WIDE, torch.float16, torch.float16) if tile == WIDE else {}
    kernel = kernel._replace(defines=(*kernel.defines, *defines.items(), *sizes.items(), *wgmma.items()))
    return Launch(kernel, min(tasks, blocks_per_sm * device.sm_count), threads, shared_bytes)

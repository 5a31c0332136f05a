"""The launches of lone.cu."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import PORTABLE_CLUSTER, Launch
from trilith._jit.program import Program
from trilith._kernels.block_group import largest_cluster
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.tile_graph import COUNTER_WORDS
from trilith._ops.trsm.strips import LEAST_STAGES, MOST_STAGES, WARPS_PER_SM, strips_of
from trilith._ops.trsm.sweeps import Sweep
from trilith._rounding import divide_up

_POLLED, _BAND_WIDTH = 4, 4
_MOST_WARPS_ALONE = 8
_MOST_WARPS = 4  # one for each of an SM's schedulers, since any other warp there slows the chain


class LoneSolve(NamedTuple):
    """The argument of lone.cu."""

    first: Sweep
    last: Sweep
    sweeps: int  # 2, or 1 if those are the same
    stages: int
    cluster: int
    work_index: Annotated[Pointer | int, "int*"] = 0  # these start at zero, and only serve if matrices have parts
    handoffs: Annotated[Pointer | int, "Handoff*"] = 0  # for each strip


class LoneSchedule(NamedTuple):
    """How a matrix's strips are divided."""

    warps: int  # of a thread block
    cluster: int  # thread blocks
    stages: int  # squares in each warp's pipeline

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """For a thread block."""
        each_warp = self.stages * _square_bytes(dtype) + _warp_bytes(dtype) + self.cluster * _entries_bytes(dtype)
        return 2 * ALIGNMENT + self.warps * each_warp


def choose_lone(sweep: Sweep, device: DeviceInfo) -> LoneSchedule:
    """The fewest thread blocks and clusters, evenly filled. Pipelines are deep if each has an SM to itself."""
    strips = strips_of(sweep)
    alone = LoneSchedule(strips, 1, LEAST_STAGES)
    if strips <= _MOST_WARPS_ALONE and alone.shared_bytes(sweep.dtype) <= device.shared_memory:
        return alone
    blocks = divide_up(strips, _MOST_WARPS)
    parts = divide_up(blocks, min(largest_cluster(device), PORTABLE_CLUSTER))
    shallow = LoneSchedule(divide_up(strips, blocks), divide_up(blocks, parts), LEAST_STAGES)
    deep = shallow._replace(stages=MOST_STAGES)
    has_room = sweep.batch * blocks <= device.sm_count and deep.shared_bytes(sweep.dtype) <= device.shared_memory
    return deep if has_room else shallow


def lone_program(sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    """One launch for each sweep, or for both if a cluster takes a whole matrix."""
    first, dtype, strips = sweeps[0], sweeps[0].dtype, strips_of(sweeps[0])
    warps, cluster, stages = schedule = choose_lone(first, device)
    parts = divide_up(strips, cluster * warps)
    defines = {
        "VECTORS": 1,
        "POLLED": _POLLED,
        "CLUSTERS": int(largest_cluster(device) > 1),
        "SM_THREADS": WARPS_PER_SM[dtype] * WARP,
        "SQUARE_BYTES": _square_bytes(dtype),
        "ENTRIES_BYTES": _entries_bytes(dtype),
        "WARP_BYTES": _warp_bytes(dtype),
    }
    kernel = kernel_of("_ops/trsm/lone.cu", "solve_lone", LoneSolve, dtype, device, **defines)
    launch = Launch(kernel, first.batch * parts * cluster, warps * WARP, schedule.shared_bytes(dtype), cluster=cluster)
    if parts == 1:
        return Program(launch.given(LoneSolve(first, sweeps[-1], len(sweeps), stages, cluster)))

    kernels, zeroed = [], Workspace(is_zeroed=True)
    for sweep in sweeps:
        work_index = zeroed.take(torch.int32, COUNTER_WORDS)
        handoffs = zeroed.take(dtype, (first.batch * strips + _POLLED) * WARP)
        kernels.append(launch.given(LoneSolve(sweep, sweep, 1, stages, cluster, work_index, handoffs)))
    return Program(*kernels, workspaces=[zeroed])


def _square_bytes(dtype: torch.dtype) -> int:
    """A word of padding follows each line."""
    return WARP * (WARP * dtype.itemsize + ALIGNMENT)


def _entries_bytes(dtype: torch.dtype) -> int:
    """With their mbarrier."""
    return WARP * dtype.itemsize + ALIGNMENT


def _warp_bytes(dtype: torch.dtype) -> int:
    return (_BAND_WIDTH + _POLLED) * WARP * dtype.itemsize

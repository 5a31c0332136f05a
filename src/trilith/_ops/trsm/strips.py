"""How streamed.cu's strips of 32 rows are divided among warps and thread blocks, and how long each way takes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT
from trilith._jit.device import DeviceInfo
from trilith._kernels.launches import WARP, share_of, triangular
from trilith._ops.trsm.sweeps import BYTES_PER_MICROSECOND, Sweep
from trilith._rounding import divide_up

WARPS_PER_SM = {torch.float32: 16, torch.float64: 8}
"""As many as its registers hold."""

LEAST_STAGES, MOST_STAGES = 2, 4

_QUAD = 4
_GROUP_SIZES = 4, 8, 16
_RESIDENT_WARPS, _SPREAD_WARPS = (1, 2, 4, 8), 4


class StripCosts(NamedTuple):
    """In microseconds, fitted to an H100's times."""

    step: float  # from one strip's solution to the next one's
    wait: float  # of a warp's time, for each square left of the diagonal
    square: float  # of an SM's time, for the same
    strip: float  # of an SM's time, for the rest of a strip


_COSTS = {  # by the vectors in a group
    (torch.float32, 4): StripCosts(0.94, 0.78, 0.08, 0.23),
    (torch.float32, 8): StripCosts(1.3, 0.67, 0.12, 0.19),
    (torch.float32, 16): StripCosts(2.3, 0.81, 0.16, 0.27),
    (torch.float64, 4): StripCosts(1.25, 0.84, 0.12, 0.32),
    (torch.float64, 8): StripCosts(1.7, 0.97, 0.15, 0.06),
    (torch.float64, 16): StripCosts(2.45, 1.0, 0.29, 0.27),
}
_START_MICROSECONDS, _HANDOFF_MICROSECONDS = 0.9, 2.9  # of a thread block, and more if it shares its matrix
# Strips that are read at different times both fetch the bursts of memory that they share, unless L2 still has them.
_BURST_BYTES, _REFETCHED_PER_TURN, _MOST_TURNS = 64, 0.05, 8


class StripSchedule(NamedTuple):
    """One way to divide a sweep."""

    vectors: int  # in a group, which shares one reading of the factor
    warps: int  # of a thread block
    share: int  # its strips. With all of them it needs no workspace
    stages: int  # squares in each warp's pipeline

    def groups(self, sweep: Sweep) -> int:
        """Of the whole batch."""
        return sweep.batch * divide_up(sweep.vectors, self.vectors)

    def parts(self, sweep: Sweep) -> int:
        """The thread blocks for each group."""
        return divide_up(strips_of(sweep), self.share)

    @staticmethod
    def square_bytes(dtype: torch.dtype) -> int:
        """For one stage. A word of padding follows each quad of lines."""
        return WARP * WARP * dtype.itemsize + WARP // _QUAD * ALIGNMENT

    def entries_bytes(self, dtype: torch.dtype) -> int:
        """For one strip: its padded entries of each vector, and an mbarrier."""
        return self.vectors * (WARP + _QUAD) * dtype.itemsize + ALIGNMENT

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """For a thread block."""
        return ALIGNMENT + self.warps * self.stages * self.square_bytes(dtype) + self.share * self.entries_bytes(dtype)

    def blocks_per_sm(self, dtype: torch.dtype, device: DeviceInfo) -> int:
        """0 if not even one fits."""
        needed, counts = self.shared_bytes(dtype), range(WARPS_PER_SM[dtype] // self.warps, 0, -1)
        return next((count for count in counts if needed <= share_of(device, count)), 0)

    def load(self, sweep: Sweep, device: DeviceInfo) -> int:
        """The thread blocks that the busiest SM gets."""
        return divide_up(self.groups(sweep) * self.parts(sweep), device.sm_count)

    def microseconds(self, sweep: Sweep, device: DeviceInfo) -> float:
        """Waits, arithmetic and memory overlap only in part, and times fit best as the root of their squares' sum."""
        together = self.blocks_per_sm(sweep.dtype, device)
        if not together:
            return math.inf
        costs, load = _COSTS[sweep.dtype, self.vectors], self.load(sweep, device)
        strips, parts = strips_of(sweep), self.parts(sweep)
        squares = triangular(strips - 1) / parts
        start = _START_MICROSECONDS + (parts > 1) * _HANDOFF_MICROSECONDS
        life = start + math.hypot(self.share * costs.step, squares / self.warps * costs.wait)
        waves = max(1, load / together) if parts > 1 else divide_up(load, together)
        waits = max(strips * costs.step, waves * life)
        arithmetic = load * (squares * costs.square + strips / parts * costs.strip)
        memory = self._traffic(sweep) / device.sm_count / BYTES_PER_MICROSECOND
        return math.hypot(waits, arithmetic, memory)

    def _traffic(self, sweep: Sweep) -> float:
        """In bytes, to and from memory."""
        line_bytes = sweep.n * sweep.dtype.itemsize
        turns = min(self.share / self.warps, _MOST_TURNS) if line_bytes % _BURST_BYTES else 0
        lines = sweep.batch * ((sweep.n + WARP) / 2 + 2 * sweep.vectors)
        return lines * line_bytes * (1 + _REFETCHED_PER_TURN * turns)


def strips_of(sweep: Sweep) -> int:
    """Of each matrix."""
    return divide_up(sweep.n, WARP)


def choose_strips(is_resident: bool, sweep: Sweep, device: DeviceInfo) -> StripSchedule:
    """The quickest in which a thread block takes all strips of its group, or else one for each warp."""
    schedules = _resident(sweep) if is_resident else _spread(sweep, device)
    return min(schedules, key=lambda schedule: schedule.microseconds(sweep, device))


def _resident(sweep: Sweep) -> Iterator[StripSchedule]:
    strips = strips_of(sweep)
    for vectors in _group_sizes(sweep):
        for warps in _RESIDENT_WARPS:
            yield StripSchedule(vectors, min(warps, strips), strips, LEAST_STAGES)


def _spread(sweep: Sweep, device: DeviceInfo) -> Iterator[StripSchedule]:
    """Pipelines are as deep as they can be without keeping a thread block off its SM."""
    warps = min(_SPREAD_WARPS, strips_of(sweep))
    for vectors in _group_sizes(sweep):
        schedule = StripSchedule(vectors, warps, warps, LEAST_STAGES)
        wanted = min(schedule.load(sweep, device), schedule.blocks_per_sm(sweep.dtype, device))
        deeper = (schedule._replace(stages=stages) for stages in range(MOST_STAGES, LEAST_STAGES, -1))
        yield next((each for each in deeper if each.blocks_per_sm(sweep.dtype, device) >= wanted), schedule)


def _group_sizes(sweep: Sweep) -> list[int]:
    """Each is a compilation, so there are two at most: for the shortest chain, and for the fewest readings."""
    widest = next((size for size in _GROUP_SIZES if size >= sweep.vectors), _GROUP_SIZES[-1])
    return [_QUAD, widest] if widest > _QUAD else [widest]

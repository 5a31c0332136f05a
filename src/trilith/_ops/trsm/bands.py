"""The launch of bands.cu, and how long it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import BLOCK, WARP, kernel_of, share_of, triangular
from trilith._kernels.views import Views
from trilith._ops.trsm.sweeps import BYTES_PER_MICROSECOND, Sweep
from trilith._rounding import divide_up

_WARPS_PER_SM = {torch.float32: 16, torch.float64: 8}  # as many as its registers hold
_MOST_WARPS, _MOST_WARPS_FOR_AN_INVERSE = 4, 8


class BandCosts(NamedTuple):
    """In microseconds, for a warp alone on its SM, fitted to an H100's times."""

    start: float
    product: float  # for each square beside the diagonal, in each sweep
    step: float
    copy: float  # for each square that it loads
    crowd: float  # the number of warps that would take all of an SM's time


_COSTS = {torch.float32: BandCosts(3, 0.19, 0.66, 0.15, 4.5), torch.float64: BandCosts(4, 0.4, 0.88, 0.15, 6.3)}


class BandSolve(NamedTuple):
    """The argument of bands.cu. Nothing is reversed: a backward sweep is one with the transpose of `l`."""

    l: Views  # noqa: E741
    b: Views
    x: Views
    sweeps: int
    ends_backward: int
    parts: int  # thread blocks for each matrix


def bands_program(sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    """One launch for all sweeps."""
    sweep, dtype = sweeps[0], sweeps[0].dtype
    lower, b, x = sweep.l, sweep.b, sweep.x
    is_reversed = len(sweeps) == 1 and x.column_stride < 0
    if is_reversed:
        reverse = Views.reversed if sweep.starts_from_identity else Views.with_columns_reversed
        lower, b, x = lower.reversed().transposed(), reverse(b), reverse(x)
    warps = choose_warps(sweep, device)
    parts = divide_up(sweep.vectors, warps * WARP)
    solve = BandSolve(lower, b, x, len(sweeps), int(is_reversed or len(sweeps) == 2), parts)
    defines = {
        "INVERTS": int(sweep.starts_from_identity),
        "SM_THREADS": _WARPS_PER_SM[dtype] * WARP,
        "SQUARE_BYTES": _square_bytes(dtype),
    }
    kernel = kernel_of("_ops/trsm/bands.cu", "solve_bands", BandSolve, dtype, device, **defines)
    return Program(Launch(kernel, sweep.batch * parts, warps * WARP, _shared_bytes(sweep, warps)).given(solve))


def choose_warps(sweep: Sweep, device: DeviceInfo) -> int:
    """Warps share the loading of the factor, but wait for each other at each step, so small factors get few."""
    bands, side = divide_up(sweep.vectors, WARP), divide_up(sweep.n, BLOCK)
    most = min(side, _MOST_WARPS_FOR_AN_INVERSE if sweep.starts_from_identity else _MOST_WARPS)
    most = next((warps for warps in range(most, 1, -1) if _shared_bytes(sweep, warps) <= device.shared_memory), 1)
    return divide_up(bands, divide_up(bands, most))


def bands_microseconds(sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    """Waits, arithmetic and memory overlap only in part. An inverse's later vectors are shorter."""
    sweep, costs = sweeps[0], _COSTS[sweeps[0].dtype]
    warps, bands, side = choose_warps(sweep, device), divide_up(sweep.vectors, WARP), divide_up(sweep.n, BLOCK)
    counts = range(_WARPS_PER_SM[sweep.dtype] // warps, 0, -1)
    together = next((count for count in counts if _shared_bytes(sweep, warps) <= share_of(device, count)), 0)
    if not together:
        return math.inf
    parts = divide_up(bands, warps)
    load = divide_up(sweep.batch * parts, device.sm_count)
    chain = len(sweeps) * (costs.product * triangular(side - 1) + costs.step * side)
    waits = divide_up(load, together) * (costs.start + chain + costs.copy * triangular(side) / warps)
    whole_bands = (bands + 1) / 2 if sweep.starts_from_identity else bands
    arithmetic = load * whole_bands / parts * chain / costs.crowd
    lines = sweep.batch * ((sweep.n + BLOCK) / 2 + (2 - sweep.starts_from_identity) * sweep.vectors)
    memory = lines * sweep.n * sweep.dtype.itemsize / device.sm_count / BYTES_PER_MICROSECOND
    return math.hypot(waits, arithmetic, memory)


def _square_bytes(dtype: torch.dtype) -> int:
    """A word of padding follows each four lines."""
    return BLOCK * BLOCK * dtype.itemsize + BLOCK // 4 * ALIGNMENT


def _shared_bytes(sweep: Sweep, warps: int) -> int:
    """Each row has a reciprocal in two factors, and an entry of each vector."""
    side = divide_up(sweep.n, BLOCK)
    return triangular(side) * _square_bytes(sweep.dtype) + side * BLOCK * (2 + warps * WARP) * sweep.dtype.itemsize

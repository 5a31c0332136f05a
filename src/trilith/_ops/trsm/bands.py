"""The launch of bands.cu, and how long it takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._kernels.launches import BLOCK, WARP, kernel_of, share_of, triangular
from trilith._kernels.views import Views
from trilith._ops.trsm.sweeps import Sweep
from trilith._rounding import divide_up

_WARPS_PER_SM = {torch.float32: 16, torch.float64: 8}  # as many as its registers hold
_MOST_WARPS = 4
_AHEAD, _ROTATE = 2, 0


class BandSolve(NamedTuple):
    """The argument of bands.cu. Nothing is reversed: a backward sweep is one with the transpose of `l`."""

    l: Views  # noqa: E741
    b: Views
    x: Views
    sweeps: int
    ends_backward: int
    parts: int  # thread blocks for each matrix


def band_launch(sweeps: Sequence[Sweep], device: DeviceInfo) -> Launch:
    """One for all sweeps."""
    sweep, dtype = sweeps[0], sweeps[0].dtype
    lower, b, x = sweep.l, sweep.b, sweep.x
    is_reversed = len(sweeps) == 1 and x.column_stride < 0
    if is_reversed:
        reverse = Views.reversed if sweep.starts_from_identity else Views.with_columns_reversed
        lower, b, x = lower.reversed().transposed(), reverse(b), reverse(x)
    warps = choose_warps(sweeps, device)
    parts = divide_up(sweep.vectors, warps * WARP)
    solve = BandSolve(lower, b, x, len(sweeps), int(is_reversed or len(sweeps) == 2), parts)
    defines = {
        "INVERTS": int(sweep.starts_from_identity),
        "SM_THREADS": _WARPS_PER_SM[dtype] * WARP,
        "SQUARE_BYTES": _square_bytes(dtype),
        "AHEAD": _AHEAD, "ROTATE": _ROTATE,
    }
    kernel = kernel_of("_ops/trsm/bands.cu", "solve_bands", BandSolve, dtype, device, **defines)
    return Launch(kernel, sweep.batch * parts, warps * WARP, _shared_bytes(sweep, warps)).given(solve)


def choose_warps(sweeps: Sequence[Sweep], device: DeviceInfo) -> int:
    sweep = sweeps[0]
    return max(w for w in range(1, min(_MOST_WARPS, divide_up(sweep.vectors, WARP)) + 1) if w == 1 or _shared_bytes(sweep, w) <= device.shared_memory)


def band_microseconds(sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    return 1e9 if _shared_bytes(sweeps[0], 1) <= device.shared_memory else math.inf


def _square_bytes(dtype: torch.dtype) -> int:
    """A word of padding follows each four lines."""
    return BLOCK * BLOCK * dtype.itemsize + BLOCK // 4 * ALIGNMENT


def _shared_bytes(sweep: Sweep, warps: int) -> int:
    """Each row has a reciprocal in two factors, and an entry of each vector."""
    side = divide_up(sweep.n, BLOCK)
    return triangular(side) * _square_bytes(sweep.dtype) + side * BLOCK * (2 + warps * WARP) * sweep.dtype.itemsize

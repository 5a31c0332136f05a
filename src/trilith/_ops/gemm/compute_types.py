"""The ways in which a GPU multiplies tiles, and what a plan needs to know of each."""

from typing import NamedTuple

import torch

from trilith._jit.device import KIB, DeviceInfo
from trilith._ops.gemm.product import Tile
from trilith._tensor.checks import Precision

_LOADED_BYTES_PER_CLOCK = 64
_WIDENED_PER_CLOCK = 8
_PLAIN_PRODUCTS_PER_CLOCK = 64
_SHORT_TILE_SLOWDOWN = {2: 2.5, 1: 4}  # by the bytes of an entry
_FP8_SETTLING_CLOCKS = 2.5e-4
_HALF_PRODUCTS_PER_CLOCK = {(8, 0): 1024, (9, 0): 2048, (10, 0): 2048, (10, 3): 2048}
_HALF_PRODUCTS_PER_CLOCK_ELSEWHERE = 512
_SLOW_FP64_PRODUCTS_PER_CLOCK = {(10, 0): 64}  # a B200's tensor cores are no quicker than its other units
_SLOW_FP64_PRODUCTS_PER_CLOCK_ELSEWHERE = 2

FP8_PRECISE_DEPTH = 128
"""So many FP8 terms are summed in the tensor core before they move to FP32, as in cuBLAS without fast accumulation."""


class Arithmetic(NamedTuple):
    """Rates are for one SM, and a tile's entries are its rows times its columns. The defaults suit plain sums."""

    entry_bytes: int
    """Of an operand in shared memory."""
    products_per_clock: float
    loads_per_clock: float
    steps: tuple[int, ...] = (16, 32, 64)
    usual_step: int = 16
    step_entries: int = 2048
    """A small tile takes longer steps, to load this much of both operands."""
    best_entries: int = 64 * 64
    """The largest tile that pays."""
    best_warps: int = 4
    """For such a tile."""
    max_entries: int = 128 * 128
    """The largest that a caller may ask for."""
    short_tile_slowdown: float = 1
    """Hopper's fast instruction needs 64 rows."""
    only_tile: Tile | None = None
    """If set, the others gain too little to be worth their compilations."""
    settling_clocks: float = 0
    """For each product: how long a block waits while sums move out of the tensor core."""


def compute_type_of(dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> str:
    """How operands that are not packed are multiplied. FP32 is widened where FP64 has fast tensor cores."""
    if dtype == torch.float64 or (dtype == torch.float32 and has_fast_fp64(device)):
        return "float64"
    if dtype == torch.float32:
        return "float32"
    if dtype.itemsize == 1 and precision == "full":
        return "precise fp8" if device.has_wgmma else "promoted fp8"  # only for wgmma does Triton move the sums itself
    return "tensor cores"


def arithmetic_of(dtype: torch.dtype, precision: Precision, planes: int, device: DeviceInfo) -> Arithmetic:
    """For operands of this type, packed into so many FP16 planes."""
    size, compute_type = 2 * planes or dtype.itemsize, compute_type_of(dtype, precision, device)
    half_rate = _HALF_PRODUCTS_PER_CLOCK.get(device.capability, _HALF_PRODUCTS_PER_CLOCK_ELSEWHERE)
    plain = Arithmetic(size, _PLAIN_PRODUCTS_PER_CLOCK, _LOADED_BYTES_PER_CLOCK / size)

    if planes:  # with both planes a thread holds three sums for each entry
        best = 128 * 128 if device.has_wgmma or planes == 1 else 64 * 128
        rate = half_rate / (2 * planes - 1)
        packed = plain._replace(products_per_clock=rate, steps=(32, 64), usual_step=64, best_entries=best, best_warps=8)
        if device.capability[0] in (10, 11):  # each loop's sums have tensor memory of their own
            return packed._replace(best_entries=64 * 64, best_warps=4, max_entries=64 * 64)
        return packed._replace(only_tile=(128, 128, 64)) if device.has_wgmma and planes == 2 else packed
    if compute_type == "float64" and not has_fast_fp64(device):
        rate = _SLOW_FP64_PRODUCTS_PER_CLOCK.get(device.capability, _SLOW_FP64_PRODUCTS_PER_CLOCK_ELSEWHERE)
        return plain._replace(products_per_clock=rate, step_entries=1024, best_entries=32 * 64, max_entries=32 * 64)
    if compute_type == "float64":
        wide = plain._replace(products_per_clock=half_rate / 16, best_warps=2)
        return wide if size == 8 else wide._replace(loads_per_clock=_WIDENED_PER_CLOCK, best_warps=4)
    if compute_type == "float32" or device.capability < (8, 0):
        return plain._replace(step_entries=1024)

    takes_wide_tiles = device.has_wgmma and compute_type == "tensor cores"
    longest_line = FP8_PRECISE_DEPTH if compute_type == "promoted fp8" else 512
    return plain._replace(
        products_per_clock=2 * half_rate / size,
        steps=tuple(line_bytes // size for line_bytes in (32, 64, 128, 256, 512) if line_bytes <= longest_line),
        usual_step=128 // size,
        step_entries=32 * KIB // size,
        best_entries=128 * 256 if takes_wide_tiles else 128 * 128,
        best_warps=8
        if takes_wide_tiles or compute_type == "promoted fp8"
        else 4,  # a thread then holds two sums an entry
        max_entries=128 * 256,
        short_tile_slowdown=_SHORT_TILE_SLOWDOWN[size] if device.has_wgmma else 1,
        settling_clocks=_FP8_SETTLING_CLOCKS if compute_type == "precise fp8" else 0,
    )


def has_fast_fp64(device: DeviceInfo) -> bool:
    """Whether it has FP64 tensor cores that are worth using."""
    return device.capability in ((8, 0), (9, 0))

"""What the CUDA kernels for any strides can be given, and what each choice costs."""

import math
from typing import NamedTuple

import torch

from trilith._jit.device import DeviceInfo
from trilith._kernels.launches import BLOCK, WARP, share_of
from trilith._ops.gemm.compute_types import has_fast_fp64
from trilith._ops.gemm.product import GemmKernel, Sizes, Tile
from trilith._rounding import divide_up, next_power_of_2, round_up

THREADS = 256
"""In a thread block of simt.cu or tiny.cu."""
GROUP_ROWS = 4
"""The entries of a task of simt.cu."""
PLANE_STAGES = 2
MAX_PARTS = 1 << 19
"""Of split-K. Each has at least one step, and 32 bits must count their depths."""

_MAX_COUNT = 1 << 30  # of anything that the kernels count in 32 bits
_MAX_TINY_DEPTH = 32
_MIN_DEPTH_FOR_PLANES = 64  # over fewer slices, what bf16x3_sm90.cu gives back would not average out
_SIMT_THREADS_PER_SM = 768

# On an H100, in microseconds.
_MEMORY_BYTES_PER_SM, _L2_BYTES_PER_SM = 2.9e6 / 132, 6e6 / 132
_REDUCTION = 4  # half of it for the host, which has a second launch to make
_REDUCED_BYTES = 4.5e6


class Costs(NamedTuple):
    """In microseconds, fitted to an H100's times."""

    start: float
    chain: float  # for a step, if its thread block has the SM to itself
    step: float  # the same, on a full SM
    task: float
    ragged: float  # the factor on those three, if lines are not aligned


class Variant(NamedTuple):
    """One compilation of dmma.cu or bf16x3_sm90.cu."""

    kernel: GemmKernel
    tile: Tile
    warps: int
    stages: int
    blocks_per_sm: int
    """As many as have the registers that they need."""
    costs: Costs


_DMMA, _BF16X3 = GemmKernel.DMMA, GemmKernel.BF16X3
VARIANTS = {
    torch.float32: (
        Variant(_DMMA, (16, 16, 64), 4, 4, 4, Costs(2.2, 0.18, 0.14, 0.18, 1.45)),
        Variant(_DMMA, (32, 32, 16), 2, 4, 6, Costs(2.0, 0.23, 0.1, 0.2, 1.3)),
        Variant(_DMMA, (32, 32, 32), 4, 4, 3, Costs(1.9, 0.25, 0.18, 0.35, 1.3)),
        Variant(_DMMA, (64, 64, 16), 4, 4, 2, Costs(1.8, 0.45, 0.3, 0.85, 1.3)),
        Variant(_BF16X3, (64, 64, 32), 12, 7, 1, Costs(2.3, 0.57, 0.57, 1.0, 1.3)),
        Variant(_BF16X3, (64, 96, 32), 12, 5, 1, Costs(2.3, 0.73, 0.73, 1.3, 1.27)),
        Variant(_BF16X3, (128, 64, 32), 16, 5, 1, Costs(2.2, 0.89, 0.89, 1.5, 1.2)),
        Variant(_BF16X3, (128, 128, 32), 16, 4, 1, Costs(2.2, 1.42, 1.42, 3.0, 1.2)),
    ),
    torch.float64: (
        Variant(_DMMA, (16, 16, 64), 4, 3, 4, Costs(2.1, 0.23, 0.2, 0.24, 1.4)),
        Variant(_DMMA, (32, 32, 16), 2, 3, 6, Costs(2.4, 0.2, 0.13, 0.1, 1.6)),
        Variant(_DMMA, (32, 32, 32), 4, 3, 3, Costs(2.0, 0.32, 0.24, 0.32, 1.3)),
        Variant(_DMMA, (64, 64, 16), 4, 4, 2, Costs(1.7, 0.5, 0.315, 0.84, 1.3)),
        Variant(_DMMA, (128, 128, 16), 8, 3, 1, Costs(1.6, 1.11, 1.11, 3.4, 1.22)),
    ),
}


def variants(dtype: torch.dtype, device: DeviceInfo) -> list[Variant]:
    """Those that the GPU can run, and runs well."""
    usable = VARIANTS.get(dtype, ()) if has_fast_fp64(device) else ()
    return [variant for variant in usable if variant.kernel is _DMMA or device.has_wgmma]


def can_take(kernel: GemmKernel, sizes: Sizes) -> bool:
    """Whether a kernel is right at these sizes."""
    m, n, k, batch = sizes
    if kernel is GemmKernel.TINY:
        return max(m * n, m * k, n * k) <= THREADS and 0 < k <= _MAX_TINY_DEPTH and batch < _MAX_COUNT
    if kernel is GemmKernel.SIMT:
        return min(m, n) == 1 and max(m, n, batch * divide_up(m * n, GROUP_ROWS)) < _MAX_COUNT
    is_deep_enough = kernel is _DMMA or k >= _MIN_DEPTH_FOR_PLANES
    return is_deep_enough and max(m, n, k, sizes.tiles(BLOCK, BLOCK)) < _MAX_COUNT


def least_parts(sizes: Sizes) -> int:
    """With fewer, 32 bits could not count a part's depth."""
    return divide_up(sizes.k, _MAX_COUNT)


def shared_bytes(variant: Variant, dtype: torch.dtype, transposed: tuple[int, int]) -> int:
    """The size of the kernel's `SharedStorage`."""
    rows, columns, step = variant.tile
    results = BLOCK * (WARP + 1) * dtype.itemsize
    if variant.kernel is _DMMA:
        slices = step // BLOCK
        staged = variant.stages * (rows + columns) * step * dtype.itemsize
        return round_up(staged + variant.warps // slices * results + (slices - 1) * rows * columns * 8, 128)
    shifted = sum(
        step * (next_power_of_2(side) + 8) if is_transposed else side * (step + 4)
        for side, is_transposed in zip((rows, columns), transposed, strict=True)
    )
    planes = PLANE_STAGES * step // BLOCK * (3 * columns * BLOCK * 2 + 128) + 128
    return round_up(planes + variant.stages * shifted * dtype.itemsize + rows // BLOCK * results, 128)


def blocks_per_sm(variant: Variant, dtype: torch.dtype, device: DeviceInfo) -> int:
    """As many as shared memory holds too."""
    needed = shared_bytes(variant, dtype, (0, 0))
    return max(count for count in range(1, variant.blocks_per_sm + 1) if needed <= share_of(device, count))


def splits(variant: Variant, sizes: Sizes, device: DeviceInfo, is_triangle: bool) -> list[int]:
    """No split, or as many parts as half fill the GPU, or fill it."""
    tiles, most = max(1, sizes.tiles(*variant.tile[:2], is_triangle)), sizes.k // (2 * variant.tile[2])
    return [max(1, min(halves * variant.blocks_per_sm * device.sm_count // 2 // tiles, most)) for halves in range(3)]


def microseconds(
    variant: Variant, parts: int, sizes: Sizes, dtype: torch.dtype, device: DeviceInfo, is_triangle: bool
) -> float:
    """How long the SM with the most tasks takes."""
    (rows, columns, step), costs, (m, n, k, batch) = variant.tile, variant.costs, sizes
    tiles = sizes.tiles(rows, columns, is_triangle)
    tasks, steps = divide_up(tiles * parts, device.sm_count), divide_up(k, step * parts)
    a_step = max(divide_up(tasks, variant.blocks_per_sm) * costs.chain, tasks * costs.step)
    is_ragged = (k | n) * dtype.itemsize % 16 != 0
    working = (steps * a_step + tasks * costs.task) * (costs.ragged if is_ragged else 1)
    from_memory = batch * (m * k + n * k + m * n) / _MEMORY_BYTES_PER_SM
    from_l2 = batch * k * (m * divide_up(n, columns) + n * divide_up(m, rows)) / _L2_BYTES_PER_SM
    moving = max(from_memory, from_l2) * dtype.itemsize / device.sm_count
    reducing = _REDUCTION + batch * m * n * (parts + 4) * dtype.itemsize / _REDUCED_BYTES if parts > 1 else 0
    return costs.start + math.pow(working**4 + moving**4, 1 / 4) + reducing  # the two overlap, but not quite


def run_terms(dtype: torch.dtype) -> int:
    """How many terms of each entry a thread of simt.cu loads at once."""
    return 4 if dtype == torch.float64 else 8


def simt_shape(sizes: Sizes, dtype: torch.dtype, is_along_depth: bool, device: DeviceInfo) -> tuple[int, int]:
    """The threads of a task of simt.cu, and the parts of the depth: enough to fill the GPU, if each still has a run."""
    k, run, wanted = max(sizes.k, 1), run_terms(dtype), _threads_wanted(sizes, device)
    # Neighbouring threads should read neighbouring entries: of one row, or else of several.
    shares_rows = is_along_depth or sizes.m * sizes.n < BLOCK
    lanes = _lanes(max(wanted, min(k // (2 * run), WARP)) if shares_rows else min(wanted, 4), k, dtype)
    parts = min(4 * wanted // lanes, k // (2 * run * lanes)) if lanes < wanted and k > 4 * run * lanes else 1
    return lanes, max(parts, least_parts(sizes))


def reduction_lanes(sizes: Sizes, dtype: torch.dtype, device: DeviceInfo) -> int:
    """The threads of a task that adds up split-K's parts, which are its depth."""
    return _lanes(_threads_wanted(sizes, device), sizes.k, dtype)


def _threads_wanted(sizes: Sizes, device: DeviceInfo) -> int:
    tasks = sizes.batch * divide_up(sizes.m * sizes.n, GROUP_ROWS)
    return divide_up(_SIMT_THREADS_PER_SM * device.sm_count, max(1, tasks))


def _lanes(wanted: int, depth: int, dtype: torch.dtype) -> int:
    """A power of two, and no more than have a run each."""
    return min(next_power_of_2(min(wanted, divide_up(depth, run_terms(dtype)))), THREADS)

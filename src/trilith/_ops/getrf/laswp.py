"""The program that swaps rows as LAPACK's pivots say."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import ALIGNMENT, Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported, kernel_of, share_of
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._rounding import divide_up, next_power_of_2, round_up
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_THREADS, _STAGING_THREADS = 256, 1024
_BLOCKS_PER_SM = 4
_ROWS_TO_STAGE_FOR_A_SWAP = 12  # in order, so many move in the time of the two sectors that a swap touches
_MAX_STAGED_ROWS = (1 << 16) - 1
_THREAD_BYTES = 128  # of a tile


class RowSwaps(NamedTuple):
    """The argument of laswp.cu. Each of the first `count` rows is swapped with the one that its pivot names."""

    x: Views
    source: Views  # may be x itself
    pivots: Annotated[Pointer, "const int*"]
    pivots_batch_stride: int
    pivots_row_stride: int
    count: int  # type: ignore[assignment]
    first: int = 0  # the row of the whole matrix that x starts at
    is_reversed: int = 0
    parts: int = 1  # thread blocks for each matrix
    part_columns: int = 0

    def among(self, blocks: int) -> "RowSwaps":
        """With its columns dealt among up to so many thread blocks."""
        part_columns = divide_up(self.x.columns, blocks)
        return self._replace(parts=divide_up(self.x.columns, part_columns), part_columns=part_columns)


class StagedSwaps(NamedTuple):
    """The argument of laswp_staged.cu."""

    swaps: RowSwaps
    tile_offset: int
    tile_columns: int


def swaps_of(device: DeviceInfo, swaps: RowSwaps, batch: int) -> Launch:
    """In place. Thread blocks are few, since each works out the same moves."""
    if staged := _staged(device, swaps, batch):
        return staged
    swaps = swaps.among(divide_up(_BLOCKS_PER_SM * device.sm_count, batch))
    kernel = kernel_of("_ops/getrf/laswp.cu", "laswp", RowSwaps, swaps.x.data.dtype, device, THREADS=_THREADS)
    return Launch(kernel, batch * swaps.parts, min(_THREADS, round_up(swaps.count, WARP)), 4 * _THREADS).given(swaps)


def _staged(device: DeviceInfo, swaps: RowSwaps, batch: int) -> Launch | None:
    """None if few rows move, or if shared memory holds no column. Where rows are contiguous it needs a sector's."""
    x, dtype = swaps.x, swaps.x.data.dtype
    column_bytes, tile_offset = (x.rows | 1) * dtype.itemsize, round_up(2 * x.rows, ALIGNMENT)
    is_by_rows = any(abs(each.column_stride) < abs(each.row_stride) for each in (x, swaps.source))
    least = min(x.columns, WARP // dtype.itemsize if is_by_rows else 1)
    fitting = (
        count for count in range(_BLOCKS_PER_SM, 0, -1) if tile_offset + least * column_bytes <= share_of(device, count)
    )
    blocks_per_sm = next(fitting, 0)
    if not blocks_per_sm or x.rows > min(_MAX_STAGED_ROWS, _ROWS_TO_STAGE_FOR_A_SWAP * swaps.count):
        return None
    swaps = swaps.among(min(divide_up(blocks_per_sm * device.sm_count, batch), x.columns // least))
    columns = min(swaps.part_columns, (share_of(device, blocks_per_sm) - tile_offset) // column_bytes // least * least)
    wanted = round_up(max(swaps.count, columns * column_bytes // _THREAD_BYTES), WARP)
    threads = min(wanted, _STAGING_THREADS // next_power_of_2(blocks_per_sm))
    path = "_ops/getrf/laswp_staged.cu"
    kernel = kernel_of(path, "laswp_staged", StagedSwaps, dtype, device, THREADS=_STAGING_THREADS)
    launch = Launch(kernel, batch * swaps.parts, threads, tile_offset + columns * column_bytes)
    return launch.given(StagedSwaps(swaps, tile_offset, columns))


def build(device: DeviceInfo, out: Operand, B: Operand, pivots: Operand, is_reversed: bool) -> Program | None:
    """`pivots` are columns. They and `out` must be evenly spaced. `out` is `B` itself, or apart from it."""
    check_supported("a row interchange", out.dtype, device)
    operands, with_input, count = Operands(out, pivots=pivots), Operands(out, b=B), pivots.shape[-2]
    if (batch := operands.as_one(operands.batch)) is None:
        return None
    x, strides = Views.of(out, batch.strides["out"]), (batch.strides["pivots"], pivots.stride(-2))
    swaps = RowSwaps(x, x, pivots.data, *strides, count, is_reversed=int(is_reversed))
    if given := with_input.as_one(with_input.batch):
        copying = swaps._replace(source=Views.of(B, given.strides["b"]))
        if staged := _staged(device, copying, batch.size):
            return Program(staged)
    copy = [] if out.starts_as(B) else [build_geam(device, out, B)]
    return Program(*copy, *([swaps_of(device, swaps, batch.size)] if count else []))


def restage(out: Tensor, B: Tensor, pivots: Tensor, is_reversed: bool) -> None:
    """With pivots of their own for each member. `out` is new, and so evenly spaced."""
    each = pivots.expand(*out.shape[:-2], -1, -1).clone(memory_format=torch.contiguous_format)
    launch(build, out=out, B=B, pivots=each, is_reversed=is_reversed)

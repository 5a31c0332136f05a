"""The program that swaps rows as LAPACK's pivots say."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported, kernel_of
from trilith._kernels.views import Views
from trilith._ops.gemm.geam import build_geam
from trilith._rounding import divide_up, round_up
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_THREADS, _AT_ONCE = 256, 8
_BLOCKS_PER_SM = 4


class RowSwaps(NamedTuple):
    """The argument of laswp.cu."""

    x: Views
    pivots: Annotated[Pointer, "const int*"]
    pivots_batch_stride: int
    pivots_row_stride: int
    first: int
    end: int
    is_reversed: int
    parts: int  # thread blocks for each matrix
    part_columns: int


def swaps_of(
    device: DeviceInfo, x: Views, batch: int, pivots: Pointer, strides: tuple[int, int], rows: range, is_reversed: bool
) -> Launch:
    """Those that these rows' pivots name. Thread blocks are few, since each works out the same moves."""
    wanted_parts = divide_up(_BLOCKS_PER_SM * device.sm_count, batch)
    part_columns = round_up(divide_up(x.columns, wanted_parts), _AT_ONCE)
    parts = divide_up(x.columns, part_columns)
    kernel = kernel_of(
        "_ops/getrf/laswp.cu", "laswp", RowSwaps, x.data.dtype, device, THREADS=_THREADS, AT_ONCE=_AT_ONCE
    )
    swaps = RowSwaps(x, pivots, *strides, rows.start, rows.stop, int(is_reversed), parts, part_columns)
    return Launch(kernel, batch * parts, min(_THREADS, round_up(len(rows), WARP)), 4 * _THREADS).given(swaps)


def build(device: DeviceInfo, out: Operand, B: Operand, pivots: Operand, is_reversed: bool) -> Program | None:
    """`pivots` are columns. They and `out` must be evenly spaced. `out` is `B` itself, or apart from it."""
    check_supported("a row interchange", out.dtype, device)
    operands, rows = Operands(out, pivots=pivots), range(pivots.shape[-2])
    if (batch := operands.as_one(operands.batch)) is None:
        return None
    x = Views.of(out, batch.strides["out"])
    strides = batch.strides["pivots"], pivots.stride(-2)
    swaps = [swaps_of(device, x, batch.size, pivots.data, strides, rows, is_reversed)] if rows else []
    copy = [] if out.starts_as(B) else [build_geam(device, out, B)]
    return Program(*copy, *swaps)


def restage(out: Tensor, B: Tensor, pivots: Tensor, is_reversed: bool) -> None:
    """With pivots of their own for each member. `out` is new, and so evenly spaced."""
    each = pivots.expand(*out.shape[:-2], -1, -1).clone(memory_format=torch.contiguous_format)
    launch(build, out=out, B=B, pivots=each, is_reversed=is_reversed)

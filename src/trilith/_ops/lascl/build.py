"""Before a decomposition, matrices are scaled into range. After it, the vectors of those that failed become NaN."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import kernel_of
from trilith._kernels.views import Views
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand

_THREADS, _TILE_ENTRIES = 128, 4096
_NOTE, _SCALE, _SPOIL = range(3)


class Scaling(NamedTuple):
    """The argument of lascl.cu."""

    a: Views
    notes: Annotated[Pointer, "int*"]
    tile_rows: int
    tile_columns: int
    tiles_down: int
    tiles: int
    kind: int


def lascl(device: DeviceInfo, a: Operand, zeroed: Workspace) -> tuple[Program, Pointer]:
    """For a flat batch. It also gives the notes that scale.cuh reads."""
    notes = zeroed.take(torch.int32, a.shape[0])
    return Program(_pass(device, a, notes, _NOTE), _pass(device, a, notes, _SCALE)), notes


def spoil(device: DeviceInfo, vectors: Sequence[Operand], info: Operand) -> Program:
    """For flat batches."""
    return Program(*(_pass(device, each, info.data, _SPOIL) for each in vectors))


def _pass(device: DeviceInfo, a: Operand, notes: Pointer, kind: int) -> Launch:
    batch, rows, columns = a.shape
    tile_rows = min(rows, _TILE_ENTRIES)
    tile_columns, down = _TILE_ENTRIES // tile_rows, divide_up(rows, tile_rows)
    tiles = down * divide_up(columns, tile_columns)
    launch = Launch(kernel_of("_ops/lascl/lascl.cu", "lascl", Scaling, a.dtype, device), batch * tiles, _THREADS, 0)
    return launch.given(Scaling(Views.of_flat(a), notes, tile_rows, tile_columns, down, tiles, kind))

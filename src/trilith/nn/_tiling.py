"""How operands that broadcast against each other become rows, and how the rows are shared among programs."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from trilith._jit.arguments import ALIGNMENT, Count, Fixed
from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.triton_kernel import TritonLaunch, triton_launch
from trilith._rounding import divide_up, next_power_of_2
from trilith._tensor.folding import Operand, Operands, merged

WIDEST_ROW = 8192
"""The most columns that a program keeps in registers."""

_WARP = 32
_THREADS = 128
_MOST_THREADS = 256
_MOST_PER_THREAD = 16
_PADDING = 1 / 8  # tiles are narrowed until they waste no more of a row than this
_NARROWEST = 16  # vectors, below which they are not narrowed
_RESIDENT_THREADS = 1024  # of an SM: half of what most can hold, which leaves room for the next kernel to start


class Tiling(NamedTuple):
    """A batch of matrices, cut into a tile for each program."""

    batch: Any
    rows: Any
    columns: Any
    down: Any
    across: Any
    """How many tiles a member has in each direction."""
    height: Any
    width: Any
    """Of a tile."""
    vector: Any
    """How many neighbours a thread holds. If accesses differed in that, values would pass through shared memory."""
    uses_pdl: Any
    is_small: Any
    """There is at most one program for each SM."""


class Tiles(NamedTuple):
    """A tiling, and the programs that it takes."""

    tiling: Tiling
    programs: int
    warps: int

    def launch(self, kernel: Any, *arguments: Any) -> TritonLaunch:
        """A program for each tile. The tiling is the kernel's last argument."""
        return triton_launch(kernel, self.programs, *arguments, self.tiling, warps=self.warps)


def folded(out: Operand, others: Mapping[str, Operand | None], *, keeps_rows: bool) -> Operands:
    """The operands with as few axes as will do. With `keeps_rows`, the last one is joined to no other."""
    given = Operands(out, **others)
    rest = [given.rows, *given.unfolded]
    axes = [given.columns, *merged(rest)] if keeps_rows else merged([given.columns, *rest])
    operands = Operands(
        **{
            name: Operand(operand.data, [axis.size for axis in axes[::-1]], [axis.strides[name] for axis in axes[::-1]])
            for name, operand in given.named.items()
        }
    )
    operands.are_small = False  # these kernels are quick to compile, so even small ones are told the layouts
    return operands


def tiles_of_rows(operands: Operands, device: DeviceInfo, written: Collection[str]) -> Tiles:
    """A program takes whole rows. If they are wider than `WIDEST_ROW`, a tile is only its first step along one."""
    vector = _vector(operands, written)
    width = min(next_power_of_2(operands.shape[-1]), WIDEST_ROW)
    height = min(next_power_of_2(operands.rows.size), max(1, _THREADS * vector // width))
    threads = max(min(height * width // vector, _MOST_THREADS), height * width // _MOST_PER_THREAD)
    return _tiles(operands, device, height, width, 1, vector, threads)


def tiles_of_elements(operands: Operands, device: DeviceInfo, written: Collection[str], most_vectors: int = 2) -> Tiles:
    """A thread takes one vector; or up to `most_vectors`, if the threads would not all be on the GPU at once."""
    shape, vector = operands.shape, _vector(operands, written)
    waves = divide_up(math.prod(shape), vector * _RESIDENT_THREADS * device.sm_count)
    per_thread = vector * min(next_power_of_2(waves), most_vectors)
    width = min(next_power_of_2(shape[-1]), _THREADS * per_thread)
    while operands.rows.size > 1 and width > _NARROWEST * vector and -shape[-1] % width > _PADDING * shape[-1]:
        width //= 2
    height = min(next_power_of_2(operands.rows.size), _THREADS * per_thread // width)
    return _tiles(operands, device, height, width, divide_up(shape[-1], width), vector, height * width // per_thread)


def _vector(operands: Operands, written: Collection[str]) -> int:
    """The elements in a full access of the narrowest input; but no more than one store can take."""
    sizes = {name: operand.dtype.itemsize for name, operand in operands.named.items() if operand.is_tensor}
    read = [size for name, size in sizes.items() if name not in written and operands.columns.strides[name]]
    return ALIGNMENT // max(min(read, default=2), *(size for name, size in sizes.items() if name in written), 2)


def _tiles(
    operands: Operands, device: DeviceInfo, height: int, width: int, across: int, vector: int, threads: int
) -> Tiles:
    rows, columns = operands.shape[-2:]
    down = divide_up(rows, height)
    tiling = Tiling(
        batch=operands.batch_sizes(),
        rows=Count(rows),
        columns=Count(columns, ALIGNMENT),
        down=Count(down),
        across=1 if across == 1 else Count(across),
        height=Fixed(height),
        width=Fixed(width),
        vector=Fixed(min(vector, width)),
        uses_pdl=uses_pdl(device),
        is_small=operands.members * down * across <= device.sm_count,
    )
    return Tiles(tiling, operands.members * down * across, max(1, threads // _WARP))

"""The program of an LU factorisation: it halves the columns until a panel is left, as LAPACK's getrf2 does."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import check_supported
from trilith._kernels.views import Views
from trilith._ops.gemm.build import build_minus_product
from trilith._ops.gemm.geam import build_geam
from trilith._ops.getrf.laswp import RowSwaps, swaps_of
from trilith._ops.getrf.overflow import with_marks
from trilith._ops.getrf.panels import LuPanel, makes_its_swaps, panel_program, widest_panel
from trilith._ops.trsm.build import build as trsm
from trilith._rounding import divide_up, round_up
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

# In FP64 a product's thread blocks stay for all its tiles, so nothing could run beside it.
_LOOK_AHEAD_BLOCK, _LEAST_BLOCKS = {torch.float32: 2048}, 5

Copy = Callable[[slice], list[Program]]
"""Brings some columns from the input to their place."""


def build(
    device: DeviceInfo, LU: Operand, pivots: Operand, info: Operand, A: Operand, pivot: bool, needs_marks: bool = True
) -> Program | None:
    """For even results, with contiguous pivots and info. `LU` is `A` or apart from it, and column-major if large.

    Without `needs_marks`, a pivot that overflows may stay infinite, and `A` may have a wider type, and is rounded.
    """
    check_supported("an LU factorisation", A.dtype, device)
    others = {"pivots": pivots.viewed(lambda x: x[..., None]), "info": info.viewed(lambda x: x[..., None, None])}
    results, with_input = Operands(LU, **others), Operands(LU, a=A)
    batch, (rows, columns) = results.as_one(results.batch), A.shape[-2:]
    if batch is None or pivots.stride(-1) > 1 or (batch.size > 1 and batch.strides["info"] != 1):
        return None
    lu = Operand(LU.data, (batch.size, rows, columns), (batch.strides["out"], LU.stride(-2), LU.stride(-1)))
    whole = LuPanel(
        Views.of_flat(lu), Views.of_flat(lu), pivots.data, batch.strides["pivots"], info.data, 0, int(pivot), batch.size
    )

    given = with_input.as_one(with_input.batch)
    if given and A.dtype == LU.dtype and makes_its_swaps(whole, device):
        return panel_program(whole._replace(a=Views.of(A, given.strides["a"])), device)
    if LU.stride(-2) != 1 and rows > 1:
        return None

    def copy(part: slice) -> list[Program]:
        target, source = (each.viewed(lambda x: x[..., part]) for each in (LU, A))
        return [] if LU.starts_as(A) else [build_geam(device, target, source)]

    factoring = Program(*_Recursion(device, lu, whole).factor_all(copy))
    return with_marks(device, factoring, LU, A) if needs_marks else factoring


def restage(LU: Tensor, pivots: Tensor, info: Tensor, A: Tensor, pivot: bool) -> None:
    """Factor into new tensors, and copy those."""
    even = {name: x.new_empty(x.shape) for name, x in (("pivots", pivots), ("info", info))}
    even["LU"] = torch.empty(LU.mT.shape, dtype=LU.dtype, device=LU.device).mT
    launch(build, **even, A=A, pivot=pivot)
    for name, result in (("LU", LU), ("pivots", pivots), ("info", info)):
        result.copy_(even[name])


class _Recursion:
    """The steps that factor a flat batch in place. Columns are given as ranges, and have their rows from there down."""

    def __init__(self, device: DeviceInfo, lu: Operand, whole: LuPanel) -> None:
        self._device, self._lu, self._whole = device, lu, whole
        self._rows, self._columns = lu.shape[1:]

    def factor_all(self, copy: Copy) -> Iterator[Program | Launch]:
        square, width = range(min(self._rows, self._columns)), _LOOK_AHEAD_BLOCK.get(self._lu.dtype)
        if width and len(square) >= _LEAST_BLOCKS * width:
            yield from self._factor_looking_ahead(square, width, copy)
        else:
            yield from (*copy(slice(None)), *self._factor(square))
        beside = range(square.stop, self._columns)
        yield from self._update(beside, square) if beside else self._swap(beside, square)

    def _factor_looking_ahead(self, columns: range, width: int, copy: Copy) -> Iterator[Program | Launch]:
        """Panels leave most SMs idle. So each block of columns is factored beside work that is needed only later."""
        *blocks, last = (columns[first : first + width] for first in columns[::width])
        yield Program(*copy(slice(width)), *self._factor(blocks[0])).beside(Program(*copy(slice(width, None))))
        for done, ahead in pairwise(blocks):
            later = self._update(columns[ahead.stop :], done)
            yield Program(*self._update(ahead, done), *self._factor(ahead)).beside(Program(*later))
        swaps = (launch for done in blocks[:-1] for launch in self._swap(done, columns[done.stop : last.start]))
        yield Program(*self._update(last, blocks[-1]), *self._factor(last)).beside(Program(*swaps))
        yield from self._swap(columns[: last.start], last)

    def _factor(self, columns: range) -> Iterator[Program | Launch]:
        """A panel may leave its own swaps to the next call of `_swap`."""
        if panel := self._panel(columns):
            yield panel_program(panel, self._device)
            return
        half = round_up(divide_up(len(columns), 2), self._width_at(columns))
        left, right = columns[:half], columns[half:]
        yield from self._factor(left)
        yield from self._update(right, left)
        yield from self._factor(right)
        yield from self._swap(left, right)

    def _panel(self, columns: range) -> LuPanel | None:
        """None if they are too many."""
        if len(columns) > self._width_at(columns):
            return None
        part, first = Views.of_flat(self._part(range(columns.start, self._rows), columns)), columns.start
        return self._whole._replace(a=part, lu=part, pivots=self._whole.pivots + first, first=first)

    def _width_at(self, columns: range) -> int:
        return widest_panel(self._whole.batch, self._rows - columns.start, self._lu.dtype, self._device)

    def _update(self, columns: range, factored: range) -> Iterator[Program | Launch]:
        """Their swaps, their rows of U, and the Schur complement."""
        yield from self._swap(columns, factored)
        upper, lower = self._part(factored, columns), self._part(factored, factored)
        solve = trsm(self._device, upper, A=lower, B=upper, upper=False, unitriangular=True)
        assert solve
        yield solve
        if below := range(factored.stop, self._rows):
            rest, multipliers = self._part(below, columns), self._part(below, factored)
            yield build_minus_product(self._device, rest, multipliers, upper, addend=rest)

    def _swap(self, columns: range, factored: range) -> Iterator[Launch]:
        """If `factored` is a panel, the two lie side by side."""
        whole, first, panel = self._whole, factored.start, self._panel(factored)
        if panel and not makes_its_swaps(panel, self._device):
            columns = range(min(first, columns.start), max(factored.stop, columns.stop))
        if whole.is_pivoted and columns:
            part = Views.of_flat(self._part(range(first, self._rows), columns))
            swaps = RowSwaps(part, part, whole.pivots + first, whole.pivot_stride, 1, len(factored), first)
            yield swaps_of(self._device, swaps, whole.batch)

    def _part(self, rows: range, columns: range) -> Operand:
        return self._lu.viewed(lambda x: x[:, rows.start : rows.stop, columns.start : columns.stop])

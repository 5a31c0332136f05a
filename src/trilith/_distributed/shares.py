"""Matrices as a DTensor has them: each rank's share is a run of rows or of columns, or the whole."""

from typing import NamedTuple

from torch import Tensor

from trilith._distributed.blocks import Block, exchange
from trilith._distributed.grid import Grid
from trilith._rounding import divide_up


def run_of(rank: int, ranks: int, size: int, unit: int = 1) -> range:
    """A rank's part of an axis, by `torch.chunk`'s rule as in DTensor. The last ranks may get less, or nothing."""
    length = divide_up(size, ranks * unit) * unit
    return range(min(rank * length, size), min((rank + 1) * length, size))


class Cut(NamedTuple):
    """How a matrix is shared out."""

    grid: Grid
    shape: tuple[int, int]
    axis: int | None
    """None if every rank has all of it."""
    unit: int = 1
    """How many rows or columns stay together."""
    is_column_major: bool = False
    """How new shares lie in memory."""

    def transposed(self) -> "Cut":
        """That of the transposed shares."""
        axis = None if self.axis is None else 1 - self.axis
        return Cut(self.grid, self.shape[::-1], axis, self.unit, not self.is_column_major)

    def block(self, rank: int, share: Tensor | None = None) -> Block:
        """Where a rank's share lies."""
        rows, columns = (
            run_of(rank, self.grid.size, size, self.unit) if axis == self.axis else range(size)
            for axis, size in enumerate(self.shape)
        )
        return Block(rank, rows, columns, share)

    def blocks(self, share: Tensor) -> list[Block]:
        """Every rank's, given this one's share."""
        return [self.block(rank, share if rank == self.grid.rank else None) for rank in range(self.grid.size)]

    def new_share(self, like: Tensor) -> Tensor:
        """This rank's, not filled in."""
        shape = self.block(self.grid.rank).shape
        return like.new_empty(shape[::-1]).mT if self.is_column_major else like.new_empty(shape)


def recut(share: Tensor, old: Cut, new: Cut) -> Tensor:
    """A copy of the same matrix, shared out in another way."""
    result, sources = new.new_share(share), old.blocks(share)
    targets, own = new.blocks(result), old.grid.rank
    if old.axis is None:
        sources, targets = [sources[own]], [targets[own]]
    exchange(old.grid, sources, targets, share)
    return result

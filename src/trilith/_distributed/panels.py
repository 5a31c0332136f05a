"""A lower triangle as the ranks work on it: each panel of columns, from the diagonal down, is whole on one rank."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trilith._distributed.blocks import Block, broadcast_in_turn, exchange
from trilith._distributed.grid import Grid
from trilith._distributed.shares import Cut


def head_and_tail(panel: Tensor) -> tuple[Tensor, Tensor]:
    """Its square on the diagonal, and the rows below."""
    return panel[: panel.shape[1]], panel[panel.shape[1] :]


class Panels:
    """This rank's panels, by their index among all. Each is contiguous, as collectives need and products like."""

    def __init__(self, grid: Grid, like: Tensor, values: Sequence[Tensor] | None = None) -> None:
        """Without `values` they are new, and not filled in."""
        self.grid, self.like = grid, like.new_empty(0)
        own = [index for index, owner in enumerate(grid.owners) if owner == grid.rank]
        if values is None:
            values = [like.new_empty(grid.order - grid.columns[j].start, len(grid.columns[j])) for j in own]
        self.own = dict(zip(own, values, strict=True))

    @classmethod
    def zeros(cls, grid: Grid, like: Tensor) -> "Panels":
        """New ones."""
        panels = cls(grid, like)
        for panel in panels.own.values():
            panel.zero_()
        return panels

    @classmethod
    def dealt(cls, share: Tensor, cut: Cut) -> "Panels":
        """A copy of a matrix's lower triangle, with zeros above the diagonal."""
        panels = cls(cut.grid, share)
        exchange(cut.grid, cut.blocks(share), panels.blocks(), share)
        for panel in panels.own.values():
            head_and_tail(panel)[0].tril_()
        return panels

    def blocks(self) -> list[Block]:
        """Every rank's."""
        grid = self.grid
        return [
            Block(owner, range(columns.start, grid.order), columns, self.own.get(index))
            for index, (owner, columns) in enumerate(zip(grid.owners, grid.columns, strict=True))
        ]

    def in_turn(self, backwards: bool) -> Iterator[tuple[int, Tensor]]:
        """Every rank gets each panel, with its index, while the next one travels."""
        step, blocks = -1 if backwards else 1, self.blocks()
        return zip(range(len(blocks))[::step], broadcast_in_turn(self.grid, blocks[::step], self.like), strict=True)

    def diagonal(self) -> Tensor:
        """All of it, on every rank."""
        entries = self.like.new_zeros(self.grid.order)
        for index, panel in self.own.items():
            columns = self.grid.columns[index]
            entries[columns.start : columns.stop] = panel.diagonal()
        return self.grid.summed(entries)

    def fill_diagonal(self, value: float) -> None:
        """In place."""
        for panel in self.own.values():
            panel.diagonal().fill_(value)

    def as_triangle(self, cut: Cut) -> Tensor:
        """This rank's share of the matrix that has zeros above the diagonal."""
        for panel in self.own.values():
            head_and_tail(panel)[0].tril_()
        share = cut.new_share(self.like)
        own = cut.block(self.grid.rank, share)
        for columns in self.grid.columns:
            above = own.part(range(columns.start), columns).values
            assert above is not None
            above.zero_()
        exchange(self.grid, self.blocks(), cut.blocks(share), share)
        return share

    def as_symmetric(self, cut: Cut) -> Tensor:
        """This rank's share of the matrix that has the triangle on both sides."""
        for panel in self.own.values():
            mirror(head_and_tail(panel)[0])
        share, blocks = cut.new_share(self.like), self.blocks()
        above = [block.part(block.rows[len(block.columns) :], block.columns).transposed() for block in blocks]
        exchange(self.grid, blocks + above, cut.blocks(share), share)
        return share


def mirror(square: Tensor) -> Tensor:
    """Copy its lower triangle over its upper."""
    return square.tril_().add_(square.tril(-1).mT)

"""The sizes of a product and of its tiles."""

from typing import NamedTuple

from trilith._runtime.rounding import divide_up

Tile = tuple[int, int, int]
"""Rows, columns and depth."""


class Sizes(NamedTuple):
    """Of `batch` products of m x k by k x n."""

    m: int
    n: int
    k: int
    batch: int

    def tiles(self, rows: int, columns: int) -> int:
        """How many tiles cover the results."""
        return self.batch * divide_up(self.m, rows) * divide_up(self.n, columns)

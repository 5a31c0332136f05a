"""Substitution through a triangle of panels, and the products that its gradients need.

A few vectors are whole on every rank, and travel to the panels. Many are shared out, and the panels travel to them.
"""

from collections.abc import Collection

from torch import Tensor

from trilith._distributed.blocks import broadcast_in_turn
from trilith._distributed.grid import Grid
from trilith._distributed.panels import Panels, head_and_tail
from trilith._distributed.shares import Cut
from trilith.blas import gemm, trsm

# With few vectors the ranks take turns. Past a quarter of a panel, that takes about as long as sending the panels.
_FEW_VECTORS_IN_A_PANEL = 4


def cut_for_solving(grid: Grid, vectors: int) -> Cut:
    """How the functions here take their vectors, which are columns."""
    return Cut(grid, (grid.order, vectors), None if vectors * _FEW_VECTORS_IN_A_PANEL <= grid.width else 1)


def substitute(lower: Panels, x: Tensor, cut: Cut, transposed: bool) -> None:
    """Overwrite x with L^-1 x, or with L^-T x."""
    if 0 in cut.shape:
        return
    if cut.axis is not None:
        _sweep(lower, [x], transposed)
    elif transposed:
        _backward_in_turn(lower, x)
    else:
        _forward_in_turn(lower, x)


def inverse_of_product(lower: Panels) -> Panels:
    """The lower triangle of (L L^T)^-1. Each panel is solved for from the identity, and only from its diagonal down."""
    inverse = Panels.zeros(lower.grid, lower.like)
    inverse.fill_diagonal(1)
    for transposed in (False, True):
        _sweep(lower, inverse.own.values(), transposed)
    return inverse


def add_outer(panels: Panels, left: Tensor, right: Tensor, cut: Cut, alpha: float) -> None:
    """Add alpha * left @ right.mT, for two sets of vectors that are cut alike."""
    grid = panels.grid

    def add(left: Tensor, right: Tensor) -> None:
        for panel in panels.own.values():
            gemm(left[-len(panel) :], right[-len(panel) :][: panel.shape[1]].mT, panel, alpha=alpha, beta=1.0)

    if cut.axis is None or not grid.order:
        add(left, right)
        return
    lefts, rights = (
        [
            block.part(block.rows, block.columns[first : first + grid.width])
            for block in cut.blocks(share)
            for first in range(0, len(block.columns), grid.width)
        ]
        for share in (left, right)
    )
    for pair in zip(broadcast_in_turn(grid, lefts, left), broadcast_in_turn(grid, rights, right), strict=True):
        add(*pair)


def _sweep(lower: Panels, own: Collection[Tensor], transposed: bool) -> None:
    """Each rank solves for its own vectors. They may lack their first rows, and then meet only the later panels."""
    for _, panel in lower.in_turn(backwards=transposed):
        for x in own:
            if len(x) >= len(panel):
                _step(panel, x, transposed)


def _forward_in_turn(lower: Panels, x: Tensor) -> None:
    """The ranks' copies add up to what remains of the right-hand sides. Only a panel's own rows are summed for it."""
    grid = lower.grid
    if grid.rank:
        x.zero_()
    for index, columns in enumerate(grid.columns):
        rows = grid.summed(x[columns.start : columns.stop])
        if index in lower.own:
            _step(lower.own[index], x, transposed=False)
        else:
            rows.zero_()
    grid.summed(x)


def _backward_in_turn(lower: Panels, x: Tensor) -> None:
    grid = lower.grid
    for index, columns in reversed(list(enumerate(grid.columns))):
        if index in lower.own:
            _step(lower.own[index], x, transposed=True)
        grid.start_broadcast(x[columns.start : columns.stop], grid.owners[index]).wait()


def _step(panel: Tensor, x: Tensor, transposed: bool) -> None:
    head, tail = head_and_tail(panel)
    solved, rest = x[-len(panel) :].split([len(head), len(tail)])
    if transposed:
        gemm(tail.mT, rest, solved, alpha=-1.0, beta=1.0)
        trsm(head.mT, solved, upper=True, out=solved)
    else:
        trsm(head, solved, upper=False, out=solved)
        gemm(tail, solved, rest, alpha=-1.0, beta=1.0)

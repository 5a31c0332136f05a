"""Cholesky's factorisation of panels, and its gradient. Both work in place."""

from typing import Any

import torch
from torch import Tensor

from trilith._distributed.blocks import broadcast_in_turn
from trilith._distributed.panels import Panels, head_and_tail, mirror
from trilith._ops.potrf.build import build, restage
from trilith._ops.potrf.reference import reference
from trilith._tensor.checks import Precision
from trilith._torch.operation import Operation, Result
from trilith.blas import gemm, syrk, trsm

POTRF = Operation(
    name="potrf",
    schema="(Tensor A, bool upper, str precision) -> (Tensor L, Tensor info)",
    results=lambda A, **_: {"L": Result(A.shape, A.dtype), "info": Result(A.shape[:-2], torch.int32)},
    reference=reference,
    build=build,
    restage=restage,
)


def factor(panels: Panels, precision: Precision = "full") -> Tensor:
    """Right-looking, with a look-ahead of one panel. Return info, which is the same on every rank."""
    grid = panels.grid
    infos = panels.like.new_zeros(len(grid.columns), dtype=torch.int32)

    def factor_own(index: int, previous: Tensor | None = None) -> None:
        if previous is not None:
            update(panels.own[index], previous, precision)
        factor_panel(panels.own[index], infos[index], precision)

    if 0 in panels.own:
        factor_own(0)
    for index, finished in enumerate(broadcast_in_turn(grid, panels.blocks(), panels.like, factor_own)):
        for later, panel in panels.own.items():
            if later > index + 1:
                update(panel, finished, precision)

    # A failure stops nothing, so no rank waits in vain. It spoils only later panels, and the first one counts.
    starts = grid.width * torch.arange(len(infos), dtype=torch.int32, device=infos.device)
    orders = torch.where(grid.summed(infos) > 0, infos + starts, grid.order + 1)
    return orders.amin() % (grid.order + 1) if len(orders) else infos.new_zeros(())


def factor_panel(panel: Tensor, info: Tensor, precision: Precision) -> None:
    """One that all earlier panels have updated."""
    head, tail = head_and_tail(panel)
    POTRF.into({"L": ("L", head), "info": ("info", info)}, head, False, precision)
    trsm(head.mT, tail, upper=True, left=False, out=tail)


def update(panel: Tensor, finished: Tensor, precision: Precision) -> None:
    """Subtract an earlier panel's terms."""
    head, tail = head_and_tail(panel)
    beside_head, beside_tail = finished[-len(panel) :].split([len(head), len(tail)])
    syrk(beside_head, head, upper=False, alpha=-1.0, beta=1.0, precision=precision)
    gemm(beside_tail, beside_head.mT, tail, alpha=-1.0, beta=1.0, precision=precision)


def pull_back(lower: Panels, gradient: Panels) -> None:
    """Turn the gradient G of a factor L into the symmetric one S of its matrix, from the last panel to the first.

    With 1 for a panel's head and 2 for the rest, S21 = (G21 / 2 - S22 L21) L11^-1. Every rank adds its part of S22 L21.
    While those parts are summed, the next product is begun with the panels that are done.
    """
    last: tuple[int, Tensor, Any] | None = None

    def finish(index: int, product: Tensor, summing: Any) -> None:
        if summing is not None:
            summing.wait()
        if index in gradient.own:
            _pull_back_panel(lower.own[index], gradient.own[index], product)

    for index, panel in lower.in_turn(backwards=True):
        tail = head_and_tail(panel)[1]
        product = torch.zeros_like(tail)
        for later in gradient.own:
            if later > index + 1:
                _add_symmetric_product(product, gradient.own[later], tail)
        if last:
            finish(*last)
        if index + 1 in gradient.own:
            _add_symmetric_product(product, gradient.own[index + 1], tail)
        last = index, product, lower.grid.start_sum(product) if len(product) else None
    if last:
        finish(*last)


def _add_symmetric_product(product: Tensor, panel: Tensor, right: Tensor) -> None:
    """The terms of a symmetric matrix's panel, and of its mirror image. Its head has both triangles."""
    head, tail = head_and_tail(panel)
    product, right = product[-len(panel) :], right[-len(panel) :]
    gemm(panel, right[: len(head)], product, beta=1.0)
    gemm(tail.mT, right[len(head) :], product[: len(head)], beta=1.0)


def _pull_back_panel(lower: Tensor, gradient: Tensor, product: Tensor) -> None:
    """The head gets L11^-T M L11^-1 / 2, where M has on both sides the lower triangle of L11^T (G11 - 2 S21^T L21)."""
    (l11, l21), (g11, g21) = head_and_tail(lower), head_and_tail(gradient)
    trsm(l11, g21.mul_(0.5).sub_(product), upper=False, left=False, out=g21)
    gemm(g21.mT, l21, g11, alpha=-2.0, beta=1.0)
    half = mirror(gemm(l11.mT, g11.tril_(), alpha=0.25))
    trsm(l11.mT, half, upper=True, out=half)
    trsm(l11, half, upper=False, left=False, out=half)
    torch.add(half, half.mT, out=g11)

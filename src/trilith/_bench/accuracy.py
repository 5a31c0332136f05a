"""How good a result is, measured in float64 and a piece at a time, so that any size can be checked."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from trilith._tensor.dtypes import power_of_two_below

CHECKED_MEMBERS = 2
"""Of a batch of factorisations."""

_MIN_PANEL_ELEMENTS = 1 << 20
_PANELS = 64  # about ten are alive at once, in float64
_CHECKED_ROWS = 300
_LEAST_CHECKED_ENTRY = 1e-30  # far enough above float32's underflow that its terms lose nothing there
_EXACT_BITS = 25  # products of two numbers this long, and sums no larger than those, are exact in float64


def backward_errors(a: Tensor, factor: Tensor, *, upper: bool = False) -> Tensor:
    """norm(L L^T - A) / norm(A) in the Frobenius norm, for each matrix. Only one triangle of `a` is read."""
    residual, norm = _row_sums(a.mT, factor.mT, torch.square) if upper else _row_sums(a, factor, torch.square)
    return (residual.sum(-1) / norm.sum(-1)).sqrt() if a.numel() else residual.sum(-1)


def residual_ratios(a: Tensor, factor: Tensor) -> Tensor:
    """The same in the 1-norm, in units of n eps. GPU MODE's leaderboard allows 20."""
    residual, norm = _row_sums(a, factor, torch.abs)
    return residual.amax(-1) / norm.amax(-1) / (a.shape[-1] * torch.finfo(a.dtype).eps)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """In the Frobenius norm."""
    return float((result.double() - exact).norm() / exact.norm())


def factors_error(a: Tensor, factors: Sequence[Tensor]) -> float:
    """Of A = Q R, for a batch's first members: the backward error, or the largest error in Q^T Q."""
    q, r = (each[:CHECKED_MEMBERS].double() for each in factors)
    skew = (q.mT @ q - torch.eye(q.shape[-1], device=q.device)).abs().max()
    return max(relative_error(q @ r, a[:CHECKED_MEMBERS].double()), float(skew))


def product_error(a: Tensor, b: Tensor, result: Tensor) -> float:
    """The relative error of a @ b, over some rows spread from its top to its bottom."""
    rows = _sample_of(a.shape[-2])
    part = result[..., rows, :].double()
    return float(_exact_residual(part, a[..., rows, :].double(), b.mT.double()).norm() / part.norm())


def entry_error(a: Tensor, b: Tensor, result: Tensor) -> float:
    """The worst relative error of an entry of a @ b, over the same rows. For float32 terms of one sign."""
    rows = _sample_of(a.shape[-2])
    exact = a[..., rows, :].double() @ b.double()
    return float((result[..., rows, :] / exact - 1).abs().where(exact > _LEAST_CHECKED_ENTRY, 0).max())


def solution_error(triangles: Sequence[Tensor], b: Tensor, x: Tensor) -> float:
    """The relative error of x in L x = b or L U x = b, for some members of a batch and some of their columns.

    It is the solution for the residual, which is formed without rounding. The triangles have zeros on their other side.
    """
    members = _sample_of(len(x))
    columns = _sample_of(x.shape[-1])
    b, x = (each[members, :, columns].double() for each in (b, x))
    lower, *others = (triangle[members].double() for triangle in triangles)
    if not others:
        error = solve_triangular(lower, _exact_residual(b, lower, x.mT), upper=False)
    else:
        half = others[0] @ x
        residual = _exact_residual(b, lower, half.mT) + lower @ _exact_residual(half, others[0], x.mT)
        error = solve_triangular(others[0], solve_triangular(lower, residual, upper=False), upper=True)
    return float(error.norm() / x.norm())


def _row_sums(a: Tensor, lower: Tensor, size_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """For L L^T - A and for A, both scaled alike: the sizes of the entries, summed along each row."""
    n = a.shape[-1]
    sums = a.new_zeros(2, *a.shape[:-1], dtype=torch.float64)
    if a.numel() == 0:
        return sums[0], sums[1]
    panel_elements = max(_MIN_PANEL_ELEMENTS, a.numel() // _PANELS)
    together, height = max(1, panel_elements // n**2), math.ceil(panel_elements / n)
    a_parts, lower_parts = (each.reshape(-1, n, n).split(together) for each in (a, lower))
    for part, a_part, lower_part in zip(sums.view(2, -1, n).split(together, 1), a_parts, lower_parts, strict=True):
        for top, left, blocks in _lower_blocks(a_part, lower_part, height):
            sizes = size_of(blocks)
            part[..., top : top + height] += sizes.tril(top - left).sum(-1)
            part[..., left : left + height] += sizes.tril(top - left - 1).sum(-2)  # the mirror image
    return sums[0], sums[1]


def _lower_blocks(a: Tensor, lower: Tensor, height: int) -> Iterator[tuple[int, int, Tensor]]:
    """Each square block's top and left, and the residual's block stacked on A's."""
    # A power of two that keeps squares of entries in range.
    scale = power_of_two_below(a.diagonal(dim1=1, dim2=2).amax(1).double().rsqrt())[:, None, None]
    for top in range(0, a.shape[-1], height):
        for left in range(0, top + 1, height):
            rows, columns, depth = slice(top, top + height), slice(left, left + height), slice(left + height)
            block = a[:, rows, columns] * scale * scale
            panels = lower[:, rows, depth] * scale, lower[:, columns, depth] * scale
            if lower.dtype == torch.float64:
                residual = _exact_residual(block, *panels)
            else:
                residual = block - panels[0] @ panels[1].mT
            yield top, left, torch.stack([residual, block])


def _exact_residual(block: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Block - left @ right.mT. A plain product would round by as much as the error that is to be measured."""
    left_head, right_head = _head(left), _head(right)
    return block - left_head @ right_head.mT - (left_head @ (right - right_head).mT + (left - left_head) @ right.mT)


def _head(rows: Tensor) -> Tensor:
    """Each row, rounded to a few bits below its norm."""
    norms = rows.square().sum(-1, keepdim=True).sqrt().clamp(min=2.0**-600)
    unit = power_of_two_below(norms) * 2.0 ** (1 - _EXACT_BITS)
    return (rows / unit).round() * unit


def _sample_of(count: int) -> slice:
    """Evenly spaced, and few enough to check quickly."""
    return slice(None, None, math.ceil(count / _CHECKED_ROWS))

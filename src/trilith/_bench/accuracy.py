"""How good a result is, measured in float64 and a piece at a time, so that any size can be checked."""

import math

import torch
from torch import Tensor

_MIN_PANEL_ELEMENTS = 1 << 20
_PANELS = 64  # about ten are alive at once, in float64
_CHECKED_ROWS = 300
_EXACT_BITS = 25  # products of two numbers this long, and sums no larger than those, are exact in float64


def backward_errors(a: Tensor, factor: Tensor, *, upper: bool = False) -> Tensor:
    """norm(L L^T - A) / norm(A) in the Frobenius norm, for each matrix. Only one triangle of `a` is read."""
    *batch, n, _ = a.shape
    if a.numel() == 0:
        return a.new_zeros(batch, dtype=torch.float64)
    a, factor = ((matrices.mT if upper else matrices).reshape(-1, n, n) for matrices in (a, factor))
    panel_elements = max(_MIN_PANEL_ELEMENTS, a.numel() // _PANELS)
    together, height = max(1, panel_elements // n**2), math.ceil(panel_elements / n)
    parts = zip(a.split(together), factor.split(together), strict=True)
    return torch.cat([_backward_errors(*part, height) for part in parts]).view(batch)


def relative_error(result: Tensor, exact: Tensor) -> float:
    """In the Frobenius norm."""
    return float((result.double() - exact).norm() / exact.norm())


def product_error(a: Tensor, b: Tensor, result: Tensor) -> float:
    """The relative error of a @ b, over some rows spread from its top to its bottom."""
    rows = slice(None, None, math.ceil(a.shape[-2] / _CHECKED_ROWS))
    part = result[..., rows, :].double()
    return float(_exact_residual(part, a[..., rows, :].double(), b.mT.double()).norm() / part.norm())


def _backward_errors(a: Tensor, lower: Tensor, height: int) -> Tensor:
    n = a.shape[-1]
    # A power of two that keeps squares of entries in range.
    scale = _power_of_two_above(a.diagonal(dim1=1, dim2=2).amax(1).double().rsqrt())[:, None, None]
    squared_residual, squared_norm = a.new_zeros(2, len(a), dtype=torch.float64)
    for top in range(0, n, height):
        for left in range(0, top + 1, height):
            rows, columns, depth = slice(top, top + height), slice(left, left + height), slice(left + height)
            block = a[:, rows, columns] * scale * scale
            panels = lower[:, rows, depth] * scale, lower[:, columns, depth] * scale
            if lower.dtype == torch.float64:
                residual = _exact_residual(block, *panels)
            else:
                residual = block - panels[0] @ panels[1].mT
            squared_residual += _symmetric_squares(residual, top - left)
            squared_norm += _symmetric_squares(block, top - left)
    return torch.sqrt(squared_residual / squared_norm)


def _exact_residual(block: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Block - left @ right.mT. A plain product would round by as much as the error that is to be measured."""
    left_head, right_head = _head(left), _head(right)
    return block - left_head @ right_head.mT - (left_head @ (right - right_head).mT + (left - left_head) @ right.mT)


def _head(rows: Tensor) -> Tensor:
    """Each row, rounded to a few bits below its norm."""
    unit = _power_of_two_above(rows.square().sum(-1, keepdim=True).sqrt()) * 2.0**-_EXACT_BITS
    return (rows / unit).round() * unit


def _power_of_two_above(values: Tensor) -> Tensor:
    positive = values.clamp(min=2.0**-600)
    return positive / positive.frexp().mantissa


def _symmetric_squares(block: Tensor, diagonal: int) -> Tensor:
    """A block's share of a symmetric matrix's squared norm: what is below the diagonal counts twice."""
    return block.tril(diagonal).square().sum((1, 2)) + block.tril(diagonal - 1).square().sum((1, 2))

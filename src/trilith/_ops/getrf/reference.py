"""The factorisation and its row interchanges in plain PyTorch."""

import torch
from torch import Tensor

from trilith._ops.getrf.overflow import marked


def reference(A: Tensor, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    """LAPACK's factors, pivots and info."""
    if pivot:
        factors, pivots, info = torch.linalg.lu_factor_ex(A)
        return marked(factors, A), pivots, info
    factors, steps = A.clone(), min(A.shape[-2:])
    for step in range(steps):  # PyTorch has this only for GPUs
        divisor, below = factors[..., step, step, None], factors[..., step + 1 :, step]
        below /= divisor.where(divisor != 0, 1)
        factors[..., step + 1 :, step + 1 :] -= below[..., None] * factors[..., step, None, step + 1 :]
    orders = torch.arange(1, steps + 1, dtype=torch.int32, device=A.device)
    first_zero = ((factors.diagonal(dim1=-2, dim2=-1) == 0).cumsum(-1) == 0).sum(-1) + 1
    return marked(factors, A), orders.expand(*A.shape[:-2], -1), first_zero % (steps + 1)


def swapped(B: Tensor, pivots: Tensor, is_reversed: bool) -> Tensor:
    """A pivot that names no row makes NaN of its own."""
    rows, named = B.shape[-2], pivots[..., 0].long() - 1
    spare = torch.arange(rows, rows + named.shape[-1], device=B.device)  # rows of NaN, for such pivots to swap with
    others = named.where((named >= 0) & (named < rows), spare)
    order = torch.arange(rows + len(spare), device=B.device).repeat(*named.shape[:-1], 1)
    for row in range(len(spare))[:: -1 if is_reversed else 1]:
        other, displaced = others[..., row, None], order[..., row, None].clone()
        order[..., row, None] = order.gather(-1, other)
        order.scatter_(-1, other, displaced)
    padded = torch.nn.functional.pad(B, (0, 0, 0, 1), value=torch.nan)
    batch = torch.broadcast_shapes(B.shape[:-2], named.shape[:-1])
    sources = order[..., :rows, None].clamp(max=rows).expand(*batch, *B.shape[-2:])
    return padded.expand(*batch, -1, -1).gather(-2, sources)

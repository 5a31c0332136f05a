"""The update in plain PyTorch, by the kernel's own steps."""

import torch
from torch import Tensor


def reference(L: Tensor, V: Tensor, downdate: bool, upper: bool) -> tuple[Tensor, Tensor]:
    """The new factors, and info."""
    batch, sign = torch.broadcast_shapes(L.shape[:-2], V.shape[:-2]), -1 if downdate else 1
    columns = (L if upper else L.mT).triu().expand(*batch, -1, -1).clone(memory_format=torch.contiguous_format)
    if not V.shape[-1]:  # as in the kernel, a column of zeros carries Inf and NaN to their row's diagonal
        V = V.new_zeros(*V.shape[:-1], 1)
    v = V.expand(*batch, -1, -1).clone()
    for j in range(L.shape[-1]):
        row = torch.cat([columns[..., j, j, None], v[..., j, :]], -1)
        unit = row.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(L.dtype).tiny)
        own, rest = (row / unit).split([1, V.shape[-1]], -1)
        root = (own.square() + sign * rest.square().sum(-1, keepdim=True)).sqrt()
        is_idle = (own == 0) & (root == 0)
        cosine, sines = (own.abs() / root).masked_fill(is_idle, 1), (rest / root).masked_fill(is_idle, 0)
        old, below = columns[..., j, j + 1 :] * torch.ones_like(own).copysign(own), v[..., j + 1 :, :]
        new = cosine * old + sign * (below * sines[..., None, :]).sum(-1)
        below -= (old / (1 + cosine) + new / (1 + cosine))[..., None] * sines[..., None, :]
        columns[..., j, j:] = torch.cat([root * unit, new], -1)
    diagonal = columns.diagonal(dim1=-2, dim2=-1)
    passed = ((diagonal > 0) & diagonal.isfinite()).cumprod(-1).sum(-1)
    return columns if upper else columns.mT, (passed + 1).masked_fill(passed == L.shape[-1], 0).int()

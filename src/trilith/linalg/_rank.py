"""Whether a QR factorisation shows that the rank is not full."""

import torch
from torch import Tensor

from trilith.linalg._formulas import product
from trilith.linalg._reflectors import times_q
from trilith.linalg._solves import triangular_inverse

_ROUNDINGS = 4  # in eps: the entries themselves cannot tell columns apart that are closer
_MOST_MISMATCH = 0.25  # it is at least 1 where columns depend on each other
_POWER_STEPS = 3


def is_deficient(tall: Tensor, packed: Tensor, tau: Tensor, scales: Tensor, rcond: float | None) -> Tensor:
    """As int32, for a matrix whose columns were divided by `scales`. One that is not finite is not called deficient.

    R's least singular value may be only the factorisation's error, which can be many eps on constant columns. So Q R
    must also agree with the matrix in that direction.
    """
    if not tall.shape[-1]:
        return tall.new_zeros(tall.shape[:-2], dtype=torch.int32)
    r = packed[..., : tall.shape[-1], :].triu()
    lengths = r.norm(dim=-2, keepdim=True)
    inverse = triangular_inverse(unit := r / lengths, upper=True)
    stretch, direction = _largest_singular_pair(inverse)
    mismatch = product(tall, product(inverse, direction) / lengths.mT) - times_q(packed, tau, direction)
    is_full: Tensor = mismatch.norm(dim=(-2, -1)) < _MOST_MISMATCH
    is_full &= stretch * _largest_singular_pair(unit)[0] * (_ROUNDINGS * torch.finfo(r.dtype).eps) < 1
    if rcond is not None and rcond > 0:
        given = r * (scales / scales.amax(-1, keepdim=True))
        sizes = (_largest_singular_pair(each)[0] for each in (given, triangular_inverse(given, upper=True)))
        is_full &= next(sizes) * rcond * next(sizes) < 1
    return (~is_full & scales.isfinite().all(-1)[..., 0]).int()


def _largest_singular_pair(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The value, from below, and its right vector. Power iteration starts at the longest column."""
    largest = matrices.abs().amax((-2, -1))
    matrices = matrices / largest[..., None, None]
    vector = matrices.take_along_dim(matrices.norm(dim=-2, keepdim=True).argmax(-1, keepdim=True), -1)
    for _ in range(_POWER_STEPS):
        matrices = matrices.mT
        vector = product(matrices, vector / vector.norm(dim=-2, keepdim=True))
    length = vector.norm(dim=-2, keepdim=True)
    return largest * length[..., 0, 0], vector / length

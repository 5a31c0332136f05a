"""Least squares, by QR."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._tensor.checks import Array, as_input, as_operand
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._tensor.layouts import distinct_members
from trilith._torch.call_cache import note, only_reads
from trilith._torch.internals import is_plain_call
from trilith._torch.library import on_own_shards
from trilith.linalg._failures import SINGULAR
from trilith.linalg._formulas import product
from trilith.linalg._general import is_taken_for_vectors
from trilith.linalg._qr import QR
from trilith.linalg._reflectors import GEQRF, ORMQR
from trilith.linalg._solves import SOLVE_TRIANGULAR, as_right_hand_side, triangular_inverse

_ROUNDINGS = 4  # columns that depend on each other seem to be apart by fewer eps than this
_POWER_STEPS = 3
_DEFICIENT = SINGULAR._replace(problem="A does not have full rank, to working precision or by rcond")


class LstsqResult(NamedTuple):
    """What `lstsq` returns. Its fields have PyTorch's names."""

    solution: Tensor
    residuals: Tensor
    """Each right-hand side's sum of squared residuals, if A has more rows than columns. Otherwise it is empty."""
    rank: Tensor
    """int64, of A's batch shape."""
    singular_values: Tensor
    """Empty."""


@only_reads
def lstsq(A: Array, B: Array, rcond: float | None = None) -> LstsqResult:
    """Return the shortest `X` that minimises the norm of `A @ X - B`, column by column.

    This waits for the GPU, to learn whether to raise.

    Args:
        A: float32 or float64, of shape (..., m, n). Its rank is judged with its columns scaled to unit norm; or its
            rows, if there are fewer of those.
        B: (..., m, k), with a batch that broadcasts with that of `A`; or vectors: (m,), or of shape `A.shape[:-1]`.
        rcond: Also count singular values of `A` itself as zero, below this share of the largest.

    Raises:
        SingularMatrixError: An estimate of the condition number shows that the rank is not full.
    """
    if rcond is not None and (isinstance(rcond, bool) or not isinstance(rcond, int | float) or math.isnan(rcond)):
        raise ArgumentError(f"rcond is {rcond!r}, but a number or None is needed")
    a, given = as_operand("A", A, 2, WIDE_TYPES), as_input("B", B)
    are_vectors, (rows, columns) = is_taken_for_vectors(given.shape, a), a.shape[-2:]
    b = as_right_hand_side(given[..., None] if are_vectors else given, "A", a.mT)
    note(None)
    is_plain = is_plain_call(a, b)
    distinct = distinct_members(a) if is_plain else a
    if rows < columns:
        r, q = QR(distinct.mT, "reduced")
        x = product(SOLVE_TRIANGULAR(r.mT, b, False, True, False).mT, q.mT).mT
    elif is_plain and distinct.shape[:-2] == b.shape[:-2]:
        packed, tau = GEQRF(distinct)
        r, projected = packed[..., :columns, :].triu(), ORMQR(packed, tau[..., None, :], b, True, True)
        x = SOLVE_TRIANGULAR(r, projected[..., :columns, :], True, True, False)
    else:
        r, q = QR(distinct, "reduced")
        x = SOLVE_TRIANGULAR(r, product(q.mT, b), True, True, False)
    info = on_own_shards(lambda each: _is_deficient(each, rcond), r.detach())
    _DEFICIENT.raise_first(info, "lstsq", "geqrf and ormqr")

    x = x.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), -1, -1).mT.contiguous().mT
    residuals = (product(a, x) - b).square().sum(-2) if rows > columns else a.new_empty(0)
    rank = a.new_full(a.shape[:-2], min(rows, columns), dtype=torch.int64)
    return LstsqResult(x[..., 0] if are_vectors else x, residuals, rank, a.new_empty(0))


def _is_deficient(r: Tensor, rcond: float | None) -> Tensor:
    """As int32. What is not finite gives NaN, and is not called deficient."""
    if not r.shape[-1]:
        return r.new_zeros(r.shape[:-2], dtype=torch.int32)
    sizes = r.abs().amax(-2, keepdim=True)
    scaled = r / sizes
    is_full = _condition(scaled / scaled.norm(dim=-2, keepdim=True)) * (_ROUNDINGS * torch.finfo(r.dtype).eps) < 1
    if rcond is not None and rcond > 0:
        is_full = is_full & (_condition(r / sizes.amax(-1, keepdim=True)) * rcond < 1)
    return (~is_full & sizes.isfinite().all(-1)[..., 0]).int()


def _condition(r: Tensor) -> Tensor:
    return _norm(r) * _norm(triangular_inverse(r, upper=True))


def _norm(matrices: Tensor) -> Tensor:
    """The 2-norm, from below: power iteration from the longest column, which is within the order's root of it."""
    longest = matrices.norm(dim=-2, keepdim=True).argmax(-1, keepdim=True)
    vector = matrices.take_along_dim(longest, -1)
    for _ in range(_POWER_STEPS):
        matrices = matrices.mT
        vector = product(matrices, vector / vector.norm(dim=-2, keepdim=True))
    length: Tensor = vector.norm(dim=(-2, -1))
    return length

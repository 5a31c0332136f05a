"""A matrix's numerical rank, and two factors that have that many columns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith.linalg._formulas import identity_like, product, transposed_if
from trilith.linalg._graded import Factor
from trilith.linalg._qr import QR
from trilith.linalg._solves import SOLVE_TRIANGULAR
from trilith.linalg._svd import SVD

_ROUNDINGS = 4  # in eps: the entries themselves cannot tell columns apart that are closer
_WIDE_ROUNDINGS = 64  # centring leaves a wide matrix's rows dependent, but only to within its means' roundings


class RankFactors(NamedTuple):
    """The matrix is `left @ right.mT`, but for the directions that were dropped."""

    left: Factor
    right: Factor
    kept: Tensor
    """A row of flags, with as many leading ones as the rank."""
    values: Tensor
    """A row: its singular values, if it was judged as it is."""


class _Scaling(NamedTuple):
    """The divisors of a matrix's rows and of its columns, each as a column."""

    rows: Tensor
    columns: Tensor
    r: Tensor
    """Of the result, or of its transpose if that is taller."""


def rank_factors(a: Tensor, rcond: float | None) -> RankFactors:
    """For matrices that are not empty. One that is not finite gets NaN, and a rank of 0.

    On constant columns QR's error can be hundreds of eps, and would pass for a singular value. So the values come from
    a second QR, of the matrix times the singular vectors. Its error in a short column is as much smaller.
    """
    eps, count = torch.finfo(a.dtype).eps, min(a.shape[-2:])
    rows, columns, r = _equilibrated(a) if rcond is None else _as_given(a)
    long, short = (columns, rows) if _is_wide(a) else (rows, columns)
    # Exact zeros bound the rank, though the vectors' errors give them values.
    zeros = (r == 0).all(-2, keepdim=True).sum(-1, True).maximum((r.diagonal(0, -2, -1) == 0).any(-1)[..., None, None])
    may_count = torch.arange(count, device=a.device) < count - zeros
    lengths = r.norm(dim=-2, keepdim=True).mT if rcond is None else torch.ones_like(short)
    divisors = lengths.masked_fill(lengths == 0, 1)
    v = SVD(r.div_(divisors.mT), "reduced")[2]
    tall = _tall((a / rows).div_(columns.mT))  # made again, since the SVD needed the room
    r = _r_of(turned := product(tall, v / divisors))
    values = r.diagonal(dim1=-2, dim2=-1).abs()[..., None, :]
    largest = values.amax(-1, keepdim=True)
    roundings = max(_ROUNDINGS, min(a.shape[-1], _WIDE_ROUNDINGS)) if _is_wide(a) else _ROUNDINGS
    least = (roundings * largest).clamp(min=math.sqrt(count)) * eps if rcond is None else rcond * largest
    kept = (values > least) & may_count
    # A dropped column's part along the kept ones is the error of its vector, which this takes out.
    v = product(v, SOLVE_TRIANGULAR(r.where(kept & kept.mT, identity_like(r)), r * kept.mT, True, True, False).mT)
    values, order = values.sort(dim=-1, descending=True, stable=True)  # the first QR's error can outrank a real value
    kept = (values > least) & may_count
    is_full = kept[..., -1:]  # then the matrix itself is one factor, and nothing has been rounded
    turned = tall.where(is_full, turned.take_along_dim(order, -1).mul_(kept))
    v = identity_like(v).where(is_full, v.take_along_dim(order, -1))
    weights, unit = _with_room(short)
    first = Factor(turned, *_with_room(long), eps * _largest(turned, (-2, -1)))
    second = Factor(v, weights * lengths.masked_fill(is_full, 1), unit, eps * largest / values.where(kept, largest))
    left, right = (second, first) if _is_wide(a) else (first, second)
    return RankFactors(left, right, kept, values * short.mT)


def _as_given(a: Tensor) -> _Scaling:
    """One unit for the whole matrix. It goes to the shorter side, by which the singular values are multiplied."""
    unit, one = _scales(a, (-2, -1)), a.new_ones(())
    rows, columns = (unit, one) if _is_wide(a) else (one, unit)
    return _Scaling(rows.expand_as(a[..., :1]), columns.expand_as(a.mT[..., :1]), _r_of(a / unit))


def _equilibrated(a: Tensor) -> _Scaling:
    """With its columns scaled; and then, if there are fewer of them, its rows."""
    scaled = a / (units := _scales(a, (-2,)))
    sizes = _scales(scaled, (-1,)) if _is_wide(a) else torch.ones_like(a[..., :1])
    return _Scaling(sizes, units.mT, _r_of(scaled.div_(sizes)))


def _r_of(a: Tensor) -> Tensor:
    r: Tensor = QR(_tall(a), "r")[0]
    return r


def _scales(matrices: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Powers of two, near the largest entries. NaN where one is not finite."""
    sizes = _largest(matrices, axes)
    scales: Tensor = (sizes / (2 * sizes.frexp().mantissa)).masked_fill(sizes == 0, 1)
    return scales


def _largest(matrices: Tensor, axes: tuple[int, ...]) -> Tensor:
    sizes: Tensor = torch.linalg.vector_norm(matrices, torch.inf, axes, keepdim=True)
    return sizes


def _with_room(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Over a unit, which is 1 unless they are near an end of the range; and that unit."""
    reach, largest = math.frexp(torch.finfo(weights.dtype).max)[1], weights.amax(-2, keepdim=True)
    unit = largest / largest.clamp(2.0 ** (-reach // 2), 2.0 ** (3 * reach // 4))
    return weights / unit, unit


def _tall(a: Tensor) -> Tensor:
    return transposed_if(_is_wide(a), a)


def _is_wide(a: Tensor) -> bool:
    return a.shape[-2] < a.shape[-1]

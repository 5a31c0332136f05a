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
_MANY_DIGITS = 0.4  # as a share of the type's
_TRUST = 16  # a column counts by this power of its share of entries that are not zero
_MOST_WEIGHT = 0.8  # as a share of the exponents' range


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
    lengths = r.norm(dim=-2, keepdim=True).mT if rcond is None else torch.ones_like(short)
    divisors = lengths.masked_fill(lengths == 0, 1)
    v = SVD(r.div_(divisors.mT), "reduced")[2]
    tall = _tall((a / rows).div_(columns.mT))  # made again, since the SVD needed the room
    r = _r_of(turned := product(tall, v / divisors))
    values = r.diagonal(dim1=-2, dim2=-1).abs()[..., None, :]
    largest = values.amax(-1, keepdim=True)
    least = (_ROUNDINGS * largest).clamp(min=math.sqrt(count)) * eps if rcond is None else rcond * largest
    kept = values > least
    # A dropped column's part along the kept ones is the error of its vector, which this takes out.
    v = product(v, SOLVE_TRIANGULAR(r.where(kept & kept.mT, identity_like(r)), r * kept.mT, True, True, False).mT)
    values, order = values.sort(dim=-1, descending=True, stable=True)  # the first QR's error can outrank a real value
    kept = values > least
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
    """With its columns scaled; and first its rows, where heavy ones would hide what the light ones determine.

    Any rows look weighted that merely differ, as a polynomial's do, and scaling those can cost as much as it shifts
    the columns' units. So a pivot has to gain many digits; or to gain more than that shift, and end far above noise.
    """
    eps, weights = torch.finfo(a.dtype).eps, _row_weights(a)
    plain, weighted = _over_weights(a, torch.ones_like(weights)), _over_weights(a, weights)
    shifts = weighted.columns / plain.columns
    before, after = _pivot_sizes(plain.r), _pivot_sizes(weighted.r)
    cost = (_ROUNDINGS * shifts.amax(-2, True) / shifts.amin(-2, True)).where(after > eps**0.5, torch.inf)
    is_weighted = (after > before * cost.clamp_(max=eps**-_MANY_DIGITS)).any(-1, keepdim=True)
    return _Scaling(*(x.where(is_weighted, y) for x, y in zip(weighted, plain, strict=True)))


def _row_weights(a: Tensor) -> Tensor:
    """Each row's largest entry, against the columns' geometric means. The columns' units do not change that.

    A column with zeros meets only some of the weights. So the fullest columns give a first guess, which corrects it.
    """
    is_present, most = a != 0, _MOST_WEIGHT * math.log2(torch.finfo(a.dtype).max)
    logs, counts = a.abs().log2_().masked_fill_(~is_present, torch.nan), is_present.sum(-2, True, dtype=a.dtype)
    logs -= logs.nansum(-2, keepdim=True) / counts
    trust = (counts / counts.amax(-1, keepdim=True)).pow_(_TRUST).clamp_(min=torch.finfo(a.dtype).eps)
    guess = (logs * trust).nansum(-1, keepdim=True) / (is_present * trust).sum(-1, keepdim=True)
    logs -= (logs - guess).nansum(-2, keepdim=True) / counts
    return logs.nan_to_num_(-torch.inf).amax(-1, keepdim=True).clamp_(-most, most).round_().exp2_()


def _over_weights(a: Tensor, weights: Tensor) -> _Scaling:
    scaled = a / weights
    scaled /= (units := _scales(scaled, (-2,)))
    if _is_wide(a):
        scaled /= (sizes := _scales(scaled, (-1,)))
        weights = weights * sizes
    return _Scaling(weights, units.mT, _r_of(scaled))


def _r_of(a: Tensor) -> Tensor:
    r: Tensor = QR(_tall(a), "r")[0]
    return r


def _pivot_sizes(r: Tensor) -> Tensor:
    """A sorted row of their shares of their columns. Those that are only noise count alike."""
    shares: Tensor = r.diagonal(dim1=-2, dim2=-1).abs()[..., None, :] / r.norm(dim=-2, keepdim=True)
    return shares.nan_to_num_().clamp_(min=_ROUNDINGS * torch.finfo(r.dtype).eps).sort().values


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

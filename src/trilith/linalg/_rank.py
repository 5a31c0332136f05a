"""A matrix's numerical rank, and the QR of two factors that have that many columns.

The matrices are not empty. One that is not finite gets NaN, and a rank of 0.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._tensor.dtypes import power_of_two_below
from trilith.linalg._formulas import identity_like, product, transposed_if
from trilith.linalg._graded import Factor, PivotedQr, graded_qr, plain_qr
from trilith.linalg._pinv import largest_entries
from trilith.linalg._qr import QR
from trilith.linalg._solves import SOLVE_TRIANGULAR
from trilith.linalg._svd import SVD

_ROUNDINGS = 4  # in eps: the entries themselves cannot tell columns apart that are closer
_WIDE_ROUNDINGS = 64  # centring leaves a wide matrix's rows dependent, but only to within its means' roundings

_Threshold = Callable[[Tensor], Tensor]
"""From the largest singular value, to the largest that counts as zero."""


class _Split(NamedTuple):
    """A tall matrix is `long @ short.mT`, but for the directions that were dropped.

    Below full rank, it is the matrix with its columns divided by their lengths.
    """

    long: Tensor
    short: Tensor
    kept: Tensor
    """A row of flags, with as many leading ones as the rank."""
    values: Tensor
    """A row: the singular values."""


def factors_as_given(a: Tensor, rcond: float) -> tuple[Tensor, ...]:
    """The fields of `left` and of `right`, for A = left @ right.mT; its singular values; and its rank."""
    scale = _powers_of_two(largest_entries(a))
    long, short, kept, values = _split(lambda: _tall(a / scale), None, lambda largest: rcond * largest)
    weight, unit = _with_room(scale)
    of_long, of_short = plain_qr(long, kept), plain_qr(short.mul_(weight), kept)
    of_short.scales.div_(unit)
    left, right = (of_short, of_long) if _is_wide(a) else (of_long, of_short)
    return *left, *right, values.mul_(scale)[..., 0, :], kept.sum((-2, -1))


def factors_in_any_units(a: Tensor) -> tuple[Tensor, ...]:
    """The same without the values. Before the rank come the fields of `right / units`, and that column of units."""
    scales, lengths, units = _column_sizes(a)
    left, right, kept = _wide_factors(a, scales) if _is_wide(a) else _tall_factors(a, scales, lengths)
    weights, unit = _with_room(scales.mT)
    of_right = graded_qr(right._replace(weights=weights * right.weights), kept)
    of_right.scales.div_(unit)
    of_scaled = plain_qr(right.basis.mul_((scales / units).mT.mul_(right.weights)), kept)
    return *left, *of_right, *of_scaled, units.mT, kept.sum((-2, -1))


def _column_sizes(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Three rows: their scales; their norms once they are divided by those; and their root mean squares.

    The first and the last have a floor. Without it, a column that underflows would get an unknown that overflows,
    and its rounding errors would add to the rank.
    """
    limits, sizes = torch.finfo(a.dtype), largest_entries(a, (-2,))
    largest = sizes.amax(-1, keepdim=True)
    floor = (largest * limits.eps**2).clamp_(limits.tiny, limits.tiny / limits.eps).clamp_(max=largest)
    scales = _powers_of_two(sizes).clamp_(min=floor)
    lengths = (a / scales).norm(dim=-2, keepdim=True)
    units = (lengths / math.sqrt(a.shape[-2])).mul_(scales).hypot_(floor.clamp_(min=limits.tiny))
    return scales, lengths, units.masked_fill_(sizes == 0, limits.max).clamp_(max=limits.max)


def _tall_factors(a: Tensor, scales: Tensor, lengths: Tensor) -> tuple[PivotedQr, Factor, Tensor]:
    """Of `a / scales`; and which of their columns count."""
    split, right = _split_by_lengths(lambda: a / scales, lengths, _threshold(a, _ROUNDINGS))
    return plain_qr(split.long, split.kept), right, split.kept


def _wide_factors(a: Tensor, scales: Tensor) -> tuple[PivotedQr, Factor, Tensor]:
    """The same, for which the rows are scaled too."""
    scaled = a / scales
    rows = _powers_of_two(largest_entries(scaled, (-1,)))
    lengths = scaled.div_(rows).norm(dim=-1, keepdim=True).mT
    del scaled
    roundings = max(_ROUNDINGS, min(a.shape[-1], _WIDE_ROUNDINGS))
    split, left = _split_by_lengths(lambda: (a / scales).div_(rows).mT, lengths, _threshold(a, roundings))
    left.weights.mul_(rows)
    right = Factor(split.long, a.new_ones(()), largest_entries(split.long).mul_(torch.finfo(a.dtype).eps))
    return graded_qr(left, split.kept), right, split.kept


def _threshold(a: Tensor, roundings: int) -> _Threshold:
    eps = torch.finfo(a.dtype).eps
    return lambda largest: (roundings * eps * largest).clamp_(min=math.sqrt(min(a.shape[-2:])) * eps)


def _split_by_lengths(make_tall: Callable[[], Tensor], lengths: Tensor, threshold: _Threshold) -> tuple[_Split, Factor]:
    """Also the short factor, with the weights that restore those lengths."""
    divisors = lengths.clamp(min=1)  # only a column under the floor is shorter
    split = _split(make_tall, divisors, threshold)
    largest = split.values[..., :1]
    noise = (largest / split.values.where(split.kept, largest)).mul_(torch.finfo(lengths.dtype).eps)
    return split, Factor(split.short, divisors.mul_(lengths.sign()).masked_fill_(split.kept[..., -1:], 1).mT, noise)


def _split(make_tall: Callable[[], Tensor], lengths: Tensor | None, threshold: _Threshold) -> _Split:
    """Judge the rank with the columns divided by any `lengths`. The matrix is made twice, as the SVD needs the room.

    On constant columns QR's error can be hundreds of eps, and would pass for a singular value. So the values come from
    a second QR, of the matrix times the singular vectors. Its error in a short column is as much smaller.
    """
    r = QR(make_tall(), "r")[0]
    # Exact zeros bound the rank, though the vectors' errors give them values.
    may_count = torch.arange(r.shape[-1], device=r.device) < r.any(-2, keepdim=True).sum(-1, keepdim=True)
    may_count[..., -1].logical_and_(r.diagonal(dim1=-2, dim2=-1).all(-1, keepdim=True))
    v = SVD(r if lengths is None else r.div_(lengths), "reduced")[2]
    tall = make_tall()
    r = QR(turned := product(tall, v if lengths is None else v / lengths.mT), "r")[0]
    values = r.diagonal(dim1=-2, dim2=-1)[..., None, :].abs().mul_(may_count)
    least = threshold(values.amax(-1, keepdim=True))
    kept = values > least
    # A dropped column's part along the kept ones is the error of its vector, which this takes out.
    r = SOLVE_TRIANGULAR(r.mul_(kept.mT).where(kept, identity := identity_like(r)), r, True, True, False)
    v = product(v, r.mT)
    del r
    values, order = values.sort(dim=-1, descending=True, stable=True)  # the first QR's error can outrank a real value
    kept = values > least
    is_full = kept[..., -1:]  # then the matrix itself is one factor, and nothing has been rounded
    torch.where(is_full, tall, turned.gather(-1, order.expand_as(turned)).mul_(kept), out=turned)
    torch.where(is_full, identity, v.gather(-1, order.expand_as(v)), out=v)
    return _Split(turned, v, kept, values)


def _powers_of_two(sizes: Tensor) -> Tensor:
    """Near them; or 1, for zero and what is not finite."""
    return power_of_two_below(sizes).nan_to_num_(1)


def _with_room(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Over a unit, which is 1 unless they are near an end of the range; and that unit."""
    reach, largest = math.frexp(torch.finfo(weights.dtype).max)[1], weights.amax(-2, keepdim=True)
    unit = largest / largest.clamp(2.0 ** (-reach // 2), 2.0 ** (3 * reach // 4))
    return weights / unit, unit


def _tall(a: Tensor) -> Tensor:
    return transposed_if(_is_wide(a), a)


def _is_wide(a: Tensor) -> bool:
    return a.shape[-2] < a.shape[-1]

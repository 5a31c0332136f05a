"""QR of a matrix whose rows have weights that may be any distance apart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith.linalg._formulas import identity_like, product
from trilith.linalg._lu import GETRF, LASWP
from trilith.linalg._pinv import largest_entries
from trilith.linalg._reflectors import GEQRF, ORMQR, times_q
from trilith.linalg._solves import SOLVE_TRIANGULAR

_MOST_SPREAD = 16  # of the pivot rows' weights, for a matrix to be factored as it is
_PREFERENCE = 0.4  # the share of the digits by which pivoting may favour heavy rows
_ROUNDINGS = 4  # a coefficient within so many of its likely errors, times the root of the order, may be noise,
_MOST_NOISE = 2.0**-6  # unless it is larger than this


class Factor(NamedTuple):
    """`weights * basis`, which is tall. Its columns past the rank are zero."""

    basis: Tensor
    """Well scaled."""
    weights: Tensor
    """A column, with room at both ends of the range."""
    noise: Tensor
    """A row: the likely error of each column's entries."""


class PivotedQr(NamedTuple):
    """A tall F, as `F (L U)^-1 diag(scales) = P Q R`. R has no zero on its diagonal; scales are zero past the rank.

    Pivots and scales are columns, and tau is a row. If the pivots are empty, so is `lu`, and P, L and U are left out.
    """

    pivots: Tensor
    packed: Tensor
    tau: Tensor
    lu: Tensor
    """Not inverted, since a product with the inverse would leave a residual that grows with the condition number."""
    scales: Tensor

    def fitted(self, b: Tensor) -> Tensor:
        """F^+ b."""
        turned = self._turned(b)[..., : self.tau.shape[-1], :]
        x: Tensor = SOLVE_TRIANGULAR(_square(self.packed), turned, True, True, False).mul_(self.scales)
        return _lu_solved(self.lu, x, is_transposed=False) if self.pivots.shape[-2] else x

    def fitted_in_part(self, b: Tensor, limits: Tensor) -> Tensor:
        """The same without pivots, by the columns before the first whose unknown, as the last, reaches its limit."""
        turned, r = self._turned(b)[..., : self.tau.shape[-1], :], _square(self.packed)
        is_within = (turned / r.diagonal(dim1=-2, dim2=-1)[..., None]).abs_() < limits
        x: Tensor = SOLVE_TRIANGULAR(r, turned * is_within.cumprod(-2, dtype=r.dtype), True, True, False)
        return x

    def shortest(self, b: Tensor) -> Tensor:
        """The transpose of that."""
        changed = _lu_solved(self.lu.mT, b, is_transposed=True) if self.pivots.shape[-2] else b
        short = SOLVE_TRIANGULAR(_square(self.packed).mT, changed * self.scales, False, True, False)
        return self._swapped(times_q(self.packed, self.tau, short), is_reversed=True)

    def complement(self, b: Tensor, rank: Tensor) -> Tensor:
        """The part of `b` that is orthogonal to F's columns."""
        rest = self._turned(b) * (torch.arange(b.shape[-2], device=b.device)[:, None] >= rank)
        return self._swapped(ORMQR(self.packed, self.tau, rest, True, False), is_reversed=True)

    def _turned(self, b: Tensor) -> Tensor:
        turned: Tensor = ORMQR(self.packed, self.tau, self._swapped(b, is_reversed=False), True, True)
        return turned

    def _swapped(self, b: Tensor, is_reversed: bool) -> Tensor:
        swapped: Tensor = LASWP(b, self.pivots, is_reversed) if self.pivots.shape[-2] else b
        return swapped


def plain_qr(tall: Tensor, kept: Tensor) -> PivotedQr:
    """For rows without weights. `kept` is a row of flags, for the columns that count."""
    batch = tall.shape[:-2]
    pivots, lu = tall.new_empty((*batch, 0, 1), dtype=torch.int32), tall.new_empty((*batch, 0, 0))
    return PivotedQr(pivots, *_reflectors(tall, kept), lu, kept.mT.to(tall.dtype))


def graded_qr(factor: Factor, kept: Tensor) -> PivotedQr:
    """Where heavy rows depend on each other, their rounding errors would outweigh the light rows.

    The basis is then changed to echelon form, in which such errors stand alone and can be dropped.
    """
    basis, weights, _ = factor
    echelon, lu, scales = _echelon_form(factor, kept)
    pivots = GETRF(echelon.mul_(weights), True)[1][..., None]
    leading = _leading(LASWP(weights, pivots, False), kept)
    lightest, heaviest = leading.where(kept, leading[..., :1]).aminmax(dim=-1, keepdim=True)
    is_graded = heaviest > lightest.mul_(_MOST_SPREAD)
    torch.where(is_graded, lu, identity_like(lu), out=lu)
    echelon = LASWP(torch.where(is_graded, echelon, weights * basis, out=echelon), pivots, False)
    return PivotedQr(pivots, *_reflectors(echelon, kept), lu, scales.where(is_graded, kept).mT)


def _reflectors(tall: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    packed, tau = GEQRF(tall)
    packed.diagonal(dim1=-2, dim2=-1).masked_fill_(~kept[..., 0, :], 1)
    return packed, tau[..., None, :]


def _echelon_form(factor: Factor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's coefficients in some independent rows, which are heavy if they can be; and those rows' LU and scales.

    Coefficients that may be noise are dropped where the row then changes by no more than its own errors. Those in
    lighter rows do the harm, and are tried alone first. But noise in nearly parallel rows cancels only as a whole.
    """
    basis, weights, noise = factor
    pivots, echelon, lu, scales = _eliminated(basis, _drawn_together(weights), kept)
    slack = echelon.norm(dim=-1, keepdim=True).add_(1).mul_(_ROUNDINGS * math.sqrt(kept.shape[-1]))
    # Of a coefficient in each of the chosen rows.
    errors = _lu_solved(lu, scales[..., 0, :].diag_embed(), is_transposed=False).mul_(noise.mT).norm(2, -2, True)
    is_small = echelon.abs() < (errors * slack).clamp_(max=_MOST_NOISE)
    chosen, weights = _square(LASWP(basis, pivots, False)) / noise, LASWP(weights, pivots, False)
    is_in_lighter = weights > _MOST_SPREAD * _leading(weights, kept)
    for is_tried in (is_in_lighter.logical_and_(is_small), is_small):
        changes = largest_entries(product(echelon * is_tried, chosen), (-1,))
        echelon.masked_fill_(is_tried.logical_and_(changes < slack), 0)
    return LASWP(echelon, pivots, True), lu, scales


def _eliminated(basis: Tensor, preferences: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """LU's pivots; each row's coefficients in the pivot rows, which come first; and those rows' LU and preferences."""
    factors, pivots, _ = GETRF(preferences * basis, True)
    preferences = LASWP(preferences, pivots := pivots[..., None], False)
    scales, square = _leading(preferences, kept) * kept, _square(factors)
    lu = torch.where(kept & kept.mT, square, identity_like(square), out=torch.empty_like(square))
    factors.tril_(-1).diagonal(dim1=-2, dim2=-1).copy_(kept[..., 0, :])
    return pivots, SOLVE_TRIANGULAR(lu, factors, False, False, True).mul_(scales).div_(preferences), lu, scales


def _lu_solved(lu: Tensor, b: Tensor, is_transposed: bool) -> Tensor:
    """Transposed factors have their ones in the upper triangle."""
    b = SOLVE_TRIANGULAR(lu, b, False, True, not is_transposed)
    x: Tensor = SOLVE_TRIANGULAR(lu, b, True, True, is_transposed)
    return x


def _drawn_together(weights: Tensor) -> Tensor:
    """Powers of two in the same order, but so close that no rounding error can become a pivot."""
    logs = weights.log2()
    logs.sub_(logs.nan_to_num(neginf=torch.inf).amin(-2, keepdim=True)).clamp_(min=0)
    most = -_PREFERENCE * math.log2(torch.finfo(weights.dtype).eps)
    return logs.div_(logs.amax(-2, keepdim=True).div_(most).clamp_(min=1)).round_().exp2_()


def _leading(weights: Tensor, kept: Tensor) -> Tensor:
    """Those of the pivot rows, as a row."""
    return weights[..., : kept.shape[-1], :].mT


def _square(tall: Tensor) -> Tensor:
    return tall[..., : tall.shape[-1], :]

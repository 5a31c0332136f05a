"""QR of a matrix whose rows have weights that may be any distance apart."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trilith.linalg._formulas import identity_like, product
from trilith.linalg._lu import GETRF, LASWP
from trilith.linalg._reflectors import GEQRF, ORMQR, times_q
from trilith.linalg._solves import SOLVE_TRIANGULAR

_MOST_SPREAD = 16  # of the pivot rows' weights, for a matrix to be factored as it is
_PREFERENCE = 0.4  # the share of the digits by which pivoting may favour heavy rows
_ROUNDINGS = 4  # a coefficient within so many of its likely errors, times the root of the order, may be noise,
_MOST_NOISE = 2.0**-6  # unless it is larger than this


class Factor(NamedTuple):
    """`unit * weights * basis`, which is tall. Its columns past the rank are zero."""

    basis: Tensor
    """Well scaled."""
    weights: Tensor
    """A column, with room at both ends of the range."""
    unit: Tensor
    noise: Tensor
    """A row: the likely error of each column's entries."""


class PivotedQr(NamedTuple):
    """`scales * P Q R`, where R has no zero on its diagonal. Scales and pivots are columns, and tau is rows."""

    scales: Tensor
    pivots: Tensor
    packed: Tensor
    tau: Tensor

    def fitted(self, b: Tensor) -> Tensor:
        """(P Q R)^+ (b / scales)."""
        turned = ORMQR(self.packed, self.tau, LASWP(b / self.scales, self.pivots, False), True, True)
        x: Tensor = SOLVE_TRIANGULAR(_square(self.packed), turned[..., : self.tau.shape[-1], :], True, True, False)
        return x

    def shortest(self, b: Tensor) -> Tensor:
        """The transpose of that."""
        short = SOLVE_TRIANGULAR(_square(self.packed).mT, b, False, True, False)
        x: Tensor = LASWP(times_q(self.packed, self.tau, short), self.pivots, True)
        return x.div_(self.scales)

    def complement(self, b: Tensor, rank: Tensor) -> Tensor:
        """The part of `b` that is orthogonal to so many first columns, if all scales are equal."""
        turned = ORMQR(self.packed, self.tau, LASWP(b, self.pivots, False), True, True)
        rest = turned * (torch.arange(b.shape[-2], device=b.device)[:, None] >= rank)
        x: Tensor = LASWP(ORMQR(self.packed, self.tau, rest, True, False), self.pivots, True)
        return x


def graded_qr(factor: Factor, kept: Tensor) -> tuple[PivotedQr, Tensor]:
    """Factor the matrix times some M, and return that M too. `kept` is a row of flags, for the columns that count.

    Where heavy rows depend on each other, their rounding errors would outweigh the light rows. M then brings the basis
    to echelon form, in which such errors stand alone and can be dropped.
    """
    basis, weights, unit, _ = factor
    echelon, change = _echelon_form(factor, kept)
    lu = _Elimination(echelon.mul_(weights), weights, kept)
    pivots, leading = lu.pivots, lu.leading
    is_graded = (leading * kept).amax(-1, True) > _MOST_SPREAD * leading.where(kept, torch.inf).amin(-1, True)
    del lu
    echelon = LASWP(echelon.where(is_graded, weights * basis), pivots, False)
    change = change.where(is_graded, identity_like(change)).mul_(kept / unit)
    return PivotedQr(torch.ones_like(weights), pivots, *_reflectors(echelon, kept)), change


def unweighted_qr(factor: Factor, kept: Tensor) -> tuple[PivotedQr, Tensor]:
    """The same for the basis alone, with far less work. The weights become the scales."""
    basis, weights, unit, _ = factor
    pivots = torch.ones_like(kept, dtype=torch.int32).cumsum_(-1).view(*kept.mT.shape)
    change = (kept / unit)[..., 0, :].diag_embed()
    return PivotedQr(weights.where(weights != 0, torch.inf), pivots, *_reflectors(basis, kept)), change


def _reflectors(tall: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    packed, tau = GEQRF(tall)
    packed.diagonal(dim1=-2, dim2=-1).masked_fill_(~kept[..., 0, :], 1)
    return packed, tau[..., None, :]


class _Elimination:
    """LU of a matrix whose rows have been multiplied by weights. Its methods speak of the rows without them."""

    def __init__(self, weighted: Tensor, weights: Tensor, kept: Tensor) -> None:
        self._factors, pivots, _ = GETRF(weighted, True)
        self.pivots: Tensor = pivots[..., None]
        self._weights, self._kept = LASWP(weights, self.pivots, False), kept
        self.leading: Tensor = self._weights[..., : kept.shape[-1], :].mT  # the pivot rows' weights, as a row
        self._square = _square(self._factors).where(kept & kept.mT, identity_like(_square(self._factors)))

    def inverse(self) -> Tensor:
        """Of the pivot rows."""
        lower = SOLVE_TRIANGULAR(self._square, (self.leading * self._kept)[..., 0, :].diag_embed(), False, True, True)
        inverse: Tensor = SOLVE_TRIANGULAR(self._square, lower, True, True, False)
        return inverse

    def coefficients(self) -> Tensor:
        """Of each row in the pivot rows, which come first. This uses up the factors."""
        self._factors.tril_(-1).diagonal(dim1=-2, dim2=-1).copy_(self._kept[..., 0, :])
        weighted: Tensor = SOLVE_TRIANGULAR(self._square, self._factors, False, False, True)
        return weighted.mul_(self.leading).div_(self._weights)


def _echelon_form(factor: Factor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's coefficients in some independent rows, which are heavy if they can be; and the inverse of those.

    Coefficients that may be noise are dropped where the row then changes by no more than its own errors. Those in
    lighter rows do the harm, and are tried alone first. But noise in nearly parallel rows cancels only as a whole.
    """
    basis, weights, _, noise = factor
    preferences = _drawn_together(weights)
    lu = _Elimination(preferences * basis, preferences, kept)
    pivots, inverse, echelon = lu.pivots, lu.inverse(), lu.coefficients()
    del lu
    slack = _ROUNDINGS * math.sqrt(kept.shape[-1]) * (1 + echelon.norm(dim=-1, keepdim=True))
    errors = (noise.mT * inverse).norm(dim=-2, keepdim=True)  # of a coefficient in each of the chosen rows
    is_small = echelon.abs() < (errors * slack).clamp_(max=_MOST_NOISE)
    chosen, weights = _square(LASWP(basis, pivots, False)) / noise, LASWP(weights, pivots, False)
    for is_tried in (is_small & (weights > _MOST_SPREAD * weights[..., : kept.shape[-1], :].mT), is_small):
        changes = product(echelon * is_tried, chosen).abs_().amax(-1, keepdim=True)
        echelon.masked_fill_(is_tried & (changes < slack), 0)
    return LASWP(echelon, pivots, True), inverse


def _drawn_together(weights: Tensor) -> Tensor:
    """Powers of two in the same order, but so close that no rounding error can become a pivot."""
    logs = weights.log2()
    logs = (logs - logs.where(weights > 0, torch.inf).amin(-2, keepdim=True)).clamp_(min=0)
    most = -_PREFERENCE * math.log2(torch.finfo(weights.dtype).eps)
    return logs.mul_(most / logs.amax(-2, keepdim=True).clamp_(min=most)).round_().exp2_()


def _square(tall: Tensor) -> Tensor:
    return tall[..., : tall.shape[-1], :]

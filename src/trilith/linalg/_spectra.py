"""What the eigendecomposition and the SVD share: their reference's handling of failures, and gaps between values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trilith._torch.call_cache import note
from trilith._torch.internals import is_plain_call
from trilith.linalg._formulas import constant_factors

_NOT_FINITE, _NOT_CONVERGED = 1, 2


def with_failures_reported(decompose: Callable[[Tensor], Sequence[Tensor]], read: Tensor) -> list[Tensor]:
    """The results of a function of PyTorch's, and info. They are NaN for a matrix that would make it raise."""
    info = (~read.isfinite()).flatten(-2).any(-1).int() * _NOT_FINITE
    try:
        results = decompose(read.masked_fill(info[..., None, None] != 0, 0))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        for matrix, own in zip(read.reshape(-1, *read.shape[-2:]), info.view(-1), strict=True):
            if not own and not _converges(decompose, matrix):
                own.fill_(_NOT_CONVERGED)
        results = decompose(read.masked_fill(info[..., None, None] != 0, 0))
    return [*(x.masked_fill(info[(..., *[None] * (x.ndim - info.ndim))] != 0, torch.nan) for x in results), info]


def _converges(decompose: Callable[[Tensor], Sequence[Tensor]], matrix: Tensor) -> bool:
    try:
        decompose(matrix)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return False
    return True


def is_followed(a: Tensor) -> bool:
    """Whether a backward pass is to be expected. Vectors are then kept for it; other derivatives compute their own."""
    return a.requires_grad and torch.is_grad_enabled()


def values_and_info(operation: Callable[..., Sequence[Tensor]], a: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """Its first result and its last. Where no derivative can follow, what `expand` repeated is decomposed once."""
    if is_plain_call(a) and 0 in a.stride()[:-2]:
        note(None)
        values, *_, info = constant_factors(operation, a, *options)
        return values.contiguous(), info
    values, *_, info = operation(a, *options)
    return values, info


def over(dividends: Tensor, divisors: Tensor) -> Tensor:
    """A quotient whose derivative does not square the divisor. One that has overflowed gives NaN, and not zero."""
    constant = divisors.detach()
    return dividends / constant / (divisors / constant)


def over_gaps(matrices: Tensor, values: Tensor) -> Tensor:
    """Entry (i, j) over values[j] - values[i], with zeros on the diagonal."""
    return _over_pairs(matrices, values, torch.sub)


def over_sums(matrices: Tensor, values: Tensor) -> Tensor:
    """Entry (i, j) over values[j] + values[i], with zeros on the diagonal."""
    return _over_pairs(matrices, values, torch.add)


def _over_pairs(matrices: Tensor, values: Tensor, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    halves = values / 2  # which cannot overflow when they are joined
    is_diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    divisors = join(halves[..., None, :], halves[..., None]).masked_fill(is_diagonal, 1)
    return over(matrices / 2, divisors).masked_fill(is_diagonal, 0)

"""Least squares, by QR."""

import math
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._tensor.checks import Array, as_input, as_operand
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import note, only_reads
from trilith._torch.library import on_own_shards
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import SINGULAR
from trilith.linalg._formulas import constant_factors, minus, outer_operands, product, transposed_if
from trilith.linalg._general import is_taken_for_vectors
from trilith.linalg._rank import is_deficient
from trilith.linalg._reflectors import GEQRF, ORMQR, times_q
from trilith.linalg._solves import SOLVE_TRIANGULAR, as_right_hand_side, solution_of

_DEFICIENT = SINGULAR._replace(problem="A is not of full rank, to working precision or by rcond")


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
    if rcond is not None and (isinstance(rcond, bool) or not isinstance(rcond, Real) or math.isnan(rcond)):
        raise ArgumentError(f"rcond is {rcond!r}, but a number or None is needed")
    a, given = as_operand("A", A, 2, WIDE_TYPES), as_input("B", B)
    are_vectors, (rows, columns) = is_taken_for_vectors(given.shape, a), a.shape[-2:]
    b = as_right_hand_side(given[..., None] if are_vectors else given, "A", a.mT)
    note(None)
    tall = transposed_if(rows < columns, a)
    *factors, info = constant_factors(_factored, tall, None if rcond is None else float(rcond))
    _DEFICIENT.raise_first(info, "lstsq", "geqrf and ormqr")
    x = _BY_PSEUDOINVERSE(tall, *factors, b, rows < columns)
    residuals = (product(a, x) - b).square().sum(-2) if rows > columns else a.new_empty(0)
    rank = a.new_full(a.shape[:-2], min(rows, columns), dtype=torch.int64)
    return LstsqResult(x[..., 0] if are_vectors else x, residuals, rank, a.new_empty(0))


def _factored(tall: Tensor, rcond: float | None) -> tuple[Tensor, ...]:
    """With each column over a power of two, so that R is well within range. Those and tau are rows."""
    scales = on_own_shards(_column_scales, tall)
    packed, tau = GEQRF(scaled := tall / scales)
    factors = packed, tau[..., None, :], scales
    return *factors, on_own_shards(partial(is_deficient, rcond=rcond), scaled, *factors)


def _column_scales(tall: Tensor) -> Tensor:
    """NaN for a column that is not finite."""
    if not tall.shape[-1]:
        return tall.new_empty(*tall.shape[:-2], 1, 0)
    sizes = torch.linalg.vector_norm(tall, torch.inf, -2, keepdim=True)
    scales: Tensor = (sizes / (2 * sizes.frexp().mantissa)).masked_fill(sizes == 0, 1)
    return scales


def _solved(tall: Tensor, packed: Tensor, tau: Tensor, scales: Tensor, b: Tensor, is_wide: bool) -> Tensor:
    r = packed[..., : packed.shape[-1], :]
    if is_wide:
        return times_q(packed, tau, SOLVE_TRIANGULAR(r.mT, b / scales.mT, False, True, False))
    x: Tensor = SOLVE_TRIANGULAR(r, ORMQR(packed, tau, b, True, True)[..., : r.shape[-1], :], True, True, False)
    return x.div_(scales.mT)


def _layout(packed: Tensor, b: Tensor, is_wide: bool, **_: Tensor) -> dict[str, Result]:
    shape = *solution_of(packed, b).shape[:-2], packed.shape[-2 if is_wide else -1], b.shape[-1]
    return {"out": Result(shape, b.dtype, is_column_major=True)}


def _tangent(tangents: Changes, x: Tensor, b: Tensor, tall: Tensor, *rest: Any) -> Tensor:
    """Golub and Pereyra's formula. At full rank one of its two projections is zero."""
    times, is_wide = partial(_BY_PSEUDOINVERSE, tall, *rest[:-1]), rest[-1]
    if tangents[0] is None:
        return minus(times(tangents[4], is_wide), None)
    a, of_a = (transposed_if(is_wide, each) for each in (tall, tangents[0]))
    side = minus(tangents[4], product(of_a, x))
    if is_wide:
        turn = product(of_a.mT, times(x, False))
        return minus(turn, times(product(a, turn) - side, True))
    return minus(times(side + times(product(of_a.mT, b - product(a, x)), True), False), None)


def _gradients(wanted: Wanted, gradient: Tensor, x: Tensor, b: Tensor, tall: Tensor, *rest: Any) -> Changes:
    """The adjoint of `_tangent`."""
    times, is_wide = partial(_BY_PSEUDOINVERSE, tall, *rest[:-1]), rest[-1]
    a = transposed_if(is_wide, tall)
    y = times(gradient, not is_wide)
    if not wanted[0]:
        return None, None, None, None, y
    left, right = (times(x, False), gradient - product(a.mT, y)) if is_wide else (b - product(a, x), times(y, False))
    of_a = product(*outer_operands(torch.cat([left, -y], -1), torch.cat([right, x], -1), a))
    return transposed_if(is_wide, of_a), None, None, None, y


_BY_PSEUDOINVERSE: Operation = Operation(  # of `tall`, or of its transpose. Derivatives go to that, and not its factors
    name="lstsq",
    schema="(Tensor tall, Tensor packed, Tensor tau, Tensor scales, Tensor b, bool is_wide) -> Tensor",
    results=_layout,
    reference=_solved,
    build=None,
    derivatives=Derivatives(lambda x, *given: (x, given[4], *given[:4], given[5]), _gradients, _tangent),
)

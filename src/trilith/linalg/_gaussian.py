"""The multivariate normal log-density."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trilith._distributed.entry import cut_matrix, is_cut
from trilith._errors import ArgumentError, ArgumentTypeError
from trilith._tensor.checks import Array, as_input, as_square, check_alike
from trilith._tensor.layouts import broadcast_shapes
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import only_reads
from trilith._torch.library import on_own_shards
from trilith._torch.operation import Operation, Result
from trilith.linalg._cholesky import constant_factor
from trilith.linalg._failures import ResultWithInfo, not_positive_definite
from trilith.linalg._formulas import (
    minus,
    outer_operands,
    product,
    product_plus,
)
from trilith.linalg._solves import SOLVE_TRIANGULAR, solution_of
from trilith.linalg._spd import (
    half_logdet,
    inverted,
    logdet_tangent,
    solved,
)


@only_reads
def gaussian_log_prob(
    y: Array, covariance: Array | None = None, *, factor: Array | None = None, mean: Array | None = None
) -> Tensor:
    """Return the log-density of a multivariate normal distribution at `y`.

    With `covariance` this waits for the GPU, to learn whether to raise; `gaussian_log_prob_ex` does not.

    Args:
        y: float32 or float64, of shape (..., n). All that share a matrix share one factorisation and one solve.
        covariance: (..., n, n), with a batch that broadcasts with that of `y`. Only the lower triangle is read.
        factor: In place of `covariance`, its lower Cholesky factor.
        mean: Broadcasts with `y`. Zero by default.

    Raises:
        NotPositiveDefiniteError: A covariance is not positive definite, or not finite.
    """
    if covariance is None and not is_cut(factor):
        return _given_factor(*_checked(y, covariance, factor, mean))
    outcome = gaussian_log_prob_ex(y, covariance, factor=factor, mean=mean)
    return not_positive_definite("covariance").result_or_raise("gaussian_log_prob", outcome)


@only_reads
def gaussian_log_prob_ex(
    y: Array, covariance: Array | None = None, *, factor: Array | None = None, mean: Array | None = None
) -> ResultWithInfo:
    """As `gaussian_log_prob`, but report failures in `info`, without waiting for the GPU. A `factor` has none."""
    given = factor if covariance is None else covariance
    if cut := cut_matrix("gaussian_log_prob", given, y=y, covariance=covariance, factor=factor, mean=mean):
        residuals, _ = _checked(y, covariance, factor, mean, cut.difference)
        return ResultWithInfo(*cut.gaussian_log_prob(residuals, is_factor=covariance is None))
    residuals, matrices = _checked(y, covariance, factor, mean)
    if covariance is None:
        return ResultWithInfo(
            _given_factor(residuals, matrices), matrices.new_zeros(matrices.shape[:-2], dtype=torch.int32)
        )
    sharing = _Sharing(residuals, matrices)
    lower, info = constant_factor(matrices)
    densities = GAUSSIAN_LOG_PROB(sharing.matrices(matrices), sharing.matrices(lower), sharing.columns)
    return ResultWithInfo(sharing.as_given(densities), info)


def _given_factor(residuals: Tensor, factor: Tensor) -> Tensor:
    sharing = _Sharing(residuals, factor)
    densities = on_own_shards(_log_density_of_columns, sharing.matrices(factor), sharing.columns, kept=[factor])
    return sharing.as_given(densities)


def _log_density_of_columns(factor: Tensor, columns: Tensor, solve: Callable[..., Tensor] = SOLVE_TRIANGULAR) -> Tensor:
    whitened = solve(factor, columns, False, True, False)
    normaliser = half_logdet(factor)[..., None] + factor.shape[-1] * math.log(2 * math.pi) / 2
    return torch.add(-normaliser, whitened.square().sum(-2), alpha=-0.5)


def _checked(
    y: Array,
    covariance: Array | None,
    factor: Array | None,
    mean: Array | None,
    difference: Callable[[Tensor, Tensor], Tensor] = torch.sub,
) -> tuple[Tensor, Tensor]:
    """`y - mean`, and whichever matrices were given."""
    name, given = ("factor", factor) if covariance is None else ("covariance", covariance)
    if given is None or (covariance is not None and factor is not None):
        raise ArgumentTypeError(
            f"{'neither' if given is None else 'each'} of covariance and factor is given, but one is needed"
        )
    matrices, points = as_square(name, given), as_input("y", y)
    n = matrices.shape[-1]
    check_alike("y", points, name, matrices)
    shape = broadcast_shapes(points.shape, matrices.shape[:-1])
    if points.ndim == 0 or points.shape[-1] != n or shape is None:
        needed = f"(..., {n}), with a batch that broadcasts with {tuple(matrices.shape[:-2])}"
        raise ArgumentError(f"y has shape {tuple(points.shape)}, but {name} needs {needed}")
    if mean is None:
        return points, matrices
    centre = as_input("mean", mean)
    check_alike("mean", centre, name, matrices)
    whole = broadcast_shapes(centre.shape, shape)
    if whole is None or whole[-1] != n:
        raise ArgumentError(f"mean has shape {tuple(centre.shape)}, but must broadcast with {shape}, and keep its n")
    return difference(points, centre), matrices


class _Sharing:
    """Makes the vectors that share a matrix the columns of its right-hand side."""

    def __init__(self, vectors: Tensor, matrices: Tensor) -> None:
        rank = max(vectors.ndim - 1, matrices.ndim - 2)
        batch = (1,) * (rank + 2 - matrices.ndim) + tuple(matrices.shape[:-2])
        sizes = (1,) * (rank + 1 - vectors.ndim) + tuple(vectors.shape)
        own = [axis for axis in range(rank) if batch[axis] != 1]
        shared = [axis for axis in range(rank) if batch[axis] == 1]
        self._order = own + shared
        self._batch, self._shared_sizes = [batch[axis] for axis in own], [sizes[axis] for axis in shared]
        if own:
            vectors = vectors.reshape(sizes).permute(*self._order, rank)
        self.columns = vectors.reshape(*(sizes[axis] for axis in own), math.prod(self._shared_sizes), sizes[-1]).mT

    def matrices(self, matrices: Tensor) -> Tensor:
        """The matrices, without the axes along which they are shared."""
        return matrices if matrices.ndim == len(self._batch) + 2 else matrices.view(*self._batch, *matrices.shape[-2:])

    def as_given(self, by_column: Tensor) -> Tensor:
        """One number for each column, in the broadcast batch's shape."""
        result = by_column.reshape(self._batch + self._shared_sizes)
        if self._order == sorted(self._order):
            return result
        return result.movedim(list(range(len(self._order))), self._order).contiguous()


def _log_prob_gradients(wanted: Wanted, gradient: Tensor, a: Tensor, factor: Tensor, columns: Tensor) -> Changes:
    """With x = A^-1 r: a column r gets -g x, and A the sum over the columns of g (x x^T - A^-1) / 2."""
    x = solved(a, factor, columns)
    columns_gradient = x * -gradient[..., None, :]
    if not wanted[0]:
        return None, None, columns_gradient
    weights = gradient[..., None, :].sum_to_size(*a.shape[:-2], 1, 1) / -2
    a_gradient = product_plus(*outer_operands(columns_gradient / -2, x, a), weights, inverted(a, factor))
    return a_gradient, None, columns_gradient


def _log_prob_tangent(tangents: Changes, a: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
    """(x^T dA x - trace(A^-1 dA)) / 2 - x^T dr."""
    a_tangent, _, columns_tangent = tangents
    x = solved(a, factor, columns)
    through_a = None
    if a_tangent is not None:
        through_a = ((x * product(a_tangent, x)).sum(-2) - logdet_tangent((a_tangent, None), a, factor)[..., None]) / 2
    return minus(through_a, None if columns_tangent is None else (x * columns_tangent).sum(-2))


def _per_column(a: Tensor, factor: Tensor, columns: Tensor) -> dict[str, Result]:
    *batch, _, count = solution_of(factor, columns).shape
    return {"out": Result((*batch, count), factor.dtype)}


GAUSSIAN_LOG_PROB: Operation = Operation(
    name="gaussian_log_prob",
    schema="(Tensor a, Tensor factor, Tensor columns) -> Tensor",
    results=_per_column,
    reference=lambda a, factor, columns: _log_density_of_columns(
        factor, columns, SOLVE_TRIANGULAR.compute
    ).contiguous(),
    build=None,
    derivatives=Derivatives(lambda _, *arguments: arguments, _log_prob_gradients, _log_prob_tangent),
)

"""The polar decomposition, A = U H. Its operations take a matrix and its SVD, and derivatives go to the matrix.

Those of the SVD itself would divide by gaps between singular values, where these need only their sums.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from trilith._tensor.checks import Array, as_operand, check_flag
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import note, writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import NO_SPECTRUM, UNCHECKED
from trilith.linalg._formulas import constant_factors, identity_like, minus, product, skew_part
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._solves import solution_of
from trilith.linalg._spectra import over_sums
from trilith.linalg._svd import SVD


class PolarFactors(NamedTuple):
    """What `polar` returns."""

    U: Tensor
    """m x n, with orthonormal columns at any rank; or rows, if there are fewer of those."""
    H: Tensor
    """n x n, exactly symmetric, and positive semidefinite to rounding."""


@writes("out")
def polar(A: Array, *, check_errors: bool = True, out: tuple[Array, Array] | None = None) -> PolarFactors:
    """Factor matrices as `U @ H`, where `U` is a nearest matrix with orthonormal columns or rows.

    Args:
        A: float32 or float64, of shape (..., m, n), with any strides.
        check_errors: Wait for the GPU, to learn whether to raise. If not, a matrix that fails gives NaN.
        out: A pair `(U, H)` to write to.

    Raises:
        ConvergenceError: A matrix holds Inf or NaN, or an iteration did not converge.
    """
    check_flag("check_errors", check_errors)
    a = as_operand("A", A, 2, WIDE_TYPES)
    shapes = {"U": a.shape, "H": (*a.shape[:-2], a.shape[-1], a.shape[-1])}
    outputs = checked_outputs(out, {name: Result(shape, a.dtype) for name, shape in shapes.items()}, A=a)
    note(None)
    values, left, right, info = constant_factors(SVD, a, "reduced")
    if check_errors:
        NO_SPECTRUM.raise_first(info, "polar", UNCHECKED)
    u = _ORTHOGONAL_FACTOR(a, left, values[..., None, :], right)
    return PolarFactors(*delivered(outputs, u, _symmetric_factor(a, u)))


def _symmetric_factor(a: Tensor, u: Tensor) -> Tensor:
    half = product(u.mT, a) / 2  # before the sum, which could overflow
    return half + half.mT


def _change(change: Tensor, u: Tensor, a: Tensor, left: Tensor, values: Tensor, right: Tensor) -> Tensor:
    """U turns by the W for which H W + W H = U^T dA - dA^T U, and leaves its span by dA H^-1. It is its own adjoint."""
    if a.shape[-2] < a.shape[-1]:
        return _change(change.mT, u.mT, a.mT, right, values, left).mT
    unit = values[..., :1]  # or the derivative of H^-1 would leave the range long before the result's does
    unit = unit.masked_fill(unit == 0, 1)
    a, values, change = a / unit, values / unit, change / unit
    h, inner = _symmetric_factor(a, u), product(u.mT, change)
    within = product(u, _LYAPUNOV(h, right, values, 2 * skew_part(inner), True))
    if a.shape[-2] == a.shape[-1]:
        return within
    return within + product(change - product(u, inner), _LYAPUNOV(h, right, values, 2 * identity_like(h), False))


def _solved(h: Tensor, vectors: Tensor, values: Tensor, c: Tensor, is_skew: bool) -> Tensor:
    """A skew solution has no diagonal in H's own basis, so one zero value does it no harm."""
    inner = product(vectors.mT, product(c, vectors))
    inner = over_sums(inner, values[..., 0, :]) if is_skew else inner / (values + values.mT)
    return product(vectors, product(inner, vectors.mT))


def _lyapunov_gradients(
    wanted: Wanted, gradient: Tensor, x: Tensor, h: Tensor, vectors: Tensor, values: Tensor, is_skew: bool
) -> Changes:
    y = _LYAPUNOV(h, vectors, values, skew_part(gradient) if is_skew else gradient, is_skew)
    return -product(y, x.mT) - product(x.mT, y) if wanted[0] else None, None, None, y


def _lyapunov_tangent(
    tangents: Changes, x: Tensor, h: Tensor, vectors: Tensor, values: Tensor, is_skew: bool
) -> Tensor:
    shift = None if tangents[0] is None else product(tangents[0], x) + product(x, tangents[0])
    change: Tensor = _LYAPUNOV(h, vectors, values, minus(tangents[3], shift), is_skew)
    return change


def _tangent(tangents: Sequence[Tensor], *kept: Tensor) -> Tensor:
    return _change(tangents[0], *kept)


_ORTHOGONAL_FACTOR: Operation = Operation(
    name="polar",
    schema="(Tensor a, Tensor left, Tensor values, Tensor right) -> Tensor",
    results=lambda a, **_: {"out": Result(a.shape, a.dtype)},
    reference=lambda a, left, values, right: product(left, right.mT),
    build=None,
    derivatives=Derivatives(lambda *kept: kept, lambda _, gradient, *kept: (_change(gradient, *kept),), _tangent),
)
_LYAPUNOV: Operation = Operation(  # the X with H X + X H = C, from H's eigenvectors and a row of its eigenvalues
    name="lyapunov",
    schema="(Tensor h, Tensor vectors, Tensor values, Tensor c, bool is_skew) -> Tensor",
    results=lambda vectors, c, **_: {"out": solution_of(vectors, c)._replace(is_column_major=False)},
    reference=_solved,
    build=None,
    derivatives=Derivatives(lambda x, *given: (x, *given[:3], given[4]), _lyapunov_gradients, _lyapunov_tangent),
)

"""Solves with a triangle or a Cholesky factor, and their inverses. Results are column-major, like PyTorch's.

Derivatives are solves and products themselves, so every order works. The entries that an operation does not read have
a zero derivative, and NaN in them goes nowhere.
"""

from typing import Any

import torch
from torch import Tensor

from trilith._distributed.entry import cut_matrix
from trilith._errors import ArgumentError
from trilith._ops.trsm.build import build, restage
from trilith._ops.trsm.reference import reference
from trilith._tensor.checks import Array, as_input, as_square, check_alike, check_flag
from trilith._tensor.layouts import broadcast_batch
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import only_reads, writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import minus, outer_operands, product, transposed_if, triangle, triangle_of_product
from trilith.linalg._outputs import checked_outputs, delivered


@writes("out")
def solve_triangular(
    A: Array, B: Array, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Array | None = None
) -> Tensor:
    """Return `X` with `A @ X = B`, as `torch.linalg.solve_triangular` does.

    Args:
        A: float32 or float64, of shape (..., n, n). A zero on the diagonal gives Inf or NaN.
        B: (..., n, k). Its batch broadcasts with that of `A`.
        upper: Whether the upper triangle of `A` is read, or the lower.
        left: If not, solve `X @ A = B`, for a `B` of shape (..., k, n).
        unitriangular: Take the diagonal to be ones, and do not read it.
        out: Where to write the result. It may be `B` itself.
    """
    cut = cut_matrix("solve_triangular", A, A=A, B=B, upper=upper, left=left, unitriangular=unitriangular, out=out)
    flags = _checked_flags(upper=upper, left=left, unitriangular=unitriangular)
    a = as_square("A", A)
    b = as_right_hand_side(B, "A", a, left)
    if cut:
        return delivered(checked_outputs(out, {"X": solution_of(a, b)}, A=a, B=b), cut.solve_triangular(b, *flags))[0]
    return _run(SOLVE_TRIANGULAR, out, a, b, *flags)


@writes("out")
def cholesky_solve(B: Array, L: Array, upper: bool = False, *, out: Array | None = None) -> Tensor:
    """Return `X` with `L @ L.mT @ X = B`, as `torch.cholesky_solve` does.

    Args:
        B: Of shape (..., n, k). Its batch broadcasts with that of `L`.
        L: Cholesky factors: float32 or float64, of shape (..., n, n). Only their triangle is read.
        upper: The factors are upper triangular, and the system is `L.mT @ L @ X = B`.
        out: Where to write the result. It may be `B` itself.
    """
    cut = cut_matrix("cholesky_solve", L, B=B, L=L, upper=upper, out=out)
    factor = as_square("L", L)
    b = as_right_hand_side(B, "L", factor)
    check_flag("upper", upper)
    if cut:
        outputs = checked_outputs(out, {"X": solution_of(factor, b)}, L=factor, B=b)
        return delivered(outputs, cut.cholesky_solve(b, upper))[0]
    return _run(CHOLESKY_SOLVE, out, factor, b, upper)


@writes("out")
def cholesky_inverse(L: Array, upper: bool = False, *, out: Array | None = None) -> Tensor:
    """Return the inverse of `L @ L.mT`, whole and exactly symmetric, as `torch.cholesky_inverse` does.

    Args:
        L: Cholesky factors: float32 or float64, of shape (..., n, n). Only their triangle is read.
        upper: The factors are upper triangular, and `L.mT @ L` is inverted.
        out: Where to write the result. It may be `L` itself.
    """
    return _run(CHOLESKY_INVERSE, out, as_square("L", L), *_checked_flags(upper=upper))


@only_reads
def triangular_inverse(A: Array, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """Return the inverses of triangular matrices, with zeros in the other triangle.

    Args:
        A: float32 or float64, of shape (..., n, n). A zero on the diagonal gives Inf or NaN.
        upper: Whether the upper triangle of `A` is read, or the lower.
        unitriangular: Take the diagonal to be ones, and do not read it.
    """
    flags = _checked_flags(upper=upper, unitriangular=unitriangular)
    return _run(TRIANGULAR_INVERSE, None, as_square("A", A), *flags)


def as_right_hand_side(value: Array, a_name: str, a: Tensor, left: bool = True, name: str = "B") -> Tensor:
    """Require a `B` for which a @ X = B, or X @ a = B unless `left`, makes sense."""
    b, n = as_input(name, value), a.shape[-1]
    check_alike(name, b, a_name, a)
    if b.ndim < 2:
        advice = f"give a vector as {name}[:, None]" if left else f"give a vector as {name}[None]"
        raise ArgumentError(f"{name} has shape {tuple(b.shape)}, but must have at least 2 dimensions; {advice}")
    if b.shape[-2 if left else -1] != n:
        needed = f"(..., {n}, k)" if left else f"(..., k, {n})"
        raise ArgumentError(f"{name} has shape {tuple(b.shape)}, but {a_name} needs {needed}")
    if broadcast_batch(a.shape, b.shape) is None:
        raise ArgumentError(
            f"{name} has shape {tuple(b.shape)}, but its batch must broadcast with {tuple(a.shape[:-2])}"
        )
    return b


def check_lone_vector(b: Tensor, a: Tensor) -> None:
    """Require that a `B` of one dimension has A's order."""
    if b.ndim == 1 and b.shape[0] != a.shape[-1]:
        raise ArgumentError(f"B has shape {tuple(b.shape)}, but A needs ({a.shape[-1]},)")


def _checked_flags(**flags: bool) -> list[bool]:
    for name, flag in flags.items():
        check_flag(name, flag)
    return list(flags.values())


def _run(operation: Operation, out: Array | None, *arguments: Any) -> Tensor:
    x: Tensor = operation(*arguments) if out is None else operation.into({"out": ("out", out)}, *arguments)
    return x


def solution_of(matrices: Tensor, b: Tensor) -> Result:
    """Its layout. For an inverse, `b` is the matrices again."""
    return Result((*(broadcast_batch(matrices.shape, b.shape) or ()), *b.shape[-2:]), b.dtype, is_column_major=True)


def _solve(a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool = False) -> Tensor:
    return _run(SOLVE_TRIANGULAR, None, a, b, upper, left, unitriangular)


def _solve_gradients(
    wanted: Wanted, gradient: Tensor, a: Tensor, x: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Changes:
    """On the left: B gets Y = A^-T G, and A its triangle of -Y X^T."""
    y = _solve(a.mT, gradient, not upper, left, unitriangular)
    if not wanted[0]:
        return None, y
    operands = outer_operands(y, x, a) if left else outer_operands(x.mT, y.mT, a)
    a_gradient = triangle_of_product(*operands, upper, alpha=-1.0)
    return triangle(a_gradient, upper, strict=True) if unitriangular else a_gradient, y


def _solve_tangent(tangents: Changes, a: Tensor, x: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    """On the left: A^-1 (dB - dA X)."""
    a_tangent, b_tangent = tangents[:2]
    shift = None
    if a_tangent is not None:
        a_tangent = triangle(a_tangent, upper, strict=unitriangular)
        shift = product(a_tangent, x) if left else product(x, a_tangent)
    return _solve(a, minus(b_tangent, shift), upper, left, unitriangular)


def _cholesky_solve_gradients(wanted: Wanted, gradient: Tensor, factor: Tensor, x: Tensor, upper: bool) -> Changes:
    """B gets Y = A^-1 G, and L the lower triangle of -(Y X^T + X Y^T) L."""
    y = CHOLESKY_SOLVE(factor, gradient, upper)
    if not wanted[0]:
        return None, y
    lower = transposed_if(upper, factor).tril()
    ys, xs = outer_operands(y, x, factor)
    if 2 * ys.shape[-1] < lower.shape[-1]:  # so few columns that it pays never to multiply two n x n matrices
        operands = torch.cat([ys, xs.mT], -1), product(torch.cat([xs, ys.mT], -2), lower)
    else:
        half = product(ys, xs)
        operands = half + half.mT, lower
    return transposed_if(upper, triangle_of_product(*operands, upper=False, alpha=-1.0)), y


def _cholesky_solve_tangent(tangents: Changes, factor: Tensor, x: Tensor, upper: bool) -> Tensor:
    """A^-1 (dB - dL L^T X - L dL^T X)."""
    factor_tangent, b_tangent = tangents[:2]
    shift = None
    if factor_tangent is not None:
        lower, change = transposed_if(upper, factor).tril(), transposed_if(upper, factor_tangent).tril()
        shift = product(change, product(lower.mT, x)) + product(lower, product(change.mT, x))
    return _run(CHOLESKY_SOLVE, None, factor, minus(b_tangent, shift), upper)


def _cholesky_inverse_gradient(_: Wanted, gradient: Tensor, factor: Tensor, inverse: Tensor, upper: bool) -> Changes:
    """The lower triangle of -A^-1 (G + G^T) L^-T."""
    whole = _solve(transposed_if(upper, factor).mT, product(inverse, gradient + gradient.mT), upper=True, left=False)
    return (transposed_if(upper, -whole.tril()),)


def _cholesky_inverse_tangent(tangents: tuple[Tensor, None], factor: Tensor, inverse: Tensor, upper: bool) -> Tensor:
    """-A^-1 dL L^-1, plus its transpose."""
    change = transposed_if(upper, tangents[0]).tril()
    half = _solve(transposed_if(upper, factor), product(inverse, change), upper=False, left=False)
    return -(half + half.mT)


def _operation(name: str, tensors: str, flags: str, derivatives: Derivatives) -> Operation:
    """`out` may be the last of its tensors."""
    names = tensors.split()
    parameters = [f"Tensor {tensor}" for tensor in names] + [f"bool {flag}" for flag in flags.split()]

    def results(**given: Any) -> dict[str, Result]:
        return {"out": solution_of(given[names[0]], given[names[-1]])}

    schema = f"({', '.join(parameters)}) -> Tensor"
    return Operation(name, schema, results, reference, build, derivatives, restage, may_replace=names[-1:])


SOLVE_TRIANGULAR: Operation = _operation(
    "solve_triangular",
    "A B",
    "upper left unitriangular",
    Derivatives(lambda x, a, _b, *flags: (a, x, *flags), _solve_gradients, _solve_tangent),
)
CHOLESKY_SOLVE: Operation = _operation(
    "cholesky_solve",
    "L B",
    "upper",
    Derivatives(lambda x, factor, _b, upper: (factor, x, upper), _cholesky_solve_gradients, _cholesky_solve_tangent),
)
TRIANGULAR_INVERSE = _operation(  # a solve on the left, for the constant identity
    "triangular_inverse",
    "A",
    "upper unitriangular",
    Derivatives(lambda x, a, upper, unit: (a, x, upper, True, unit), _solve_gradients, _solve_tangent),
)
CHOLESKY_INVERSE = _operation(
    "cholesky_inverse",
    "L",
    "upper",
    Derivatives(lambda x, factor, upper: (factor, x, upper), _cholesky_inverse_gradient, _cholesky_inverse_tangent),
)

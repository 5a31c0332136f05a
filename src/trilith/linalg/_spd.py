"""`solve_spd`, `logdet_spd` and `inverse_spd`, and what all functions share that take a Cholesky factor on the way.

Their operations take a matrix `a` and its lower factor, and compute with the factor alone. Derivatives go to `a` alone,
in closed form, so that every order needs only the one factorisation. `a` and its changes count as symmetric.
"""

from torch import Tensor

from trilith._distributed.entry import cut_matrix
from trilith._tensor.checks import Array, as_input, as_square, check_alike
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import only_reads
from trilith._torch.internals import is_plain_call
from trilith._torch.operation import Operation, Result
from trilith.linalg._cholesky import constant_factor
from trilith.linalg._failures import NOT_POSITIVE_DEFINITE, ResultWithInfo
from trilith.linalg._formulas import minus, outer_operands, product, symmetric_part
from trilith.linalg._solves import CHOLESKY_INVERSE, CHOLESKY_SOLVE, as_right_hand_side, check_lone_vector, solution_of
from trilith.linalg._systems import GESV


@only_reads
def solve_spd(A: Array, B: Array) -> Tensor:
    """Return `X` with `A @ X = B`, for symmetric positive definite `A`.

    This waits for the GPU, to learn whether to raise; `solve_spd_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n). Only the lower triangle is read.
        B: (..., n, k), with a batch that broadcasts with that of `A`; or one vector, (n,).

    Raises:
        NotPositiveDefiniteError: A matrix is not positive definite, or not finite.
    """
    return NOT_POSITIVE_DEFINITE.result_or_raise("solve_spd", solve_spd_ex(A, B))


@only_reads
def solve_spd_ex(A: Array, B: Array) -> ResultWithInfo:
    """Solve as `solve_spd` does, but report failures in `info`, without waiting for the GPU."""
    cut = cut_matrix("solve_spd", A, A=A, B=B)
    a, b = as_square("A", A), as_input("B", B)
    is_vector = b.ndim == 1
    check_lone_vector(b, a)
    if cut and is_vector:  # in inference mode, PyTorch cannot take a view of a DTensor that was made outside it
        check_alike("B", b, "A", a)
        return ResultWithInfo(*cut.solve_spd(b))
    columns = as_right_hand_side(b.unsqueeze(1) if is_vector else b, "A", a)
    if cut:
        return ResultWithInfo(*cut.solve_spd(b))
    if is_plain_call(a, columns):
        x, info = GESV.compute(a, columns, "positive definite")
    else:
        factor, info = constant_factor(a)
        x = SOLVE_SPD(a, factor, columns)
    return ResultWithInfo(x.squeeze(-1) if is_vector else x, info)


@only_reads
def logdet_spd(A: Array) -> Tensor:
    """Return the logarithms of the determinants of symmetric positive definite matrices.

    This waits for the GPU, to learn whether to raise; `logdet_spd_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n). Only the lower triangle is read.

    Raises:
        NotPositiveDefiniteError: A matrix is not positive definite, or not finite.
    """
    return NOT_POSITIVE_DEFINITE.result_or_raise("logdet_spd", logdet_spd_ex(A))


@only_reads
def logdet_spd_ex(A: Array) -> ResultWithInfo:
    """As `logdet_spd`, but report failures in `info`, without waiting for the GPU."""
    cut = cut_matrix("logdet_spd", A, A=A)
    a = as_square("A", A)
    if cut:
        return ResultWithInfo(*cut.logdet_spd())
    factor, info = constant_factor(a)
    return ResultWithInfo(LOGDET_SPD(a, factor), info)


@only_reads
def inverse_spd(A: Array) -> Tensor:
    """Return the inverses of symmetric positive definite matrices, whole and exactly symmetric.

    This waits for the GPU, to learn whether to raise; `inverse_spd_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n). Only the lower triangle is read.

    Raises:
        NotPositiveDefiniteError: A matrix is not positive definite, or not finite.
    """
    return NOT_POSITIVE_DEFINITE.result_or_raise("inverse_spd", inverse_spd_ex(A))


@only_reads
def inverse_spd_ex(A: Array) -> ResultWithInfo:
    """As `inverse_spd`, but report failures in `info`, without waiting for the GPU."""
    a = as_square("A", A)
    factor, info = constant_factor(a)
    return ResultWithInfo(inverted(a, factor), info)


def half_logdet(factor: Tensor) -> Tensor:
    """The logarithm of the factor's own determinant."""
    return factor.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)


def solved(a: Tensor, factor: Tensor, b: Tensor) -> Tensor:
    """A^-1 B."""
    x: Tensor = SOLVE_SPD(a, factor, b)
    return x


def inverted(a: Tensor, factor: Tensor) -> Tensor:
    """A^-1."""
    inverse: Tensor = _INVERT_SPD(a, factor)
    return inverse


def _solve_gradients(wanted: Wanted, gradient: Tensor, a: Tensor, factor: Tensor, x: Tensor) -> Changes:
    """B gets Y = A^-1 G, and A the symmetric part of -Y X^T."""
    y = solved(a, factor, gradient)
    if not wanted[0]:
        return None, None, y
    half = product(*outer_operands(y / -2, x, a))
    return half + half.mT, None, y


def _solve_tangent(tangents: Changes, a: Tensor, factor: Tensor, x: Tensor) -> Tensor:
    """A^-1 (dB - dA X)."""
    a_tangent, _, b_tangent = tangents
    return solved(a, factor, minus(b_tangent, None if a_tangent is None else product(symmetric_part(a_tangent), x)))


def _change_of_inverse(change: Tensor, inverse: Tensor) -> Tensor:
    """-A^-1 dA A^-1. The map is its own adjoint, so it serves both modes."""
    return -symmetric_part(product(inverse, product(change, inverse)))


def _logdet_gradient(_: Wanted, gradient: Tensor, a: Tensor, factor: Tensor) -> Changes:
    """G A^-1."""
    return (inverted(a, factor) * gradient[..., None, None],)


def logdet_tangent(tangents: tuple[Tensor, None], a: Tensor, factor: Tensor) -> Tensor:
    """The trace of A^-1 dA."""
    return (inverted(a, factor) * tangents[0]).sum((-2, -1))


SOLVE_SPD: Operation = Operation(
    name="solve_spd",
    schema="(Tensor a, Tensor factor, Tensor b) -> Tensor",
    results=lambda a, factor, b: {"out": solution_of(factor, b)},
    reference=lambda a, factor, b: CHOLESKY_SOLVE.compute(factor, b, False),
    build=None,
    derivatives=Derivatives(lambda x, a, factor, _b: (a, factor, x), _solve_gradients, _solve_tangent),
)
_INVERT_SPD: Operation = Operation(
    name="invert_spd",
    schema="(Tensor a, Tensor factor) -> Tensor",
    # Row-major, as most matrices are: autograd copies a gradient that is laid out otherwise than its tensor.
    results=lambda a, factor: {"out": Result(factor.shape, factor.dtype)},
    reference=lambda a, factor: CHOLESKY_INVERSE.compute(factor, False).transpose_(-2, -1),
    build=None,
    derivatives=Derivatives(
        lambda inverse, *_arguments: (inverse,),
        lambda _wanted, gradient, inverse: (_change_of_inverse(gradient, inverse),),
        lambda tangents, inverse: _change_of_inverse(tangents[0], inverse),
    ),
)
LOGDET_SPD: Operation = Operation(
    name="logdet_spd",
    schema="(Tensor a, Tensor factor) -> Tensor",
    results=lambda a, factor: {"out": Result(factor.shape[:-2], factor.dtype)},
    reference=lambda a, factor: (2 * half_logdet(factor)).contiguous(),
    build=None,
    derivatives=Derivatives(lambda _, *arguments: arguments, _logdet_gradient, logdet_tangent),
)

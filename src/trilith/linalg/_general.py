"""`solve` and `inv`. As in `_spd`, their operation takes a matrix and its factors, and derivatives go to the matrix."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trilith._errors import ArgumentError
from trilith._tensor.checks import Array, as_input, as_square, check_flag
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.internals import is_plain_call
from trilith._torch.operation import Operation
from trilith.linalg._failures import SINGULAR, ResultWithInfo
from trilith.linalg._formulas import identity_like, minus, outer_operands, product, transposed_if
from trilith.linalg._lu import constant_lu, solved_by
from trilith.linalg._outputs import checked_outputs, delivered, result_layouts
from trilith.linalg._solves import as_right_hand_side, check_lone_vector, solution_of
from trilith.linalg._systems import GESV


class InverseWithInfo(NamedTuple):
    """What `inv_ex` returns. Its fields have PyTorch's names."""

    inverse: Tensor
    info: Tensor


@writes("out")
def solve(A: Array, B: Array, *, left: bool = True, out: Array | None = None) -> Tensor:
    """Return `X` with `A @ X = B`, by LU with partial pivoting, as `torch.linalg.solve` does.

    This waits for the GPU, to learn whether to raise; `solve_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n).
        B: (..., n, k), with a batch that broadcasts with that of `A`; or vectors: (n,), or of shape `A.shape[:-1]`.
        left: If not, solve `X @ A = B`, for a `B` of shape (..., k, n).
        out: Where to write the result. It may be `B` itself.

    Raises:
        SingularMatrixError: A pivot is zero.
    """
    return _solution(A, B, left, out, has_info=False, check_errors=True)[0]


@writes("out")
def solve_ex(
    A: Array, B: Array, *, left: bool = True, check_errors: bool = False, out: tuple[Array, Array] | None = None
) -> ResultWithInfo:
    """Solve as `solve` does, but report a zero pivot in `info`. Only with `check_errors` does it wait and raise."""
    return ResultWithInfo(*_solution(A, B, left, out, has_info=True, check_errors=check_errors))


@writes("out")
def inv(A: Array, *, out: Array | None = None) -> Tensor:
    """Return the inverses of square matrices, as `torch.linalg.inv` does. It waits and raises as `solve` does."""
    return _inverse(A, out, has_info=False, check_errors=True)[0]


@writes("out")
def inv_ex(A: Array, *, check_errors: bool = False, out: tuple[Array, Array] | None = None) -> InverseWithInfo:
    """Invert as `inv` does, but report a zero pivot in `info`. Only with `check_errors` does it wait and raise."""
    return InverseWithInfo(*_inverse(A, out, has_info=True, check_errors=check_errors))


def is_taken_for_vectors(shape: tuple[int, ...], a: Tensor) -> bool:
    """PyTorch's rule for a `B` of this shape."""
    return len(shape) == 1 or shape == a.shape[:-1]


def _inverse(A: Array, out: Any, *, has_info: bool, check_errors: bool) -> Sequence[Tensor]:
    check_flag("check_errors", check_errors)
    a = as_square("A", A)
    outputs = checked_outputs(out, result_layouts(a, "inverse", a.shape, has_info), A=a)
    return delivered(outputs, *_solved(a, None, False, "inv" if check_errors else None)[: 1 + has_info])


def _solution(A: Array, B: Array, left: bool, out: Any, *, has_info: bool, check_errors: bool) -> Sequence[Tensor]:
    check_flag("left", left)
    check_flag("check_errors", check_errors)
    a, given = as_square("A", A), as_input("B", B)
    are_vectors = is_taken_for_vectors(given.shape, a)
    if are_vectors and not left:
        raise ArgumentError(f"B has shape {tuple(given.shape)}, and so is taken for vectors, which need left=True")
    check_lone_vector(given, a)
    b = as_right_hand_side(given[..., None] if are_vectors else given, "A", a, left)
    shape = solution_of(a, b).shape[: -1 if are_vectors else None]
    outputs = checked_outputs(out, result_layouts(a, "result", shape, has_info), A=a, B=given)
    x, info = _solved(a, transposed_if(not left, b), not left, "solve" if check_errors else None)
    x = x.squeeze(-1) if are_vectors else transposed_if(not left, x)
    return delivered(outputs, *(x, info)[: 1 + has_info])


def _solved(a: Tensor, b: Tensor | None, is_transposed: bool, raises_as: str | None) -> tuple[Tensor, Tensor]:
    """Without `b`, the inverse."""
    if is_plain_call(a, b):
        x, info = GESV.compute(a, b, "transposed" if is_transposed else "general")
    else:
        factors, pivots, info = constant_lu(a)
        x = SOLVE(a, factors, pivots, identity_like(a) if b is None else b, is_transposed)
    if raises_as:
        SINGULAR.raise_first(info, raises_as)
    return x, info


def _gradients(
    wanted: Wanted, gradient: Tensor, a: Tensor, factors: Tensor, pivots: Tensor, x: Tensor, is_transposed: bool
) -> Changes:
    """B gets Y = A^-T G, and A gets -Y X^T."""
    y = SOLVE(a, factors, pivots, gradient, not is_transposed)
    a_gradient = transposed_if(is_transposed, product(*outer_operands(-y, x, a))) if wanted[0] else None
    return a_gradient, None, None, y


def _tangent(tangents: Changes, a: Tensor, factors: Tensor, pivots: Tensor, x: Tensor, is_transposed: bool) -> Tensor:
    """A^-1 (dB - dA X)."""
    a_tangent, b_tangent = tangents[0], tangents[3]
    shift = None if a_tangent is None else product(transposed_if(is_transposed, a_tangent), x)
    change: Tensor = SOLVE(a, factors, pivots, minus(b_tangent, shift), is_transposed)
    return change


SOLVE: Operation = Operation(
    name="solve",
    schema="(Tensor a, Tensor factors, Tensor pivots, Tensor b, bool is_transposed) -> Tensor",
    results=lambda a, factors, pivots, b, is_transposed: {"out": solution_of(factors, b)},
    reference=lambda a, factors, pivots, b, is_transposed: solved_by(factors, pivots, b, is_transposed),
    build=None,
    derivatives=Derivatives(lambda x, *given: (*given[:3], x, given[4]), _gradients, _tangent),
)

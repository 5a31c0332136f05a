"""Eigenvalues and eigenvectors of symmetric matrices, A = V diag(w) V^T."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._ops.syevd import build
from trilith._tensor.checks import Array, as_square, check_flag
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import NO_SPECTRUM, UNCHECKED
from trilith.linalg._formulas import product, skew_part, symmetric_part, triangle
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._spectra import is_followed, over_gaps, values_and_info, with_failures_reported


class Eigenpairs(NamedTuple):
    """What `eigh` returns. Its fields have PyTorch's names."""

    eigenvalues: Tensor
    """In rising order."""
    eigenvectors: Tensor
    """Orthonormal columns. Their signs may differ from PyTorch's."""


class EighResult(NamedTuple):
    """What `eigh_ex` returns."""

    eigenvalues: Tensor
    eigenvectors: Tensor
    info: Tensor
    """int32, of the batch's shape: 0; 1 for Inf or NaN; 2 for no convergence. A failed matrix's results are NaN."""


@writes("out")
def eigh(A: Array, UPLO: str = "L", *, out: tuple[Array, Array] | None = None) -> Eigenpairs:
    """Return the eigenvalues and eigenvectors of symmetric matrices, as `torch.linalg.eigh` does.

    This waits for the GPU, to learn whether to raise; `eigh_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n), with any strides.
        UPLO: "L" reads only the lower triangle, and "U" only the upper.
        out: A pair `(eigenvalues, eigenvectors)` to write to.

    Raises:
        ConvergenceError: The triangle holds Inf or NaN, or an iteration did not converge.
    """
    return Eigenpairs(*_decomposed(A, UPLO, out, Eigenpairs._fields, check_errors=True))


@writes("out")
def eigh_ex(
    A: Array, UPLO: str = "L", *, check_errors: bool = False, out: tuple[Array, Array, Array] | None = None
) -> EighResult:
    """As `eigh`, but report a failure in `info`. Only with `check_errors` does it wait and raise."""
    return EighResult(*_decomposed(A, UPLO, out, EighResult._fields, check_errors=check_errors))


@writes("out")
def eigvalsh(A: Array, UPLO: str = "L", *, check_errors: bool = True, out: Array | None = None) -> Tensor:
    """Return the eigenvalues of `eigh`, at less cost. Without `check_errors` it does not wait, and failures are NaN."""
    return _decomposed(A, UPLO, out, ["eigenvalues"], check_errors=check_errors)[0]


def _decomposed(A: Array, UPLO: str, out: Any, names: Sequence[str], *, check_errors: bool) -> Sequence[Tensor]:
    check_flag("check_errors", check_errors)
    if UPLO not in ("L", "U", "l", "u"):
        raise ArgumentError(f"UPLO is {UPLO!r}, but 'L' or 'U' is needed")
    a, has_vectors = as_square("A", A), len(names) > 1
    outputs = checked_outputs(out, dict(zip(names, _results(a, has_vectors).values(), strict=False)), A=a)
    options = UPLO in ("U", "u"), has_vectors or is_followed(a)
    results = EIGH(a, *options) if has_vectors else values_and_info(EIGH, a, *options)
    if check_errors:
        NO_SPECTRUM.raise_first(results[-1], *(("eigh", "eigh_ex") if has_vectors else ("eigvalsh", UNCHECKED)))
    return delivered(outputs, *results[: len(names)])


def _results(A: Tensor, has_vectors: bool, **_: bool) -> dict[str, Result]:
    return {
        "values": Result(A.shape[:-1], A.dtype),
        "vectors": Result(A.shape if has_vectors else (*A.shape[:-1], 0), A.dtype, is_column_major=True),
        "info": Result(A.shape[:-2], torch.int32),
    }


def _reference(A: Tensor, upper: bool, has_vectors: bool) -> Sequence[Tensor]:
    """Always with vectors, since LAPACK's values differ without them."""
    if not A.numel():
        return A.diagonal(dim1=-2, dim2=-1), A, A.new_zeros((), dtype=torch.int32)
    read = triangle(A, upper)
    values, vectors, info = with_failures_reported(lambda a: torch.linalg.eigh(a, "U" if upper else "L"), read)
    return values, vectors if has_vectors else vectors[..., :0], info


def _keep(results: Sequence[Tensor], a: Tensor, upper: bool, has_vectors: bool) -> tuple[Any, ...]:
    return results[0], results[1] if has_vectors else a, upper, has_vectors


def _tangents(
    tangents: Sequence[Tensor], values: Tensor, kept: Tensor, upper: bool, has_vectors: bool
) -> tuple[Tensor, Tensor, None]:
    """V^T dA V has the values' changes on its diagonal. Off it are the vectors' turns, times the gaps."""
    vectors = kept if has_vectors else EIGH(kept, upper, True)[1]
    moved = product(symmetric_part(tangents[0]), vectors)
    of_vectors = product(vectors, over_gaps(product(vectors.mT, moved), values)) if has_vectors else moved[..., :0]
    return (vectors * moved).sum(-2), of_vectors, None


def _gradient(
    _: Wanted,
    of_values: Tensor | None,
    of_vectors: Tensor | None,
    values: Tensor,
    kept: Tensor,
    upper: bool,
    has_vectors: bool,
) -> Changes:
    """The adjoint of `_tangents`, and so symmetric. Through the values alone it divides by no gap."""
    vectors = kept if has_vectors else EIGH(kept, upper, True)[1]
    left = torch.zeros_like(vectors) if of_values is None else vectors * of_values[..., None, :]
    if of_vectors is not None and has_vectors:
        left = left + product(vectors, over_gaps(skew_part(product(vectors.mT, of_vectors)), values))
    return (symmetric_part(product(left, vectors.mT)),)


EIGH: Operation = Operation(
    name="eigh",
    schema="(Tensor A, bool upper, bool has_vectors) -> (Tensor values, Tensor vectors, Tensor info)",
    results=_results,
    reference=_reference,
    build=build.build,
    derivatives=Derivatives(_keep, _gradient, _tangents),
)

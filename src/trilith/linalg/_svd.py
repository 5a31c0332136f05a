"""The singular value decomposition, A = U diag(S) V^T."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._ops.gesvd import build
from trilith._tensor.checks import Array, as_operand, check_choice, check_flag
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._failures import NO_SPECTRUM, UNCHECKED
from trilith.linalg._formulas import product, skew_part, symmetric_part
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._spectra import is_followed, over, over_gaps, over_sums, values_and_info, with_failures_reported

_DRIVERS = (None, "gesvd", "gesvdj", "gesvda")


class SvdFactors(NamedTuple):
    """What `svd` returns. Its fields have PyTorch's names."""

    U: Tensor
    """Orthonormal columns, at any rank."""
    S: Tensor
    """In falling order."""
    Vh: Tensor
    """Orthonormal rows. A row and its column of `U` may both have the opposite sign to PyTorch's."""


class SvdResult(NamedTuple):
    """What `svd_ex` returns."""

    U: Tensor
    S: Tensor
    Vh: Tensor
    info: Tensor
    """int32, of the batch's shape: 0; 1 for Inf or NaN; 2 for no convergence. A failed matrix's results are NaN."""


@writes("out")
def svd(
    A: Array, full_matrices: bool = True, *, driver: str | None = None, out: tuple[Array, Array, Array] | None = None
) -> SvdFactors:
    """Factor matrices as `U @ diag(S) @ Vh`, as `torch.linalg.svd` does.

    This waits for the GPU, to learn whether to raise; `svd_ex` does not.

    Args:
        A: float32 or float64, of shape (..., m, n), with any strides. Let k be the lesser of m and n.
        full_matrices: `U` is m x m and `Vh` is n x n. If not, they are m x k and k x n.
        driver: Any that PyTorch knows. It changes nothing.
        out: A triple `(U, S, Vh)` to write to.

    Raises:
        ConvergenceError: A matrix holds Inf or NaN, or an iteration did not converge.
    """
    return SvdFactors(*_decomposed(A, full_matrices, driver, out, SvdFactors._fields, check_errors=True))


@writes("out")
def svd_ex(
    A: Array,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    check_errors: bool = False,
    out: tuple[Array, Array, Array, Array] | None = None,
) -> SvdResult:
    """As `svd`, but report a failure in `info`. Only with `check_errors` does it wait and raise."""
    return SvdResult(*_decomposed(A, full_matrices, driver, out, SvdResult._fields, check_errors=check_errors))


@writes("out")
def svdvals(A: Array, *, driver: str | None = None, check_errors: bool = True, out: Array | None = None) -> Tensor:
    """Return the `S` of `svd`, at less cost. Without `check_errors` it does not wait, and failures are NaN."""
    a = _checked(A, driver, check_errors)
    outputs = checked_outputs(out, {"S": _results(a, "values")["S"]}, A=a)
    s, info = values_and_info(SVD, a, "reduced" if is_followed(a) else "values")
    if check_errors:
        NO_SPECTRUM.raise_first(info, "svdvals", UNCHECKED)
    return delivered(outputs, s)[0]


def _checked(A: Array, driver: str | None, check_errors: bool) -> Tensor:
    check_flag("check_errors", check_errors)
    check_choice("driver", driver, _DRIVERS)
    return as_operand("A", A, 2, WIDE_TYPES)


def _decomposed(
    A: Array, full_matrices: bool, driver: str | None, out: Any, names: Sequence[str], *, check_errors: bool
) -> Sequence[Tensor]:
    check_flag("full_matrices", full_matrices)
    a, mode = _checked(A, driver, check_errors), "complete" if full_matrices else "reduced"
    layouts = _results(a, mode)
    layouts["Vh"] = Result((*a.shape[:-2], layouts["V"].shape[-1], a.shape[-1]), a.dtype)
    outputs = checked_outputs(out, {name: layouts[name] for name in names}, A=a)
    s, u, v, info = SVD(a, mode)
    if check_errors:
        NO_SPECTRUM.raise_first(info, "svd")
    vh = (v.contiguous() if a.is_cpu else v).mT  # PyTorch's strides differ between the devices
    return delivered(outputs, *(u, s, vh, info)[: len(names)])


def _results(A: Tensor, mode: str) -> dict[str, Result]:
    *batch, rows, columns = A.shape
    count = min(rows, columns)
    widths = {"complete": (rows, columns), "reduced": (count, count), "values": (0, 0)}[mode]
    return {
        "S": Result((*batch, count), A.dtype),
        "U": Result((*batch, rows, widths[0]), A.dtype, is_column_major=True),
        "V": Result((*batch, columns, widths[1]), A.dtype, is_column_major=True),
        "info": Result(A.shape[:-2], torch.int32),
    }


def _reference(A: Tensor, mode: str) -> Sequence[Tensor]:
    """Always with vectors, since LAPACK's values differ without them."""
    if not A.numel():
        layouts = _results(A, mode)
        bases = [torch.eye(*layouts[name].shape[-2:], dtype=A.dtype, device=A.device) for name in "UV"]
        return A.diagonal(dim1=-2, dim2=-1), *bases, A.new_zeros((), dtype=torch.int32)
    u, s, vh, info = with_failures_reported(lambda a: torch.linalg.svd(a, mode == "complete"), A)
    width = 0 if mode == "values" else None
    return s, u[..., :width], vh.mT[..., :width], info


def _keep(results: Sequence[Tensor], a: Tensor, mode: str) -> tuple[Any, ...]:
    return (a, mode) if mode == "values" else (*results[:3], mode)


def _tangents(tangents: Sequence[Tensor], *kept: Any) -> tuple[Tensor, Tensor, Tensor, None]:
    """Of U^T dA V, the symmetric part turns U and V alike, and the skew part turns them apart. No value is squared."""
    s, whole_u, whole_v = SVD(kept[0], "reduced")[:3] if kept[-1] == "values" else kept[:3]
    u, v = whole_u.narrow(-1, 0, s.shape[-1]), whole_v.narrow(-1, 0, s.shape[-1])
    moved = product(tangents[0], v)
    of_s = (u * moved).sum(-2)
    if kept[-1] == "values":
        return of_s, moved[..., :0], v[..., :0].clone(), None
    inner = product(u.mT, moved)
    alike, apart = over_gaps(symmetric_part(inner), s), over_sums(skew_part(inner), s)
    of_u, of_v = product(u, alike + apart), product(v, alike - apart)
    if u.shape[-2] > v.shape[-2]:
        of_u = _with_complement(of_u + over(moved - product(u, inner), s[..., None, :]), whole_u)
    if u.shape[-2] < v.shape[-2]:
        outside = product(tangents[0].mT, u) - product(v, inner.mT)
        of_v = _with_complement(of_v + over(outside, s[..., None, :]), whole_v)
    return of_s, of_u, of_v, None


def _with_complement(change: Tensor, whole: Tensor) -> Tensor:
    """The further columns of a complete basis move as little as keeps them orthogonal to the first."""
    if whole.shape[-1] == change.shape[-1]:
        return change
    first, further = whole.tensor_split([change.shape[-1]], -1)
    return torch.cat([change, -product(first, product(change.mT, further))], -1)


def _without_complement(gradient: Tensor, whole: Tensor, count: int) -> Tensor:
    """The adjoint of `_with_complement`."""
    if whole.shape[-1] == count:
        return gradient
    (first, further), (of_first, of_further) = whole.tensor_split([count], -1), gradient.tensor_split([count], -1)
    return of_first - product(further, product(of_further.mT, first))


def _gradient(_: Wanted, of_s: Tensor | None, of_u: Tensor | None, of_v: Tensor | None, *kept: Any) -> Changes:
    """The adjoint of `_tangents`. Through the values alone it divides by nothing."""
    s, whole_u, whole_v = SVD(kept[0], "reduced")[:3] if kept[-1] == "values" else kept[:3]
    count = s.shape[-1]
    u, v = whole_u.narrow(-1, 0, count), whole_v.narrow(-1, 0, count)
    left = torch.zeros_like(u) if of_s is None else u * of_s[..., None, :]
    if kept[-1] == "values" or (of_u is None and of_v is None):
        return (product(left, v.mT),)
    turn_u, outside_u = _split_by_span(of_u, whole_u, s)
    turn_v, outside_v = _split_by_span(of_v, whole_v, s)
    left = left + product(u, over_gaps(turn_u + turn_v, s) + over_sums(turn_u - turn_v, s))
    gradient = product(left if outside_u is None else left + outside_u, v.mT)
    return (gradient if outside_v is None else gradient + product(u, outside_v.mT),)


def _split_by_span(gradient: Tensor | None, whole: Tensor, s: Tensor) -> tuple[Tensor, Tensor | None]:
    """What a basis's gradient asks within its span, as a skew matrix; and outside it, over the values."""
    count = s.shape[-1]
    if gradient is None:
        return s.new_zeros(()), None
    basis, gradient = whole.narrow(-1, 0, count), _without_complement(gradient, whole, count)
    inner = product(basis.mT, gradient)
    outside = over(gradient - product(basis, inner), s[..., None, :]) if whole.shape[-2] > count else None
    return skew_part(inner), outside


SVD: Operation = Operation(
    name="svd",
    schema="(Tensor A, str mode) -> (Tensor S, Tensor U, Tensor V, Tensor info)",
    results=_results,
    reference=_reference,
    build=build.build,
    derivatives=Derivatives(_keep, _gradient, _tangents),
)

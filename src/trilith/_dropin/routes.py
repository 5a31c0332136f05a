"""PyTorch's operators, each in terms of a function of ours.

PyTorch's checks are in the kernels that these replace. So a call that PyTorch would refuse, or answer in another way,
is declined: with None, or with the `ArgumentError` that our functions raise before they write anything.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith import linalg
from trilith._dropin import rules
from trilith._errors import ConvergenceError
from trilith._tensor.checks import as_scalar, as_term, product_shape
from trilith._tensor.layouts import same_view
from trilith._tensor.outputs import as_output
from trilith._torch.call_cache import cached
from trilith._torch.internals import check_linalg_errors
from trilith._torch.operation import check_apart
from trilith.blas._arguments import Update, as_pair
from trilith.blas._matmul import matmul

_FLOAT32 = torch.finfo(torch.float32)


class Route(NamedTuple):
    """One of PyTorch's operators."""

    name: str
    """As programs call it."""
    overloads: tuple[str, ...]
    """Where one form's kernel calls the other form, only that other: a declined call would be seen twice."""
    rule: Callable[..., str | None]
    """Takes the positional arguments."""
    run: Callable[..., Any]
    """Takes all arguments. The dispatcher leaves out those that equal their defaults."""


def _cholesky_ex(
    a: Tensor, *, upper: bool = False, check_errors: bool = False, L: Any = None, info: Any = None
) -> tuple[Tensor, Tensor] | None:
    if check_errors and not check_linalg_errors:
        return None
    factor, info = linalg.cholesky_ex(a, upper=upper, out=None if L is None else (L, info))
    if check_errors:
        check_linalg_errors(info, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return factor, info


def _by_lu(
    function: Callable[..., Any], a: Tensor, *, pivot: bool = True, check_errors: bool = False, **outs: Tensor
) -> Any:
    """Never in place, as in `_into`. Without pivoting, PyTorch has its own answer at a zero pivot."""
    if check_errors or not pivot or any(same_view(out, a) for out in outs.values()):
        return None
    return tuple(function(a, out=tuple(outs.values()) or None))


def _solve_triangular(a: Tensor, b: Tensor, *, out: Tensor | None = None, **options: bool) -> Tensor | None:
    return _into(out, linalg.solve_triangular, a, b, **options)


def _cholesky_inverse(factor: Tensor, upper: bool = False, *, out: Tensor) -> Tensor | None:
    return _into_new(out, linalg.cholesky_inverse, factor, upper=upper)


def _qr(a: Tensor, mode: Any = "reduced", **outs: Tensor) -> tuple[Tensor, ...]:
    return tuple(linalg.qr(a, mode, out=(outs["Q"], outs["R"]) if outs else None))


def _geqrf(matrices: Tensor, **outs: Tensor) -> tuple[Tensor, ...]:
    return tuple(linalg.geqrf(matrices, out=(outs["a"], outs["tau"]) if outs else None))


def _householder_product(packed: Tensor, tau: Tensor, *, out: Tensor) -> Tensor | None:
    return _into_new(out, linalg.householder_product, packed, tau)


def _ormqr(packed: Tensor, tau: Tensor, *rest: Any, out: Tensor | None = None) -> Tensor | None:
    return linalg.ormqr(packed, tau, *rest, out=out) if tau.shape[-1:] == (min(packed.shape[-2:]),) else None


def _eigh(a: Tensor, UPLO: str = "L", compute_v: bool = True, **outs: Tensor) -> tuple[Tensor, ...] | None:
    function = linalg.eigh if compute_v else linalg.eigvalsh
    return _spectrum(partial(function, a, UPLO), a, ("eigenvalues", "eigenvectors"), compute_v, outs)


def _svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None, **outs: Tensor
) -> tuple[Tensor, ...] | None:
    """Who names a driver wants that one."""
    call = partial(linalg.svd, a, full_matrices) if compute_uv else partial(linalg.svdvals, a)
    return _spectrum(call, a, ("U", "S", "Vh"), compute_uv, outs) if driver is None else None


def _spectrum(
    call: Callable[..., Any], a: Tensor, names: tuple[str, ...], has_vectors: bool, outs: dict[str, Tensor]
) -> tuple[Tensor, ...] | None:
    """The values are last but one. A failure is PyTorch's to answer, and so is a capture, since the call must wait."""
    if a.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    try:
        if has_vectors:
            return tuple(call(out=tuple(outs[name] for name in names) if outs else None))
        unused = {name: outs[name] if outs else a.new_empty(0) for name in names if name != names[-2]}
        if any((x.shape, x.dtype, x.device) != ((0,), a.dtype, a.device) for x in unused.values()):
            return None
        values = call(out=outs.get(names[-2]))
    except ConvergenceError:
        return None
    return tuple(unused.get(name, values) for name in names)


def _mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    return matmul(a, b, out=out) if a.ndim == b.ndim == 2 else None


def _bmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    return matmul(a, b, out=out) if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0] else None


@cached
def _add_product(
    ndim: int, addend: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> Tensor | None:
    """`addmm` with two dimensions, and `baddbmm` with three. Only the addend broadcasts."""
    are_ordinary = _is_ordinary(alpha) and (_is_ordinary(beta) or (type(beta) in (int, float) and beta == 0))
    if not (are_ordinary and a.ndim == b.ndim == ndim and a.shape[:-2] == b.shape[:-2] and addend.dtype is a.dtype):
        return None
    a, b = as_pair(a, b)
    shape, device = product_shape(a.shape, b.shape, "a @ b"), a.device
    term = as_term("input", addend, shape, device)
    output = None if out is None else as_output("out", out, shape, a.dtype, device)
    if output:
        check_apart([output], {"a": a, "b": b}, may_replace={"input": term})
    factors = as_scalar("alpha", alpha, device), as_scalar("beta", beta, device)
    return Update(output, a.dtype, "full", *factors, term).run(a, b)


def _add_product_in_place(ndim: int, addend: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor | None:
    return _add_product(ndim, addend, a, b, **factors, out=addend)


def _is_ordinary(factor: Any) -> bool:
    return type(factor) in (int, float) and bool(_FLOAT32.tiny <= abs(factor) <= _FLOAT32.max)


def _into_new(out: Tensor, function: Callable[..., Tensor], *inputs: Tensor, **options: bool) -> Tensor | None:
    """For an `out` that PyTorch's other form may have just made. A call that resizes its output is never cached."""
    if out.untyped_storage().nbytes() == 0 == out.numel() and (out.dtype, out.device) == (
        inputs[0].dtype,
        inputs[0].device,
    ):
        result = function(*inputs, **options)
        return out.set_(result.untyped_storage(), result.storage_offset(), result.shape, result.stride())
    return _into(out, function, *inputs, **options)


def _into(out: Tensor | None, solve: Callable[..., Tensor], *inputs: Tensor, **options: bool) -> Tensor | None:
    """Never in place: if a later kernel of the solve cannot run, PyTorch must find the inputs as they were."""
    if out is None or not any(same_view(out, tensor) for tensor in inputs):
        return solve(*inputs, **options, out=out)
    result = solve(*inputs, **options)
    return out.copy_(result) if out.shape == result.shape else None


def _route(name: str, rule: Callable[..., str | None], run: Callable[..., Any], *forms: str) -> Route:
    operator = name.removeprefix("Tensor.").replace(".", "_")
    return Route(f"torch.{name}", tuple(operator + form for form in forms or ("", ".out")), rule, run)


LINALG_ROUTES = (
    _route("linalg.cholesky_ex", rules.objection_to_matrices, _cholesky_ex, "", ".L"),  # `cholesky` calls it
    _route("linalg.solve_triangular", rules.objection_to_triangular_solve, _solve_triangular),
    _route("cholesky_solve", rules.objection_to_cholesky_solve, linalg.cholesky_solve, ""),
    _route("cholesky_inverse", rules.objection_to_matrices, _cholesky_inverse, ".out"),
    # `solve`, `det` and the other forms call these.
    _route("linalg.lu_factor_ex", rules.objection_to_lu, partial(_by_lu, linalg.lu_factor_ex)),
    _route("linalg.inv_ex", rules.objection_to_lu, partial(_by_lu, linalg.inv_ex), "", ".inverse"),
    _route("linalg.qr", rules.objection_to_qr, _qr),
    _route("geqrf", rules.objection_to_qr, _geqrf, "", ".a"),
    _route("linalg.householder_product", rules.objection_to_reflectors, _householder_product, ".out"),
    _route("ormqr", rules.objection_to_reflectors, _ormqr),
    # `eigvalsh`, `svdvals`, `pinv`, `matrix_rank` and the spectral norms call these too.
    Route("torch.linalg.eigh", ("_linalg_eigh", "_linalg_eigh.eigenvalues"), rules.objection_to_spectrum, _eigh),
    Route("torch.linalg.svd", ("_linalg_svd", "_linalg_svd.U"), rules.objection_to_spectrum, _svd),
)
PRODUCT_ROUTES = (
    _route("mm", rules.objection_to_product, _mm),
    _route("bmm", rules.objection_to_product, _bmm),
    _route("addmm", rules.objection_to_addmm, partial(_add_product, 2)),
    _route("baddbmm", rules.objection_to_addmm, partial(_add_product, 3)),
    _route("Tensor.addmm_", rules.objection_to_addmm, partial(_add_product_in_place, 2), ""),
    _route("Tensor.baddbmm_", rules.objection_to_addmm, partial(_add_product_in_place, 3), ""),
)

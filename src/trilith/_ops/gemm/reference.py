"""The product in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trilith._ops.gemm.product import GATED_ACTIVATIONS, Product
from trilith._tensor.checks import Term
from trilith._tensor.dtypes import sum_type, unrounded_type
from trilith._tensor.layouts import distinct_members

ACTIVATION_FORMULAS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def reference(**fields: Any) -> Tensor:
    """For a `Product`'s fields. Sums and the epilogue are in float32, or float64."""
    product = Product(**fields)
    a, b = _filled_out(product.a, product.a_structure), _filled_out(product.b, product.b_structure)
    product, addend = product._replace(a=a, b=b), product.addend
    if product.adds_transpose:
        product = product._replace(a=b.mT, b=a.mT, beta=None, addend=_finished_sums(product))
    values = rounded_to(_finished_sums(product), product.dtype)
    if product.out_triangle is None:
        return values
    return values.where(_triangle_of(values, product.out_triangle), 0 if addend is None else addend.to(values.dtype))


def geam(a: Tensor, b: Tensor | None = None, alpha: Term = None, beta: Term = None) -> Tensor:
    """`alpha * a + beta * b`, in the type of its sums."""
    return _plus_addend(times(a.to(sum_type(a.dtype)), alpha), alpha, beta, b)


def _filled_out(a: Tensor, structure: str | None) -> Tensor:
    if structure is None:
        return a
    (triangle, kind), distinct = structure.split(), distinct_members(a)
    whole = distinct.where(_triangle_of(a, triangle), distinct.mT if kind == "symmetric" else 0)
    if kind == "unitriangular":
        whole.diagonal(dim1=-2, dim2=-1).fill_(1)
    return whole.expand(a.shape)


def _finished_sums(product: Product) -> Tensor:
    wide, exact = sum_type(product.dtype), unrounded_type(product.a)
    with torch.autocast(product.a.device.type, enabled=False):
        values = _product_of(product.a.to(exact), product.b.to(exact), product.a_triangle).to(wide)
    values = times(times(times(values, product.alpha), product.row_scale), product.column_scale)
    if product.bias is not None:
        values = values + product.bias.to(wide)
    if product.activation in GATED_ACTIVATIONS:
        gates, ups = values.tensor_split(2, -1)
        values = ACTIVATION_FORMULAS[GATED_ACTIVATIONS[product.activation]](gates) * ups
    else:
        values = ACTIVATION_FORMULAS[product.activation](values)
    values = _plus_addend(times(values, product.gate), product.alpha, product.beta, product.addend)
    return values if product.out_scale is None else values / _as_tensor(product.out_scale, values)


def _product_of(a: Tensor, b: Tensor, a_triangle: str | None) -> Tensor:
    """The zeros outside a's triangle are no terms, so rows of `b` with Inf or NaN are multiplied apart."""
    if a_triangle is None or (finite := b.isfinite()).all():
        return a @ b
    is_finite, inside = finite.transpose(0, -2).flatten(1).all(1), _triangle_of(a, a_triangle)
    values = a[..., is_finite] @ b[..., is_finite, :]
    for k in (~is_finite).nonzero()[:, 0].tolist():
        values += (a[..., k, None] * b[..., k, None, :]).where(inside[:, k, None], 0)
    return (a @ b).where(finite.all(-2, keepdim=True), values)  # the other columns keep their bits


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 saturates, and NaN stays NaN."""
    if dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)


def _plus_addend(values: Tensor, alpha: Term, beta: Term, addend: Tensor | None) -> Tensor:
    """`values`, which alpha has multiplied, plus beta times the addend; by BLAS's rules for zeros."""
    added = values.new_zeros(())
    if addend is not None:
        added = times(addend.to(values.dtype), beta)
        added = added if beta is None else added.where(_as_tensor(beta, values) != 0, 0)
        values = values + added
    return values if alpha is None else values.where(_as_tensor(alpha, values) != 0, added)


def _triangle_of(matrices: Tensor, triangle: str) -> Tensor:
    """A mask of the "lower" or the "upper" triangle."""
    everything = torch.ones(matrices.shape[-2:], dtype=torch.bool, device=matrices.device)
    return everything.tril() if triangle == "lower" else everything.triu()


def times(values: Tensor, factor: Term) -> Tensor:
    """Multiply by a term, unless it is absent."""
    return values if factor is None else values * _as_tensor(factor, values)


def _as_tensor(term: Tensor | float, like: Tensor) -> Tensor:
    return torch.as_tensor(term, dtype=like.dtype, device=like.device)

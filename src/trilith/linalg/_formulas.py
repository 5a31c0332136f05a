"""The pieces that derivatives are written in. All are differentiable, and their products are Trilith's.

Where nothing follows the call, as in an ordinary backward pass, the product engine does the masks and sums itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trilith._ops.gemm.product import Product
from trilith._tensor.layouts import distinct_members
from trilith._tensor.outputs import Output
from trilith._torch.internals import is_plain_call, is_watched
from trilith.blas._operations import MATMUL, PRODUCT, fold_summed_axes


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, at full precision."""
    result: Tensor = MATMUL(left, right, left.dtype, "full", None)
    return result


def outer_operands(first: Tensor, second: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices for each in `like`, whose product is the sum of first @ second.mT over the members that share it."""
    left, right = fold_summed_axes(first, second.mT, like)
    batch = like.shape[:-2]
    return left.reshape(*batch, *left.shape[-2:]), right.reshape(*batch, *right.shape[-2:])


def triangle(matrices: Tensor, upper: bool, strict: bool = False) -> Tensor:
    """One triangle, with zeros elsewhere, also in place of NaN; if `strict`, on the diagonal too."""
    return matrices.triu(int(strict)) if upper else matrices.tril(-int(strict))


def transposed_if(condition: bool, matrices: Tensor) -> Tensor:
    """Between an upper factor and the lower one that formulas are written for."""
    return matrices.mT if condition else matrices


def identity_like(matrices: Tensor) -> Tensor:
    """One, of their size."""
    return torch.eye(*matrices.shape[-2:], dtype=matrices.dtype, device=matrices.device)


def symmetric_part(matrices: Tensor) -> Tensor:
    """(M + M^T) / 2."""
    return (matrices + matrices.mT) / 2


def skew_part(matrices: Tensor) -> Tensor:
    """(M - M^T) / 2."""
    return (matrices - matrices.mT) / 2


def triangle_of_product(
    left: Tensor, right: Tensor, upper: bool, alpha: float, left_triangle: str | None = None
) -> Tensor:
    """One triangle of alpha * left @ right. `left` may be known to be zero outside its "lower" or "upper" triangle."""
    if not is_plain_call(left, right):
        return triangle(product(left, right), upper) * alpha
    wanted = "upper" if upper else "lower"
    result: Tensor = PRODUCT.compute(
        *Product(left, right, left.dtype, a_triangle=left_triangle, out_triangle=wanted, alpha=alpha)
    )
    return result


def product_plus(left: Tensor, right: Tensor, weights: Tensor, scratch: Tensor) -> Tensor:
    """`left @ right + weights * scratch`. It may overwrite `scratch`, which has the result's shape."""
    if not is_plain_call(left, right, weights, scratch):
        return torch.addcmul(product(left, right), weights, scratch)
    fused = Product(left, right, left.dtype, beta=weights, addend=scratch)
    PRODUCT.write({"out": Output("scratch", scratch, scratch.shape)}, *fused)
    return scratch


def constant_factors(factorisation: Callable[..., Any], a: Tensor, *options: Any) -> list[Tensor]:
    """Its results, of which info is last. No derivative follows them. What `expand` repeated is factored once."""
    a, batch = a.detach(), a.shape[:-2]
    if is_watched() or 0 not in a.stride()[:-2]:  # a trace may be run again with other strides
        return list(factorisation(a, *options))
    *factors, info = factorisation(distinct_members(a), *options)
    return [*(x.expand(*batch, *x.shape[len(batch) :]) for x in factors), info.expand(batch).contiguous()]


def minus(first: Tensor | None, second: Tensor | None) -> Tensor:
    """A difference of tangents, of which one may be None for zero."""
    if second is None:
        assert first is not None
        return first
    return -second if first is None else first - second

"""Derivatives of the factor, with PyTorch's convention that A and its changes are symmetric.

They are differentiable PyTorch operations in float64, which PyTorch's TF32 flags and autocast leave alone.
"""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular


class CholeskyDerivatives(torch.autograd.Function):
    """The raw operator, with its reverse and forward derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, upper: bool, precision: str) -> tuple[Tensor, Tensor]:
        """Return the factor and info."""
        with torch._C._AutoDispatchBelowAutograd():
            factor, info = torch.ops.trilith.cholesky(a, upper, precision)
        return factor, info

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool, str], output: tuple[Tensor, Tensor]) -> None:
        """Both derivatives need only the factor."""
        factor, info = output
        ctx.upper = inputs[1]
        ctx.mark_non_differentiable(info)
        ctx.save_for_backward(factor)
        ctx.save_for_forward(factor)

    @staticmethod
    def backward(ctx: Any, factor_gradient: Tensor, _info_gradient: Tensor) -> tuple[Tensor, None, None]:
        """The symmetric part of L^-T half_lower(L^T G) L^-1."""
        (factor,) = ctx.saved_tensors
        lower = _as_lower(factor, ctx.upper).double()
        inner = _half_lower(lower.mT @ _as_lower(factor_gradient, ctx.upper).double())
        gradient = solve_triangular(lower, solve_triangular(lower.mT, inner, upper=True), upper=False, left=False)
        return ((gradient + gradient.mT) / 2).to(factor.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, *_option_tangents: None) -> tuple[Tensor, None]:
        """L half_lower(L^-1 dA L^-T)."""
        (factor,) = ctx.saved_tensors
        lower = _as_lower(factor, ctx.upper).double()
        half_solved = solve_triangular(lower, _as_lower(a_tangent, ctx.upper).double(), upper=False)
        tangent = lower @ _half_lower(solve_triangular(lower.mT, half_solved, upper=True, left=False))
        return _as_lower(tangent, ctx.upper).to(factor.dtype), None


def _as_lower(matrices: Tensor, upper: bool) -> Tensor:
    return matrices.mT if upper else matrices


def _half_lower(matrices: Tensor) -> Tensor:
    """The lower triangle, with its diagonal halved."""
    return (matrices.tril() + matrices.tril(-1)) / 2

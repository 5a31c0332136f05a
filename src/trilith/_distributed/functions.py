"""Each call on this rank's shares, with its gradients. Matrices count by their lower triangles; vectors are columns.

A backward pass communicates, so every rank must run it. A factor that the caller holds is dealt again there, and
one that only the call has is kept as panels.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from trilith._distributed.cholesky import factor, pull_back
from trilith._distributed.panels import Panels
from trilith._distributed.shares import Cut, recut
from trilith._distributed.solves import add_outer, cut_for_solving, inverse_of_product, substitute
from trilith._errors import UnsupportedArgumentError
from trilith._tensor.checks import Precision

Gradients = tuple[Tensor | None, ...]


class _OnShares(Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """`apply`, which has no types."""
        return cls.apply(*arguments)  # type: ignore[no-untyped-call]


class Cholesky(_OnShares):
    """The factor, and info."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, cut: Cut, precision: Precision) -> tuple[Tensor, Tensor]:
        """One exchange, the factorisation, and one exchange back."""
        panels = Panels.dealt(a, cut)
        info = factor(panels, precision)
        lower = panels.as_triangle(cut)
        ctx.cut = cut
        ctx.save_for_backward(lower)
        return lower, info

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        """See `pull_back`."""
        (lower,) = _saved(ctx)
        panels = Panels.dealt(gradient, ctx.cut)
        pull_back(Panels.dealt(lower, ctx.cut), panels)
        return panels.as_symmetric(ctx.cut), None, None


class SolveTriangular(_OnShares):
    """One solve after another with the same triangle. `sweeps` says of each whether it is with the transpose."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, cut: Cut, b_cut: Cut, sweeps: Sequence[bool], is_unit: bool) -> Tensor:
        """Each sweep's solution is kept if the triangle wants a gradient."""
        lower, solving = _triangle(a, cut, is_unit), cut_for_solving(cut.grid, b_cut.shape[1])
        x, solutions = recut(b, b_cut, solving), list[Tensor]()
        for transposed in sweeps:
            x = x.clone() if solutions else x
            substitute(lower, x, solving, transposed)
            solutions += [x] * ctx.needs_input_grad[0]
        ctx.options = cut, b_cut, solving, sweeps, is_unit
        ctx.save_for_backward(a, *solutions)
        return recut(x, solving, b_cut)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        """For X = L^-1 B: B gets Y = L^-T G, and L its triangle of -Y X^T."""
        (a, *solutions), (cut, b_cut, solving, sweeps, is_unit) = _saved(ctx), ctx.options
        lower, y = _triangle(a, cut, is_unit), recut(gradient, b_cut, solving)
        panels = Panels.zeros(cut.grid, a) if solutions else None
        for transposed in reversed(sweeps):
            substitute(lower, y, solving, not transposed)
            if panels:
                left, right = (solutions.pop(), y) if transposed else (y, solutions.pop())
                add_outer(panels, left, right, solving, -1.0)
        del lower
        if panels and is_unit:
            panels.fill_diagonal(0)
        b_gradient = recut(y, solving, b_cut) if ctx.needs_input_grad[1] else None
        return panels.as_triangle(cut) if panels else None, b_gradient, None, None, None, None


class SolveSpd(_OnShares):
    """The solution, and info."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, cut: Cut, b_cut: Cut) -> tuple[Tensor, Tensor]:
        """The factor is never dealt back."""
        lower, solving = Panels.dealt(a, cut), cut_for_solving(cut.grid, b_cut.shape[1])
        info = factor(lower)
        x = _solved(lower, recut(b, b_cut, solving), solving)
        ctx.options = cut, b_cut, solving
        ctx.save_for_backward(x, *lower.own.values())
        return recut(x, solving, b_cut), info

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        """B gets Y = A^-1 G, and A the symmetric part of -Y X^T."""
        (x, *kept), (cut, b_cut, solving) = _saved(ctx), ctx.options
        y = _solved(Panels(cut.grid, x, kept), recut(gradient, b_cut, solving), solving)
        a_gradient = None
        if ctx.needs_input_grad[0]:
            panels = Panels.zeros(cut.grid, x)
            add_outer(panels, y, x, solving, -0.5)
            add_outer(panels, x, y, solving, -0.5)
            a_gradient = panels.as_symmetric(cut)
        return a_gradient, recut(y, solving, b_cut) if ctx.needs_input_grad[1] else None, None, None


class LogdetSpd(_OnShares):
    """The logarithm of the determinant, and info."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, cut: Cut) -> tuple[Tensor, Tensor]:
        """Every rank sums the whole diagonal, and so gets the same bits."""
        lower = Panels.dealt(a, cut)
        info = factor(lower)
        ctx.cut = cut
        # A rank without panels must save something too, or it alone would not repeat a checkpointed call.
        ctx.save_for_backward(lower.like, *lower.own.values())
        return 2 * lower.diagonal().log().sum(), info

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        """G A^-1."""
        like, *kept = _saved(ctx)
        inverse = inverse_of_product(Panels(ctx.cut.grid, like, kept))
        return inverse.as_symmetric(ctx.cut).mul_(gradient), None


class GaussianLogProb(_OnShares):
    """A row with each residual's density, and info. The row is cut as the residuals are, unless that is by rows."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, residuals: Tensor, cut: Cut, r_cut: Cut, is_factor: bool) -> tuple[Tensor, Tensor]:
        """`a` is the covariance, or its factor."""
        lower, solving = Panels.dealt(a, cut), cut_for_solving(cut.grid, r_cut.shape[1])
        info = a.new_zeros((), dtype=torch.int32) if is_factor else factor(lower)
        whitened = recut(residuals, r_cut, solving)
        substitute(lower, whitened, solving, transposed=False)
        normaliser = lower.diagonal().abs().log().sum() + cut.grid.order * math.log(2 * math.pi) / 2
        densities = torch.add(-normaliser, whitened.square().sum(0, keepdim=True), alpha=-0.5)
        ctx.options = cut, r_cut, solving, is_factor
        ctx.save_for_backward(whitened, *([a] if is_factor else lower.own.values()))
        return recut(densities, _of_one_row(solving), _of_one_row(r_cut)), info

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
        """With z = L^-1 r and x = L^-T z: r gets -g x, A gets g (x x^T - A^-1) / 2, and L gets g (x z^T - L^-T)."""
        (whitened, *kept), (cut, r_cut, solving, is_factor) = _saved(ctx), ctx.options
        lower = Panels.dealt(kept[0], cut) if is_factor else Panels(cut.grid, whitened, kept)
        whole_row = _of_one_row(solving)._replace(axis=None)
        weights = recut(gradient, _of_one_row(r_cut), whole_row)
        x = whitened.clone()
        substitute(lower, x, solving, transposed=True)
        pull = x * -recut(weights, whole_row, _of_one_row(solving))
        a_gradient = None
        if ctx.needs_input_grad[0] and is_factor:
            panels = Panels.zeros(cut.grid, x)
            for index, panel in panels.own.items():
                panel.diagonal().copy_(-weights.sum() / lower.own[index].diagonal())
            add_outer(panels, pull, whitened, solving, -1.0)
            a_gradient = panels.as_triangle(cut)
        elif ctx.needs_input_grad[0]:
            panels = inverse_of_product(lower)
            for panel in panels.own.values():
                panel.mul_(weights.sum() / -2)
            add_outer(panels, pull, x, solving, -0.5)
            a_gradient = panels.as_symmetric(cut)
        return a_gradient, recut(pull, solving, r_cut) if ctx.needs_input_grad[1] else None, None, None, None


def _saved(ctx: Any) -> list[Tensor]:
    if torch.is_grad_enabled():
        raise UnsupportedArgumentError(
            "create_graph is set, but a matrix that spans ranks has no second derivative; use its full_tensor()"
        )
    return list(ctx.saved_tensors)


def _triangle(a: Tensor, cut: Cut, is_unit: bool) -> Panels:
    lower = Panels.dealt(a, cut)
    if is_unit:
        lower.fill_diagonal(1)
    return lower


def _solved(lower: Panels, x: Tensor, cut: Cut) -> Tensor:
    for transposed in (False, True):
        substitute(lower, x, cut, transposed)
    return x


def _of_one_row(cut: Cut) -> Cut:
    return Cut(cut.grid, (1, cut.shape[1]), cut.axis or None, cut.unit)

"""What the engine is asked for."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._runtime.operands import Precision

Term = Tensor | float | None

GATED_ACTIVATIONS = {"geglu": "gelu_tanh", "swiglu": "silu"}
ACTIVATIONS = ("relu", "gelu_tanh", "silu", *GATED_ACTIVATIONS)


class Product(NamedTuple):
    """(beta * addend + gate * activation(alpha * row_scale * column_scale * (a @ b) + bias)) / out_scale.

    Everything is checked already. `a` and `b` have two dimensions or more; the terms broadcast against their product.
    A zero alpha or beta leaves out what it multiplies, even NaN.
    """

    a: Tensor
    b: Tensor
    dtype: torch.dtype
    precision: Precision = "full"
    plan: tuple[int, ...] | None = None
    """A `GemmPlan`'s tile, warps, stages, split_k and planes."""
    activation: str | None = None
    a_triangle: str | None = None
    """If "lower" or "upper", `a` is zero outside that triangle."""
    out_triangle: str | None = None
    """If "lower" or "upper", the result's other triangle is not computed. It keeps the addend, or is zero."""
    alpha: Term = None
    row_scale: Term = None
    column_scale: Term = None
    bias: Term = None
    gate: Term = None
    beta: Term = None
    addend: Tensor | None = None
    out_scale: Term = None


FIRST_TERM = Product._fields.index("alpha")
TERMS = Product._fields[FIRST_TERM:]

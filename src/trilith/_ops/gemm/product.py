"""What a product is, and its sizes."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trilith._rounding import divide_up
from trilith._tensor.checks import Precision
from trilith._tensor.layouts import broadcast_batch

GATED_ACTIVATIONS = {"geglu": "gelu_tanh", "swiglu": "silu"}
ACTIVATIONS = ("relu", "gelu_tanh", "silu", *GATED_ACTIVATIONS)


class Product(NamedTuple):
    """(beta * addend + gate * activation(alpha * row_scale * column_scale * (a @ b) + bias)) / out_scale.

    Everything is checked already. `a` and `b` have two dimensions or more; the terms broadcast against their product.
    A zero alpha or beta leaves out what it multiplies, even NaN.
    """

    a: Any
    b: Any
    """Tensors; or in a build, as the terms then are too, `Operand`s."""
    dtype: torch.dtype
    precision: Precision = "full"
    plan: Sequence[int] | None = None
    """From `GemmPlan._numbers`."""
    activation: str | None = None
    a_triangle: str | None = None
    """If "lower" or "upper", `a` is zero outside that triangle."""
    out_triangle: str | None = None
    """If "lower" or "upper", the result's other triangle is not computed. It keeps the addend, or is zero."""
    a_structure: str | None = None
    """The triangle of `a` that is read, and what it stands for: "lower symmetric", "upper unitriangular" and so on."""
    b_structure: str | None = None
    """The same, if `b` is symmetric."""
    adds_transpose: bool = False
    """It is a @ b + (a @ b).mT, as in syr2k."""
    alpha: Any = None
    row_scale: Any = None
    column_scale: Any = None
    bias: Any = None
    gate: Any = None
    beta: Any = None
    addend: Any = None
    out_scale: Any = None

    def result_shape(self) -> tuple[int, ...]:
        """A gated activation halves the columns."""
        a, b = self.a.shape, self.b.shape
        columns = b[-1] // 2 if self.activation in GATED_ACTIVATIONS else b[-1]
        return *(broadcast_batch(a, b) or ()), a[-2], columns


TERMS = Product._fields[Product._fields.index("alpha") :]


Tile = tuple[int, int, int]
"""Rows, columns and depth."""


class GemmKernel(enum.IntEnum):
    """The kernels that compute a product."""

    TRITON = 0
    SM90 = 1
    TINY = 2
    SIMT = 3
    DMMA = 4
    BF16X3 = 5

    @property
    def is_strided(self) -> bool:
        """Whether one compilation takes any strides."""
        return self not in (GemmKernel.TRITON, GemmKernel.SM90)


class Sizes(NamedTuple):
    """Of `batch` products of m x k by k x n."""

    m: int
    n: int
    k: int
    batch: int

    def tiles(self, rows: int, columns: int, is_triangle: bool = False) -> int:
        """How many tiles cover the results, or only their lower triangles."""
        down, across = divide_up(self.m, rows), divide_up(self.n, columns)
        if is_triangle:
            return self.batch * sum(min(across, divide_up((row + 1) * rows, columns)) for row in range(down))
        return self.batch * down * across

"""Every solve and inverse as sweeps: forward substitutions through a lower triangle, which is all that kernels do."""

from typing import Any, NamedTuple

import torch

from trilith._kernels.views import LOWER, NOTHING, STRICTLY_LOWER, STRICTLY_UPPER, UPPER, Views

BYTES_PER_MICROSECOND = 23_000
"""From memory, for each SM."""


class Triangle(NamedTuple):
    """Which system a triangle stands for: itself, or as a Cholesky factor the product with its transpose."""

    is_cholesky: bool
    upper: bool
    unitriangular: bool


def left_sided(
    out: Any, upper: bool, A: Any = None, L: Any = None, B: Any = None, left: bool = True, unitriangular: bool = False
) -> tuple[Any, Any, Any, Triangle]:
    """X, a and b of a X = b, for a triangular `A` or a factor `L`. Without `B` it is an inverse."""
    if not left:  # X A = B is A^T X^T = B^T
        return out.mT, A.mT, B.mT, Triangle(False, not upper, unitriangular)
    return out, A if L is None else L, B, Triangle(L is not None, upper, unitriangular)


class Sweep(NamedTuple):
    """What every kernel is given: L x = b for many vectors, which are the rows of `b` and `x`."""

    l: Views  # noqa: E741 (lower triangular; where its diagonal does not count, that is taken as ones)
    b: Views  # may be x itself. If none of it counts, it is the identity
    x: Views  # an inverse wants only one triangle of it
    mirror: Views  # the other triangle, transposed
    mirrors_x: int  # or else that triangle gets zeros
    batch: int

    @property
    def n(self) -> int:
        """The order of each system."""
        return self.l.rows

    @property
    def vectors(self) -> int:
        """How many vectors each system has."""
        return self.x.rows

    @property
    def dtype(self) -> torch.dtype:
        """The caller's type."""
        return self.l.data.dtype

    @property
    def starts_from_identity(self) -> bool:
        """Whether this is an inverse's first sweep."""
        return self.b.lowest > self.b.highest


def sweeps_for(batch: int, a: Views, b: Views | None, x: Views, kind: Triangle) -> list[Sweep]:
    """The sweeps that solve a flat batch of systems, or without `b` invert it. The vectors are the rows of b and x."""
    diagonal = STRICTLY_LOWER if kind.unitriangular else LOWER
    if kind.is_cholesky:
        lower = a.transposed() if kind.upper else a
        triangles = [(lower, False), (lower.transposed(), True)]
    else:
        triangles = [(a, kind.upper)]

    sweeps: list[Sweep] = []
    for triangle, is_upper in triangles:
        rest = x if sweeps or b is None else b
        solution = x
        if is_upper:
            reverse = Views.with_columns_reversed if b else Views.reversed
            triangle, rest, solution = triangle.reversed(), reverse(rest), reverse(solution)
        others = (
            (rest, solution, solution.only(NOTHING), 0) if b else _for_inverse(solution, kind, is_second=bool(sweeps))
        )
        sweeps.append(Sweep(triangle.only(diagonal), *others, batch))
    return sweeps


def _for_inverse(x: Views, kind: Triangle, is_second: bool) -> tuple[Views, Views, Views, int]:
    """The first sweep starts each vector at the diagonal. The second stops it there, and symmetry gives the rest."""
    if is_second:
        return x.only(LOWER), x.only(LOWER), x.transposed().only(STRICTLY_LOWER), 1
    return x.only(NOTHING), x.only(UPPER), x.transposed().only(NOTHING if kind.is_cholesky else STRICTLY_UPPER), 0

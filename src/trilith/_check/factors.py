"""Cases for Cholesky and the solves. Their sizes lead the plans to each kernel in turn."""

from functools import partial

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, Draw, name_of, normal


def _definite(batch: int, n: int, dtype: torch.dtype) -> Draw:
    def draw(generator: torch.Generator) -> Tensor:
        x = normal(batch, n, n, dtype=float64)(generator)
        return (x @ x.mT / n + torch.eye(n)).to(dtype)

    return draw


def _factor(batch: int, n: int, dtype: torch.dtype, decades: float = 0) -> Draw:
    """Its rows are scaled over so many decades."""

    def draw(generator: torch.Generator) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(_definite(batch, n, float64)(generator))
        return (torch.logspace(0, decades, n, dtype=float64)[:, None] * factor).to(dtype)

    return draw


def _cholesky(batch: int, n: int, dtype: torch.dtype) -> Case:
    inputs = [_definite(batch, n, dtype)]
    return Case(name_of("cholesky", dtype, batch, n), linalg.cholesky_ex, torch.linalg.cholesky_ex, inputs)


def _solve(batch: int, n: int, vectors: int, dtype: torch.dtype) -> Case:
    inputs = normal(batch, n, vectors, dtype=dtype), _factor(batch, n, dtype)
    return Case(
        name_of("cholesky_solve", dtype, batch, n, vectors), linalg.cholesky_solve, torch.cholesky_solve, inputs
    )


def _with_a_negative_pivot(generator: torch.Generator) -> Tensor:
    a = _definite(3, 333, float32)(generator)
    a[1, 200, 200] = -1
    return a


CHOLESKY = (
    *(_cholesky(*size, dtype) for dtype in (float32, float64) for size in ((67, 27), (5, 101), (2, 403))),
    _cholesky(1, 403, float32)._replace(
        name="cholesky, fast precision", ours=partial(linalg.cholesky_ex, precision="fast"), rounds_as=torch.float16
    ),
    Case(
        "a matrix that is not positive definite",
        ours=lambda a: linalg.cholesky_ex(a).info,
        exact=lambda a: torch.linalg.cholesky_ex(a).info,
        inputs=[_with_a_negative_pivot],
        rounds_as=float64,
    ),
)

SOLVES = (
    *(_solve(*size, dtype) for dtype in (float32, float64) for size in ((67, 27, 3), (2, 403, 1), (2, 403, 333))),
    _solve(24, 501, 515, float32),
    _solve(24, 501, 515, float64),
    Case("cholesky_inverse", linalg.cholesky_inverse, torch.cholesky_inverse, [_factor(2, 403, float32)]),
    Case(
        "solve_triangular, with rows in mixed units",
        ours=partial(linalg.solve_triangular, upper=False),
        exact=partial(torch.linalg.solve_triangular, upper=False),
        inputs=[_factor(2, 403, float32, decades=12), normal(2, 403, 333, dtype=float32)],
    ),
)

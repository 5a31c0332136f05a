"""Cases for Cholesky and the solves. Their sizes lead the plans to each kernel in turn."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, Draw, name_of, normal

_IN_BLOCK, _IN_TILES = (5, 101), (2, 403)


def _definite(batch: int, n: int, dtype: torch.dtype, scale: float = 1) -> Draw:
    def draw(generator: torch.Generator) -> Tensor:
        x = normal(batch, n, n, dtype=float64)(generator)
        return (scale * (x @ x.mT / n + torch.eye(n))).to(dtype)

    return draw


def _factor(batch: int, n: int, dtype: torch.dtype, decades: float = 0) -> Draw:
    """Its rows are scaled over so many decades."""

    def draw(generator: torch.Generator) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(_definite(batch, n, float64)(generator))
        return (torch.logspace(0, decades, n, dtype=float64)[:, None] * factor).to(dtype)

    return draw


def _decaying(batch: int, n: int) -> Draw:
    """An exponential kernel on sorted points. Its entries fall from 1 to 1e-35, and its factor's fall with them."""

    def draw(generator: torch.Generator) -> Tensor:
        points = 80 * torch.rand(batch, n, 1, dtype=float64, generator=generator).sort(1).values
        return ((-(points - points.mT).abs()).exp() + torch.eye(n)).to(float32)

    return draw


def _decaying_factor(generator: torch.Generator) -> Tensor:
    factor: Tensor = torch.linalg.cholesky(_decaying(*_IN_TILES)(generator).double())
    return factor.to(float32)


def _cholesky(batch: int, n: int, dtype: torch.dtype) -> Case:
    inputs = [_definite(batch, n, dtype)]
    return Case(name_of("cholesky", dtype, batch, n), linalg.cholesky_ex, torch.linalg.cholesky_ex, inputs)


def _update(batch: int, n: int, rank: int, dtype: torch.dtype) -> Case:
    return Case(
        name_of("cholesky_update", dtype, batch, n, rank),
        ours=lambda factor, v: linalg.cholesky_update_ex(factor, v / 8).L,
        exact=lambda factor, v: torch.linalg.cholesky(factor @ factor.mT + v @ v.mT / 64),
        inputs=[_factor(batch, n, dtype), normal(batch, n, rank, dtype=dtype)],
    )


def _solve(batch: int, n: int, vectors: int, dtype: torch.dtype) -> Case:
    inputs = normal(batch, n, vectors, dtype=dtype), _factor(batch, n, dtype)
    return Case(
        name_of("cholesky_solve", dtype, batch, n, vectors), linalg.cholesky_solve, torch.cholesky_solve, inputs
    )


def _wide_cholesky(batch: int, n: int) -> Case:
    """Dividing by the matrix makes the tiny entries count as much as the others."""
    return Case(
        f"{name_of('cholesky', float32, batch, n)}, over the whole range",
        ours=lambda a: linalg.cholesky_ex(a).L / a,
        exact=lambda a: torch.linalg.cholesky(a) / a,
        inputs=[_decaying(batch, n)],
    )


def _huge_cholesky(batch: int, n: int) -> Case:
    case = _cholesky(batch, n, float32)
    return case._replace(name=f"{case.name}, above 1e30", inputs=[_definite(batch, n, float32, scale=1e33)])


def _in_place(a: Tensor) -> tuple[Tensor, Tensor]:
    return linalg.cholesky_ex(a, out=(a, a.new_empty(len(a), dtype=torch.int32)))


def _with_falling_rows(solve: Callable[..., Tensor], factor: Tensor, b: Tensor) -> Tensor:
    """The solution falls as the factor's first column does, so the factor's tiny entries count."""
    units = factor[..., :1]
    return solve(factor, b * units, upper=False) / units


def _with_a_negative_pivot(generator: torch.Generator) -> Tensor:
    a = _definite(3, 333, float32)(generator)
    a[1, 200, 200] = -1
    return a


CHOLESKY = (
    *(_cholesky(*size, dtype) for dtype in (float32, float64) for size in ((67, 27), _IN_BLOCK, _IN_TILES)),
    *(case(*size) for case in (_wide_cholesky, _huge_cholesky) for size in (_IN_BLOCK, _IN_TILES)),
    _cholesky(1, 403, float32)._replace(
        name="cholesky, fast precision", ours=partial(linalg.cholesky_ex, precision="fast"), rounds_as=torch.float16
    ),
    _cholesky(*_IN_TILES, float32)._replace(name="cholesky, in place", ours=lambda a: _in_place(a.clone())),
    *(_update(3, 101, 7, dtype) for dtype in (float32, float64)),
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
    *(_solve(*size, dtype) for dtype in (float32, float64) for size in ((2, 403, 3), (900, 100, 7), (900, 67, 15))),
    *(_solve(*size, dtype) for dtype in (float32, float64) for size in ((1, 1101, 1), (140, 60, 52))),
    _solve(24, 501, 515, float32),
    _solve(24, 501, 515, float64),
    Case("cholesky_inverse, small", linalg.cholesky_inverse, torch.cholesky_inverse, [_factor(5, 61, float32)]),
    Case("cholesky_inverse", linalg.cholesky_inverse, torch.cholesky_inverse, [_factor(2, 403, float32)]),
    Case(
        "solve_triangular, with rows in mixed units",
        ours=partial(linalg.solve_triangular, upper=False),
        exact=partial(torch.linalg.solve_triangular, upper=False),
        inputs=[_factor(2, 403, float32, decades=12), normal(2, 403, 333, dtype=float32)],
    ),
    Case(
        "solve_triangular, over the whole range",
        ours=partial(_with_falling_rows, linalg.solve_triangular),
        exact=partial(_with_falling_rows, torch.linalg.solve_triangular),
        inputs=[_decaying_factor, normal(*_IN_TILES, 333, dtype=float32)],
    ),
    Case(
        "solve_triangular, above 1e30",
        ours=lambda factor, b: linalg.solve_triangular(1e33 * factor, 1e33 * b, upper=False),
        exact=partial(torch.linalg.solve_triangular, upper=False),
        inputs=[_factor(*_IN_TILES, float32), normal(*_IN_TILES, 333, dtype=float32)],
    ),
)

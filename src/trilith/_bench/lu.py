"""LU, the inverse and large float64 solves beside PyTorch's, on normally distributed matrices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._bench.accuracy import CHECKED_MEMBERS, relative_error
from trilith._bench.cholesky import damped_gram
from trilith._bench.suite import OURS, Shape, Suite, Workload, on_normal_matrices
from trilith._bench.timing import rotation_of
from trilith.linalg import inv_ex, lu_factor_ex, solve_ex, solve_spd_ex

_SHAPES = (
    *((4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (640, 512)),
    *((60, 1024), (8, 2048), (1, 4096), (1, 16384)),
)
_RAGGED = (
    (100_000, 4),
    (20_000, 11),
    (3000, 27),
    (1, 50),
    (700, 70),
    (10, 150),
    (100, 333),
    (1, 750),
    (10, 1500),
    (1, 3001),
)
_BACK_ENDS = "cusolver", "magma"


@contextlib.contextmanager
def _preferring(back_end: str) -> Iterator[None]:
    usual = torch.backends.cuda.preferred_linalg_library()
    torch.backends.cuda.preferred_linalg_library(back_end)
    try:
        yield
    finally:
        torch.backends.cuda.preferred_linalg_library(usual)


def _backward_error(a: Tensor, result: Any) -> float:
    p, lower, upper = torch.lu_unpack(result.LU[:CHECKED_MEMBERS].double(), result.pivots[:CHECKED_MEMBERS])
    return relative_error(p @ (lower @ upper), a[:CHECKED_MEMBERS].double())


def _residual(a: Tensor, result: Any) -> float:
    a, x = a[:CHECKED_MEMBERS].double(), result.inverse[:CHECKED_MEMBERS].double()
    return float((a @ x - torch.eye(a.shape[-1], device=a.device)).norm() / (a.abs() @ x.abs()).norm())


def _workload(
    calls: tuple[Callable[[Tensor], Any], Callable[[Tensor], Any]],
    error: Callable[[Tensor, Any], float],
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
) -> Workload:
    (batch, n), (ours, theirs) = shape, calls
    back_ends = _BACK_ENDS[: 1 + torch.cuda.has_magma] if device.type == "cuda" and batch > 1 else ()
    contenders = {OURS: ours, "torch": theirs} | dict.fromkeys(back_ends, theirs)
    settings = {name: partial(_preferring, name) for name in back_ends}
    return replace(on_normal_matrices(contenders, error, (batch, n, n), dtype, device), settings=settings)


def _by_cholesky(a: Tensor, b: Tensor) -> Tensor:
    return torch.cholesky_solve(b, torch.linalg.cholesky_ex(a).L)


def _worst_row(system: Sequence[Tensor], x: Tensor) -> float:
    a, b = system
    return float(((a @ x - b).abs() / (a.abs() @ x.abs() + b.abs())).max())


def _solving(is_spd: bool, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    (batch, n), ours = shape, solve_spd_ex if is_spd else solve_ex
    theirs = _by_cholesky if is_spd else lambda a, b: torch.linalg.solve_ex(a, b).result

    def system() -> list[Tensor]:
        a = damped_gram(batch, n, dtype, device) if is_spd else torch.randn(batch, n, n, dtype=dtype, device=device)
        return [a, torch.randn_like(a[..., :1])]

    return Workload(
        inputs=rotation_of(system, batch * n * n * dtype.itemsize),
        calls={OURS: lambda each: ours(*each).result, "torch": lambda each: theirs(*each)},
        error=_worst_row,
    )


_FACTOR = Suite(
    name="lu-factor",
    dimensions=("batch", "n"),
    shapes=_SHAPES,
    cpu_shapes=((16, 32), (1, 256)),
    dtypes=(torch.float32, torch.float64),
    baselines=("torch", *_BACK_ENDS),
    error_name="backward error",
    elements=lambda shape: 12 * shape[0] * shape[1] ** 2,
    workload=partial(_workload, (lu_factor_ex, torch.linalg.lu_factor_ex), _backward_error),
)

_SOLVE = _FACTOR._replace(
    name="lu-solve",
    shapes=((4096, 32), (64, 256), (1, 4096), (1, 16384)),
    dtypes=(torch.float64,),
    baselines=("torch",),
    error_name="the worst row's backward error",
    elements=lambda shape: 3 * shape[0] * shape[1] ** 2,
    workload=partial(_solving, False),
)

LU_SUITES = (
    _FACTOR,
    _FACTOR._replace(name="lu-ragged", shapes=_RAGGED, cpu_shapes=((10, 11), (1, 150)), dtypes=(torch.float32,)),
    _SOLVE,
    _SOLVE._replace(name="lu-solve-spd", workload=partial(_solving, True)),
    _FACTOR._replace(
        name="lu-inverse",
        shapes=_SHAPES[:-1],
        dtypes=(torch.float32,),
        error_name="residual, relative to abs(A) abs(X)",
        workload=partial(_workload, (inv_ex, torch.linalg.inv_ex), _residual),
    ),
)

"""Solves and inverses from a Cholesky factor, beside PyTorch's functions of the same names."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith import linalg
from trilith._bench.accuracy import solution_error
from trilith._bench.cholesky import damped_gram
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._bench.timing import inputs_to_rotate

System = tuple[Tensor, Tensor]
"""Factors and right-hand sides."""

Calls = Mapping[str, Callable[[System], Tensor]]

_CHOLESKY_SOLVE: Calls = {
    OURS: lambda system: linalg.cholesky_solve(system[1], system[0]),
    "torch": lambda system: torch.cholesky_solve(system[1], system[0]),
}
_SOLVE_TRIANGULAR: Calls = {
    OURS: lambda system: linalg.solve_triangular(system[0], system[1], upper=False),
    "torch": lambda system: torch.linalg.solve_triangular(system[0], system[1], upper=False),
}
_CHOLESKY_INVERSE: Calls = {
    OURS: lambda system: linalg.cholesky_inverse(system[0]),
    "torch": lambda system: torch.cholesky_inverse(system[0]),
}


def _n_columns(factor: Tensor) -> Tensor:
    return factor.new_empty(factor.shape).normal_()


def _columns(count: int, factor: Tensor) -> Tensor:
    return factor.new_empty(*factor.shape[:-1], count).normal_()


def _identity(factor: Tensor) -> Tensor:
    return torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device).expand_as(factor)


def _workload(
    calls: Calls, right_side: Callable[[Tensor], Tensor], shape: Shape, dtype: torch.dtype, device: torch.device
) -> Workload:
    batch, n = shape
    count = inputs_to_rotate(batch * n * n * dtype.itemsize)
    factors = [linalg.cholesky(damped_gram(batch, n, dtype, device)) for _ in range(count)]

    def error(system: Any, x: Tensor) -> float:
        factor, b = system
        return solution_error([factor] if calls is _SOLVE_TRIANGULAR else [factor, factor.mT], b, x)

    return Workload(inputs=[(factor, right_side(factor)) for factor in factors], calls=calls, error=error)


def _in_mixed_units(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """The factor's rows are scaled over 12 decades, which is more than FP16 planes hold."""
    workload = _workload(_SOLVE_TRIANGULAR, _n_columns, shape, dtype, device)
    for factor, _ in workload.inputs:
        factor *= torch.logspace(-6, 6, shape[1], device=device)[:, None]
    return workload


def _with_few_columns(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    return _workload(_SOLVE_TRIANGULAR, partial(_columns, shape[2]), shape[:2], dtype, device)


def _suite(name: str, calls: Calls, right_side: Callable[[Tensor], Tensor]) -> Suite:
    return Suite(
        name=f"solve-{name}",
        dimensions=("batch", "n"),
        shapes=((4096, 32), (256, 128), (16, 512), (60, 1024), (1, 4096), (1, 16384)),
        cpu_shapes=((256, 32), (1, 256)),
        dtypes=(torch.float32, torch.float64),
        baselines=("torch",),
        error_name="relative error",
        elements=lambda shape: 5 * shape[0] * shape[1] ** 2,
        workload=partial(_workload, calls, right_side),
    )


SOLVE_SUITES = (
    _suite("vector", _CHOLESKY_SOLVE, partial(_columns, 1)),
    _suite("matrix", _CHOLESKY_SOLVE, _n_columns),
    _suite("triangular", _SOLVE_TRIANGULAR, _n_columns),
    _suite("few-columns", _SOLVE_TRIANGULAR, _n_columns)._replace(
        dimensions=("batch", "n", "columns"),
        shapes=((10000, 64, 4), (4000, 129, 32), (2000, 260, 8), (1500, 300, 16), (200, 1000, 8), (8, 2000, 16)),
        cpu_shapes=((64, 40, 8),),
        elements=lambda shape: 3 * shape[0] * shape[1] * (shape[1] + shape[2]),
        workload=_with_few_columns,
    ),
    _suite("inverse", _CHOLESKY_INVERSE, _identity),
    _suite("triangular", _SOLVE_TRIANGULAR, _n_columns)._replace(
        name="hard-units", shapes=((1, 4096),), cpu_shapes=((1, 64),), dtypes=(torch.float32,), workload=_in_mixed_units
    ),
)

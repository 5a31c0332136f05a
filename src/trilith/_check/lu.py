"""Cases for LU. Their heights lead the plan to each kernel in turn."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, Draw, name_of, normal
from trilith._jit import launcher
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._ops.gesv import refinement
from trilith._ops.gesv.system import Kind, System
from trilith._torch.operation import launch

_SHAPES = (67, 29, 31), (3, 499, 499), (2, 1203, 141), (1, 5003, 37), (1, 17003, 37), (1, 140_003, 3)
_REFINED_ORDER = 531  # past what one thread block factors


def _shuffled(batch: int, rows: int, columns: int, dtype: torch.dtype) -> Draw:
    """Each column has one large entry, so that rounding cannot change the pivots."""

    def draw(generator: torch.Generator) -> Tensor:
        noise: Tensor = normal(batch, rows, columns, dtype=float64)(generator) / (8 * columns**0.5)
        x = torch.eye(rows, columns) + noise
        return x[:, torch.randperm(rows, generator=generator)].to(dtype)

    return draw


def _factoring(shape: tuple[int, int, int], dtype: torch.dtype) -> Case:
    return Case(
        name_of("lu_factor", dtype, *shape), linalg.lu_factor_ex, torch.linalg.lu_factor_ex, [_shuffled(*shape, dtype)]
    )


def _build_refined(device: DeviceInfo, **system: Any) -> Program | None:
    return refinement.build(device, System(**system))


def _refined(a: Tensor, b: Tensor, kind: Kind) -> Any:
    """The public functions refine only matrices that are too large for a check."""
    if not launcher.current.runs_kernels_on(a):
        return linalg.solve_ex(a, b)
    x, info = torch.empty_like(b), b.new_empty(len(b), dtype=torch.int32)
    launch(_build_refined, x=x, info=info, a=a, b=b, kind=kind)
    return x, info


def _refining(kind: Kind) -> Case:
    """The second system is beyond float32's range, and so falls back."""

    def in_units(x: Tensor) -> Tensor:
        return torch.stack([x[0], 1e60 * x[1]])

    def matrices(generator: torch.Generator) -> Tensor:
        a = _shuffled(2, _REFINED_ORDER, _REFINED_ORDER, float64)(generator)
        return in_units(a @ a.mT if kind == "positive definite" else a)

    def sides(generator: torch.Generator) -> Tensor:
        return in_units(normal(2, _REFINED_ORDER, 2, dtype=float64)(generator))

    return Case(f"refined solve, {kind}", partial(_refined, kind=kind), torch.linalg.solve_ex, [matrices, sides])


CASES = (
    *(_factoring(shape, dtype) for dtype in (float32, float64) for shape in _SHAPES),
    Case(
        "solve, from the right",
        ours=lambda a, b: linalg.solve_ex(a, b, left=False),
        exact=lambda a, b: torch.linalg.solve_ex(a, b, left=False),
        inputs=[_shuffled(*_SHAPES[1], float32), normal(3, 7, 499, dtype=float32)],
    ),
    Case(
        "solve, in one launch",
        ours=linalg.solve_ex,
        exact=torch.linalg.solve_ex,
        inputs=[_shuffled(67, 7, 7, float32), normal(67, 7, 11, dtype=float32)],
    ),
    Case("inv, in one launch", linalg.inv_ex, torch.linalg.inv_ex, [_shuffled(67, 29, 29, float64)]),
    Case("det", linalg.det, torch.linalg.det, [_shuffled(5, 67, 67, float64)]),
    _refining("general"),
    _refining("positive definite"),
)

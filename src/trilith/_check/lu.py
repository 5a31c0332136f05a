"""Cases for LU. Their heights lead the plan to each kernel in turn."""

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, Draw, name_of, normal

_SHAPES = (67, 29, 31), (3, 403, 403), (2, 1203, 141), (1, 5003, 21), (1, 17003, 5)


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


CASES = (
    *(_factoring(shape, dtype) for dtype in (float32, float64) for shape in _SHAPES),
    Case(
        "solve, from the right",
        ours=lambda a, b: linalg.solve_ex(a, b, left=False),
        exact=lambda a, b: torch.linalg.solve_ex(a, b, left=False),
        inputs=[_shuffled(*_SHAPES[1], float32), normal(3, 7, 403, dtype=float32)],
    ),
)

"""Cases for QR. Their heights lead the plan to each kernel, and to each way that thread blocks talk."""

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, Draw, name_of, normal

_SHAPES = (67, 29, 13), (3, 203, 141), (2, 1203, 37), (1, 17003, 11), (1, 70_003, 5)


def _leaning(batch: int, rows: int, columns: int, dtype: torch.dtype) -> Draw:
    """The diagonal is large, so that rounding cannot change a reflector's sign."""

    def draw(generator: torch.Generator) -> Tensor:
        noise: Tensor = normal(batch, rows, columns, dtype=float64)(generator) / rows**0.5
        return (2 * torch.eye(rows, columns) + noise).to(dtype)

    return draw


CASES = tuple(
    Case(name_of("qr", dtype, *shape), linalg.qr, torch.linalg.qr, [_leaning(*shape, dtype)])
    for dtype in (float32, float64)
    for shape in _SHAPES
)

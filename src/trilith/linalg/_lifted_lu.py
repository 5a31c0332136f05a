"""The LU factors that determinants use, of a matrix or its transpose, with scaled rows."""

import torch
from torch import Tensor

from trilith._ops.getrf import lift
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import constant_factors
from trilith.linalg._lu import GETRF


def lifted_lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The factors of `scales * turned(a, is_transposed)`; pivots and scales, as columns; and `is_transposed`.

    No derivative follows them.
    """
    factors, pivots, scales, is_transposed, _ = constant_factors(_LIFTED_LU, a)
    return factors, pivots[..., None], scales, is_transposed


def _results(a: Tensor) -> dict[str, Result]:
    usual = GETRF.results(A=a)
    own = {"scales": Result((*a.shape[:-1], 1), a.dtype), "is_transposed": Result((*a.shape[:-2], 1, 1), torch.bool)}
    return {"LU": usual["LU"], "pivots": usual["pivots"], **own, "info": usual["info"]}


_LIFTED_LU = Operation(
    name="lifted_lu",
    schema="(Tensor a) -> (Tensor LU, Tensor pivots, Tensor scales, Tensor is_transposed, Tensor info)",
    results=_results,
    reference=lift.reference,
    build=lift.build,
    restage=lift.restage,
)

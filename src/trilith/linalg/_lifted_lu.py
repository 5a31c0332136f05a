"""LU for determinants. Rows far below the largest are scaled up first, or their multipliers would underflow.

Scaling up by powers of two is exact. Most matrices have no such row, and keep their usual factors.
"""

import torch
from torch import Tensor

from trilith._tensor.outputs import Output
from trilith._torch.call_cache import note
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import constant_factors
from trilith.linalg._lu import GETRF

_MARGIN = 64  # over the least normal number, for a typical multiplier


def lifted_lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of `scales * a`, which no derivative follows; and the pivots and the scales, as columns."""
    factors, pivots, scales, _ = constant_factors(_LIFTED_LU, a)
    return factors, pivots[..., None], scales


def _scales_of(a: Tensor) -> Tensor:
    if not a.numel():
        return a.new_empty(*a.shape[:-1], 1)
    tiny, sizes = torch.finfo(a.dtype).tiny, torch.linalg.vector_norm(a, torch.inf, -1, keepdim=True)
    wanted: Tensor = (sizes.amax(-2, keepdim=True) * (_MARGIN * tiny) / sizes).nan_to_num_(1, 1 / tiny)
    wanted.clamp_(1, 1 / tiny)
    return (wanted / (2 * wanted.frexp().mantissa)).contiguous()


def _factored(a: Tensor) -> tuple[Tensor, ...]:
    note(None)
    scales = _scales_of(a)
    lifted = torch.mul(a, scales, out=_results(a)["LU"].allocate(a))
    factors, pivots, info = GETRF.write({"LU": Output("LU", lifted, lifted.shape)}, lifted, True)
    return factors, pivots, scales, info


def _results(a: Tensor) -> dict[str, Result]:
    usual = GETRF.results(A=a)
    scales = Result((*a.shape[:-1], 1), a.dtype)
    return {"LU": usual["LU"], "pivots": usual["pivots"], "scales": scales, "info": usual["info"]}


_LIFTED_LU = Operation(
    name="lifted_lu",
    schema="(Tensor a) -> (Tensor LU, Tensor pivots, Tensor scales, Tensor info)",
    results=_results,
    reference=_factored,
    build=None,
)

"""The LU factors that determinants use, of a matrix whose rows are scaled."""

from torch import Tensor

from trilith._ops.getrf import lift
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import constant_factors
from trilith.linalg._lu import GETRF


def lifted_lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of `scales * a`, which no derivative follows; and the pivots and the scales, as columns."""
    factors, pivots, scales, _ = constant_factors(_LIFTED_LU, a)
    return factors, pivots[..., None], scales


def _results(a: Tensor) -> dict[str, Result]:
    usual = GETRF.results(A=a)
    scales = Result((*a.shape[:-1], 1), a.dtype)
    return {"LU": usual["LU"], "pivots": usual["pivots"], "scales": scales, "info": usual["info"]}


_LIFTED_LU = Operation(
    name="lifted_lu",
    schema="(Tensor a) -> (Tensor LU, Tensor pivots, Tensor scales, Tensor info)",
    results=_results,
    reference=lift.reference,
    build=lift.build,
    restage=lift.restage,
)

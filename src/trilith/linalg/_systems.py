"""Solves whose factors nothing needs afterwards. They are one program, and have no derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trilith._ops.gesv.build import build
from trilith._ops.gesv.system import Kind
from trilith._torch.operation import Operation, Result
from trilith.linalg._cholesky import constant_factor
from trilith.linalg._formulas import identity_like
from trilith.linalg._lu import constant_lu, solved_by
from trilith.linalg._solves import CHOLESKY_SOLVE, solution_of


def _by_factors(A: Tensor, B: Tensor | None, kind: Kind) -> Sequence[Tensor]:
    if kind == "positive definite":
        factor, info = constant_factor(A)
        return CHOLESKY_SOLVE(factor, B, False), info
    factors, pivots, info = constant_lu(A)
    return solved_by(factors, pivots, identity_like(A) if B is None else B, kind == "transposed"), info


def _restage(X: Tensor, info: Tensor, A: Tensor, B: Tensor | None, kind: Kind) -> None:
    for result, values in zip((X, info), _by_factors(A, B, kind), strict=True):
        result.copy_(values)


def _results(A: Tensor, B: Tensor | None, kind: Kind) -> dict[str, Result]:
    return {"X": solution_of(A, A if B is None else B), "info": Result(A.shape[:-2], torch.int32)}


GESV = Operation(
    name="gesv",
    schema="(Tensor A, Tensor? B, str kind) -> (Tensor X, Tensor info)",
    results=_results,
    reference=_by_factors,
    build=build,
    restage=_restage,
)

"""The QR factorisation, A = Q R."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from trilith._errors import UnsupportedArgumentError
from trilith._ops.geqrf import build
from trilith._tensor.checks import Array, as_operand, check_choice
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import product
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._solves import SOLVE_TRIANGULAR

Mode = Literal["reduced", "complete", "r"]


class QrFactors(NamedTuple):
    """What `qr` returns."""

    Q: Tensor
    """Its columns are orthonormal."""
    R: Tensor
    """Upper triangular. Its diagonal has LAPACK's signs."""


@writes("out")
def qr(A: Array, mode: Mode = "reduced", *, out: tuple[Array, Array] | None = None) -> QrFactors:
    """Factor matrices as `Q @ R`, as `torch.linalg.qr` does. Q is orthogonal at any rank. This never waits for the GPU.

    Args:
        A: float32 or float64, of shape (..., m, n). Let k be the lesser of m and n.
        mode: "reduced" gives Q of m x k and R of k x n; "complete" gives m x m and m x n; "r" leaves Q empty.
        out: A pair `(Q, R)` to write to.
    """
    check_choice("mode", mode, get_args(Mode))
    a = as_operand("A", A, 2, WIDE_TYPES)
    layouts = _results(a, mode)
    wanted = {"Q": Result((0,), a.dtype) if mode == "r" else layouts["Q"], "R": layouts["R"]}
    outputs = checked_outputs(out, wanted, A=a)
    r, q = QR(a, mode)
    return QrFactors(*delivered(outputs, q.view(0) if mode == "r" else q, r))


def _results(A: Tensor, mode: str) -> dict[str, Result]:
    *batch, rows, columns = A.shape
    inner = rows if mode == "complete" else min(rows, columns)
    shapes = {"R": (inner, columns), "Q": (rows, 0 if mode == "r" else inner)}
    return {name: Result((*batch, *shape), A.dtype, is_column_major=True) for name, shape in shapes.items()}


def _reference(A: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(A, mode)
    return r, A[..., :0] if mode == "r" else q


def _square_and_rest(r: Tensor, q: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    if mode == "r" or q.shape[-1] > r.shape[-1]:
        raise UnsupportedArgumentError(f"qr has no derivative in mode {mode!r} at this shape; use mode='reduced'")
    return r[..., : q.shape[-1]], r[..., q.shape[-1] :]


def _tangents(tangents: Sequence[Tensor], r: Tensor, q: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """With X = dA R^-1 on the leading square, Q^T X is a skew-symmetric Q^T dQ, plus an upper triangular dR R^-1."""
    (square, rest), steps = _square_and_rest(r, q, mode), q.shape[-1]
    of_square, of_rest = tangents[0].split([steps, rest.shape[-1]], -1)
    x = SOLVE_TRIANGULAR(square, of_square, True, False, False)
    inner = product(q.mT, x)
    lower = inner.tril(-1)
    upper = inner.triu() + lower.mT
    of_r = product(upper, square).triu()
    if rest.shape[-1]:
        of_r = torch.cat([of_r, product(q.mT, of_rest) - product(lower - lower.mT, rest)], -1)
    return of_r, x - product(q, upper)


def _gradient(_: Wanted, of_r: Tensor | None, of_q: Tensor | None, r: Tensor, q: Tensor, mode: str) -> Changes:
    """The adjoint of `_tangents`."""
    (square, rest), steps = _square_and_rest(r, q, mode), q.shape[-1]
    of_r = torch.zeros_like(r) if of_r is None else of_r.triu()
    of_square, of_rest = of_r.split([steps, rest.shape[-1]], -1)
    if rest.shape[-1]:
        through_rest = product(q, product(rest, of_rest.mT))
        of_q = through_rest if of_q is None else of_q + through_rest
    inner = product(square, of_square.mT)
    if of_q is not None:
        inner = inner - product(of_q.mT, q)
    whole = product(q, inner.tril() + inner.tril(-1).mT)
    gradient = SOLVE_TRIANGULAR(square.mT, whole if of_q is None else whole + of_q, False, False, False)
    return (torch.cat([gradient, product(q, of_rest)], -1) if rest.shape[-1] else gradient,)


QR: Operation = Operation(
    name="qr",
    schema="(Tensor A, str mode) -> (Tensor R, Tensor Q)",  # the first result says whether there is any work
    results=_results,
    reference=_reference,
    build=build.qr,
    derivatives=Derivatives(lambda results, _a, mode: (*results, mode), _gradient, _tangents),
)

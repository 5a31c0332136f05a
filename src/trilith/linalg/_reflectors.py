"""QR in LAPACK's packed form, and products with its Householder reflectors."""

from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._ops.geqrf import build
from trilith._tensor.checks import Array, as_operand, check_alike, check_flag
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._torch.call_cache import writes
from trilith._torch.internals import is_plain_call
from trilith._torch.library import on_own_shards
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import identity_like, product, transposed_if
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._solves import SOLVE_TRIANGULAR, solution_of


class PackedQr(NamedTuple):
    """What `geqrf` returns. Q is the product of the reflectors `I - tau[j] v v^T`."""

    a: Tensor
    """R, and below the diagonal each v, whose first entry is 1."""
    tau: Tensor


@writes("out")
def geqrf(input: Array, *, out: tuple[Array, Array] | None = None) -> PackedQr:
    """Factor matrices of shape (..., m, n) as `torch.geqrf` does. As there, it has no derivative."""
    a = as_operand("input", input, 2, WIDE_TYPES)
    outputs = checked_outputs(out, dict(zip(PackedQr._fields, _packed_results(a).values(), strict=True)), input=a)
    return PackedQr(*delivered(outputs, *GEQRF(a)))


@writes("out")
def householder_product(input: Array, tau: Array, *, out: Array | None = None) -> Tensor:
    """Return the first n columns of Q, as `torch.linalg.householder_product` does.

    Args:
        input: Of shape (..., m, n), with m >= n. Only the reflectors below its diagonal are read.
        tau: Of shape (..., k), with k <= n.
        out: Where to write the result.
    """
    packed, taus = _checked(input, tau)
    if packed.shape[-2] < packed.shape[-1]:
        raise ArgumentError(f"input has shape {tuple(packed.shape)}, but needs at least as many rows as columns")
    outputs = checked_outputs(out, {"out": solution_of(packed, packed)}, input=packed, tau=taus)
    if is_plain_call(packed, taus):
        return delivered(outputs, _ORGQR(packed, taus[..., None, :]))[0]
    return delivered(outputs, on_own_shards(_differentiable_q, packed, taus[..., None, :]))[0]


@writes("out")
def ormqr(
    input: Array, tau: Array, other: Array, left: bool = True, transpose: bool = False, *, out: Array | None = None
) -> Tensor:
    """Return `Q @ other`, or `other @ Q` unless `left`, as `torch.ormqr` does. Q is square, and is not formed.

    Args:
        input: From `geqrf`, ours or PyTorch's. Only the reflectors below its diagonal are read.
        tau: From the same.
        other: Matrices with the same batch.
        left: Whether Q is on the left.
        transpose: Take `Q.mT` in place of Q.
        out: Where to write the result.
    """
    check_flag("left", left)
    check_flag("transpose", transpose)
    (packed, taus), c = _checked(input, tau), as_operand("other", other, 2, WIDE_TYPES)
    check_alike("other", c, "input", packed)
    if c.shape[:-2] != packed.shape[:-2] or c.shape[-2 if left else -1] != packed.shape[-2]:
        needed = (*packed.shape[:-2], *(packed.shape[-2], "k")[:: 1 if left else -1])
        raise ArgumentError(f"other has shape {tuple(c.shape)}, but input needs ({', '.join(map(str, needed))})")
    outputs = checked_outputs(out, {"out": solution_of(c, c)}, input=packed, tau=taus, other=c)
    if is_plain_call(packed, taus, c):
        return delivered(outputs, ORMQR(packed, taus[..., None, :], c, left, transpose))[0]

    def differentiable(packed: Tensor, rows: Tensor, c: Tensor) -> Tensor:
        result = _reflected(packed, rows, transposed_if(not left, c), transpose == left)
        return _column_major(transposed_if(not left, result))

    return delivered(outputs, on_own_shards(differentiable, packed, taus[..., None, :], c))[0]


def _checked(input: Array, tau: Array) -> tuple[Tensor, Tensor]:
    packed, taus = as_operand("input", input, 2, WIDE_TYPES), as_operand("tau", tau, 1, WIDE_TYPES)
    check_alike("tau", taus, "input", packed)
    batch, most = packed.shape[:-2], min(packed.shape[-2], packed.shape[-1])
    if taus.shape[:-1] != batch or taus.shape[-1] > most:
        raise ArgumentError(
            f"tau has shape {tuple(taus.shape)}, but input needs a batch of {tuple(batch)}, with at most {most} each"
        )
    return packed, taus


def _reflected(packed: Tensor, tau: Tensor, c: Tensor, is_transposed: bool) -> Tensor:
    """By the formula of `Reflectors`, with all in one block, in calls that have derivatives. `tau` is rows."""
    used = packed[..., : tau.shape[-1]]
    v = used.tril(-1) + identity_like(used)
    gram, weights = (tau.mT * product(v.mT, each) for each in (v, c))
    return c - product(v, SOLVE_TRIANGULAR(gram, weights, not is_transposed, True, True))


def _differentiable_q(packed: Tensor, tau: Tensor) -> Tensor:
    return _column_major(_reflected(packed, tau, identity_like(packed), False))


def _column_major(matrices: Tensor) -> Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format).mT


def _packed_results(A: Tensor) -> dict[str, Result]:
    return {"packed": solution_of(A, A), "tau": Result((*A.shape[:-2], min(A.shape[-2], A.shape[-1])), A.dtype)}


GEQRF = Operation(
    name="geqrf",
    schema="(Tensor A) -> (Tensor packed, Tensor tau)",
    results=_packed_results,
    reference=lambda A: torch.geqrf(A),
    build=build.geqrf,
)
_ORGQR = Operation(
    name="orgqr",
    schema="(Tensor packed, Tensor tau) -> Tensor",
    results=lambda packed, tau: {"out": solution_of(packed, packed)},
    reference=lambda packed, tau: torch.linalg.householder_product(packed, tau[..., 0, :]),
    build=build.orgqr,
)
ORMQR = Operation(
    name="ormqr",
    schema="(Tensor packed, Tensor tau, Tensor other, bool left, bool transpose) -> Tensor",
    results=lambda other, **_: {"out": solution_of(other, other)},
    reference=lambda packed, tau, **rest: torch.ormqr(packed[..., : tau.shape[-1]], tau[..., 0, :], *rest.values()),
    build=build.ormqr,
)

"""QR in LAPACK's packed form, and products with its Householder reflectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith._ops.geqrf import build
from trilith._tensor.checks import Array, as_operand, check_alike, check_flag
from trilith._tensor.dtypes import WIDE_TYPES
from trilith._tensor.layouts import broadcast_batch
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._formulas import identity_like, minus, product, transposed_if, triangle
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
    return delivered(outputs, ORMQR(packed, taus[..., None, :], None, True, False))[0]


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
    return delivered(outputs, ORMQR(packed, taus[..., None, :], c, left, transpose))[0]


def times_q(packed: Tensor, tau: Tensor, short: Tensor) -> Tensor:
    """The product with as many of Q's columns as `short` has rows. `tau` is rows."""
    padded = torch.nn.functional.pad(short, (0, 0, 0, packed.shape[-2] - short.shape[-2]))
    result: Tensor = ORMQR(packed, tau, padded, True, False)
    return result


def _checked(input: Array, tau: Array) -> tuple[Tensor, Tensor]:
    packed, taus = as_operand("input", input, 2, WIDE_TYPES), as_operand("tau", tau, 1, WIDE_TYPES)
    check_alike("tau", taus, "input", packed)
    batch, most = packed.shape[:-2], min(packed.shape[-2], packed.shape[-1])
    if taus.shape[:-1] != batch or taus.shape[-1] > most:
        raise ArgumentError(
            f"tau has shape {tuple(taus.shape)}, but input needs a batch of {tuple(batch)}, with at most {most} each"
        )
    return packed, taus


class _Terms:
    """Of the formula that `Reflectors` has, with all in one block: Q C = C - V Y, where Y = D Z and Z = V^T C - N Y.

    N is the strict upper triangle of V^T V; or for Q^T, the lower. Without `other`, C is the identity.
    """

    def __init__(self, packed: Tensor, tau: Tensor, other: Tensor | None, left: bool, transpose: bool) -> None:
        used = packed[..., : tau.shape[-1]]
        self.is_upper, self.d, self.v = transpose != left, tau.mT, used.tril(-1) + identity_like(used)
        self.c = identity_like(packed) if other is None else transposed_if(not left, other)
        self.n, projected = self.strict(product(self.v.mT, self.v)), product(self.v.mT, self.c)
        self.y = self.solved(self.d * projected)
        self.z = projected - product(self.n, self.y)

    def strict(self, squares: Tensor) -> Tensor:
        return triangle(squares, self.is_upper, strict=True)

    def solved(self, b: Tensor, is_transposed: bool = False) -> Tensor:
        """By I + D N."""
        matrix = transposed_if(is_transposed, self.d * self.n)
        x: Tensor = SOLVE_TRIANGULAR(matrix, b, self.is_upper != is_transposed, True, True)
        return x


def _tangent(
    tangents: Sequence[Tensor | None], packed: Tensor, tau: Tensor, other: Any, left: bool, transpose: bool
) -> Tensor:
    of_packed, of_tau, of_other = tangents[:3]
    through_other = None if of_other is None else ORMQR(packed, tau, of_other, left, transpose)
    if of_packed is None and of_tau is None:
        return minus(through_other, None)
    t = _Terms(packed, tau, other, left, transpose)
    of_v = torch.zeros_like(t.v) if of_packed is None else of_packed[..., : tau.shape[-1]].tril(-1)
    half = product(of_v.mT, t.v)
    sides = t.d * (product(of_v.mT, t.c) - product(t.strict(half + half.mT), t.y))
    of_y = t.solved(sides if of_tau is None else sides + of_tau.mT * t.z)
    return minus(through_other, transposed_if(not left, product(of_v, t.y) + product(t.v, of_y)))


def _gradients(
    wanted: Wanted, gradient: Tensor, packed: Tensor, tau: Tensor, other: Any, left: bool, transpose: bool
) -> Changes:
    """The adjoint of `_tangent`."""
    of_other = ORMQR(packed, tau, gradient, left, not transpose) if wanted[2] else None
    if not any(wanted[:2]):
        return None, None, of_other
    t, gradient = _Terms(packed, tau, other, left, transpose), transposed_if(not left, gradient)
    of_sides = t.solved(product(t.v.mT, gradient), is_transposed=True)
    half = t.strict(product(t.d * of_sides, t.y.mT))
    of_v = product(t.v, half + half.mT) - product(gradient, t.y.mT) - product(t.c, (t.d * of_sides).mT)
    of_packed = torch.nn.functional.pad(of_v.tril(-1), (0, packed.shape[-1] - tau.shape[-1]))
    return of_packed, -(of_sides * t.z).sum(-1)[..., None, :], of_other


def _product_layout(packed: Tensor, tau: Tensor, other: Tensor | None, **_: bool) -> dict[str, Result]:
    like = packed if other is None else other
    batch = broadcast_batch(solution_of(tau, packed).shape, like.shape) or ()
    return {"out": Result((*batch, *like.shape[-2:]), like.dtype, is_column_major=True)}


def _product_reference(packed: Tensor, tau: Tensor, other: Tensor | None, left: bool, transpose: bool) -> Tensor:
    batch = _product_layout(packed, tau, other)["out"].shape[:-2]
    packed, taus = packed.expand(*batch, -1, -1), tau[..., 0, :].expand(*batch, -1)
    if other is None:
        q: Tensor = torch.linalg.householder_product(packed, taus)
        return q
    return torch.ormqr(packed[..., : taus.shape[-1]], taus, other.expand(*batch, -1, -1), left, transpose)


def _packed_results(A: Tensor) -> dict[str, Result]:
    return {"packed": solution_of(A, A), "tau": Result((*A.shape[:-2], min(A.shape[-2], A.shape[-1])), A.dtype)}


GEQRF = Operation(
    name="geqrf",
    schema="(Tensor A) -> (Tensor packed, Tensor tau)",
    results=_packed_results,
    reference=lambda A: torch.geqrf(A),
    build=build.geqrf,
)
ORMQR: Operation = Operation(  # `tau` is rows. Without `other` it is LAPACK's orgqr
    name="ormqr",
    schema="(Tensor packed, Tensor tau, Tensor? other, bool left, bool transpose) -> Tensor",
    results=_product_layout,
    reference=_product_reference,
    build=build.ormqr,
    derivatives=Derivatives(lambda _, *arguments: arguments, _gradients, _tangent),
)

"""The programs that apply reflectors, a block at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from trilith._jit.arguments import Number, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.launches import WARP
from trilith._ops.gemm.build import build as gemm
from trilith._ops.gemm.build import build_minus_product
from trilith._ops.gemm.geam import build_fill_out
from trilith._ops.gemm.product import Summing
from trilith._ops.trsm.build import build as trsm
from trilith._rounding import divide_up, next_power_of_2
from trilith._tensor.folding import Operand
from trilith._tensor.layouts import distinct_members

ZERO = Operand(Number(0.0))
# Wide blocks make better products, but each block's Gram matrix is further work.
_LEAST_BLOCK, _MOST_BLOCK, _BLOCKS = 128, 2048, 8
_MAX_PARTIAL_SUMS = 1 << 22
_LEAST_FOR_A_TRIANGLE = 256  # with fewer reflectors, most of a Gram matrix's tiles touch its diagonal
_TALL, _VERY_TALL = 8, 64  # rows for each column


def blocks_of(count: int, is_narrow: bool = False) -> list[range]:
    """Of so many reflectors."""
    wide = min(max(2 * _LEAST_BLOCK, next_power_of_2(count // _BLOCKS)), _MOST_BLOCK)
    width = _LEAST_BLOCK if is_narrow or count < 4 * _LEAST_BLOCK else wide
    return [range(first, min(first + width, count)) for first in range(0, count, width)]


class Reflectors(NamedTuple):
    """Their product Q is I - V (I + D U)^-1 D V^T, where D has the taus, and U is the strict upper triangle of V^T V.

    That needs no T and no division by tau. All operands have one batch, which is evenly spaced in workspaces.
    """

    v: Operand
    """With its ones and zeros."""
    tau: Operand
    """Rows."""

    def block(self, columns: range) -> "Reflectors":
        """Some of them, from their first row down."""
        first, end = columns.start, columns.stop
        return Reflectors(
            self.v.viewed(lambda x: x[..., first:, first:end]), self.tau.viewed(lambda x: x[..., first:end])
        )

    def times(self, device: DeviceInfo, c: Operand, is_transposed: bool, top: Operand | None = None) -> Program:
        """`c` becomes Q c or Q^T c. With a `top`, c stands for that over zeros, whatever it holds.

        A `top` is upper triangular, and comes only with Q. So the weights of V's columns are upper triangular too.
        """
        *batch, rows, count = self.v.shape
        (c_top, c_rest), (v_top, v_rest) = (cut(each, rows if top is None else top.shape[-2]) for each in (c, self.v))
        workspace = Workspace()

        def room(batch: Sequence[int], columns: int) -> Operand:
            return Operand.in_workspace(workspace, (*batch, columns, count), c.dtype)

        def solved(gram: Operand, weights: Operand) -> Program | None:
            return trsm(device, weights.mT, A=gram.mT, B=weights.mT, upper=not is_transposed, unitriangular=True)

        if top is None and (both := _side_by_side(self.v, c)):
            gram, weights = cut(sums := room(batch, both.shape[-1]), count)
            summing = self._sums(device, sums, both)
        else:
            weights, own = room(batch, c.shape[-1]), Reflectors(*(each.viewed(distinct_members) for each in self))
            gram = room(torch.broadcast_shapes(own.v.shape[:-2], own.tau.shape[:-2]), count)
            if not solved(gram, weights):  # those that share a Gram matrix are not evenly spaced
                own, gram = self, room(batch, count)
            summing = own._gram(device, gram, is_transposed) + self._replace(v=v_top)._sums(device, weights, top or c)
        solving = solved(gram, weights)
        assert solving
        updates = [build_minus_product(device, c_top, v_top, weights.mT, addend=top or c)]
        if c_rest.shape[-2]:
            is_upper = _LEAST_FOR_A_TRIANGLE <= count == c.shape[-1]
            updates.append(build_minus_product(device, c_rest, v_rest, weights.mT, b_is_upper=is_upper))
        return Program(*summing, solving, *updates, workspaces=[workspace])

    def _gram(self, device: DeviceInfo, out: Operand, is_transposed: bool) -> list[Program]:
        """An entry can be carried through a whole chain of reflectors, as in a band. A bias here would then add up."""
        rows, count = self.v.shape[-2:]
        triangle = ("upper" if is_transposed else "lower") if count >= _LEAST_FOR_A_TRIANGLE else None
        return self._sums(device, out, self.v, triangle, is_unbiased=rows < _VERY_TALL * count)

    def _sums(
        self, device: DeviceInfo, out: Operand, c: Operand, triangle: str | None = None, is_unbiased: bool = False
    ) -> list[Program]:
        """(D V^T c)^T. Where a split's partial sums would be many, a share of c's columns goes at a time."""
        split, columns = _least_split(self.v.shape[-1], c.dtype), c.shape[-1]
        share = divide_up(columns, split if split * math.prod(out.shape) > _MAX_PARTIAL_SUMS else 1)

        def from_column(first: int) -> Program:
            own_out, own_c = (each.viewed(lambda x: x[..., first : first + share, :]) for each in (out, c.mT))
            options = {"column_scale": self.tau, "out_triangle": triangle if share == columns else None}
            return gemm(device, own_out, Summing(split, is_unbiased), a=own_c, b=self.v, dtype=c.dtype, **options)

        return [*map(from_column, range(0, columns, share))]

    def applied(self, device: DeviceInfo, c: Operand, is_transposed: bool) -> Iterator[Program]:
        """The same, block by block."""
        for block in blocks_of(self.v.shape[-1])[:: 1 if is_transposed else -1]:
            yield self.block(block).times(device, cut(c, block.start)[1], is_transposed)

    def formed(self, device: DeviceInfo, q: Operand) -> Iterator[Program]:
        """Q's first columns, of which there are at least as many as reflectors. No block touches those to its left."""
        rows, count = self.v.shape[-2:]
        is_tall = _TALL * count <= rows and count <= _MOST_BLOCK  # then the identity's zeros save the most in one block
        *blocks, last = [range(count)] if is_tall else blocks_of(count)
        width, first = q.shape[-1], last.start
        if blocks:
            yield build_fill_out(device, q.viewed(lambda x: x[..., :first]), ZERO, "lower unitriangular")
            yield build_fill_out(device, q.viewed(lambda x: x[..., :first, first:]), ZERO, "lower triangular")
        corner = _from_diagonal(q, first)
        identity = cut(corner, width - first)[0]
        yield build_fill_out(device, identity, ZERO, "lower unitriangular")
        yield self.block(last).times(device, corner, is_transposed=False, top=identity)
        for block in reversed(blocks):
            yield self.block(block).times(device, _from_diagonal(q, block.start), is_transposed=False)


def _least_split(count: int, dtype: torch.dtype) -> int:
    """Float64 products sum in order. On equal entries all of a block's sums err alike, and those errors add up."""
    return math.ceil(math.sqrt(count) / 4) if dtype == torch.float64 and count >= WARP else 1


def cut(matrices: Operand, row: int) -> tuple[Operand, Operand]:
    """The rows above this one, and the others."""
    return matrices.viewed(lambda x: x[..., :row, :]), matrices.viewed(lambda x: x[..., row:, :])


def _from_diagonal(matrices: Operand, first: int) -> Operand:
    return matrices.viewed(lambda x: x[..., first:, first:])


def _side_by_side(left: Operand, right: Operand) -> Operand | None:
    """Both as one matrix, if that is how they lie."""
    follows = right.data == left.data + left.shape[-1] * left.strides[-1] and left.strides == right.strides
    return left._replace(shape=(*left.shape[:-1], left.shape[-1] + right.shape[-1])) if follows else None

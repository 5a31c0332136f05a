"""The programs of QR. Their results are new, and so column-major and evenly spaced."""

import math
from collections.abc import Iterator

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.deal import slab_of
from trilith._kernels.launches import WARP, check_supported
from trilith._kernels.views import NOTHING, Views
from trilith._ops.gemm.geam import build_fill_out, build_geam
from trilith._ops.geqrf.larfb import ZERO, Reflectors, blocks_of, cut
from trilith._ops.geqrf.panels import QrInRegisters, SmallQr, in_registers, in_warp, panel_program
from trilith._rounding import divide_up, round_up
from trilith._tensor.folding import Operand
from trilith._tensor.layouts import distinct_members

_MAX_ROWS_AT_ONCE = 1 << 20


def geqrf(device: DeviceInfo, packed: Operand, tau: Operand, A: Operand, is_narrow: bool = False) -> Program:
    """R, with the reflectors below it. Narrow blocks keep products from packing the whole matrix."""
    check_supported("a QR factorisation", A.dtype, device)
    (rows, columns), flat, given = A.shape[-2:], packed.flat(), Views.if_evenly_spaced(A)
    batch, results = flat.shape[0], Views.of_flat(flat)
    copy = [] if given else [build_geam(device, packed, A)]
    if max(rows, columns) <= WARP:
        return Program(
            *copy, in_warp(device, SmallQr(given or results, results, results.only(NOTHING), tau.data, batch))
        )
    if columns <= slab_of(A.dtype):
        nothing = results.only(NOTHING)
        if whole := in_registers(
            device, QrInRegisters(given or results, results, nothing, nothing, tau.data, columns, batch)
        ):
            return Program(*copy, whole)
    blocked = _Blocked(device, flat, tau.viewed(lambda x: x.view(batch, 1, -1)))
    return Program(build_geam(device, packed, A), *map(blocked.factor, blocks_of(min(rows, columns), is_narrow)))


def qr(device: DeviceInfo, R: Operand, Q: Operand, A: Operand, mode: str) -> Program:
    """The mode shows in the results' shapes. Q may have no columns."""
    check_supported("a QR factorisation", A.dtype, device)
    (*batch, rows, columns), steps, workspace = A.shape, min(A.shape[-2:]), Workspace()
    if max(rows, columns) <= WARP and (given := Views.if_evenly_spaced(A)):
        r, q = (Views.of_flat(each.flat()) for each in (R, Q if Q.shape[-1] else R))
        return in_warp(device, SmallQr(given, r, q._replace(columns=Q.shape[-1]), R.data, math.prod(batch)))
    lacks_room = not Q.shape[-1] and rows > 2 * columns  # the workspace may be only twice A and R
    kept = rows // 2 if lacks_room and rows > _MAX_ROWS_AT_ONCE else rows
    packed = Operand.in_workspace(workspace, (*batch, columns, min(rows, kept + columns)), A.dtype).mT
    tau = Operand.in_workspace(workspace, (*batch, 1, steps), A.dtype)
    parts: list[Program] = []
    if kept < rows:  # as in `_by_parts`, the lower half's own R can stand for it
        (upper, lower), (copy, triangle) = cut(A, kept), cut(packed, kept)
        parts += qr(device, triangle, Q, lower, mode), build_geam(device, copy, upper)
    parts.append(geqrf(device, packed, tau, packed if kept < rows else A, lacks_room))
    parts.append(build_fill_out(device, R, cut(packed, R.shape[-2])[0], "upper triangular"))
    if Q.shape[-1]:
        square = packed.viewed(lambda x: x[..., :steps, :steps])
        parts.append(build_fill_out(device, square, square, "lower unitriangular"))
        parts += Reflectors(packed.viewed(lambda x: x[..., :steps]), tau).formed(device, Q)
    return Program(*parts, workspaces=[workspace])


def ormqr(
    device: DeviceInfo, out: Operand, packed: Operand, tau: Operand, other: Operand | None, left: bool, transpose: bool
) -> Program:
    """`other`, with Q or its transpose on one side; or without it, Q's first columns. `tau` is rows."""
    check_supported("a product of reflectors", out.dtype, device)
    if other is None:
        start = build_fill_out(device, out, ZERO, "lower unitriangular")
    else:
        start = Program() if other == out else build_geam(device, out, other)
    if not tau.shape[-1]:
        return start
    used, workspace = packed.viewed(lambda x: distinct_members(x[..., : tau.shape[-1]])), Workspace()
    v = Operand.in_workspace(workspace, used.mT.shape, used.dtype).mT
    reflectors = Reflectors(v.viewed(lambda x: x.expand(*out.shape[:-2], -1, -1)), tau)
    if other is None:
        steps = [*reflectors.formed(device, out)]
    else:
        steps = [start, *reflectors.applied(device, out if left else out.mT, transpose == left)]
    return Program(build_fill_out(device, v, used, "lower unitriangular"), *steps, workspaces=[workspace])


def factor_block(device: DeviceInfo, a: Operand, tau: Operand, r: Operand) -> Program:
    """For flat batches, taller than wide. `a` becomes the reflectors, with their ones and zeros; `r`'s triangle, R."""
    return Program(*_Blocked(device, a, tau).halves(range(a.shape[-1]), 0, r))


class _Blocked:
    """Factors a flat batch in place. It halves a block's columns until a panel is left, as LAPACK's geqrt3 does.

    Meanwhile the block's triangle of R waits in a workspace, so that products can take the reflectors where they lie.
    """

    def __init__(self, device: DeviceInfo, a: Operand, tau: Operand) -> None:
        self._device, self._a, self._reflectors = device, a, Reflectors(a, tau)

    def factor(self, block: range) -> Program:
        """And update all columns to its right."""
        batch, _, columns = self._a.shape
        r = Operand.in_workspace(workspace := Workspace(), (batch, len(block), len(block)), self._a.dtype).mT
        square = self._a.viewed(lambda x: x[:, block.start : block.stop, block.start : block.stop])
        update = [self._update(range(block.stop, columns), block)] if block.stop < columns else []
        restore = build_fill_out(self._device, square, r, "upper triangular", keeps_the_rest=True)
        return Program(*self.halves(block, block.start, r), *update, restore, workspaces=[workspace])

    def halves(self, columns: range, top: int, r: Operand) -> Iterator[Program]:
        first, end, slab = columns.start, columns.stop, slab_of(self._a.dtype)
        if len(columns) <= slab:
            above, own = self._a.viewed(lambda x: x[:, top:first, first:end]), self._reflectors.block(columns)
            yield panel_program(
                self._device, *own, r.viewed(lambda x: x[:, : end - top, first - top : end - top]), above
            )
            return
        half = round_up(divide_up(len(columns), 2), slab)
        yield from self.halves(columns[:half], top, r)
        yield self._update(columns[half:], columns[:half])
        yield from self.halves(columns[half:], top, r)

    def _update(self, columns: range, factored: range) -> Program:
        rest = self._a.viewed(lambda x: x[:, factored.start :, columns.start : columns.stop])
        return self._reflectors.block(factored).times(self._device, rest, is_transposed=True)

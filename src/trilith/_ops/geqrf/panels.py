"""The launches that factor a panel, or a matrix that is small enough for one."""

from functools import partial
from typing import Annotated, NamedTuple

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.block_group import BlockGroups
from trilith._kernels.deal import SLAB_BYTES, deals
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.lines import Lines
from trilith._kernels.views import NOTHING, Views
from trilith._ops.gemm.geam import build_geam
from trilith._ops.geqrf.larfb import Reflectors
from trilith._tensor.folding import Operand

_SUMS_BYTES = ALIGNMENT + 2 * SLAB_BYTES
_MAX_GROUP = 32  # each thread block reads all the others' sums at each step
_PART_ROWS = 512


class SmallQr(NamedTuple):
    """The argument of in_warp.cu."""

    a: Views
    r: Views
    q: Views
    tau: Annotated[Pointer, "Real*"]  # contiguous
    batch: int


class QrInRegisters(NamedTuple):
    """The argument of in_registers.cu."""

    a: Views
    v: Views  # may be a itself
    r: Views
    above: Views  # of the panel. It goes above r
    tau: Annotated[Pointer, "Real*"]
    tau_stride: int
    batch: int
    parts: int = 1
    groups: BlockGroups = BlockGroups(1)
    tile_offset: int = 0
    headroom: int = 0


def in_warp(device: DeviceInfo, problem: SmallQr) -> Program:
    """For up to 32 rows and columns."""
    lines = Lines.of(max(problem.a.rows, problem.a.columns), problem.a.data.dtype)
    kernel = partial(kernel_of, "_ops/geqrf/in_warp.cu", "qr_in_warp", SmallQr, lines.dtype, device)
    others = (1 + lines.width) * lines.length + lines.width
    return Program(lines.launch(kernel, problem.batch, others).given(problem))


def in_registers(device: DeviceInfo, panel: QrInRegisters) -> Program | None:
    """None if it is too tall."""
    dtype, zeroed = panel.a.data.dtype, Workspace(is_zeroed=True)
    panel = panel._replace(headroom=(panel.a.rows - 1).bit_length() // 2 + 2)
    for deal in deals(panel.batch, panel.a.rows, _SUMS_BYTES, device):
        tile_offset = deal.most_warps * (3 * _SUMS_BYTES + SLAB_BYTES) + deal.group.inbox_bytes
        shared_bytes = tile_offset + (deal.rows | 1) * panel.a.columns * dtype.itemsize
        if shared_bytes <= device.shared_memory and deal.group.size <= _MAX_GROUP:
            path = "_ops/geqrf/in_registers.cu"
            kernel = kernel_of(path, "qr_in_registers", QrInRegisters, dtype, device, **deal.defines)
            launch, groups = deal.group.launch(kernel, panel.batch, deal.warps * WARP, shared_bytes, zeroed)
            return Program(launch.given(panel._replace(groups=groups, tile_offset=tile_offset)), workspaces=[zeroed])
    return None


def panel_program(device: DeviceInfo, a: Operand, tau: Operand, r: Operand, above: Operand) -> Program:
    """For flat batches. `a` becomes the reflectors, with their ones and zeros; `r` gets `above`, and then R."""
    own, triangles = Views.of_flat(a), _by_columns(r.viewed(lambda x: x[:, above.shape[1] :]))
    moved = Views.of_flat(above) if above.shape[1] else own.only(NOTHING)
    panel = QrInRegisters(own, own, triangles, moved, tau.data, tau.strides[0], a.shape[0])
    return in_registers(device, panel) or _by_parts(device, a, tau, r, above)


def _by_columns(triangles: Operand) -> Views:
    """The kernel goes past their rows, so the stride counts even if there is one."""
    return Views.of_flat(triangles)._replace(row_stride=1)


def _by_parts(device: DeviceInfo, a: Operand, tau: Operand, r: Operand, above: Operand) -> Program:
    """A step of TSQR that keeps LAPACK's reflectors.

    Those see the rows below the leading square only through their products, which no orthogonal matrix changes. So
    parts of those rows give way to their own R, and their Q takes the shorter reflectors back to full length.
    """
    (batch, rows, width), workspace = a.shape, Workspace()
    parts = (rows - width) // _PART_ROWS
    kept = rows - parts * _PART_ROWS

    def split(whole: Operand) -> tuple[Operand, Operand]:
        return whole.viewed(lambda x: x[:, :kept]), whole.viewed(lambda x: x[:, kept:].unflatten(1, (parts, -1)))

    stack = Operand.in_workspace(workspace, (batch, width, kept + parts * width), a.dtype).mT
    v = Operand.in_workspace(workspace, (batch, parts, width, _PART_ROWS), a.dtype).mT
    taus = Operand.in_workspace(workspace, (batch, parts, 1, width), a.dtype)
    (top, below), (stack_top, triangles) = split(a), split(stack)
    first, flat = Views.of_flat(below), Views.of(v, width * _PART_ROWS)
    of_parts = QrInRegisters(first, flat, _by_columns(triangles), first.only(NOTHING), taus.data, width, batch * parts)
    factoring = in_registers(device, of_parts._replace(parts=parts))
    assert factoring
    return Program(
        factoring,
        build_geam(device, stack_top, top),
        panel_program(device, stack, tau, r, above),
        build_geam(device, top, stack_top),
        Reflectors(v, taus).times(device, below, is_transposed=False, top=triangles),
        workspaces=[workspace],
    )

"""The program of `svd`. Its results are new, and so column-major and evenly spaced."""

import math

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported
from trilith._kernels.views import Views
from trilith._ops.band.build import decompose
from trilith._ops.band.chase import check_order
from trilith._ops.gemm.build import build as gemm
from trilith._ops.gemm.geam import build_geam
from trilith._ops.geqrf.build import qr
from trilith._ops.jacobi.build import jacobi
from trilith._ops.lascl.build import lascl, spoil
from trilith._ops.stedc.build import Spectra
from trilith._tensor.folding import Operand


def build(device: DeviceInfo, S: Operand, U: Operand, V: Operand, info: Operand, A: Operand, mode: str) -> Program:
    """The mode shows in the results' shapes. A wide matrix is transposed, and a tall one gives way to its R."""
    check_supported("a singular value decomposition", A.dtype, device)
    *batch, rows, columns = A.shape
    if rows < columns:
        return build(device, S, V, U, info, A.mT, mode)
    check_order(columns, device)
    spectra, outs = Spectra(math.prod(batch), True, S.data, info.data), [U.flat(), V.flat()] if V.shape[-1] else []
    if rows == columns <= WARP and (given := Views.if_evenly_spaced(A)):
        return jacobi(device, given, spectra, outs)
    zeroed, workspace = Workspace(is_zeroed=True), Workspace()
    copy = Operand.with_aligned_rows(workspace, A.mT.shape, A.dtype).mT
    scaling, notes = lascl(device, work := copy.flat(), zeroed)
    solving = (_tall if rows > columns else decompose)(device, work, spectra._replace(notes=notes), outs)
    copying = build_geam(device, copy, A)
    return Program(copying, scaling, solving, spoil(device, outs, info), workspaces=[zeroed, workspace])


def _tall(device: DeviceInfo, a: Operand, spectra: Spectra, outs: list[Operand]) -> Program:
    (batch, _, n), workspace = a.shape, Workspace()
    r = Operand.in_workspace(workspace, (batch, n, n), a.dtype).mT
    if not outs:
        factoring = qr(device, r, a.viewed(lambda x: x[..., :0]), a, "r")
        return Program(factoring, decompose(device, r, spectra, []), workspaces=[workspace])
    u, v = outs
    inner = Operand.in_workspace(workspace, (batch, n, n), a.dtype).mT
    # Reduced, Q can take the place of `a`. Otherwise it is formed in U, and its first columns are copied there.
    is_reduced, first = u.shape[-1] == n, u.viewed(lambda x: x[..., :n])
    return Program(
        qr(device, r, a if is_reduced else u, a, "reduced"),
        *([] if is_reduced else [build_geam(device, a, first)]),
        decompose(device, r, spectra, [inner, v]),
        gemm(device, first.mT, a=inner.mT, b=a.mT, dtype=a.dtype),
        workspaces=[workspace],
    )

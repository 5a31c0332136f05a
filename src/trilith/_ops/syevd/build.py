"""The program of `eigh`. Its results are new, and so evenly spaced."""

import math

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, check_supported
from trilith._kernels.views import Views
from trilith._ops.band.build import decompose
from trilith._ops.band.chase import check_order
from trilith._ops.gemm.geam import build_fill_out
from trilith._ops.jacobi.build import jacobi
from trilith._ops.lascl.build import lascl, spoil
from trilith._ops.stedc.build import Spectra
from trilith._tensor.folding import Operand


def build(
    device: DeviceInfo, values: Operand, vectors: Operand, info: Operand, A: Operand, upper: bool, has_vectors: bool
) -> Program:
    """Only one triangle of `A` is read."""
    check_supported("an eigendecomposition", A.dtype, device)
    check_order(n := A.shape[-1], device)
    a, outs = A if upper else A.mT, [vectors.flat()] if has_vectors else []
    spectra = Spectra(math.prod(A.shape[:-2]), False, values.data, info.data)
    if n <= WARP and (given := Views.if_evenly_spaced(a)):
        return jacobi(device, given, spectra, outs)
    zeroed, workspace = Workspace(is_zeroed=True), Workspace()
    copy = Operand.with_aligned_rows(workspace, A.shape, A.dtype)
    copying, work = build_fill_out(device, copy, a, "upper symmetric"), copy.flat().mT
    scaling, notes = lascl(device, work, zeroed)
    solving = decompose(device, work, spectra._replace(notes=notes), outs)
    return Program(copying, scaling, solving, spoil(device, outs, info), workspaces=[zeroed, workspace])

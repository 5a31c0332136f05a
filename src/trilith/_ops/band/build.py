"""The program that decomposes a square in three stages: to a band, to two diagonals, and by divide and conquer."""

from collections.abc import Iterator, Sequence

from trilith._jit.arguments import Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.views import Views
from trilith._ops.band.chase import BAND, ChasedReflectors, back_transform, chase
from trilith._ops.gemm.geam import build_geam
from trilith._ops.geqrf.build import factor_block, ormqr
from trilith._ops.geqrf.larfb import Reflectors, cut
from trilith._ops.jacobi.build import jacobi
from trilith._ops.stedc.build import Spectra, stedc
from trilith._rounding import divide_up
from trilith._tensor.folding import Operand


def decompose(device: DeviceInfo, a: Operand, spectra: Spectra, vectors: Sequence[Operand]) -> Program:
    """It overwrites `a`, a flat batch. `vectors` has such a batch for each side, or is empty."""
    if a.shape[-1] <= BAND:
        return jacobi(device, Views.of_flat(a), spectra, vectors)
    (batch, n, _), workspace = a.shape, Workspace()
    positions, members = divide_up(n, BAND), len(vectors) * batch
    triangles = Operand.in_workspace(workspace, (spectra.sides, batch, positions, BAND, BAND), a.dtype).mT
    taus = Operand.in_workspace(workspace, (spectra.sides, batch, 1, positions * BAND), a.dtype)
    diagonals = Operand.in_workspace(workspace, (2, batch, n), a.dtype)
    chased = ChasedReflectors.in_workspace(workspace, members, n, a.dtype)
    z = Operand.with_aligned_rows(workspace, (members, n, n), a.dtype) if vectors else None

    # Columns are cleared from the second block of rows down; and unless it is symmetric, rows from the diagonal on.
    sides = [_Side(each, side, taus, triangles) for side, each in enumerate((a, a.mT)[: spectra.sides])]
    steps = [
        step for position in range(positions - 1) for side in sides for step in side.clear(device, position, spectra)
    ]
    steps += chase(device, diagonals, chased, a, triangles), stedc(device, diagonals, spectra, z)
    if z:
        steps.append(back_transform(device, z, chased))
        for side, out, own in zip(sides, vectors, z.split(len(vectors), axis=0), strict=True):
            steps += side.back_transform(device, out, own)
    return Program(*steps, workspaces=[workspace])


class _Side:
    """The first stage's reflectors from one side. They stay in the columns that they clear."""

    def __init__(self, a: Operand, side: int, taus: Operand, triangles: Operand) -> None:
        self._a, self._top = a, 0 if side else BAND
        self._taus, self._triangles = (each.viewed(lambda x: x[side]) for each in (taus, triangles))

    def clear(self, device: DeviceInfo, position: int, spectra: Spectra) -> Iterator[Program]:
        """Below one block of the band, which becomes a triangle. The chase takes the last position's as they are."""
        top, left = position * BAND, position * BAND - self._top
        if left < 0:
            return
        panel = self._a.viewed(lambda x: x[:, top:, left : left + BAND])
        rest = self._a.viewed(lambda x: x[:, top:, left + BAND :])
        reflectors = Reflectors(panel, self._taus.viewed(lambda x: x[..., left : left + BAND]))
        yield factor_block(device, *reflectors, self._triangles.viewed(lambda x: x[:, position]))
        yield reflectors.times(device, rest, is_transposed=True)
        if not spectra.is_singular:
            yield reflectors.times(device, rest.mT, is_transposed=True)

    def back_transform(self, device: DeviceInfo, out: Operand, z: Operand) -> Iterator[Program]:
        """`out` becomes the product of all those reflectors with `z`."""
        count = self._taus.shape[-1] - BAND - self._top
        yield build_geam(device, out, z)
        if count:
            packed, rest = cut(self._a, self._top)[1], cut(out, self._top)[1]
            yield ormqr(device, rest, packed, self._taus.viewed(lambda x: x[..., :count]), rest, True, False)

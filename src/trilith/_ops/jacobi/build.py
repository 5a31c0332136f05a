"""The launch that decomposes squares of order up to 32."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._kernels.launches import kernel_of
from trilith._kernels.lines import Lines
from trilith._kernels.views import Views
from trilith._ops.stedc.build import Spectra
from trilith._tensor.folding import Operand


class SmallSpectra(NamedTuple):
    """The argument of in_warp.cu."""

    a: Views
    left: Views
    right: Views
    values: Annotated[Pointer, "Real*"]
    info: Annotated[Pointer, "int*"]
    notes: Annotated[Pointer | int, "int*"]
    batch: int


def jacobi(device: DeviceInfo, a: Views, spectra: Spectra, vectors: Sequence[Operand]) -> Program:
    """Of a symmetric matrix it reads the upper triangle. `vectors` has a flat batch for each side, or is empty."""
    lines, views = Lines.of(a.rows, a.data.dtype), [*map(Views.of_flat, vectors)] or [a]
    defines = {"SINGULAR": int(spectra.is_singular), "VECTORS": int(bool(vectors))}
    kernel = partial(
        kernel_of, "_ops/jacobi/in_warp.cu", "jacobi_in_warp", SmallSpectra, lines.dtype, device, **defines
    )
    problem = SmallSpectra(a, views[0], views[-1], spectra.values, spectra.info, spectra.notes, spectra.batch)
    return Program(lines.launch(kernel, spectra.batch, spectra.sides * lines.length).given(problem))

"""The kernels that go over a matrix entry by entry."""

import triton
import triton.language as tl

from trilith._kernels.matrices import Place, addresses, in_triangle, load, store, tile_place
from trilith._kernels.pdl import is_skipped, pdl_wait
from trilith._ops.gemm.kernels.epilogue import Epilogue, plus_addend, times
from trilith._tensor.folding import Matrices

SIDE = tl.constexpr(64)
"""Of the tile that one program takes."""


@triton.jit
def geam_kernel(
    a: Matrices,
    out: Matrices,
    terms: Epilogue,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    goes_down: tl.constexpr,
    only_wipes: tl.constexpr,
    uses_pdl: tl.constexpr,
    condition: tl.tensor,
) -> None:
    """Out = alpha * a + beta * addend."""
    if condition is not None and is_skipped(condition, uses_pdl):
        return
    if goes_down:
        turned = tile_place(tl.program_id(0), batch, columns, rows, SIDE)
        place = Place(turned.member, batch, turned.columns, turned.rows)
    else:
        place = tile_place(tl.program_id(0), batch, rows, columns, SIDE)
    pdl_wait(uses_pdl, True)
    values = _widened(load(a, place))
    if not only_wipes:
        values = times(values, terms.alpha, place)
    store(out, place, plus_addend(values, terms, place), None)


@triton.jit
def fill_out_kernel(
    a: Matrices,
    out: Matrices,
    batch: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    triangle: tl.constexpr,
    kind: tl.constexpr,
    keeps_the_rest: tl.constexpr,
    uses_pdl: tl.constexpr,
) -> None:
    """The whole "symmetric", "triangular" or "unitriangular" matrix that a triangle stands for."""
    place = tile_place(tl.program_id(0), batch, rows, columns, SIDE)
    pdl_wait(uses_pdl, True)
    row, column = place.rows.indices[:, None], place.columns.indices[None, :]
    other = tl.zeros((), out.data.dtype.element_ty)
    if kind == "symmetric":
        other = load(a, Place(place.member, batch, place.columns, place.rows)).T
    if keeps_the_rest:  # nothing need have written the source's other triangle
        at, inside = addresses(a, place)
        given = tl.load(at, inside & in_triangle(row, column, triangle), other=0.0)
    else:
        given = load(a, place)
    values = tl.where(in_triangle(row, column, triangle), _widened(given), _widened(other))
    if kind == "unitriangular":
        values = tl.where(row == column, 1, values)
    store(out, place, values, triangle if keeps_the_rest else None)


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values

"""The bounds of eigh and the SVD."""

import pytest
from contract import systems
from contract.ranges import matrix, rounded, shrinking
from support import bounds
from support.matrices import mirrored

import trilith

# For each way: sides for the emulator, and further ones for a GPU.
SIDES = {
    "jacobi": ((1, 2, 3, 7, 16, 32), ()),
    "by_stages": ((33, 47, 65), (100, 257, 513, 1024)),
}


def side_of(draw, name, way):
    small, large = SIDES[way]
    return draw.choose(name, small + large if draw.on_gpu else small)


def drawn(draw, rows, columns):
    a = matrix(draw, "a", (*systems.batch_for(draw, max(rows, columns)), rows, columns))
    return rounded(a * shrinking(a.abs().amax((-2, -1), keepdim=True), 2.0**116))


@pytest.mark.parametrize("way", SIDES)
def test_eigh(search, way):
    @search
    def _(draw):
        a = drawn(draw, n := side_of(draw, "n", way), n)
        draw.check(bounds.eigh(*trilith.eigh(draw.laid_out(a)), mirrored(a)), n)


@pytest.mark.parametrize("way", SIDES)
def test_svd(search, way):
    @search
    def _(draw):
        rows = side_of(draw, "rows", way)
        a = drawn(draw, rows, rows if draw.flag("square") else side_of(draw, "columns", way))
        draw.check(bounds.svd(*trilith.svd(draw.laid_out(a)), a), max(a.shape[-2:]))

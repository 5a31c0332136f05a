"""The bounds of QR."""

import pytest
from contract import systems
from contract.ranges import matrix, rounded, shrinking
from support import bounds

import trilith

# For each way: sides for the emulator, and further ones for a GPU.
SIDES = {
    "in_warp": ((1, 2, 3, 7, 15, 16, 17, 31, 32), ()),
    "by_panels": ((5, 33, 47, 65, 100), (257, 513, 1024, 1500)),
}


@pytest.mark.parametrize("way", SIDES)
def test_qr(search, way):
    @search
    def _(draw):
        small, large = SIDES[way]
        rows, columns = (draw.choose(name, small + large if draw.on_gpu else small) for name in ("rows", "columns"))
        a = matrix(draw, "a", (*systems.batch_for(draw, max(rows, columns)), rows, columns))
        a = rounded(a * shrinking(a.abs().amax((-2, -1), keepdim=True), 2.0**112))
        draw.check(bounds.qr(*trilith.qr(draw.laid_out(a)), a), max(rows, columns))

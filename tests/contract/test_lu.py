"""The bounds of LU and of the solves through it."""

import pytest
import torch
from contract import systems
from contract.ranges import matrix, rounded, shrinking
from support import bounds

import trilith

# For each way: orders for the emulator, and further ones for a GPU.
ORDERS = {
    "in_warp": ((1, 2, 3, 7, 15, 16, 17, 31, 32), ()),
    "in_block": ((33, 47, 64, 65, 100, 128), ()),
    "by_halves": ((129, 150), (257, 513, 1024, 1500, 3000)),
}


def general(draw, way, is_square=True):
    """It leaves room for growth."""
    small, large = ORDERS[way]
    orders = small + large if draw.on_gpu else small
    n = draw.choose("n", orders)
    a = matrix(draw, "a", (*systems.batch_for(draw, n), n, n if is_square else draw.choose("columns", orders)))
    return rounded(a * shrinking(a.abs().amax((-2, -1), keepdim=True), 2.0**112))


def defeats_lapack(draw, factors):
    """Its reciprocals of tiny pivots overflow. Our kernels are allowed no such excuse."""
    pivots = factors.diagonal(0, -2, -1).abs()
    return draw.least_pivot > bounds.TINY and ((pivots > 0) & (pivots < draw.least_pivot)).any()


@pytest.mark.parametrize("way", ORDERS)
def test_lu_factor(search, way):
    @search
    def _(draw):
        a = general(draw, way, is_square=draw.flag("square"))
        factors, pivots, _ = trilith.lu_factor_ex(draw.laid_out(a))
        if not defeats_lapack(draw, factors):
            assert factors.tril(-1).abs().max() <= 1, "a multiplier is over 1"
            draw.check(bounds.lu(factors, pivots, a), pivots.shape[-1])


@pytest.mark.parametrize("way", ORDERS)
def test_solve_and_inv(search, way):
    @search
    def _(draw):
        a = general(draw, way)
        a = a + (a.abs().amax(-1) * draw.choose("diagonal", (0, 1e-3, 1))).diag_embed()
        factors, pivots, info = trilith.lu_factor_ex(a)
        if defeats_lapack(draw, factors):
            return
        if draw.sometimes("inverse", 0.3):
            b, (x, own_info) = torch.eye(a.shape[-1], device=a.device).expand_as(a), trilith.inv_ex(draw.laid_out(a))
        else:
            b = rounded(a.double() @ matrix(draw, "x", (*a.shape[:-1], draw.choose("vectors", (1, 5, 33)))))
            x, own_info = trilith.solve_ex(draw.laid_out(a), draw.laid_out(b))
        assert torch.equal(own_info, info), "info is not lu_factor's"
        if (solved := info == 0).any():
            draw.check(bounds.lu_solve(*(each[solved] for each in (x, factors, pivots, a, b))), a.shape[-1])

"""The bounds of solves and inverses, in each kernel."""

import pytest
import torch
from contract import systems
from contract.draws import with_nan_where_unread
from support import bounds

import trilith


def triangle(draw, batch, n, **options):
    """A matrix, and whether it is upper triangular."""
    t = systems.lower(draw, batch, n, **options)
    return (t.flip(-2, -1), True) if draw.flag("upper") else (t, False)


def stored(draw, factor):
    """The arguments that stand for a lower Cholesky factor."""
    upper = draw.flag("upper")
    return draw.laid_out(with_nan_where_unread(factor.mT if upper else factor, upper)), upper


def factor_of(a):
    factor, info = trilith.cholesky_ex(a)
    assert not info.any(), f"it breaks down at {info.max()}"
    return factor


def skip_inverses_in(way):
    if way in ("lone", "resident", "streamed"):
        pytest.skip("lone.cu and streamed.cu do not invert")


@pytest.mark.parametrize("name", ["solve_triangular", "trsm"])
def test_triangular_solve(search, solve_algorithm, name):
    @search
    def _(draw):
        batch, n, k = systems.solve_sizes(draw, solve_algorithm)
        left, unit, is_shared = draw.flag("left"), draw.flag("unit"), draw.flag("shared")
        t, upper = triangle(draw, () if is_shared else batch, n, unit=unit)
        b = systems.right_hand_sides(draw, k, (t.expand(*batch, n, n), upper))
        given = [draw.laid_out(x if left else x.mT) for x in (with_nan_where_unread(t, upper, unit), b)]
        options = {"upper": upper == left, "left": left, "unitriangular": unit}
        options["out"] = given[1] if draw.flag("in place") else None
        alpha = draw.choose("alpha", (1, -1.5, 0.75)) if name == "trsm" else 1
        if name == "trsm":
            x = trilith.blas.trsm(*given, alpha=alpha, **options)
        else:
            x = trilith.solve_triangular(*given, **options)
        draw.check(bounds.triangular_solve(x if left else x.mT, t, alpha * b.double(), upper), n)


@pytest.mark.usefixtures("solve_algorithm")
def test_subnormal_entries_of_a_factor_that_meet_large_ones_of_the_solution(any_device):
    t, b = torch.eye(160, device=any_device), torch.zeros(160, 20, device=any_device)
    t[40:, :40] = torch.randint(1, 4, (120, 40)) * bounds.SUBNORMAL
    b[:40] = (1 + torch.rand(40, 20)) * 2.0**36
    assert bounds.triangular_solve(trilith.solve_triangular(t, b, upper=False), t, b) < 16


def test_cholesky_solve(search, solve_algorithm):
    @search
    def _(draw):
        batch, n, k = systems.solve_sizes(draw, solve_algorithm)
        factor = systems.lower(draw, batch, n, least_pivot=draw.choose("least pivot", (2.0**-70, 0)))
        b = systems.right_hand_sides(draw, k, (factor, False), (factor.mT, True))
        x = trilith.cholesky_solve(draw.laid_out(b), *stored(draw, factor))
        draw.check(bounds.cholesky_solve(x, factor, b), n)


def test_solve_spd(search, solve_algorithm):
    @search
    def _(draw):
        batch, n, k = systems.solve_sizes(draw, solve_algorithm)
        a = systems.spd(draw, batch, n)
        given = draw.laid_out(with_nan_where_unread(a, upper=False))
        factor = factor_of(given)
        b = systems.right_hand_sides(draw, k, (factor, False), (factor.mT, True))
        draw.check(bounds.cholesky_solve(trilith.solve_spd(given, draw.laid_out(b)), factor, b, a), n)


def test_triangular_inverse(search, solve_algorithm):
    skip_inverses_in(solve_algorithm)

    @search
    def _(draw):
        (batch, n, _), unit = systems.solve_sizes(draw, solve_algorithm), draw.flag("unit")
        t, upper = triangle(draw, batch, n, unit=unit, least_pivot=2.0**-115)
        given = draw.laid_out(with_nan_where_unread(t, upper, unit))
        x = trilith.triangular_inverse(given, upper=upper, unitriangular=unit)
        assert not (x.tril(-1) if upper else x.triu(1)).any(), "the other triangle is not zero"
        draw.check(bounds.triangular_inverse(x, t, upper), n)


def test_cholesky_inverse(search, solve_algorithm):
    skip_inverses_in(solve_algorithm)

    @search
    def _(draw):
        batch, n, _ = systems.solve_sizes(draw, solve_algorithm)
        factor = systems.lower(draw, batch, n, least_pivot=2.0**-52, most=50)
        x = trilith.cholesky_inverse(*stored(draw, factor))
        assert x.allclose(x.mT, rtol=0, atol=0, equal_nan=True), "it is not symmetric"
        draw.check(bounds.cholesky_inverse(x, factor), n)


def test_inverse_cholesky(search, solve_algorithm):
    """It is the inverse of the lower triangle m with `a = m.mT @ m`, which is Cholesky's factor from the other end."""
    skip_inverses_in(solve_algorithm)

    @search
    def _(draw):
        (batch, n, _), upper = systems.solve_sizes(draw, solve_algorithm), draw.flag("upper")
        a = systems.spd(draw, batch, n)
        factor = factor_of(a.flip(-2, -1).mT)
        draw.check(bounds.cholesky(factor, a.flip(-2, -1)), n)
        x = trilith.inverse_cholesky(draw.laid_out(with_nan_where_unread(a, upper=False)), upper=upper)
        m = factor.flip(-2, -1).mT
        draw.check(bounds.triangular_inverse(x, m.mT if upper else m, upper), n)

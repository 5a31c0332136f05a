"""Inf and NaN reach the entries that the formula lets them reach: no more, and no fewer."""

import math

import pytest
import torch
from contract import operands, systems
from contract.draws import with_nan_where_unread

import trilith

NOT_FINITE = math.inf, -math.inf, math.nan


def place(draw, size):
    return draw.pick.choice((0, size - 1, *draw.pick.choices(range(size), k=4)))


def assert_near(result, expected):
    torch.testing.assert_close(
        result.double(), expected, rtol=0, atol=1e3 * torch.finfo(result.dtype).eps, equal_nan=True
    )


@pytest.mark.usefixtures("product_way")
def test_trmm(search, dtype):
    @search
    def _(draw):
        form, upper, left, unit = operands.form(draw), draw.flag("upper"), draw.flag("left"), draw.flag("unit")
        a = (draw.normal(form.m, form.m) / form.m**0.5).to(dtype)
        a *= draw.uniform(form.m, form.m) < 0.9  # a zero inside the triangle makes NaN of Inf
        if unit:
            a.fill_diagonal_(1)
        b = draw.normal(*form.batch, form.m, form.n).to(dtype)
        is_read = with_nan_where_unread(a, upper).isfinite()
        expected = (a * is_read).double() @ b.double()
        for row, column in draw.note("at", tuple({(place(draw, form.m), place(draw, form.n)) for _ in range(4)})):
            member, value = tuple(place(draw, size) for size in form.batch), draw.choose("value", NOT_FINITE)
            b[(*member, row, column)] = value
            expected[member][:, column] += (a[:, row] * value).where(is_read[:, row], 0)
        given = [x if left else x.mT for x in form.laid_out(with_nan_where_unread(a, upper, unit), b)]
        result = trilith.blas.trmm(*given, upper=upper == left, left=left, unitriangular=unit)
        assert_near(result if left else result.mT, expected)


@pytest.mark.parametrize("name", ["triangular_inverse", "cholesky_inverse"])
def test_inverses(search, solve_algorithm, dtype, name):
    """Entry (i, j) of a lower triangle's inverse is made from rows and columns j to i."""
    if solve_algorithm in ("lone", "resident", "streamed"):
        pytest.skip("lone.cu and streamed.cu do not invert")

    @search
    def _(draw):
        n, upper = systems.solve_sizes(draw, solve_algorithm)[1], draw.flag("upper")
        t = ((draw.normal(2, n, n) / n).tril(-1) + draw.identity(n)).to(dtype)
        expected = torch.linalg.solve_triangular(t.double(), draw.identity(n), upper=False)
        column, row = sorted((place(draw, n), place(draw, n)))
        row = column if draw.flag("pivot") else row
        member = draw.note("at", (place(draw, 2), row, column))[0]
        t[member, row, column] = draw.choose("value", (0, math.nan) if row == column else NOT_FINITE)

        given = draw.laid_out(with_nan_where_unread(t.mT if upper else t, upper))
        result = getattr(trilith, name)(given, upper=upper)
        if name == "triangular_inverse":
            result = result.mT if upper else result
            expected[member, row:, : column + 1] = math.nan
        else:
            expected = expected.mT @ expected
            expected[member, :, : column + 1] = expected[member, : column + 1] = math.nan
        assert_near(result.where(result.isfinite(), math.nan), expected)

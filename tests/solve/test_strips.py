"""lone.cu, and streamed.cu with each size of group, at sizes for which the planner would not choose them all."""

import pytest
import torch
from support.plans import forget_plans
from support.systems import SOLVES, assert_solves, factors, with_nan_above

import trilith
from trilith._ops.trsm import lone, plan
from trilith._ops.trsm.strips import StripSchedule
from trilith._rounding import divide_up

pytestmark = pytest.mark.parametrize(("group", "vectors"), [(1, 1), (4, 6), (8, 7), (16, 19)])


@pytest.fixture
def use_schedule(monkeypatch, use_algorithm, group):
    use_algorithm("lone" if group == 1 else "streamed")

    def use(warps, share, stages=2):
        monkeypatch.setattr(plan, "choose_strips", lambda *_: StripSchedule(group, warps, share, stages))

        def choose_lone(_, device):
            return lone.LoneSchedule(warps, min(divide_up(share, warps), lone.largest_cluster(device)), stages)

        monkeypatch.setattr(lone, "choose_lone", choose_lone)
        forget_plans()

    return use


def test_the_division_of_strips_changes_no_bit(device, dtype, use_schedule, vectors):
    factor, b = factors(2, n=165).to(device, dtype), torch.randn(2, 165, vectors).to(device, dtype)
    use_schedule(warps=1, share=6)
    expected = assert_solves("cholesky", factor, b)
    for warps, share, stages in [(3, 6, 2), (2, 6, 3), (4, 4, 2), (2, 4, 2), (1, 1, 4)]:
        use_schedule(warps, share, stages)
        assert torch.equal(trilith.cholesky_solve(b, factor), expected)


@pytest.mark.parametrize("name", ["lower", "upper"])
def test_copies_by_words_and_by_entries_give_the_same_bits(device, dtype, use_schedule, vectors, name):
    """NaN lies all around, and across the diagonal, where a word may reach."""
    n = 76
    factor, b = factors(n=n).to(device, dtype), torch.randn(n, vectors).to(device, dtype)
    use_schedule(warps=2, share=3)
    expected = assert_solves(name, factor, b)
    for pitch, left, step in [(n + 4, 4, 1), (n + 4, 1, 1), (n + 1, 0, 1), (2 * n, 0, 2)]:
        for is_by_rows in (False, True):
            lines = factor.new_full((n, pitch), torch.nan)[:, left : left + n * step : step]
            given = (lines if is_by_rows else lines.mT).copy_(with_nan_above(factor))
            assert torch.equal(SOLVES[name](trilith, given, b.mT.contiguous().mT), expected)


def test_a_subnormal_pivot_in_each_row_of_a_strip(device, dtype, use_schedule, vectors):
    use_schedule(warps=2, share=3)
    pivots = (torch.arange(70, device=device) % 5 + 1).to(dtype) * torch.finfo(dtype).tiny / 8
    x = torch.randint(1, 9, (70, vectors)).to(device, dtype)
    torch.testing.assert_close(trilith.solve_triangular(pivots.diag(), pivots[:, None] * x, upper=False), x)


def test_nan_reaches_only_later_rows_of_its_own_vector(device, dtype, use_schedule, vectors):
    use_schedule(warps=2, share=2)
    factor, b = factors(n=100).to(device, dtype), torch.randn(100, vectors).to(device, dtype)
    expected = trilith.solve_triangular(factor, b, upper=False)
    for vector in range(0, vectors, 2):
        b[38 + vector, vector] = expected[38 + vector :, vector] = torch.nan
    x = trilith.solve_triangular(factor, b, upper=False)
    torch.testing.assert_close(x, expected, rtol=0, atol=0, equal_nan=True)

"""Float64 solves from a float32 factor: when the device accepts them, and that it falls back otherwise."""

import math
from unittest import mock

import pytest
import torch
from support.matrices import damped_gram, mirrored, normal, with_condition, with_spectrum
from support.plans import forget_plans

import trilith
from trilith._ops.gesv import refinement

N, EPS = 70, 2.0**-52


def from_the_right(a, b):
    x, info = trilith.solve_ex(a.mT, b.mT, left=False)
    return x.mT, info


SOLVES = {
    "general": trilith.solve_ex,
    "transposed": from_the_right,
    "positive definite": lambda a, b: trilith.solve_spd_ex(a.tril() + torch.full_like(a, math.nan).triu(1), b),
}
pytestmark = pytest.mark.usefixtures("plans_are_forgotten")


@pytest.fixture
def plans_are_forgotten():
    yield
    forget_plans()


def both_ways(kind, a, b, device):
    """The refining solve's results, and which members have the direct one's bits, having fallen back."""
    results = []
    for pays in (False, True):
        forget_plans()
        with mock.patch.object(refinement, "pays", return_value=pays):
            results.append([x.cpu() for x in SOLVES[kind](a.to(device), b.to(device))])
    (direct, direct_info), (x, info) = results
    assert torch.equal(info, direct_info)
    return x, info, (x.view(torch.int64) == direct.view(torch.int64)).flatten(-2).all(-1).tolist()


def conditioned(kind, condition, n=N):
    if kind == "positive definite":
        return mirrored(with_spectrum(torch.logspace(0, -math.log10(condition), n, dtype=torch.float64)))
    return with_condition(n, condition)


def worst_row(a, x, b):
    return ((a @ x - b).abs() / (a.abs() @ x.abs() + b.abs())).nan_to_num(0).amax((-2, -1)) / EPS


@pytest.mark.parametrize("kind", SOLVES)
def test_each_member_is_refined_or_falls_back_on_its_own(device, kind):
    a = torch.stack([conditioned(kind, each) for each in (10, 1e4, 1e10, 10, 10, 10)])
    a[3] *= 1e60
    a[4] *= 1e-60
    b = normal(6, N, 2)
    b[5, 7, 1] = math.nan
    x, info, fell_back = both_ways(kind, a, b, device)
    assert fell_back == [False, False, True, True, True, True]
    assert not info.any()
    assert worst_row(a, x, b)[:2].max() < 4
    assert torch.equal(both_ways(kind, a[[0, 1] * 3], b[[0, 1] * 3], device)[0][:2], x[:2])


@pytest.mark.parametrize("kind", SOLVES)
def test_mixed_units_are_refined_and_every_row_is_right(device, kind):
    rows = torch.logspace(-7, 7, N, dtype=torch.float64)[torch.randperm(N), None]
    columns = rows.T if kind == "positive definite" else rows.T.flip(1)
    a = rows * damped_gram(n=N, damping=1) * columns
    b = torch.cat([rows * normal(N, 1) * 1e200, a @ (normal(N, 1) / columns.T) * 1e-200], 1)
    x, _, fell_back = both_ways(kind, a, b, device)
    assert not fell_back
    assert worst_row(a, x, b) < 4


@pytest.mark.parametrize("kind", ["general", "positive definite"])
def test_the_error_is_no_larger_than_a_direct_solve_s(device, kind):
    """Entries have few bits, so that the right-hand sides are exact."""
    a = torch.stack([conditioned(kind, 10**power) for power in (1, 2, 3, 3.5, 4, 4.5, 5)]).mul(2**30).round()
    exact = torch.randint(-1000, 1000, (7, N, 2)).double()
    x, _, fell_back = both_ways(kind, a, a @ exact, device)
    ours, theirs = (
        (each - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2)) for each in (x, torch.linalg.solve(a, a @ exact))
    )
    assert not any(fell_back)
    assert (ours / (2 * theirs + 1e-13)).log().mean() <= 0
    assert (ours <= EPS * torch.linalg.cond(a) + 1e-13).all()


@pytest.mark.parametrize("kind", ["general", "positive definite"])
def test_a_matrix_that_float64_eliminates_exactly_is_refined_to_the_end(device, kind):
    a = torch.block_diag(*[torch.tensor([[1, 1], [1, 1 + 3e-6]], dtype=torch.float64)] * 32)
    b = torch.tensor([[1.0], [2.0]], dtype=torch.float64).repeat(32, 1)
    torch.testing.assert_close(both_ways(kind, a, b, device)[0], torch.linalg.solve(a, b), rtol=1e-14, atol=0)


@pytest.mark.parametrize("side", ["zero", "consistent"])
def test_an_indefinite_matrix_is_reported_although_float32_can_factor_it(device, side):
    a = torch.eye(N, dtype=torch.float64)
    a[-2:, -2:] = torch.tensor([[1, 1 - 0.51 * 2**-24], [1 - 0.51 * 2**-24, 1 - 1.4 * 2**-24]], dtype=torch.float64)
    assert torch.linalg.cholesky_ex(a.float()).info == 0
    b = torch.eye(N, 2, dtype=torch.float64) * (side == "consistent")
    assert both_ways("positive definite", a, b, device)[1] == N


@pytest.mark.parametrize("kind", ["general", "transposed"])
@pytest.mark.parametrize(("of_rows", "of_column"), [(1, 1), (2**60, 1), (1, 2**-60)])
def test_a_singular_matrix_is_reported_in_any_units_although_float32_can_factor_it(device, kind, of_rows, of_column):
    a, right, below = torch.eye(N, dtype=torch.float64), 1 + 2**-10 + 15 * 2**-26, 0.75 + 15 * 2**-25
    a[-2, [0, -2, -1]] = torch.tensor([1, 1, right], dtype=torch.float64)
    a[-1] = below * a[-2]
    a[-2:] *= of_rows
    a[0, 0] = of_column
    a = a.T if kind == "transposed" else a  # so that the same matrix is factored
    b = a[:, 1:3]
    assert SOLVES[kind](a.float().to(device), b.float().to(device))[1] == 0
    assert both_ways(kind, a, b, device)[1] > 0


@pytest.mark.parametrize(("n", "columns"), [(33, 1), (161, 7)])
def test_other_sizes_and_a_side_of_zeros(device, n, columns):
    a, b = damped_gram(n=n, damping=1), normal(columns, n).T
    b[:, 1:2] = 0
    x, _, fell_back = both_ways("positive definite", a, b, device)
    assert not fell_back
    assert worst_row(a, x, b) < 4
    assert not x[:, 1:2].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SOLVES)
def test_a_large_system_as_planned_and_in_a_cuda_graph(require_memory, kind):
    require_memory(20)
    n = 12301
    low_rank = torch.randn(n, 50, dtype=torch.float64, device="cuda")
    gram, b = mirrored(low_rank @ low_rank.T / n), torch.randn(n, 1, dtype=torch.float64, device="cuda")
    a, graph = gram.clone(), trilith.Graph()
    task = graph.task(SOLVES[kind], a, b)
    for noise in (1, 1e-10, 1):  # the second needs the fallback
        a.copy_(gram).diagonal().add_(noise)
        graph.run()
        x, info = task.result
        assert not info
        assert worst_row(a, x, b) < (16 if noise == 1 else 16 + math.sqrt(n))

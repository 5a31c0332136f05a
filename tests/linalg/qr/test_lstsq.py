"""Least squares: its error beside LAPACK's, its verdict on the rank, and exact answers where LAPACK has none."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support.matrices import normal, with_condition
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import trilith


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((9, 4), (9, 2)), ((2, 40, 18), (2, 40)), ((4, 9), (3, 4, 2)), ((9, 4), (3, 9, 1)), ((2, 5, 5), (5, 3))],
    ids=str,
)
def test_results_are_pytorch_s(any_device, a_shape, b_shape):
    a, b = normal(*a_shape), normal(*b_shape)
    batch = b_shape[:-2] if len(b_shape) > len(a_shape) else a_shape[:-2]
    whole = b.expand(*batch, -1, -1) if len(b_shape) < len(a_shape) and b_shape != a_shape[:-1] else b
    ours, theirs = (
        trilith.lstsq(a.to(any_device), b.to(any_device)),
        torch.linalg.lstsq(a.expand(*batch, -1, -1), whole, driver="gels"),
    )
    assert_close(ours[:2], theirs[:2], check_device=False)
    assert (ours.rank == min(a_shape[-2:])).all()


@pytest.mark.parametrize("rcond", [None, 1e-9])
@pytest.mark.parametrize(("shape", "b_shape"), [((9, 4), (9,)), ((4, 9), (4, 3)), ((5, 5), (3, 1, 5, 2))], ids=str)
def test_an_expanded_matrix_may_have_a_batch_that_b_lacks(quick_device, shape, b_shape, rcond):
    a, b = normal(*shape).to(quick_device).expand(2, *shape), normal(*b_shape).to(quick_device)
    assert_close(trilith.lstsq(a, b, rcond), trilith.lstsq(a.contiguous(), b, rcond))


def test_a_driver_changes_nothing_and_messages_name_what_was_given():
    a, b = normal(9, 4), normal(9)
    assert torch.equal(trilith.lstsq(a, b, driver="gelsd").solution, trilith.lstsq(a, b).solution)
    with pytest.raises(trilith.ArgumentError, match="driver is 'qr', but"):
        trilith.lstsq(a, b, driver="qr")
    with pytest.raises(trilith.ArgumentError, match=r"B has shape \(8,\), but A needs \(9,\)"):
        trilith.lstsq(a, b[:8])


@pytest.mark.parametrize("condition", [1e1, 1e3, 1e5])
def test_the_error_is_at_most_twice_lapack_s(device, condition):
    tall = torch.linalg.qr(normal(12, 60, 20)).Q
    a = (tall @ torch.stack([with_condition(20, condition) for _ in tall])).float()
    b = a @ torch.randn(12, 20, 1) + torch.randn(12, 60, 1) / condition
    exact = torch.linalg.lstsq(a.double(), b.double(), driver="gels").solution
    ours, theirs = (
        trilith.lstsq(a.to(device), b.to(device)).solution.cpu(),
        torch.linalg.lstsq(a, b, driver="gels").solution,
    )
    assert (ours - exact).norm(dim=1).mean() <= 2 * (theirs - exact).norm(dim=1).mean()


def integers(*shape):
    return torch.randint(-9, 10, shape).double()


def powers_of_two(*shape, bits):
    return 2.0 ** torch.randint(-bits // 2, bits // 2 + 1, shape).double()


def mean_error(x, exact):
    return ((x.cpu() - exact).norm(dim=-2) / exact.norm(dim=-2)).mean()


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize(("rows", "rank", "columns"), [(8, 3, 5), (40, 9, 16), (16, 15, 16), (16, 9, 40)])
def test_the_error_at_a_lower_rank_is_at_most_twice_gelsd_s(any_device, rows, rank, columns, bits):
    left, right = integers(24, rows, rank), integers(24, rank, columns) * powers_of_two(24, 1, columns, bits=bits)
    a, b = (left @ right).float(), torch.randn(24, rows, 1)
    exact = torch.linalg.pinv(right) @ torch.linalg.pinv(left) @ b.double()
    ours = trilith.lstsq(a.to(any_device), b.to(any_device))
    assert (ours.rank == rank).all()
    assert mean_error(ours.solution, exact) <= 2 * mean_error(torch.linalg.lstsq(a, b, driver="gelsd").solution, exact)


def test_units_do_not_matter(any_device):
    a, b, units = torch.randn(50, 6), torch.randn(50, 1), torch.tensor([1e25, 1, 1e-25, 1e10, 1e-25, 1e25])
    x = trilith.lstsq((a * units).to(any_device), b.to(any_device)).solution.cpu()
    assert_close(x * units[:, None], torch.linalg.lstsq(a, b, driver="gels").solution)


def one_hot_and_intercept(a):
    a[:, :3] = torch.eye(3)[torch.arange(len(a)) % 3]
    a[:, 5] = 1


DEPENDENT = {
    "zero": lambda a: a[:, 2].zero_(),
    "repeated": lambda a: a[:, 4].copy_(a[:, 1]),
    "in other units": lambda a: a[:, 4].copy_(a[:, 1] * 1e-20),
    "a sum": lambda a: a[:, 0].copy_(a[:, 1:].sum(1)),
    "one-hot and an intercept": one_hot_and_intercept,
}


def check_rank_and_solution(a, rank, device, tolerance=100):
    """The oracle is gelsd in float64, on columns of one size: so the fits are compared, and not their unknowns."""
    b, unit = torch.randn_like(a[..., :1]), a.double() / a.double().norm(dim=-2, keepdim=True).clamp(min=1e-300)
    fit = trilith.lstsq(a.to(device), b.to(device))
    assert fit.rank.tolist() == rank
    expected = unit @ torch.linalg.lstsq(unit, b.double(), rcond=1e-5, driver="gelsd").solution
    error = (a.double() @ fit.solution.cpu().double() - expected).norm(dim=-2) / b.norm(dim=-2)
    assert error.max() < tolerance * torch.finfo(a.dtype).eps


@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize("rows", [8, 600, pytest.param(1_000_000, marks=pytest.mark.gpu)])
def test_dependent_columns_and_rows_are_found(any_device, dtype, name, rows):
    if rows > 1000 and any_device.type == "cpu":
        pytest.skip("too large for the emulator")
    a = torch.randn(2, rows, 6, dtype=dtype)
    DEPENDENT[name](a[1])
    check_rank_and_solution(a, [6, 5], any_device, 1000)
    assert trilith.lstsq(a.mT.to(any_device), a.mT[..., :1].to(any_device)).rank.tolist() == [6, 5]


@pytest.mark.parametrize("shape", [(500, 20), (1000, 35), (10_000, 6), (200_000, 6)], ids=str)
def test_constant_columns_are_found_however_their_sums_round(any_device, dtype, shape, request):
    if shape[0] > 10_000 and "emulator" in request.node.name:
        pytest.skip("too large for the emulator")
    twice, one_hot = torch.randn(2, *shape, dtype=dtype)
    twice[:, 0] = twice[:, -1] = 1
    one_hot_and_intercept(one_hot)
    check_rank_and_solution(torch.stack([twice, one_hot.roll(-2, 1)]), [shape[1] - 1] * 2, any_device)


def test_a_weak_direction_of_a_tall_matrix_is_kept_beside_a_dependent_one(quick_device):
    a = torch.randn(200_000, 6)
    one_hot_and_intercept(a)
    a[:, 4] = a[:, 3] + 1e-5 * a[:, 4]
    fit = trilith.lstsq(a.to(quick_device), (a[:, 4] - a[:, 3]).to(quick_device))
    assert fit.rank == 5
    assert_close(fit.solution.cpu(), torch.tensor([0.0, 0, 0, -1, 1, 0]), atol=0.05, rtol=0)


def in_fractions(matrix):
    return np.vectorize(Fraction)(matrix.double().numpy())


def solved_exactly(positive_definite, b):
    both = np.concatenate([positive_definite, b], 1)
    for step in range(len(both)):
        row = both[step] / both[step, step]
        both -= np.outer(both[:, step], row)
        both[step] = row
    return both[:, len(both) :]


def exact_solution(left, right, b):
    """For the matrix `left @ right`, whose factors have full rank."""
    left, right, b = map(in_fractions, (left, right, b))
    x = right.T @ solved_exactly(right @ right.T, solved_exactly(left.T @ left, left.T @ b))
    return torch.tensor(x.astype(float))


def three_groups(unit):
    """Each has dependent columns, and units of its own."""
    right = torch.block_diag(torch.tensor([[1.0, 0, 1], [0, 1, 2]]), torch.tensor([1.0, 3]), torch.tensor([1.0, -1]))
    return integers(30, 4), (right * unit ** torch.tensor([0, 0, 0, -1, -1, 1, 1]).double()).roll(2, 1)


def one_hot_and_a_feature(unit):
    left = torch.cat([torch.eye(3)[torch.arange(30) % 3], integers(30, 1)], 1)
    return left, torch.block_diag(
        torch.cat([torch.eye(3), torch.ones(3, 1)], 1).double(), torch.ones(1).double() / unit
    )


def heavy_rows(count, change=lambda rows: None):
    def draw(weight):
        a = torch.randn(30, 6).double()
        change(a[:count].mul_(weight))
        return a[torch.randperm(30)], torch.eye(6).double()

    return draw


def transposed(draw):
    return lambda weight: tuple(each.mT for each in draw(weight))[::-1]


def spread_rows(weight):
    return torch.randn(14, 6) * powers_of_two(14, 1, bits=2 * int(np.log2(weight))), torch.eye(6).double()


HEAVY = {
    "few": heavy_rows(3),
    "sparse": heavy_rows(2, lambda rows: rows[:, :3].zero_()),
    "repeated": heavy_rows(3, lambda rows: rows[1:].copy_(rows[0])),
    "many, of a lower rank": heavy_rows(22, lambda rows: (rows[:, :2].zero_(), rows[:, 2].copy_(rows[:, 3]))),
    "of every size": spread_rows,
}
UNITS = {"three groups": three_groups, "one-hot and a feature": one_hot_and_a_feature}
UNITS |= {f"wide, {name}": transposed(draw) for name, draw in HEAVY.items()}


def beside_exact(draw, b_for, device, dtype, ratios=()):
    """Our solutions, the exact ones and the matrices, also for ratios just beyond the type's digits and far beyond."""
    factors = [draw(ratio) for ratio in (*ratios, 4 / torch.finfo(dtype).eps, 2.0**60)]
    a = torch.stack([left @ right for left, right in factors])
    b = b_for(a).to(dtype)
    fit = trilith.lstsq(a.to(device, dtype), b.to(device))
    assert (fit.rank == len(factors[0][1])).all()
    exact = torch.stack([exact_solution(*pair, side) for pair, side in zip(factors, b, strict=True)])
    return fit.solution.cpu().double(), exact, a


@pytest.mark.parametrize("name", UNITS)
def test_the_solution_is_shortest_in_the_caller_s_units(any_device, dtype, name):
    x, exact, a = beside_exact(UNITS[name], lambda a: torch.randn_like(a[..., :1]), any_device, dtype, [2.0**12])
    for units in (1, a.norm(dim=-2)[..., None]):  # so that neither the large unknowns hide errors, nor the small
        assert mean_error(x * units, exact * units) < 300 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", HEAVY)
def test_weighted_rows_are_fitted_as_well_as_by_gelsd(any_device, dtype, name):
    a = torch.stack([HEAVY[name](weight)[0] for weight in (1e2, 1e4, 1e9, 1e18) for _ in range(6)])
    b = a @ normal(6, 1) + 0.1 * a.norm(dim=-1, keepdim=True) * torch.randn_like(a[..., :1])
    check_fit(a.to(dtype), b.to(dtype), any_device, 1000 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("bits", [20, 80])
@pytest.mark.parametrize("shape", [(3, 4), (6, 12), (30, 34)], ids=str)
def test_the_units_of_a_wide_matrix_s_rows_do_not_change_the_solution(quick_device, dtype, shape, bits):
    a, b, units = torch.randn(20, *shape), torch.randn(20, shape[0], 1), powers_of_two(20, shape[0], 1, bits=bits)
    x = trilith.lstsq((a * units).to(quick_device, dtype), b.to(quick_device, dtype)).solution
    exact = torch.linalg.pinv(a.double()) @ (b / units)
    assert ((x.cpu() - exact).norm(dim=-2) / exact.norm(dim=-2)).quantile(0.8) < 100 * torch.finfo(dtype).eps


def check_fit(a, b, device, slack):
    """Beside gelsd's, on columns of one size."""
    sizes = a.abs().amax(-2, keepdim=True)
    solutions = (
        trilith.lstsq(a.to(device), b.to(device)).solution.cpu(),
        torch.linalg.lstsq(a / sizes, b, driver="gelsd").solution / sizes.mT,
    )
    ours, theirs = (misfits(a, x, b) for x in solutions)
    assert (ours <= 3 * theirs + slack).all()


@pytest.mark.parametrize("shape", [(6, 6), (12, 10), (12, 16), (100, 20)], ids=str)
@pytest.mark.parametrize("points", [lambda t: 2 * t - 1, lambda t: 1 + 2 * t, lambda t: 10 ** (3 * t - 2)])
def test_polynomials_that_are_singular_to_working_precision_fit(quick_device, dtype, shape, points):
    t = torch.rand(100, shape[0], 1, dtype=torch.float64)
    a, b = points(t) ** torch.arange(shape[1]), torch.sin(6 * t) + 0.01 * torch.randn_like(t)
    check_fit(a.to(dtype), b.to(dtype), quick_device, 0.2)


def polynomials(points, shape, dtype, noise=0.01, draws=200):
    t = torch.rand(draws, shape[0], 1, dtype=torch.float64)
    return (points(t) ** torch.arange(shape[1])).to(dtype), (torch.sin(6 * t) + noise * torch.randn_like(t)).to(dtype)


def misfits(a, x, b):
    return (a.double() @ x.cpu().double() - b).norm(dim=-2) / b.double().norm(dim=-2)


@pytest.mark.parametrize(("shape", "dtype"), [((6, 12), torch.float32), ((12, 30), torch.float64)], ids=str)
def test_a_shortest_solution_that_cancels_does_not_pass_by_chance(quick_device, shape, dtype):
    check_fit(*polynomials(lambda t: 10 ** (3 * t - 2), shape, dtype, draws=1000), quick_device, 0.1)


@pytest.mark.parametrize(("end", "size"), [(1e-1, 1), (1e-2, 1), (1e-4, 1), (1e-1, 1e-10), (1e-4, 1e-10)])
@pytest.mark.parametrize("shape", [(24, 40), (20, 20), (40, 24)], ids=str)
def test_polynomials_whose_columns_underflow_fit(any_device, shape, end, size):
    a, b = polynomials(lambda t: end * t, shape, torch.float32, draws=3)
    a *= size
    assert (misfits(a, trilith.lstsq(a.to(any_device), b.to(any_device)).solution, b) < 0.05).all()


@pytest.mark.parametrize("shape", [(12, 12), (300, 7), (24, 30)], ids=str)
def test_a_right_hand_side_near_the_end_of_the_range(quick_device, dtype, shape):
    a, b = (each * (torch.finfo(dtype).max / 32) for each in polynomials(lambda t: t, shape, dtype, draws=5))
    x = trilith.lstsq(a.to(quick_device), b.to(quick_device)).solution
    assert (misfits(a / a.max(), x, b / a.max()) < 0.05).all()


def test_a_tiny_polynomial_gets_the_solution_that_cancels_less(quick_device):
    a, b = (1e-30 * each for each in polynomials(lambda t: 0.3 * t, (40, 24), torch.float32))
    result = trilith.lstsq(a.to(quick_device), b.to(quick_device))
    assert misfits(a, result.solution, b).quantile(0.9) < 0.02
    assert result.rank.max() <= 13  # as at an ordinary size: what underflow has rounded adds nothing


@pytest.mark.parametrize(("end", "size"), [(1e-1, 1e25), (1e-2, 1e15), (1e-4, 1e6), (1e-4, 1e9)])
@pytest.mark.parametrize("shape", [(24, 40), (20, 20), (40, 24)], ids=str)
def test_small_columns_are_left_out_where_their_unknowns_would_overflow(any_device, shape, end, size):
    a, b = polynomials(lambda t: end * t, shape, torch.float32, draws=2)
    b = b * torch.tensor([1, size])
    x, alone = (trilith.lstsq(a.to(any_device), each.to(any_device)).solution for each in (b, b[..., [0, 0]]))
    assert (misfits(a, x, b) < 0.08).all()
    assert torch.equal(x[..., 0], alone[..., 0])


def test_a_solution_that_is_cut_short_has_no_derivatives(quick_device):
    a = torch.diag(torch.tensor([1, 1e-30], device=quick_device))
    b = torch.tensor([[1e20, 1], [1e12, 1]], device=quick_device)
    x, of_x = torch.func.jvp(lambda b: trilith.lstsq(a, b).solution, (b,), (torch.ones_like(b),))
    assert_close(x.cpu(), torch.tensor([[1e20, 1], [0, 1e30]]))
    for each in (of_x, torch.func.grad(lambda b: trilith.lstsq(a, b).solution.sum())(b)):
        assert each.isnan().tolist() == [[True, False]] * 2


def test_columns_that_matter_are_not_left_out(any_device):
    a, b = torch.randn(50, 2, device=any_device), torch.randn(50, device=any_device)
    assert not trilith.lstsq(1e-30 * a, 1e30 * b).solution.isfinite().all()
    assert not trilith.lstsq(a * a.new_tensor([1, 1e-30]), 1e20 * a[:, 1]).solution.isfinite().all()


def test_a_bad_fit_does_not_stand_in_for_a_solution_that_overflows(quick_device):
    a, b = polynomials(lambda t: 0.1 * t, (24, 40), torch.float32)
    x = trilith.lstsq(a.to(quick_device), 1e15 * b.to(quick_device)).solution
    assert (misfits(a, x, 1e15 * b)[x.isfinite().all(-2).cpu()] < 0.05).all()


def test_a_shortest_solution_that_fits_is_kept_where_the_other_overflows(any_device):
    a = torch.randn(9, 1, device=any_device) * torch.tensor([1, 2.0**-90], device=any_device)
    assert trilith.lstsq(a, 2.0**60 * a[:, 0]).solution.tolist() == pytest.approx([2.0**60, 2.0**-30], rel=1e-5)


@pytest.mark.parametrize("shape", [(6, 12), (8, 10), (12, 16), (12, 30)], ids=str)
@pytest.mark.parametrize("points", [lambda t: t, lambda t: 2 * t - 1, lambda t: 2 * t, lambda t: 1 + 2 * t])
def test_wide_polynomials_fit_exact_data_as_closely_as_by_gelsd(quick_device, dtype, shape, points):
    a, b = polynomials(points, shape, dtype, noise=0)
    ours = misfits(a, trilith.lstsq(a.to(quick_device), b.to(quick_device)).solution, b)
    theirs = misfits(a, torch.linalg.lstsq(a, b, driver="gelsd").solution, b)
    assert ours.mean() <= 2 * theirs.mean() + 16 * torch.finfo(dtype).eps


def test_a_column_near_the_end_of_the_range_still_counts(any_device):
    a, b, units = torch.randn(50, 3), torch.randn(50, 1), torch.tensor([1, 1e-35, 1])
    x = trilith.lstsq((a * units).to(any_device), b.to(any_device)).solution.cpu()
    assert_close(x * units[:, None], torch.linalg.lstsq(a, b, driver="gels").solution)


@pytest.mark.parametrize("end", [0.1, 1, 10, 100])
@pytest.mark.parametrize("terms", [12, 16])
def test_a_polynomial_of_too_many_terms_still_fits(quick_device, end, terms):
    t = torch.linspace(0, 1, 300)[:, None]
    a, b = ((end * t) ** torch.arange(terms)).to(quick_device), torch.sin(6 * t).to(quick_device)
    fit = trilith.lstsq(a, b)
    assert fit.rank < terms
    assert fit.residuals.sqrt() < 0.02 * b.norm()


def test_rows_that_hold_only_rounding_errors_do_not_raise_the_rank(quick_device):
    celsius = 15 + 10 * torch.randn(10_000, 1)
    a = torch.cat([celsius, 1.8 * celsius + 32], 1).to(quick_device)
    centred = a - a.double().mean(0).float()
    centred[0] = 1e-7 * torch.randn(2)
    assert trilith.lstsq(centred, a).rank == 1


def test_the_ends_of_the_range(any_device):
    ones = torch.ones(20, 2, device=any_device)
    assert trilith.lstsq(1e38 * ones[:, :1], 1e36 * ones[:, 0]).solution.item() == pytest.approx(0.01)
    assert trilith.lstsq(1e38 * ones, 1e36 * ones[:, 0]).solution.tolist() == pytest.approx([0.005] * 2)
    a = torch.randn(5, 40, 3, device=any_device).mul(4).round()
    a[..., 2] = 3 * a[..., 1]
    fit = trilith.lstsq(a * 2.0**-140, a[..., 2:] * 2.0**-100)
    assert (fit.rank == 2).all()
    assert_close(fit.solution.cpu() / 2.0**40, torch.tensor([[0], [0.3], [0.9]]).expand(5, 3, 1))


@pytest.mark.parametrize("rcond", [None, 0.1])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (0, 3), (3, 0)], ids=str)
def test_a_matrix_of_zeros_or_of_nothing_gives_zeros(any_device, shape, rcond):
    fit = trilith.lstsq(torch.zeros(shape, device=any_device), torch.ones(shape[0], 2, device=any_device), rcond)
    assert (fit.solution.tolist(), fit.rank.item()) == ([[0, 0]] * shape[1], 0)


def test_a_tiny_rcond_of_numpy_s_type():
    a = torch.randn(9, 2) * torch.tensor([1, 1e-21])
    assert_close(trilith.lstsq(a, a[:, 1], rcond=np.float32(1e-30)).solution, torch.tensor([0.0, 1]))


@pytest.mark.parametrize("rcond", [-1, 0.003, 0.2])
@pytest.mark.parametrize("shape", [(2, 20, 8), (2, 8, 20)], ids=str)
def test_rcond_means_what_it_does_to_gelsd(any_device, shape, rcond):
    a, b = normal(*shape) * torch.logspace(0, -8, shape[-1]), normal(*shape[:-1], 2)
    ours, theirs = (
        trilith.lstsq(a.to(any_device), b.to(any_device), rcond),
        torch.linalg.lstsq(a, b, rcond, driver="gelsd"),
    )
    assert_close((ours[0], *ours[2:]), (theirs[0], *theirs[2:]), check_device=False, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("rcond", [None, 0.01])
@pytest.mark.parametrize("shape", [(9, 4), (4, 9)], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_gives_nan(any_device, value, shape, rcond):
    a = torch.randn(2, *shape, device=any_device).triu()
    a[0, 0, 0] = value
    fit = trilith.lstsq(a, torch.ones_like(a), rcond)
    assert fit.solution[0].isnan().all()
    assert fit.solution[1].isfinite().all()
    assert fit.rank[0] == 0


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_derivatives_of_two_orders(shape):
    inputs = [x.requires_grad_() for x in (normal(*shape), normal(2, shape[0], 2))]
    assert gradcheck(lambda *x: trilith.lstsq(*x)[:2], inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(lambda *x: trilith.lstsq(*x).solution, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_derivatives_at_a_lower_rank(shape):
    def solution(left, right, b):
        return trilith.lstsq(left @ right, b).solution

    inputs = [x.requires_grad_() for x in (normal(shape[0], 2), normal(2, shape[1]), normal(shape[0], 2))]
    assert gradcheck(solution, inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(solution, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("rcond", [None, 1e-6])
@pytest.mark.parametrize("shape", [(2, 7, 4), (2, 4, 7)], ids=str)
def test_a_compiled_call_at_a_lower_rank(quick_device, shape, rcond):
    a, b = (integers(*shape[:-1], 2) @ integers(2, shape[-1])).to(quick_device), normal(*shape[:-1], 3).to(quick_device)
    outcomes = []
    for function in (trilith.lstsq, torch.compile(trilith.lstsq, fullgraph=True)):
        fit = function(own := a.clone().requires_grad_(), b, rcond)
        outcomes.append((*fit, *torch.autograd.grad(fit.solution.sum(), own)))
    assert_close(*outcomes)


def test_gradients_beside_a_null_space_in_mixed_units(any_device):
    groups, prices = torch.eye(3)[torch.arange(40) % 3], torch.randint(10**4, 10**6, (40, 1))
    a, b = torch.cat([torch.ones(40, 1), groups, prices], 1).to(any_device), torch.randn(40, 1, device=any_device)

    def gradients(a, b):
        fit = trilith.lstsq(a.requires_grad_(), b)
        return torch.stack([torch.autograd.grad(each.sum(), a, retain_graph=True)[0] for each in fit[:2]])

    exact = gradients(a.double(), b.double())
    assert ((gradients(a, b) - exact).norm(dim=-2) < 1e-3 * exact.norm(dim=-2)).all()


@pytest.mark.parametrize("rcond", [None, 1e-5])
@pytest.mark.parametrize(("a_bits", "b_bits"), [(-80, 0), (80, 0), (-80, -80), (80, 80)])
@pytest.mark.parametrize("shape", [(6, 4), (4, 6)], ids=str)
def test_derivatives_are_in_range_where_the_true_ones_are(quick_device, shape, a_bits, b_bits, rcond):
    a, b = (integers(shape[0], 2) @ integers(2, shape[1])).float(), torch.randn(shape[0], 1)
    a, b, of_a, of_x = (each.to(quick_device) for each in (a, b, torch.randn(shape), torch.randn(shape[1], 1)))

    def derivatives(a_unit, b_unit):
        def solution(a):
            return trilith.lstsq(a * a_unit, b * b_unit, rcond).solution * (a_unit / b_unit)

        return torch.func.jvp(solution, (a,), (of_a,))[1], *torch.func.vjp(solution, a)[1](of_x)

    assert_close(derivatives(2.0**a_bits, 2.0**b_bits), derivatives(1, 1))


@pytest.mark.parametrize(("end", "a_size", "b_size"), [(1e-2, 1, 1), (1e-4, 1e-20, 1), (1e-1, 1e-30, 1e-30)])
@pytest.mark.parametrize("shape", [(8, 40), (12, 16), (24, 40), (40, 24)], ids=str)
def test_polynomials_whose_columns_underflow_have_derivatives(quick_device, shape, end, a_size, b_size):
    a, b = polynomials(lambda t: end * t, shape, torch.float32, draws=20)
    a, b = a_size * a.to(quick_device), b_size * b.to(quick_device)

    def fitted(a):
        return a @ trilith.lstsq(a, b).solution

    assert torch.func.vjp(fitted, a)[1](torch.ones_like(b))[0].isfinite().all()
    assert torch.func.jvp(fitted, (a,), (a,))[1].isfinite().all()


def test_the_second_derivative_of_the_residuals():
    inputs = [x.requires_grad_() for x in (normal(6, 3), normal(6, 2))]
    assert gradgradcheck(lambda *x: trilith.lstsq(*x).residuals, inputs, check_fwd_over_rev=True)


def test_derivatives_are_those_of_the_solution_that_is_returned():
    t = torch.rand(50, 12, 1, dtype=torch.float64)
    a, b = ((10 ** (3 * t - 2)) ** torch.arange(16)).requires_grad_(), torch.sin(6 * t).requires_grad_()
    x = trilith.lstsq(a, b).solution
    of_a, of_b = torch.autograd.grad(x, (a, b), x)
    assert_close((of_b * b).sum((1, 2)), x.square().sum((1, 2)), rtol=0.05, atol=0)
    assert of_a.isfinite().all()


def timestamps(shape, ratio):
    """Two factors, whose product has two large columns and their small difference. Also two right-hand sides."""
    left, right = normal(shape[0], 3), normal(3, shape[1])
    right[:, :3] = torch.tensor([[ratio, ratio, 0], [0, 1, 1], [0, 0, 0]])
    right[1, 3:] = 0
    return left, right, normal(shape[0], 2)


def shortest_in_scaled_units(a, b):
    norms = a.norm(dim=-2, keepdim=True)
    return torch.linalg.pinv(a / norms, rtol=1e-10) @ b / norms.mT


@pytest.mark.parametrize("shape", [(7, 5), (4, 6)], ids=str)
def test_derivatives_of_the_solution_that_is_shortest_in_scaled_units(shape):
    left, right, b = timestamps(shape, 2.0**42)
    norms = (left @ right).norm(dim=0)

    def solution(left, units, b):
        return trilith.lstsq(left @ right * units, b).solution * norms[:, None]

    inputs = [x.requires_grad_() for x in (left, torch.ones_like(norms), b)]
    assert_close(solution(*inputs), shortest_in_scaled_units(left @ right / norms, b))
    assert gradcheck(solution, inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(solution, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("shape", [(7, 5), (4, 6)], ids=str)
def test_each_right_hand_side_has_the_derivative_of_its_own_choice(quick_device, shape, jacobian):
    left, right, b = timestamps(shape, 2.0**42)
    a, b = left @ right, torch.stack([b[:, 0], left[:, 0]], -1)  # the large columns fit the second without cancelling
    norms = a.norm(dim=0)

    def slopes(solve, b):
        return jacobian(lambda scaled: solve(scaled * norms.to(b), b) * norms.to(b)[:, None])((a / norms).to(b))

    def ours(b):
        return slopes(lambda *x: trilith.lstsq(*x).solution, b.to(quick_device)).cpu()

    spare, shortest = ours(b).split(1, 1)
    assert_close(spare, slopes(shortest_in_scaled_units, b[:, :1]))
    # Its condition number is that ratio, so rounding leaves it only a few digits.
    assert (shortest - ours(b[:, 1:])).norm() < 0.01 * shortest.norm()
    assert shortest.norm() > 1e6 * slopes(shortest_in_scaled_units, b[:, 1:]).norm()


def test_centred_data_with_more_features_than_rows(quick_device):
    x = torch.randn(30, 200, device=quick_device) + 10
    assert trilith.lstsq(x - x.mean(0), x[:, 0]).rank == 29


@pytest.mark.parametrize("rcond", [0, 1e-15])
def test_a_zero_column_at_a_tiny_rcond(any_device, rcond):
    a, b = torch.randn(30, 6, device=any_device), torch.randn(30, 1, device=any_device)
    a[:, 1] = 0
    assert_close(trilith.lstsq(a, b, rcond)[:3], trilith.lstsq(a, b)[:3])

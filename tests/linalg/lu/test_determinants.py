"""Determinants over the whole range, and their derivatives where the matrix is singular."""

import itertools
import math

import pytest
import torch
from support.emulator import Emulator
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, grad_and_value, hessian, jacrev
from torch.testing import assert_close

import trilith
from trilith._jit import launcher
from trilith.linalg import _cofactors


def by_leibniz(a):
    """A polynomial, so autograd gets all its derivatives right."""
    n = len(a)
    orders = torch.tensor(list(itertools.permutations(range(n))))
    inversions = (orders[:, :, None] > orders[:, None, :]).triu().sum((1, 2))
    return (math.prod(a[row, orders[:, row]] for row in range(n)) * (-1) ** inversions).sum()


@pytest.mark.parametrize("n", [1, 2, 7, 32, 33, 70])
def test_values_are_pytorch_s(any_device, dtype, n):
    a = torch.randn(5, n, n, dtype=dtype) / math.sqrt(n)
    limit = 4 * torch.finfo(dtype).eps * torch.linalg.cond(a).max().item() + 1e-14
    sign, logarithm = trilith.slogdet(a.to(any_device))
    assert sign.tolist() == torch.linalg.slogdet(a.double()).sign.tolist()
    assert_close(logarithm.cpu().double(), torch.linalg.slogdet(a.double()).logabsdet, atol=limit, rtol=0)
    assert_close(trilith.det(a.to(any_device)).cpu().double(), torch.linalg.det(a.double()), rtol=limit, atol=0)


@pytest.mark.parametrize("half", [3, 40])
def test_no_partial_product_overflows_or_underflows(any_device, dtype, half):
    info = torch.finfo(dtype)
    large, least = 1 / info.tiny, info.tiny * info.eps
    diagonals = [
        [large] * half + [1 / large] * half,
        [1 / large] * half + [-large] + [large] * (half - 1),
        [info.max, 1.0] + [1.0] * (2 * half - 2),
        [large, 1 / large] + [1.0] * (2 * half - 3) + [least],
        [large] * (2 * half),
        [large] * (2 * half - 1) + [0.0],
    ]
    a = torch.tensor(diagonals, dtype=dtype, device=any_device).diag_embed()
    assert trilith.det(a).tolist() == [1, -1, info.max, least, math.inf, 0]
    sign, logarithm = trilith.slogdet(a)
    assert sign.tolist() == [1, -1, 1, 1, 1, 0]
    expected = [0, 0, math.log(info.max), math.log(least), 2 * half * math.log(large), -math.inf]
    assert logarithm.tolist() == pytest.approx(expected, rel=2 * info.eps, abs=0)


@pytest.mark.parametrize("n", [2, 4, 40])
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
def test_units_that_are_further_apart_than_a_multiplier_can_be(any_device, dtype, n, axis):
    plain = (torch.rand(n, n, dtype=dtype) + 1) / n + torch.eye(n)
    units = torch.ones(n, dtype=dtype)
    units[0], units[-1] = torch.finfo(dtype).tiny * 2**20, 2**-20 / torch.finfo(dtype).tiny
    units = units.unsqueeze(1 - axis)
    limit = (32 + n * n) * torch.finfo(dtype).eps  # the largest row is the first pivot's, which makes growth of about n
    for ours, theirs in ((trilith.det, torch.det), (lambda a: trilith.slogdet(a).logabsdet, torch.logdet)):
        gradient, value = grad_and_value(ours)((plain * units).to(any_device))
        expected = grad_and_value(theirs)(plain)
        assert_close(value.cpu(), expected[1], rtol=limit, atol=limit)
        if (ours, dtype, axis) == (trilith.det, torch.float64, 1):  # a pivot is under 1e-308 of its row
            assert not gradient.isfinite().all()
        else:
            assert_close(gradient.cpu() * units, expected[0], rtol=limit, atol=limit)


@pytest.mark.parametrize("axis", [-1, -2], ids=["rows", "columns"])
def test_the_units_of_sparse_matrices_do_not_matter(any_device, axis):
    """Unscaled, what rounding leaves of a zero in a large row becomes a pivot."""
    n, count = 32, 24 if isinstance(launcher.current, Emulator) else 400
    plain = torch.randn(count, n, n) * (torch.rand(count, n, n) < 0.07) / 3 + torch.eye(n)[torch.randperm(n)]
    plain = plain[torch.linalg.cond(plain.double()) < 100]
    units = 2.0 ** torch.randint(-40, 41, plain.shape[:-1]).unsqueeze(axis)
    exact = torch.linalg.slogdet(plain.double())
    sign, logarithm = trilith.slogdet((plain * units).to(any_device))
    assert sign.tolist() == exact.sign.tolist()
    assert_close(logarithm.cpu().double(), exact.logabsdet + units.double().log().sum((1, 2)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("side", [1, 4])
def test_block_triangular_matrices_of_either_kind_however_ill_conditioned(any_device, side):
    """As the Jacobians of autoregressive flows are. Pivoting in a lower one would leave no digit."""
    n, blocks = 40, torch.arange(40) // side
    on_diagonal = torch.block_diag(*torch.randn(n // side, side, side) / 4 + 2 * torch.eye(side))
    units = 2.0 ** torch.randint(-20, 21, (n, 1))
    lower = (30 * torch.randn(n, n) * (blocks[:, None] > blocks) + on_diagonal) * torch.stack([units**0, units])
    a = torch.cat([lower, lower.mT]).to(any_device)
    exact = (
        torch.linalg.slogdet(on_diagonal.double()).logabsdet + torch.tensor([0, 1, 0, 1]) * units.double().log().sum()
    )
    assert_close(trilith.slogdet(a).logabsdet.cpu().double(), exact, atol=1e-4, rtol=0)


def test_a_triangular_band_whose_rows_or_columns_are_shuffled(any_device):
    band = torch.randn(32, 32).triu(1).tril(4) * 8 + torch.eye(32)
    a = torch.stack([band.roll(shift, 0) for shift in (2, 4, 16, 28)])
    assert trilith.det(torch.cat([a, a.mT]).to(any_device)).tolist() == [1] * 8


def test_scales_take_no_entry_of_a_gradient_out_of_range(any_device):
    singular = torch.tensor([[1.0, 0, 1], [2, 0, 3], [5, 0, 4]], dtype=torch.float64)
    for size in (1e-170, 1e-300):
        gradient = grad(trilith.det)((singular * singular.new_tensor([size, 1, 1])).to(any_device))
        assert (gradient[:, 1] / size).tolist() == pytest.approx([7, -1, -1])
    for size in (1e12, 1e18):
        gradient = grad(lambda a: trilith.slogdet(a)[1])(torch.tensor([[size, 1 / size], [0, 1 / size]]).to(any_device))
        assert gradient.flatten().tolist() == pytest.approx([1 / size, 0, -1 / size, size], rel=1e-6, abs=0)


def test_each_triangular_matrix_of_a_batch_gets_its_own_derivatives(any_device):
    lower = 4 * torch.rand(40, 40).tril(-1).neg() + torch.eye(40)  # no term of its inverse cancels another
    inverse = torch.linalg.solve_triangular(lower.double(), torch.eye(40).double(), upper=False)
    a, exact = torch.stack([lower, lower.mT]).to(any_device), torch.stack([inverse.mT, inverse])
    for function in (trilith.det, lambda a: trilith.slogdet(a).logabsdet):
        gradient = grad(lambda a, function=function: function(a).sum())(a)
        assert_close(gradient.cpu().double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("n", [2, 40])
def test_pivots_that_would_overflow_or_underflow(any_device, dtype, n):
    info = torch.finfo(dtype)
    large, small, least = 0.9 * info.max, info.tiny**0.75, info.tiny * info.eps
    logarithms = {
        (large, large, -large, large): math.log(2) + 2 * math.log(large),
        (large, 1, -large, 1): math.log(2) + math.log(large),
        (1, small, -small, 0): 2 * math.log(small),
        (3 * least, 2 * least, 4 * least, 3 * least): 2 * math.log(least),
        (2, 3 * least, 1, 2 * least): math.log(least),
        (large, 1.3 * info.tiny, large, 1.7 * info.tiny): math.log(0.4 * info.tiny * large),  # too wide to scale down
    }
    a = torch.eye(n, dtype=dtype).repeat(len(logarithms), 1, 1)
    a[:, :2, :2] = torch.tensor(list(logarithms), dtype=dtype).view(-1, 2, 2)
    sign, logarithm = trilith.slogdet(a.to(any_device))
    assert sign.tolist() == [1] * len(a)
    assert logarithm.tolist() == pytest.approx(list(logarithms.values()), rel=32 * info.eps, abs=0)


def test_scaled_rows_leave_float64_s_gradients_in_range(quick_device):
    rows = [[1e-140] * 3, [1, 1e-200, 1e-200], [1e307, 1, 1], [1e305, 1e-200, 1e-200], [0, 1e-100, 1e-100]]
    plain = torch.rand(3, 3, dtype=torch.float64) + 1 + 4 * torch.eye(3)
    for units in torch.tensor(rows, dtype=torch.float64):
        others = torch.stack([units[1] * units[2], units[0] * units[2], units[0] * units[1]])
        ours = grad(trilith.det)((plain / 4 * units[:, None]).to(quick_device))
        assert_close(ours.cpu(), grad(by_leibniz)(plain / 4) * others[:, None], rtol=1e-12, atol=0)


@pytest.mark.parametrize("shape", [(2, 0, 0), (0, 3, 3)], ids=str)
def test_empty_gradients(shape):
    assert grad(lambda a: (trilith.det(a) + trilith.slogdet(a)[1]).sum())(torch.empty(shape)).shape == shape


def test_more_mantissas_than_one_product_holds():
    assert trilith.det(torch.eye(1100).flip(0)).item() == 1


def test_nan_reaches_every_result(any_device):
    a = torch.full((2, 2), math.nan, device=any_device)
    assert torch.stack([trilith.det(a), *trilith.slogdet(a)]).isnan().all()


@pytest.mark.parametrize("n", [0, 4])
def test_a_batch_that_is_partly_expanded(any_device, n):
    a = torch.randn(2, 1, 3, n, n, dtype=torch.float64, device=any_device).expand(-1, 2, -1, -1, -1)
    assert_close(trilith.det(a), torch.linalg.det(a))


SINGULAR = {
    "zero": torch.zeros(3, 3),
    "zero of order one": torch.zeros(1, 1),
    "zero of order two": torch.zeros(2, 2),
    "to rounding": torch.arange(1.0, 10).view(3, 3),
    "rank two of four": torch.arange(1.0, 17).view(4, 4),
    "rank one": torch.ones(4, 4),
    "Jordan block": torch.diag(torch.tensor([2.0, 3, -5]), 1),
    "first column zero": torch.tensor([[0.0, 1, 2], [0, 3, 7], [0, -1, 4]]),
    "two zero pivots, but rank three": torch.tensor([[0.0, 1, 2, 3], [0, 2, 1, 5], [0, 0, 0, 7], [0, 0, 0, 0]]),
    "repeated column": torch.tensor([[0.3, 0.3, 1, 2], [0.7, 0.7, 3, 1], [0.1, 0.1, -2, 5], [0.9, 0.9, 1, 1]]),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_three_derivatives_at_a_singular_matrix(quick_device, dtype, name):
    a = SINGULAR[name].to(dtype)
    for order, derivative in enumerate((grad, hessian, lambda f: jacrev(jacrev(grad(f)))), 1):
        scale = max(1, a.abs().max().item()) ** (len(a) - order)
        ours, exact = derivative(trilith.det)(a.to(quick_device)), derivative(by_leibniz)(a.double())
        assert_close(ours.cpu().double(), exact, rtol=0, atol=32 * torch.finfo(dtype).eps * scale)


def test_gradients_of_sparse_integer_matrices_most_of_which_are_singular(any_device):
    a = (torch.randint(-2, 3, (60, 5, 5)) * (torch.rand(60, 5, 5) < 0.5)).double()
    assert_close(torch.vmap(grad(trilith.det))(a.to(any_device)).cpu(), torch.vmap(grad(by_leibniz))(a))


@pytest.mark.parametrize("units", ["tiny", "huge", "rows", "columns"])
def test_a_gradient_is_right_where_the_determinant_or_the_inverse_is_out_of_range(quick_device, units):
    mixed = torch.tensor([1e15, 1e-15, 1e-7, 1e12])
    scales = {"tiny": 1e-12, "huge": 1e11, "rows": mixed[:, None], "columns": mixed**1.5}[units]
    a = (torch.rand(4, 4) + 1 + 4 * torch.eye(4)) * scales
    exact = grad(by_leibniz)(a.double())
    assert_close(grad(trilith.det)(a.to(quick_device)).cpu(), exact.float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("n", "diagonal"), [(22, 1e-16), (160, 0.01), (400, 0.1)])
def test_a_gradient_is_right_where_the_inverse_overflows_float64(quick_device, n, diagonal):
    a = torch.ones(n - 1).diag(1) + diagonal * torch.eye(n, dtype=torch.float64)
    gaps = torch.arange(n)[:, None] - torch.arange(n)
    exact = ((-1.0) ** gaps * diagonal ** (n - 1 - gaps.double())).tril()
    assert_close(grad(trilith.det)(a.to(quick_device)).cpu(), exact, rtol=1e-12, atol=1e-300)


def test_equal_columns_whose_pivots_shrink_until_they_underflow(quick_device, dtype):
    a = torch.rand(40, 1, dtype=dtype, device=quick_device).expand(40, 40)
    assert grad(trilith.det)(a).abs().max() < 1e-30


@pytest.mark.parametrize("name", ["det", "slogdet"])
def test_derivatives_of_two_orders(monkeypatch, name):
    monkeypatch.setattr(_cofactors, "_ENTRIES_AT_ONCE", 40)
    a = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(getattr(trilith, name), a, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(getattr(trilith, name), a, check_fwd_over_rev=True, check_batched_grad=True)


def test_the_compiler_s_gradients(quick_device):
    a = torch.randn(3, 4, 4, dtype=torch.float64, device=quick_device, requires_grad=True)

    def program(library):
        return (library.det(a) + math.prod(library.slogdet(a))).sum()

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    assert_close(torch.autograd.grad(compiled(trilith), a), torch.autograd.grad(program(torch.linalg), a))

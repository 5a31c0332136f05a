"""Least squares: its error beside LAPACK's, and its verdict on the rank."""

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


@pytest.mark.parametrize("name", DEPENDENT)
@pytest.mark.parametrize("rows", [8, 600, pytest.param(1_000_000, marks=pytest.mark.gpu)])
def test_dependent_columns_are_refused(any_device, dtype, name, rows):
    if rows > 1000 and any_device.type == "cpu":
        pytest.skip("too large for the emulator")
    a = torch.randn(2, rows, 6, dtype=dtype)
    DEPENDENT[name](a[1])
    for each in (a, a.mT):
        with pytest.raises(torch.linalg.LinAlgError, match=r"\(Batch element 1\): A is not of full rank"):
            trilith.lstsq(each.to(any_device), each[..., :1].to(any_device))


@pytest.mark.parametrize("shape", [(500, 20), (1000, 35), (10_000, 6)], ids=str)
def test_constant_columns_are_refused_however_their_sums_round(any_device, dtype, shape):
    twice, one_hot = torch.randn(2, *shape, dtype=dtype)
    twice[:, 0] = twice[:, -1] = 1
    one_hot_and_intercept(one_hot)
    for a in (twice, one_hot.roll(-2, 1)):
        with pytest.raises(trilith.SingularMatrixError):
            trilith.lstsq(a.to(any_device), torch.randn(len(a), dtype=dtype, device=any_device))


def test_the_ends_of_the_range(any_device):
    ones = torch.ones(20, 1, device=any_device)
    assert trilith.lstsq(1e38 * ones, 1e36 * ones).solution.item() == pytest.approx(0.01)
    a = torch.randn(5, 40, 3, device=any_device).mul(4).round()
    a[..., 2] = 3 * a[..., 1]
    for each in a * 2.0**-140:
        with pytest.raises(trilith.SingularMatrixError):
            trilith.lstsq(each, each[:, :1])


def test_a_tiny_rcond_of_numpy_s_type():
    a = torch.randn(9, 2) * torch.tensor([1, 1e-21])
    assert_close(trilith.lstsq(a, a[:, 1], rcond=np.float32(1e-30)).solution, torch.tensor([0.0, 1]))


def test_rcond_judges_the_matrix_in_its_own_units():
    a = torch.linalg.qr(normal(300, 200)).Q * torch.linspace(1, 0.1, 200)
    assert_close(trilith.lstsq(a, a[:, 0], rcond=0.05).solution, torch.eye(200, dtype=a.dtype)[0])
    with pytest.raises(trilith.SingularMatrixError):
        trilith.lstsq(a, a[:, 0], rcond=0.2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_gives_nan(any_device, value):
    a = torch.randn(2, 9, 4, device=any_device).triu()
    a[0, 0, 0] = value
    assert trilith.lstsq(a, torch.ones_like(a)).solution.isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_derivatives_of_two_orders(shape):
    inputs = [x.requires_grad_() for x in (normal(*shape), normal(2, shape[0], 2))]
    assert gradcheck(lambda *x: trilith.lstsq(*x)[:2], inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(lambda *x: trilith.lstsq(*x).solution, inputs, check_fwd_over_rev=True)

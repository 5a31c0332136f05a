"""What is made of LU's factors, and its derivatives."""

import itertools

import pytest
import torch
from support import bounds
from support.matrices import normal
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import trilith
from trilith._jit import launcher


@pytest.mark.parametrize("n", [5, 300])
def test_factors_go_to_and_from_pytorch(any_device, n):
    a, b = normal(2, n, n, device=any_device), normal(3, 1, n, 2, device=any_device)
    theirs = torch.linalg.lu_factor(a)
    for left, adjoint in itertools.product((True, False), repeat=2):
        options, sides = {"left": left, "adjoint": adjoint}, b if left else b.mT
        expected = torch.linalg.lu_solve(*theirs, sides, **options)
        assert_close(trilith.lu_solve(*theirs, sides, **options), expected, check_stride=True)
    if n < 100:
        assert_close(torch.linalg.lu_solve(*trilith.lu_factor(a), b), torch.linalg.solve(a, b))


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize("n", [3, 40])
def test_a_pivot_that_overflows_gives_nan_but_an_infinite_variance_gives_zeros(any_device, dtype, n, wants_gradient):
    a = torch.eye(n, dtype=dtype, device=any_device).repeat(3, 1, 1)
    a[0, -2:, -2:] = 0.9 * torch.finfo(dtype).max * a.new_tensor([[1, 1], [-1, 1]])
    a[1, 1, 1] = torch.inf
    a.requires_grad_(wants_gradient)
    ones = torch.ones(n, 1, dtype=dtype, device=any_device)
    solutions = trilith.solve(a, ones), trilith.solve(a, ones.mT, left=False).mT, trilith.inv(a).sum(-1, keepdim=True)
    for x in (*solutions, trilith.lu_solve(*trilith.lu_factor(a), ones)):
        assert x[0, -2:].isnan().all()
        assert x[1:, :, 0].tolist() == [[1, 0] + [1] * (n - 2), [1] * n]


@pytest.mark.parametrize("n", [3, 40])
def test_the_steps_after_an_overflow_give_no_finite_entry(any_device, n):
    a = torch.eye(n, device=any_device)
    a[:3, :3] = 3e38 * a.new_tensor([[1, 1, 0], [-1, 1, 1], [0, 1, 1]])
    b = a.new_full((n, 1), 1e37)
    for x in (trilith.solve(a, b), trilith.lu_solve(*trilith.lu_factor(a), b), trilith.inv(a)):
        assert x.isnan().all()


def test_a_pivot_that_names_no_row_gives_nan(any_device):
    factors, pivots = trilith.lu_factor(normal(4, 6, 6, device=any_device))
    pivots[0, 2], pivots[1, 5], pivots[2, 0] = 0, 7, -(2**31)
    for adjoint in (False, True):
        x = trilith.lu_solve(factors, pivots, normal(6, 1, device=any_device), adjoint=adjoint)
        assert x.isnan().any(1).flatten().tolist() == [True, True, True, False]


@pytest.mark.parametrize("b_shape", [(4,), (4, 4), (4, 3), (1, 4, 4), (2, 1, 4, 1)], ids=str)
def test_vectors_are_told_from_matrices_as_in_pytorch(any_device, b_shape):
    a, b = normal(4, 4, 4, device=any_device), normal(*b_shape, device=any_device)
    assert_close(trilith.solve(a, b), torch.linalg.solve(a, b))


@pytest.mark.parametrize(("n", "columns"), [(1, 3), (2, 1), (3, 9), (7, 8), (9, 13), (20, 1), (32, 33)])
def test_a_small_solve_or_inverse_is_one_launch(device, n, columns):
    a, b = normal(37, n, n, device=device), normal(37, n, columns, device=device)
    for each in (a, a.mT, a[0], a[:1].expand(37, n, n)):
        assert_close(tuple(trilith.solve_ex(each, b)), tuple(torch.linalg.solve_ex(each, b)))
        assert_close(trilith.solve(each, b.mT, left=False), torch.linalg.solve(each, b.mT, left=False))
        assert_close(trilith.inv(each), torch.linalg.inv(each))
    if device.type == "cpu":
        assert [launch.kernel.entry for launch in launcher.current.launches] == ["gesv_in_warp"] * 12


@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize("batches", [((2, 1), (1, 3)), ((2, 1, 2), (3, 2)), ((2,), (3, 2))], ids=str)
def test_batches_that_broadcast_unevenly(device, n, batches):
    a, b = normal(*batches[0], n, n, device=device), normal(*batches[1], n, 2, device=device)
    a[-1, ..., 1] = 0
    x, info = trilith.solve_ex(a, b)
    expected, theirs = torch.linalg.solve_ex(a.cpu(), b.cpu())
    assert_close(info.cpu(), theirs)
    is_solved = (theirs == 0).expand(x.shape[:-2])
    assert_close(x.cpu()[is_solved], expected[is_solved])


def test_equations_in_mixed_units_meet_the_contract(any_device):
    n = 60
    a = (torch.logspace(-12, 12, n)[torch.randperm(n), None] * torch.randn(n, n)).to(any_device)
    b, identity = a @ torch.randn(n, 3, device=any_device), torch.eye(n, device=any_device)
    p, lower, upper = (x.double() for x in trilith.lu(a))
    for x, sides in ((trilith.solve(a, b), b), (trilith.inv(a), identity)):
        terms = p @ lower.abs() @ upper.abs() @ x.double().abs()
        assert ((a.double() @ x.double() - sides).abs() <= 3 * bounds.c_for(n, True) * bounds.EPS * terms).all()


@pytest.mark.parametrize("shape", [(2, 3, 3), (4, 2), (2, 4)], ids=str)
def test_the_factors_derivatives_of_two_orders(shape):
    a = normal(*shape).requires_grad_()
    for function in (lambda a: trilith.lu_factor(a).LU, lambda a: trilith.lu(a)[1:]):
        assert gradcheck(function, a, check_forward_ad=True, check_batched_grad=False)
        assert gradgradcheck(function, a, check_fwd_over_rev=True)


@pytest.mark.parametrize("left", [True, False])
def test_a_solve_s_derivatives_of_two_orders(left):
    inputs = [x.requires_grad_() for x in (normal(3, 3), normal(2, 3, 3))]
    assert gradcheck(lambda a, b: trilith.solve(a, b, left=left), inputs, check_forward_ad=True)
    assert gradgradcheck(lambda a, b: trilith.solve(a, b, left=left), inputs, check_fwd_over_rev=True)


def test_vmap_and_the_compiler(quick_device):
    a, b = normal(3, 4, 4, device=quick_device), normal(4, 2, device=quick_device)

    def program(library, a):
        factors, pivots, _ = library.lu_factor_ex(a)
        return library.solve(a, b) + library.inv(a) @ b + library.lu_solve(factors, pivots, b) + library.lu(a).U @ b

    assert_close(torch.vmap(lambda a: program(trilith, a))(a), program(torch.linalg, a))
    compiled = torch.compile(lambda a: program(trilith, a), fullgraph=True, backend="aot_eager")
    gradients = (torch.autograd.grad(x.sum(), a)[0] for x in (compiled(a.requires_grad_()), program(torch.linalg, a)))
    assert_close(*gradients)

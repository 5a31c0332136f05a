"""Reverse mode, forward mode and second order."""

import pytest
import torch
from support.solves import CASES, result_and_gradients
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import trilith


def test_derivatives_match_finite_differences(quick_device, case):
    """The matrices are dense, so that the derivatives by the unread triangle are checked too."""
    a, b = case.inputs(2, 1, n=3, k=1, b_batch=(2,), device=quick_device)
    inputs = (a + 0.1 * torch.rand_like(a)).requires_grad_(), b.requires_grad_()
    ours = case.on_any_change(case.ours)
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(ours, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("k", [1, 6])
def test_gradients_are_pytorch_s_with_nan_in_the_unread_triangle(any_device, case, k):
    a, b = case.inputs(2, 1, n=6, k=k, b_batch=(2,), device=any_device)
    expected = result_and_gradients(case.theirs, a, b)
    assert_close(result_and_gradients(case.ours, case.with_nan_where_unread(a), b), expected)


def test_forward_mode_is_the_adjoint_of_reverse_mode(any_device, function):
    primals = function.inputs(n=4, device=any_device)
    tangents = tuple(map(torch.randn_like, primals))
    if function.takes == "spd":
        tangents = tangents[0] + tangents[0].mT, tangents[1]
    with forward_ad.dual_level():
        a, b = map(forward_ad.make_dual, (function.with_nan_where_unread(primals[0]), primals[1]), tangents)
        tangent = forward_ad.unpack_dual(function.ours(a, b)).tangent
    weights = torch.randn_like(tangent)
    _, *gradients = result_and_gradients(function.theirs, *primals, weights)
    assert_close((tangent * weights).sum(), sum((x * y).sum() for x, y in zip(gradients, tangents, strict=True)))


def test_the_gradient_of_logdet_spd_is_the_inverse(any_device):
    a, _ = CASES["logdet_spd"].inputs(n=9, device=any_device)
    gradient = torch.func.grad(trilith.logdet_spd)(a)
    assert torch.equal(gradient, gradient.mT)
    assert_close(gradient, a.inverse())


def test_forward_over_forward_is_refused_not_zero(function):
    with pytest.raises(NotImplementedError, match="forward-over-forward"):
        torch.func.jacfwd(torch.func.jacfwd(function.ours))(*function.inputs(n=2))


def test_a_saved_matrix_may_not_change_before_the_backward_pass():
    a, b = CASES["solve_triangular"].inputs(n=3)
    x = trilith.solve_triangular(a, b.requires_grad_(), upper=False)
    a.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


class Calls(TorchDispatchMode):
    """The operators that run outside Trilith's own, and the most elements that any returned."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.names.append(operator.name())
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("name", ["cholesky", *CASES])
def test_no_derivative_calls_pytorch_s_products_or_solvers(name):
    case = CASES.get(name) or CASES["logdet_spd"]._replace(ours=lambda a, b: trilith.cholesky(a))
    a, b = case.inputs(n=3)
    with Calls() as calls:
        result_and_gradients(case.ours, a, b)
        torch.func.hessian(lambda a, b: case.ours(a, b).square().sum(), (0, 1))(a, b)
    theirs = [name for name in calls.names if name.startswith("aten::")]
    assert len(calls.names) > len(theirs) > 0
    assert not [name for name in theirs if any(word in name for word in ("mm", "mv", "dot", "linalg", "cholesky"))]


def test_the_log_density_s_gradient_needs_one_factor_and_one_inverse():
    a, b = CASES["gaussian_log_prob"].inputs(n=4, k=9)
    with Calls() as calls:
        result_and_gradients(CASES["gaussian_log_prob"].ours, a, b)
    ours = [name.removeprefix("trilith::") for name in calls.names if name.startswith("trilith::")]
    assert ours[:3] == ["cholesky", "gaussian_log_prob", "raise_if_not_positive_definite"]
    assert ours[3:] == ["solve_spd", "invert_spd", "matmul"]


def test_an_expanded_matrix_is_factored_once(monkeypatch):
    factored, cholesky_ex = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, upper: factored.append(a.shape) or cholesky_ex(a))
    trilith.solve_spd(torch.eye(3).expand(5, 3, 3), torch.ones(5, 3, 1))
    assert factored == [(1, 3, 3)]


@pytest.mark.parametrize("mapped", [False, True], ids=["broadcast", "vmap"])
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].uses_b])
def test_a_shared_matrix_is_never_stored_for_each_member(name, mapped):
    function = CASES[name]
    a, b = function.inputs(n=8, k=1, b_batch=(50,))
    with Calls() as calls:
        result_and_gradients(torch.vmap(function.ours, (None, 0)) if mapped else function.ours, a, b)
    assert calls.largest < 50 * 8 * 8


@pytest.mark.usefixtures("always_packs")
def test_cholesky_s_gradient_skips_only_tiles_that_are_zero_or_unused(device):
    a, b = CASES["logdet_spd"].inputs(n=140, device=device, dtype=torch.float32)
    expected = result_and_gradients(lambda a, b: torch.linalg.cholesky(a), a, b)
    assert_close(result_and_gradients(lambda a, b: trilith.cholesky(a), a, b), expected)

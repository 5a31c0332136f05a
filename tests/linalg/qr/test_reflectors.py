"""Products with reflectors, and the derivatives of those and of `qr`."""

import itertools

import pytest
import torch
from support.matrices import normal
from support.plans import forget_plans
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import trilith
from trilith._ops.geqrf import larfb


@pytest.fixture
def narrow_blocks(monkeypatch):
    monkeypatch.setattr(larfb, "_LEAST_BLOCK", 4)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("count", [0, 3, 9])
def test_any_reflectors_give_pytorch_s_products(any_device, narrow_blocks, count):
    """What lies on and above the diagonal is not read, and tau need not make them orthogonal."""
    packed, tau = normal(2, 13, 11, device=any_device) / 3, normal(2, count, device=any_device)
    tau[:, 1:2] = 0
    given = packed.tril(-1) + torch.full_like(packed, torch.nan).triu()
    assert_close(
        trilith.householder_product(given, tau), torch.linalg.householder_product(packed, tau), check_stride=True
    )
    q = torch.linalg.householder_product(torch.nn.functional.pad(packed, (0, 2)), tau)
    for left, transpose in itertools.product((True, False), repeat=2):
        c, factor = normal(2, 13, 5, device=any_device), q.mT if transpose else q
        expected = factor @ c if left else c.mT @ factor
        assert_close(trilith.ormqr(given, tau, c if left else c.mT, left, transpose), expected)


@pytest.mark.parametrize("batch", [(1, 1), (2, 1), (1, 3)], ids=str)
def test_reflectors_that_part_of_a_batch_shares(device, batch):
    packed, tau = (x.expand(2, 3, *x.shape[2:]) for x in torch.geqrf(normal(*batch, 7, 5, device=device)))
    c = normal(2, 3, 7, 2, device=device)
    assert_close(trilith.ormqr(packed, tau, c), torch.ormqr(packed, tau, c))


@pytest.mark.parametrize("shape", [(2, 3, 3), (5, 2), (2, 4), (4, 1)], ids=str)
def test_qr_s_derivatives_of_two_orders(shape):
    a = normal(*shape).requires_grad_()
    for function in (trilith.qr, lambda a: trilith.qr(a).Q, lambda a: trilith.qr(a).R):
        assert gradcheck(function, a, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, a, check_fwd_over_rev=True)


@pytest.mark.parametrize("left", [True, False])
def test_the_products_derivatives_of_two_orders(left):
    inputs = [x.requires_grad_() for x in (normal(4, 3), normal(2), normal(4, 4))]

    def both(packed, tau, c):
        return trilith.householder_product(packed, tau), trilith.ormqr(packed, tau, c, left)

    assert_close(both(*inputs), both(*(x.detach() for x in inputs)), check_stride=True)
    assert gradcheck(both, inputs, check_forward_ad=True, check_batched_grad=False)
    assert gradgradcheck(both, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("mode", ["complete", "r"])
def test_modes_without_a_derivative_raise(mode):
    with pytest.raises(trilith.ArgumentError, match=f"no derivative in mode '{mode}'"):
        trilith.qr(normal(5, 3).requires_grad_(), mode).R.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: trilith.qr(a, "economic"), "mode is 'economic'"),
        (lambda a: trilith.householder_product(a.mT, a[0]), "as many rows as columns"),
        (lambda a: trilith.householder_product(a, a[:, 0]), r"tau has shape \(5,\)"),
        (lambda a: trilith.ormqr(a, a[0], a, left=False), r"input needs \(k, 5\)"),
    ],
)
def test_what_is_refused(call, message):
    with pytest.raises(trilith.ArgumentError, match=message):
        call(normal(5, 3))

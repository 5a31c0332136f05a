"""Updates and downdates of a factor."""

from functools import partial

import pytest
import torch
from support import bounds
from support.compiling import ARCHITECTURES, Recorder, assert_compile_for
from support.matrices import HARD, damped_gram, normal
from support.processes import assert_sanitizer_finds_nothing
from torch import func
from torch.testing import assert_close

import trilith
from trilith._jit import launcher


def factors(*batch, n):
    return torch.linalg.cholesky(damped_gram(*batch, n=n))


def assert_contract(old, v, downdate=False):
    new = trilith.cholesky_update(old, v, downdate=downdate)
    assert not new.triu(1).any()
    assert (new.diagonal(dim1=-2, dim2=-1) > 0).all()
    assert bounds.cholesky_update(new, old, v, -1 if downdate else 1) <= bounds.c_for(old.shape[-1], is_random=True)
    return new


@pytest.mark.parametrize(("n", "rank"), [(1, 1), (7, 2), (32, 3), (33, 8), (100, 1), (70, 19), (40, 0)])
def test_an_update_and_its_downdate(any_device, dtype, n, rank):
    old, v = factors(3, n=n).to(any_device, dtype), normal(3, n, rank).to(any_device, dtype)
    assert_contract(assert_contract(old, v), v, downdate=True)


@pytest.mark.parametrize("name", HARD)
def test_hard_matrices(any_device, name):
    old = torch.linalg.cholesky(HARD[name](70))
    v = old @ torch.linalg.qr(normal(70, 3)).Q
    old, v = old.to(any_device, torch.float32), v.to(any_device, torch.float32)
    assert_contract(old, 1e3 * v)
    assert_contract(old, 0.99 * v, downdate=True)


@pytest.mark.parametrize("scale", [1e-36, 1e-25, 1e25, 1e36])
def test_factors_whose_squares_are_out_of_range(any_device, scale):
    old, v = ((scale * x).to(any_device, torch.float32) for x in (factors(n=45), normal(45, 2)))
    assert_contract(assert_contract(old, v), v, downdate=True)


def test_an_upper_factor_from_qr_with_signs_of_its_own(any_device):
    x = normal(90, 40, device=any_device)
    r = torch.linalg.qr(x[:80]).R
    assert (r.diagonal() < 0).any()
    assert_close(trilith.cholesky_update(r, x[80:].mT, upper=True), torch.linalg.cholesky(x.mT @ x, upper=True))


def test_a_factor_can_be_built_up_from_zero(any_device):
    v = normal(36, 50, device=any_device)
    zero = v.new_zeros(36, 36)
    assert_close(trilith.cholesky_update(zero, v), torch.linalg.cholesky(v @ v.mT))
    assert trilith.cholesky_update_ex(zero, torch.eye(36, 34).to(v)).info == 35


def test_no_change_moves_no_bit(device, dtype):
    old = factors(n=50).to(device, dtype)
    assert torch.equal(trilith.cholesky_update(old, old.new_zeros(50, 2)), old)


@pytest.mark.parametrize("rank", [1, 11])
def test_the_first_minor_that_fails_is_reported_alone(any_device, rank):
    old, v = torch.eye(70).repeat(7, 1, 1), torch.zeros(7, 70, rank)
    v[1, 5, -1], v[1, 50, 0], v[2, 69, 0], v[3, 33, 0] = 2, 2, 1, torch.nan
    old[4, 40, 3], old[5, 20, 20], old[6, 31, 31] = torch.inf, torch.inf, 0
    new, info = trilith.cholesky_update_ex(old.to(any_device), v.to(any_device), downdate=True)
    assert info.tolist() == [0, 6, 70, 34, 41, 21, 32]
    assert torch.equal(new[0].cpu(), old[0])
    with pytest.raises(trilith.NotPositiveDefiniteError, match=r"element 1\): the changed matrix .* order 6 "):
        trilith.cholesky_update(old.to(any_device), v.to(any_device), downdate=True)


def test_a_factor_that_is_not_finite_is_reported_without_any_columns(any_device):
    old = torch.eye(4, device=any_device).repeat(3, 1, 1)
    old[1, 2, 0], old[2, 3, 1] = torch.nan, torch.inf
    assert trilith.cholesky_update_ex(old, old.new_empty(4, 0)).info.tolist() == [0, 3, 4]


@pytest.mark.parametrize("upper", [False, True])
def test_in_place_and_with_a_batch_that_broadcasts(any_device, upper):
    old, v = factors(2, 1, n=37).to(any_device), normal(3, 37, 2, device=any_device)
    expected = torch.linalg.cholesky(old @ old.mT + v @ v.mT, upper=upper)
    old = old.mT if upper else old
    assert_close(trilith.cholesky_update(old, v, upper=upper), expected)
    own = old.repeat(1, 3, 1, 1)
    assert trilith.cholesky_update(own, v.expand(2, -1, -1, -1).contiguous(), upper=upper, out=own) is own
    assert_close(own, expected)


@pytest.mark.parametrize("downdate", [False, True])
@pytest.mark.parametrize("upper", [False, True])
def test_derivatives(downdate, upper):
    old, v = factors(2, n=4) + torch.eye(4), normal(4, 2) / 5
    inputs = (old.mT if upper else old).requires_grad_(), v.requires_grad_()

    def updated(old, v):
        return trilith.cholesky_update(old, v, downdate=downdate, upper=upper)

    assert torch.autograd.gradcheck(updated, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(updated, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("downdate", [False, True])
def test_derivatives_where_the_factor_s_squares_are_out_of_range(quick_device, downdate):
    """A row's units go to its tangents, and their reciprocals to its gradients."""

    def derivatives(function, units):
        old, v, of_old, of_v = ((x * units).to(quick_device, units.dtype) for x in given)
        gradients = func.vjp(function, old, v)[1]((weights / units).to(old))
        tangent = func.jvp(function, (old, v), (of_old, of_v))[1]
        return [x.cpu().double() * units for x in gradients], tangent.cpu().double() / units

    def by_factoring(old, v):
        return torch.linalg.cholesky(old.tril() @ old.tril().mT + (-v if downdate else v) @ v.mT)

    given, weights = (factors(n=4) + torch.eye(4), normal(4, 2) / 5, normal(4, 4), normal(4, 2)), normal(4, 4)
    units = torch.tensor([[1e-30] * 4, [1e30] * 4, [1e25, 1e-25, 1, 1e-30]])[..., None]
    ours = derivatives(partial(trilith.cholesky_update, downdate=downdate), units)
    assert_close(ours, derivatives(by_factoring, torch.ones_like(units).double()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_compiles(monkeypatch, architecture):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    trilith.cholesky_update_ex(torch.empty(50, 50), torch.empty(50, 8))
    trilith.cholesky_update_ex(torch.empty(50, 50).double(), torch.empty(50, 1).double(), downdate=True)
    assert_compile_for(architecture, recorder.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(100_000, 5, 2), (3000, 333, 5), (1, 9001, 9)], ids=str)
def test_large_matrices_and_batches(dtype, shape):
    batch, n, rank = shape
    x, v = (torch.randn(batch, n, columns, dtype=dtype, device="cuda") for columns in (n, rank))
    old = trilith.cholesky(x @ x.mT / n + torch.eye(n, device="cuda"))
    new = assert_contract(old, v)
    assert torch.equal(trilith.cholesky_update(old, v), new)
    assert_contract(new, v / 2, downdate=True)


@pytest.mark.gpu
def test_racecheck_finds_nothing():
    program = "import torch, trilith; x = torch.randn(3, 101, 101).cuda(); trilith.cholesky_update(x, x[..., :5])"
    assert_sanitizer_finds_nothing("racecheck", "-c", program)

"""An operator may have other Python kernels than ours, as PyTorch's own `bmm` has on CUDA from 2.14."""

import contextlib

import pytest
import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import trilith
from trilith._dropin import overrides, switch

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")

CALLS = {
    "linalg_cholesky_ex": lambda a: torch.linalg.cholesky_ex(a).L,
    "linalg_solve_triangular": lambda a: torch.linalg.solve_triangular(a, a, upper=False),
    "cholesky_solve": lambda a: torch.cholesky_solve(a, a),
    "cholesky_inverse.out": torch.cholesky_inverse,
    "linalg_lu_factor_ex": lambda a: torch.linalg.lu_factor_ex(a).LU,
    "linalg_inv_ex": lambda a: torch.linalg.inv_ex(a).inverse,
    "linalg_qr": lambda a: torch.linalg.qr(a).R,
    "geqrf": lambda a: torch.geqrf(a).a,
    "linalg_householder_product.out": lambda a: torch.linalg.householder_product(a, a[0]),
    "ormqr": lambda a: torch.ormqr(a, a[0], a),
    "_linalg_eigh": torch.linalg.eigvalsh,
    "_linalg_svd": torch.linalg.svdvals,
    "mm": lambda a: torch.mm(a, a),
    "bmm": lambda a: torch.bmm(a[None], a[None].as_subclass(type(a))),
    "addmm": lambda a: torch.addmm(a, a, a),
    "baddbmm": lambda a: torch.baddbmm(a, a[None], a[None]),
    "addmm_": lambda a: a.clone().addmm_(a, a),
    "baddbmm_": lambda a: a[None].clone().baddbmm_(a[None].as_subclass(type(a)), a[None]),
}


class Subclass(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return NotImplemented


def with_a_subclass(call, a):
    a = a.as_subclass(Subclass)
    with no_dispatch():
        return call(a)


def under_a_mode(call, a):
    with TorchDispatchMode(), no_dispatch():
        return call(a)


@pytest.fixture
def a(device):
    """Complex, so that Trilith passes every call on."""
    return 4 * torch.eye(3, dtype=torch.complex64, device=device)


@pytest.fixture(params=[with_a_subclass, under_a_mode])
def reach_backend(request):
    return request.param


@contextlib.contextmanager
def python_kernel(operator, with_keyset=True):
    """Stands in front of the operator's present kernel, and gives the list of the calls that it has passed on."""
    key, calls = overrides.DISPATCH_KEY, []
    behind, keys = torch.library.get_kernel(f"aten::{operator}", key), torch.DispatchKeySet(key)

    def kernel(*arguments, **options):
        calls.append(operator)
        return behind.call_boxed(keys, *arguments[with_keyset:], **options)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(operator, kernel, key, with_keyset=with_keyset, allow_override=True)
        yield calls


def test_every_route_is_among_the_calls():
    assert set(CALLS) == {override.route.overloads[0] for override in switch.OVERRIDES}


@pytest.mark.parametrize("operator", CALLS)
def test_a_call_is_passed_on_to_the_kernel_that_pytorch_came_with(a, reach_backend, operator):
    expected = CALLS[operator](a)
    with trilith.accelerate(matmul=True):
        assert torch.equal(reach_backend(CALLS[operator], a), expected)
    assert torch.equal(reach_backend(CALLS[operator], a), expected)


# Not on CUDA, where the test's kernel and PyTorch's own for `bmm` would call each other for ever.
@pytest.mark.parametrize("dropin_device", ["emulator"], indirect=True)
@pytest.mark.parametrize("operator", CALLS)
class TestAnotherKernel:
    @pytest.mark.parametrize("with_keyset", [True, False])
    def test_one_from_before_ours_gets_each_call_once(self, a, reach_backend, operator, with_keyset):
        expected = CALLS[operator](a)
        with python_kernel(operator, with_keyset) as calls:
            with trilith.accelerate(matmul=True):
                assert torch.equal(reach_backend(CALLS[operator], a), expected)
            assert torch.equal(reach_backend(CALLS[operator], a), expected)
            switch.restore_pytorch()
            assert torch.equal(reach_backend(CALLS[operator], a), expected)
        assert calls == 3 * [operator]

    def test_one_from_after_ours_gets_each_call_once_until_it_is_removed(self, a, reach_backend, operator):
        expected = CALLS[operator](a)
        with trilith.accelerate(matmul=True):
            with python_kernel(operator) as calls:
                assert torch.equal(reach_backend(CALLS[operator], a), expected)
            assert torch.equal(reach_backend(CALLS[operator], a), expected)
        assert calls == [operator]

    def test_ours_stays_while_one_from_after_it_passes_calls_to_it(self, a, operator):
        expected, handle = CALLS[operator](a), trilith.accelerate(matmul=True)
        with python_kernel(operator) as calls:
            handle.disable()
            switch.restore_pytorch()
            assert torch.equal(CALLS[operator](a), expected)
        assert calls == [operator]

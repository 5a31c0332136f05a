"""An override that is off leaves the dispatcher, when that is safe and would not slow a loop."""

import sys
import threading
import weakref

import pytest
import torch

import trilith
from trilith._dropin import overrides, switch


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Hides the test runner's own threads."""
    frames, count = sys._current_frames, threading.active_count
    others, other_count = frames().keys() - {threading.get_ident()}, count() - 1
    monkeypatch.setattr(sys, "_current_frames", lambda: frames().keys() - others)
    monkeypatch.setattr(threading, "active_count", lambda: count() - other_count)


@pytest.fixture
def a(device):
    return torch.eye(3, device=device)


def is_in(operator="mm"):
    return overrides.__file__ in torch._C._dispatch_dump(f"aten::{operator}")


def pass_on_many(a):
    for _ in range(overrides._IDLE_CALLS_TO_LEAVE):
        assert torch.equal(torch.mm(a, a), a)


def test_the_last_handle_s_end_leaves_the_dispatcher_as_it_was(device):
    def state():
        return [torch._C._dispatch_dump(f"aten::{name}") for x in switch.OVERRIDES for name in x.route.overloads]

    before = state()
    with trilith.accelerate():
        with trilith.accelerate(matmul=True):
            assert is_in("mm")
        assert (is_in("mm"), is_in("cholesky_solve")) == (False, True)
    assert state() == before


def test_it_stays_as_long_as_there_is_another_thread(a):
    may_end = threading.Event()
    (thread := threading.Thread(target=may_end.wait, daemon=True)).start()
    trilith.accelerate(matmul=True).disable()
    pass_on_many(a)
    assert is_in()
    may_end.set()
    thread.join()
    pass_on_many(a)
    assert not is_in()


def test_it_stays_until_after_a_backward_pass(a):
    handle, x = trilith.accelerate(matmul=True), a.clone().requires_grad_()
    product = x @ a
    product.register_hook(lambda _: handle.disable())
    product.backward(a)
    assert torch.equal(x.grad, a)
    assert is_in()
    pass_on_many(a)
    assert not is_in()


def test_it_stays_after_an_error_which_autograd_s_threads_may_outlast(a):
    with pytest.raises(KeyError), trilith.accelerate(matmul=True):
        raise KeyError
    assert is_in()


def test_a_kernel_outlives_the_call_in_which_it_leaves(a, monkeypatch):
    """A later registration drops PyTorch's last reference to it."""

    def leave_and_return(*_):
        handle.disable()
        were_in.append(is_in())
        trilith.accelerate(matmul=True).disable()
        return "size"

    def watched(kernel):
        kernels.append(weakref.ref(kernel))
        return kernel

    were_in, kernels = [], []
    (mm,) = (override for override in switch.OVERRIDES if override.route.name == "torch.mm")
    monkeypatch.setattr(mm, "route", mm.route._replace(rule=leave_and_return))
    monkeypatch.setattr(overrides, "never_traced", watched)
    handle = trilith.accelerate(matmul=True)
    assert torch.equal(torch.mm(a, a), a)
    assert were_in == [False]
    assert all(kernel() for kernel in kernels)


def test_a_block_in_a_loop_soon_stops_registering(a):
    stays = []
    for _ in range(2 * overrides._IDLE_CALLS_TO_LEAVE):
        with trilith.accelerate(matmul=True):
            torch.mm(a, a)
        torch.mm(a, a)
        stays.append(is_in())
    assert stays.count(False) == stays.index(True) == overrides._BRIEF_VISITS
    pass_on_many(a)
    assert not is_in()

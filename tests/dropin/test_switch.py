"""Turning the overrides on and off, their rules, and what they do when a kernel cannot run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.dropin import rerouted_calls

import trilith
from trilith._dropin import rules
from trilith._jit import launcher


def is_rerouted(function, device, operands=1):
    before = rerouted_calls()
    function(*[torch.eye(12, device=device)] * operands)
    return rerouted_calls() != before


def test_it_acts_at_once_on_every_thread_until_it_is_disabled(device, any_size_pays):
    handle = trilith.accelerate()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_rerouted, torch.linalg.cholesky, device).result()
    handle.disable()
    handle.disable()
    assert not is_rerouted(torch.linalg.cholesky, device)
    trilith.accelerate()
    assert is_rerouted(torch.linalg.cholesky, device)


def test_an_inner_block_leaves_the_outer_one_as_it_was(device, any_size_pays):
    with trilith.accelerate():
        assert not is_rerouted(torch.mm, device, 2)
        with trilith.accelerate(matmul=True):
            assert is_rerouted(torch.mm, device, 2)
        assert not is_rerouted(torch.mm, device, 2)
        assert is_rerouted(torch.linalg.cholesky, device)
    assert not is_rerouted(torch.linalg.cholesky, device)


def test_matmul_must_be_a_flag():
    with pytest.raises(trilith.ArgumentError, match="matmul is 'no'"):
        trilith.accelerate(matmul="no")


def test_only_large_and_fat_products_and_large_batches_of_tiny_ones_pay(device):
    def pays(m, n, k, *batch):
        a, b = (torch.empty((), device=device).expand(*batch, *shape) for shape in ((m, k), (k, n)))
        return not rules.objection_to_product(a, b)

    assert all([pays(4096, 4096, 4096), pays(128, 128, 128, 2048), pays(2, 16, 3, 100_000)])
    assert not any([pays(1024, 1024, 1024), pays(4, 4, 4, 2000), pays(4, 17, 4, 100_000), pays(4, 4, 100_000)])
    assert not any([pays(64, 64, 64), pays(1 << 16, 1 << 16, 8), pays(1 << 16, 1, 1 << 16)])


def test_a_program_that_allows_tf32_keeps_it(device, any_size_pays, tf32_allowed):
    with trilith.accelerate(matmul=True) as handle:
        assert not is_rerouted(torch.mm, device, 2)
        assert is_rerouted(torch.linalg.cholesky, device)
    assert handle.report()["torch.mm"].declined == {"TF32": 1}


def test_a_gpu_that_is_too_old_is_left_to_pytorch(device, any_size_pays, monkeypatch):
    monkeypatch.setattr(launcher.current, "_acting_as", trilith.device_info("sm_75"))
    with trilith.accelerate() as handle:
        assert not is_rerouted(torch.linalg.cholesky, device)
    assert handle.report()["torch.linalg.cholesky_ex"].declined == {"GPU": 1}


@pytest.mark.parametrize(
    ("architecture", "float32_order", "float64_order", "takes_products"),
    [
        ("sm_80", 8192, 1024, True),
        ("sm_89", 1024, 128, False),
        ("sm_103", 8192, 128, True),
        ("sm_120", 1024, 128, False),
    ],
)
def test_an_unmeasured_gpu_gets_only_what_clearly_wins(
    emulator, monkeypatch, architecture, float32_order, float64_order, takes_products
):
    def matrices(*shape, dtype=torch.float32):
        return torch.empty((), dtype=dtype).expand(shape)

    monkeypatch.setattr(emulator, "_acting_as", trilith.device_info(architecture))
    for dtype, largest in ((torch.float32, float32_order), (torch.float64, float64_order)):
        for n in (8, 128, 129, 1024, 1025, 8192):
            expected = None if n <= largest else "unmeasured GPU"
            assert rules.objection_to_matrices(matrices(50, n, n, dtype=dtype)) == expected
    small, wide = matrices(64, 64, dtype=torch.float64), matrices(64, 1 << 20, dtype=torch.float64)
    assert rules.objection_to_cholesky_solve(wide, small) == "unmeasured GPU"
    large, middle = matrices(4096, 4096), matrices(64, 512, 512)
    assert rules.objection_to_product(large, large) == (None if takes_products else "unmeasured GPU")
    assert rules.objection_to_product(middle, middle) == "unmeasured GPU"


def fail_launches_with(error, monkeypatch):
    def run(*_):
        raise error

    monkeypatch.setattr(launcher.current, "queue", run)


def test_a_kernel_that_cannot_run_gives_one_warning_and_pytorch_s_answer(device, any_size_pays, monkeypatch):
    fail_launches_with(trilith.CompileError("no compiler"), monkeypatch)
    identity = torch.eye(12, device=device)
    with trilith.accelerate(), pytest.warns(RuntimeWarning, match="cholesky_ex to PyTorch.*no compiler") as warned:
        factors = [torch.linalg.cholesky(4 * identity) for _ in range(2)]
    assert len(warned) == 1
    assert all(torch.equal(factor, 2 * identity) for factor in factors)


def test_an_unchecked_gpu_is_left_to_pytorch_only_until_it_has_passed(device, any_size_pays, monkeypatch):
    with trilith.accelerate():
        with monkeypatch.context() as unchecked:
            fail_launches_with(trilith.UncheckedDeviceError("run `trilith check`"), unchecked)
            with pytest.warns(RuntimeWarning, match="cholesky_ex to PyTorch for now: run `trilith check`"):
                assert not is_rerouted(torch.linalg.cholesky, device)
        assert is_rerouted(torch.linalg.cholesky, device)


def test_a_call_whose_workspace_does_not_fit_is_passed_on(device, any_size_pays, monkeypatch):
    with trilith.accelerate():
        with monkeypatch.context() as short_of_memory:
            fail_launches_with(torch.OutOfMemoryError(), short_of_memory)
            assert not is_rerouted(torch.linalg.cholesky, device)
        assert is_rerouted(torch.linalg.cholesky, device)


def test_a_report_counts_only_its_own_operators_while_its_handle_is_on(device):
    a = torch.eye(12, device=device)
    with trilith.accelerate(matmul=True) as outer:
        torch.linalg.cholesky(a)
        with trilith.accelerate() as inner:
            assert inner.report() == {}
            torch.linalg.cholesky(a), torch.linalg.cholesky(a.cfloat()), a @ a, a @ a, a.double() @ a.double()
            assert inner.report() == {"torch.linalg.cholesky_ex": (1, {"type": 1})}
        inner.disable()
        torch.linalg.cholesky(a)
        with inner:
            torch.linalg.cholesky(a)
    torch.linalg.cholesky(a)
    assert inner.report() == {"torch.linalg.cholesky_ex": (2, {"type": 1})}
    assert outer.report() == {"torch.linalg.cholesky_ex": (4, {"type": 1}), "torch.mm": (0, {"size": 2, "type": 1})}


def test_a_declined_call_is_counted_once_in_either_form(device):
    a = torch.eye(3, dtype=torch.complex64, device=device)
    with trilith.accelerate() as handle:
        for out in (None, torch.empty_like(a)):
            torch.linalg.cholesky(a, out=out), torch.linalg.solve_triangular(a, a, upper=False, out=out)
            torch.cholesky_solve(a, a, out=out), torch.cholesky_inverse(a, out=out)
    assert list(handle.report().values()) == 4 * [(0, {"type": 2})]


@pytest.mark.filterwarnings("ignore:Trilith leaves")
@pytest.mark.parametrize(
    ("reason", "error"),
    [
        ("memory", torch.OutOfMemoryError),
        ("self-check", trilith.UncheckedDeviceError),
        ("kernel", trilith.CompileError),
        ("arguments", trilith.ArgumentError),
    ],
)
def test_a_report_says_why_a_route_gave_up(device, monkeypatch, reason, error):
    fail_launches_with(error("planted"), monkeypatch)
    with trilith.accelerate() as handle:
        for _ in range(2):
            torch.linalg.cholesky(torch.eye(12, device=device))
    assert handle.report() == {"torch.linalg.cholesky_ex": (0, {reason: 2})}


@pytest.mark.gpu
def test_a_rerouted_step_can_be_captured_in_a_cuda_graph():
    a = torch.eye(600, device="cuda")

    def step():
        return torch.cholesky_solve(torch.ones_like(a), torch.linalg.cholesky_ex(a).L)

    with trilith.accelerate():
        step()
        before = sum(rerouted_calls().values())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            solution = step()
    assert sum(rerouted_calls().values()) == before + 2
    a.mul_(4)
    graph.replay()
    torch.testing.assert_close(solution, torch.full_like(a, 0.25))

import itertools
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support.compiling import ARCHITECTURES, assert_compile_for
from support.emulator import Emulator
from support.plans import forget_plans
from support.systems import assert_solves, factors

import trilith
from trilith._jit import launcher
from trilith._jit.arguments import Pointer
from trilith._kernels.views import Views
from trilith._ops.trsm import plan
from trilith._ops.trsm.sweeps import Triangle, sweeps_for

SOME_SIZES = [1, 4, 5, 9, 16, 17, 64, 65, 100, 128, 129, 1000, 20_000]
CASES = list(itertools.product([1, 5000], SOME_SIZES, SOME_SIZES, [torch.float32, torch.float64]))


def sweeps_of(batch, n, vectors, dtype):
    a, x = (Views(Pointer(name, dtype), rows * n, n, 1, rows, n) for name, rows in (("a", n), ("x", vectors)))
    return sweeps_for(batch, a, x, x, Triangle(is_cholesky=True, upper=False, unitriangular=False))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plans_fit_the_device_and_the_promised_workspace_and_compile(architecture):
    device, kernels = trilith.device_info(architecture), set()
    for batch, n, vectors, dtype in CASES:
        program = plan.plan_sweeps(sweeps_of(batch, n, vectors, dtype), device)
        assert all(launch.shared_bytes <= device.shared_memory for launch in program.launches)
        entry_bytes = 4.5 if dtype == torch.float32 else 8  # FP32 slabs also hold forms and units
        assert program.workspace_bytes <= (n > 32) * entry_bytes * batch * (n + 128) * (n / 2 + vectors + 256)
        kernels |= {launch.kernel for launch in program.launches}
    assert_compile_for(architecture, kernels)


@pytest.mark.parametrize(
    ("batch", "n", "vectors", "algorithm"),
    [
        *((4096, 20, 1, "in_block"), (4096, 8, 100, "in_block"), (4096, 32, 8, "in_block")),
        *((1000, 48, 128, "bands"), (300, 120, 120, "bands"), (4096, 32, 1, "lone"), (1, 16384, 1, "lone")),
        (1, 600, 32, "streamed"),
        *((1000, 70, 8, "resident"), (1000, 300, 32, "resident"), (100, 2000, 16, "streamed")),
        *((1000, 300, 192, "narrow"), (1, 4096, 4096, "wide"), (60, 1024, 1024, "wide")),
    ],
)
def test_each_regime_gets_its_algorithm(batch, n, vectors, algorithm):
    assert plan.choose_algorithm(sweeps_of(batch, n, vectors, torch.float32), trilith.device_info("sm_90")) == algorithm


@pytest.mark.parametrize(("batch", "n"), [(20_000, 33), (2000, 260), (1500, 300), (500, 700), (200, 1000), (50, 2500)])
def test_few_vectors_take_hardly_more_workspace_than_their_solutions(batch, n, dtype):
    for vectors in (4, 8, 16, 32):
        program = plan.plan_sweeps(sweeps_of(batch, n, vectors, dtype)[:1], trilith.device_info("sm_90"))
        assert program.workspace_bytes <= (n > 300) * 1.1 * batch * n * vectors * dtype.itemsize


@pytest.mark.parametrize("batch", [1, 30, 2000])
@pytest.mark.parametrize("vectors", [1, 3, 8, 20])
def test_a_growing_order_meets_few_kernels(batch, vectors):
    device = trilith.device_info("sm_90")
    programs = (plan.plan_sweeps(sweeps_of(batch, n, vectors, torch.float32), device) for n in range(1, 2500, 7))
    assert len({program.launches[-1].kernel for program in programs}) <= (4 if vectors <= 4 else 5)


def test_a_type_with_no_kernel_is_not_taken_for_another_of_its_size():
    with pytest.raises(trilith.ArgumentError, match=r"no kernel for torch\.complex64"):
        plan.plan_sweeps(sweeps_of(1, 8, 1, torch.complex64), trilith.device_info("sm_90"))


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(trilith.UnsupportedDeviceError, match="sm_80 or later, but T4 is sm_75"):
        plan.plan_sweeps(sweeps_of(1, 8, 1, torch.float32), trilith.device_info("sm_75"))


def test_the_order_of_tasks_changes_no_bit(device, dtype, monkeypatch, tile):
    """The last group and the last raster are not full, and groups cut through matrices."""
    factor, results = factors(2, n=2 * tile + 9).to(device, dtype), []
    for group, raster in [(6, 1), (4, 2)]:
        monkeypatch.setattr(
            plan, "choose_schedule", lambda *_, order=(group, raster): plan.TileSchedule(tile, 1, *order)
        )
        forget_plans()
        results.append(trilith.cholesky_inverse(factor))
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], torch.cholesky_inverse(factor), rtol=0, atol=1e3 * torch.finfo(dtype).eps)


def test_a_gpu_with_little_shared_memory(monkeypatch, seed, dtype, size):
    n, vectors = size
    monkeypatch.setattr(launcher, "current", Emulator(replace(trilith.device_info("sm_86"), sm_count=2), seed))
    assert_solves("cholesky", factors(n=n).to(dtype), torch.randn(n, vectors, dtype=dtype))


def scrambled(tensor, draw):
    """The same values, with the axes in any order in memory, and gaps."""
    order = draw.sample(range(tensor.ndim), tensor.ndim)
    room = torch.empty_permuted([size + draw.randrange(2) for size in tensor.shape], order, device=tensor.device)
    return room[tuple(map(slice, tensor.shape))].copy_(tensor)


def test_any_broadcast_in_any_layout(device, seed):
    draw = random.Random(seed)
    for _ in range(60):
        batch = [draw.randint(2, 3) for _ in range(draw.randint(0, 3))]
        a_batch, b_batch = ([draw.choice([1, size]) for size in batch][draw.randrange(2) :] for _ in range(2))
        factor = factors(*a_batch, n=3).to(device, torch.float32)
        b = torch.randn(*b_batch, 3, draw.randint(1, 2), device=device)
        expected = trilith.cholesky_solve(b, factor)
        torch.testing.assert_close(expected, torch.cholesky_solve(b, factor), rtol=1e-4, atol=1e-4)
        out = scrambled(torch.zeros_like(expected), draw)
        assert torch.equal(trilith.cholesky_solve(scrambled(b, draw), scrambled(factor, draw), out=out), expected)
        in_place = scrambled(factor, draw)
        assert torch.equal(trilith.cholesky_inverse(in_place, out=in_place), trilith.cholesky_inverse(factor))


@pytest.mark.usefixtures("tile")
def test_members_that_share_a_factor_are_vectors_of_one_system(emulator, monkeypatch):
    monkeypatch.setattr(plan, "choose_schedule", choose := Mock(wraps=plan.choose_schedule))
    assert_solves("lower", factors(n=130).float(), torch.randn(9, 130, 2))
    _, sweep, _ = choose.call_args.args
    assert (sweep.batch, sweep.vectors) == (1, 18)
    assert [launch.kernel.entry for launch in emulator.launches] == ["clear", "solve_tile_graph"]


FAULTS = {
    "no wait for the loads": ("in_block", "cp_async_wait_all();\n    __syncthreads();", "cp_async_wait_all();"),
    "no wait for a step's loads": ("bands", "cp_async_wait_group<kStepsAhead>", "cp_async_wait_group<kStepsAhead + 1>"),
    "no wait for a handoff": ("streamed", "while (!seen.is_full()) seen = handoff.poll();", ""),
    "no wait for a square": ("resident", "cp_async_wait_group<1>()", "cp_async_wait_group<2>()"),
    "no wait for the strip above": ("streamed", "else above.finished.wait(0);", ""),
    "a static schedule": ("streamed", "each < strips ? atomicAdd(solve.work_index, 1) : blockIdx.x", "blockIdx.x"),
    "no wait for a lone vector's handoff": ("lone", "keep_those_full(), end == first)", "keep_those_full(), false)"),
    "no wait for another thread block": ("lone", "wait(entries[strip", "if (strip >= top()) wait(entries[strip"),
    "a static schedule of clusters": ("lone", "atomicAdd(solve.work_index, 1)", "blockIdx.x / size"),
    "units left out": ("wide", "return row_units[block * kBlock + row];", "return 1;"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, use_algorithm, name):
    algorithm, right, wrong = FAULTS[name]
    use_algorithm(algorithm)
    n, vectors = (1060, 1) if algorithm == "lone" else (150, 7)
    factor, b = factors(n=n).float(), torch.randn(n, vectors)

    def solve_often():
        for seed in range(16):
            emulator.seed = seed  # or a call of two launches would only ever get every other one
            assert_solves("lower", factor, b)

    assert_solves("lower", factor, b)
    emulator.plant(right, wrong)
    with pytest.raises((AssertionError, trilith.LaunchError)):
        solve_often()

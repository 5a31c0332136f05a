"""The rules that only a GPU can show: grids, graphs, streams, threads, memory, load, and other libraries' arrays."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from rules.calls import assert_near, assert_same_bits
from rules.catalogue import CATALOGUE, for_entries
from rules.draws import Sizes
from support.memory import give_back_memory
from support.transformer import bits_of

import trilith

pytestmark = pytest.mark.gpu
GPU = "cuda"
REPEATS = 10_000

SMALL = {name: entry.call for name, entry in CATALOGUE.items() if not entry.waits}
WAITING_ON_FLAGS = {
    "Cholesky's tile graph": partial(CATALOGUE["cholesky_ex"].call, sizes=Sizes((2,), n=520)),
    "a solve's tile graph": partial(CATALOGUE["cholesky_solve"].call, sizes=Sizes((8,), n=520, k=520)),
    "an inverse's tile graph": partial(CATALOGUE["cholesky_inverse"].call, sizes=Sizes((2,), n=520)),
    "the streamed solve": partial(CATALOGUE["cholesky_solve"].call, sizes=Sizes((2,), n=520, k=1)),
}
WITH_WORKSPACE = WAITING_ON_FLAGS | {
    "a packed product": partial(CATALOGUE["matmul"].call, sizes=Sizes((), 2048, 2048, 2048)),
    "a split product": partial(CATALOGUE["matmul"].call, sizes=Sizes((), 9, 30_000, 9)),
}
NEVER_WAITING = SMALL | WITH_WORKSPACE
ALL = {name: entry.call for name, entry in CATALOGUE.items()} | WITH_WORKSPACE


def for_each(makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


def note_differences(differs, tensors, expected):
    """On the device, with no wait."""
    for tensor, wanted in zip(tensors, expected, strict=True):
        differs |= (bits_of(tensor) != bits_of(wanted)).any()


@pytest.fixture(autouse=True)
def needs_fp8(require_type):
    require_type(torch.float8_e4m3fn)


@for_entries(lambda entry: not entry.waits and entry.name != "gemm_batched")
def test_a_batch_past_a_grid_s_limit(entry):
    call = entry.call(GPU, Sizes((66_000,), 2, 4, 2))
    expected = call.reference().outcome()
    assert_near(call.outcome(), expected)


def test_a_list_past_a_grid_s_limit():
    a = torch.randint(9, (66_000, 2, 2), device=GPU).float()
    assert torch.equal(torch.stack(trilith.blas.gemm_batched(list(a), list(a))), a @ a)


@for_each(NEVER_WAITING)
def test_a_captured_call_is_replayed_on_new_data(make):
    call, graph = make(GPU), torch.cuda.CUDAGraph()
    call.rehearse()
    with torch.cuda.graph(graph):
        results = call.results()
    for _ in range(2):
        call.load(twin := make(GPU))
        graph.replay()
        assert_same_bits(results + call.tensors(), twin.results() + twin.tensors())


@for_entries(lambda entry: entry.waits)
def test_a_form_that_waits_refuses_a_capture_and_names_its_twin(entry):
    call = entry.call(GPU)
    call.rehearse()
    twin = "check_errors=False" if f"{entry.name}-unchecked" in CATALOGUE else f"{entry.name}_ex"
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(trilith.TrilithError, match=f"use {twin}"):
        call()


@for_each(NEVER_WAITING)
def test_work_goes_to_the_current_stream_and_is_not_waited_for(make):
    call, late = make(GPU), make(GPU)
    expected = late.clone().outcome()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call()  # so that this stream's memory is there already
        torch.cuda._sleep(2**29)  # a launch on another stream would overtake the copies
        call.load(late)
        outcome = call.outcome()
        assert not stream.query()
        assert_same_bits(outcome, expected)


def test_many_threads_on_their_own_streams():
    calls = [make(GPU) for make in ALL.values()]
    cases = [(call, call.clone().outcome()) for call in calls]
    torch.cuda.synchronize()

    def any_differs(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            differs = torch.zeros((), dtype=torch.bool, device=GPU)
            for call, expected in random.Random(seed).sample(cases, len(cases)) * 2:
                note_differences(differs, call.clone().outcome(), expected)
            return differs.item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(any_differs, range(8))) == [False] * 8


@contextlib.contextmanager
def no_memory_left():
    """The allocator may take no more from the GPU, and what it has is used up. Other processes notice nothing."""
    give_back_memory()
    allowed, ballast = torch.cuda.get_per_process_memory_fraction(), []
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        for size in (2**20 + 512, 512):  # the least block of each of its two pools
            with contextlib.suppress(torch.OutOfMemoryError):
                for _ in range(torch.cuda.memory_reserved() // size):
                    ballast.append(torch.empty(size, dtype=torch.uint8, device=GPU))
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(allowed)


def test_running_out_of_memory_changes_nothing_and_the_next_call_works():
    calls = [entry.call(GPU) for entry in CATALOGUE.values() if not entry.updates]  # these need room for a result
    calls += [make(GPU).with_out() for make in WITH_WORKSPACE.values()]
    before = [call.clone() for call in calls]
    expected = [call.clone().outcome() for call in calls]
    with no_memory_left():
        for call in calls:
            with pytest.raises(torch.OutOfMemoryError):
                call()
    for call, untouched, wanted in zip(calls, before, expected, strict=True):
        assert_same_bits(call.tensors(), untouched.tensors())
        assert_same_bits(call.outcome(), wanted)


@for_each(WAITING_ON_FLAGS)
def test_kernels_that_wait_on_flags_finish_while_other_work_fills_the_gpu(make):
    call, load = make(GPU), torch.ones(4096, 4096, dtype=torch.half, device=GPU)
    expected = call.outcome()
    assert_near(expected, call.reference().outcome())
    busy, *streams = (torch.cuda.Stream(priority=priority) for priority in (-1, 0, 0, -1))
    differs = torch.zeros(len(streams), dtype=torch.bool, device=GPU)
    torch.cuda.synchronize()
    for _ in range(50):
        with torch.cuda.stream(busy):
            torch.mm(load, load).mm(load).sin_()
        for stream, flag in zip(streams, differs, strict=True):
            with torch.cuda.stream(stream):
                note_differences(flag, call.outcome(), expected)
    torch.cuda.synchronize()
    assert not differs.any()


@for_each(NEVER_WAITING)
def test_10_000_repeats_give_the_same_bits(make):
    original = make(GPU)
    expected, differs = original.clone().outcome(), torch.zeros((), dtype=torch.bool, device=GPU)
    with torch.cuda.graph(ten_repeats := torch.cuda.CUDAGraph()):  # the host would be slower
        for _ in range(10):
            note_differences(differs, original.map(torch.clone, original.updates).outcome(), expected)
    for _ in range(REPEATS // 10):
        ten_repeats.replay()
    assert not differs


@for_entries()
def test_cupy_s_arrays_are_shared_and_may_be_reversed(entry):
    cupy = pytest.importorskip("cupy")
    call = entry.call(GPU)
    expected = call.clone().results()

    def backwards(x):
        return cupy.from_dlpack(x.flip(0))[::-1]

    assert_near(call.clone().map(backwards, call.inputs).results(), expected)
    call = call if "fp8" in entry.name else call.with_out()  # CuPy has no FP8
    twin = call.clone()
    assert_same_bits(call.map(cupy.from_dlpack).results() + call.tensors(), twin.results() + twin.tensors())


def test_jax_s_arrays_are_read_and_never_written(monkeypatch):
    """One test for all, so that only one process starts JAX."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    device = "cpu" if jax.default_backend() == "cpu" else GPU

    def of_jax(x):
        return jax.device_put(x.cpu().numpy())

    for entry in CATALOGUE.values():
        call = entry.call(device)
        assert_near(call.clone().map(of_jax, call.inputs).outcome(), call.reference().outcome())
        call = call if "fp8" in entry.name else call.with_out()
        for name in call.updates:
            with pytest.raises(trilith.ArgumentError, match=rf"^{name}\S* is an immutable"):
                call.map(of_jax, [name])()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@for_each(ALL)
def test_tensors_on_a_device_that_is_not_current(make):
    call = make("cuda:1")
    for _ in range(2):  # a repeat allocates in another way
        outcome = call.clone().outcome()
        assert {x.device for x in outcome} == {torch.device("cuda:1")}
        assert_near(outcome, call.reference().outcome())
    assert torch.cuda.current_device() == 0

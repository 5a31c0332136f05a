"""What the emulator cannot show of LU: clusters and cooperative launches on many streams, graphs, and the sanitizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import bounds
from support.processes import assert_sanitizer_finds_nothing

import trilith

pytestmark = pytest.mark.gpu

LOOKS_AHEAD = 10_301

RAGGED_SIZES = """
import torch, trilith
for dtype in (torch.float32, torch.float64):
    for shape in (9, 27, 27), (3, 50, 61), (2, 101, 70), (200, 35), (450, 35), (1001, 35), (17_001, 35):
        trilith.lu_factor_ex(torch.randn(shape, dtype=dtype, device="cuda"))
    trilith.inv_ex(torch.randn(5, 11, 11, dtype=dtype, device="cuda"))
    trilith.slogdet(torch.randn(5, 11, 11, dtype=dtype, device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("shape", [(3, 1500, 1500), (2, 40_000, 100), (LOOKS_AHEAD, LOOKS_AHEAD)], ids=str)
def test_threads_on_their_own_streams_and_on_one_get_the_same_bits(shape):
    inputs = torch.randn(6, *shape, device="cuda")
    expected, shared = [trilith.lu_factor_ex(a).LU for a in inputs], torch.cuda.Stream()
    torch.cuda.synchronize()

    def repeats_exactly(index):
        with torch.cuda.stream(shared if index < 3 else torch.cuda.Stream()):
            return all(torch.equal(trilith.lu_factor_ex(inputs[index]).LU, expected[index]) for _ in range(3))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeats_exactly, range(len(inputs))))


@pytest.mark.parametrize("shape", [(1500, 1500), (40_000, 100), (LOOKS_AHEAD, LOOKS_AHEAD)], ids=str)
def test_a_cuda_graph_replays_it_on_new_values(shape):
    a = torch.randn(shape, device="cuda")
    trilith.lu_factor_ex(a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = trilith.lu_factor_ex(a)
    for _ in range(2):
        a.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, trilith.lu_factor_ex(a)))
    assert bounds.lu(captured.LU, captured.pivots, a) <= bounds.c_for(shape[1], is_random=True)


def test_an_interrupted_call_leaves_no_work_behind_the_caller_s_stream():
    from trilith._jit import driver

    def interrupt():
        raise KeyboardInterrupt

    stream = torch.cuda.current_stream()
    branch, x = driver.branch_of(stream.device_index, stream.cuda_stream), torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(branch.stream)):
        stream.synchronize()
        torch.cuda._sleep(10**8)
        x.fill_(1)
    with pytest.raises(KeyboardInterrupt):
        driver.queue([*branch.fork, driver.DriverCall(interrupt, (), ""), *branch.join], stream.device_index)
    assert x.item() == 1


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing_at_ragged_sizes(tool):
    assert_sanitizer_finds_nothing(tool, "-c", RAGGED_SIZES)

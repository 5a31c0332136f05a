"""What the emulator cannot show of eigh and the SVD: large sizes, streams, graphs, and the sanitizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import bounds
from support.matrices import mirrored, spectra_families
from support.processes import assert_sanitizer_finds_nothing
from support.spectra import assert_contract

import trilith

pytestmark = pytest.mark.gpu

RAGGED_SIZES = """
import torch, trilith
for dtype in (torch.float32, torch.float64):
    for shape in (19, 3, 3), (5, 27, 27), (2, 35, 35), (547, 547):
        a = torch.randn(shape, dtype=dtype, device="cuda")
        trilith.eigh_ex(a), trilith.svd_ex(a)
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("is_symmetric", [True, False], ids=["eigh", "svd"])
@pytest.mark.parametrize("n", [257, 1100])
def test_every_family(dtype, is_symmetric, n):
    assert_contract(spectra_families(n, dtype, is_symmetric, "cuda"), is_symmetric, "cuda")


@pytest.mark.parametrize("shape", [(200_000, 3, 3), (70_000, 35, 35), (150, 600, 600), (4501, 4501)], ids=str)
def test_large_squares_and_batches(dtype, shape):
    a, c = torch.randn(shape, dtype=dtype, device="cuda"), bounds.c_for(shape[-1], is_random=True)
    assert bounds.eigh(*trilith.eigh(a), mirrored(a)) <= c
    assert bounds.svd(*trilith.svd(a), a) <= c


@pytest.mark.parametrize("shape", [(1_200_003, 5), (2, 30_001, 300), (100, 9001)], ids=str)
def test_large_rectangles(dtype, shape):
    a = torch.randn(shape, dtype=dtype, device="cuda")
    assert bounds.svd(*trilith.svd(a, full_matrices=False), a) <= bounds.c_for(max(shape), is_random=True)


def test_threads_on_their_own_streams_get_the_same_bits():
    inputs = torch.randn(6, 70, 600, 600, device="cuda")  # each chase needs the whole GPU
    expected = [trilith.eigh(a).eigenvectors for a in inputs]
    torch.cuda.synchronize()

    def repeats_exactly(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(trilith.eigh_ex(inputs[index]).eigenvectors, expected[index]) for _ in range(3))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(repeats_exactly, range(len(inputs))))


def test_a_cuda_graph_replays_it_on_new_values():
    a = torch.randn(2, 600, 600, device="cuda")
    trilith.svd_ex(a)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = trilith.svd_ex(a)
    for scale in (1e-30, 1):
        a.normal_(std=scale)
        graph.replay()
        assert all(map(torch.equal, captured, trilith.svd_ex(a)))


# The last two do not follow the products' named barriers; nor racecheck the flags of the chase and of its way back.
FOLLOWED = {
    "memcheck": (),
    "initcheck": (),
    "synccheck": ("jacobi", "stedc", "lascl", "chase_bulges", "back_transform"),
    "racecheck": ("jacobi", "stedc", "qr_in_registers"),  # it crashes on a cluster's kernel that is filtered out
}


@pytest.mark.parametrize("tool", FOLLOWED)
def test_compute_sanitizer_finds_nothing_at_ragged_sizes(tool):
    assert_sanitizer_finds_nothing(tool, "-c", RAGGED_SIZES, kernels=FOLLOWED[tool])

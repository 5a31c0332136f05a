"""What the emulator cannot show: large sizes, load, streams and memory checkers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import assert_sanitizer_finds_nothing
from support.systems import SOLVES, assert_as_accurate_as_pytorch, assert_solves

import trilith
from trilith._bench.cholesky import damped_gram
from trilith._ops.trsm.plan import ALGORITHMS

pytestmark = pytest.mark.gpu

RAGGED_SIZES = """
import sys, torch, trilith
from trilith._ops.trsm import plan
SIZES = {"in_block": [(67, 3, 1), (5, 7, 130), (3, 37, 19)], "streamed": [(2, 100, 1), (2, 165, 6)],
         "bands": [(3, 37, 19), (2, 52, 132)], "lone": [(3, 100, 1), (2, 293, 1), (1, 1060, 1)],
         "resident": [(900, 36, 7), (900, 67, 13), (2, 300, 3)],
         "narrow": [(2, 131, 70)], "wide": [(2, 261, 130)] * trilith.device_info().has_wgmma}
for algorithm in sys.argv[1:]:
    plan.choose_algorithm = lambda *_: algorithm
    for batch, n, vectors in SIZES[algorithm]:
        for dtype in (torch.float32, torch.float64):
            factor = (torch.eye(n, dtype=dtype) + 0.001).repeat(batch, 1, 1)
            factor[0, 1] *= 1e-9
            trilith.cholesky_solve(torch.ones(batch, n, vectors, dtype=dtype).cuda(), factor.cuda())
            if algorithm not in ("lone", "resident", "streamed"):
                trilith.cholesky_inverse(factor.cuda())
                trilith.triangular_inverse(factor.cuda(), upper=True)
"""


def factors_on_gpu(batch, n, dtype=torch.float32):
    return trilith.cholesky(damped_gram(batch, n, dtype, "cuda"))


@pytest.mark.parametrize(
    ("batch", "n", "vectors"),
    [
        *((70_000, 5, 2), (700, 50, 50), (300, 300, 1), (2000, 260, 8), (700, 301, 19)),
        *((1, 5000, 1), (2, 3001, 11), (70, 700, 333), (1, 4500, 4200)),
    ],
)
def test_sizes_that_fill_the_gpu(dtype, batch, n, vectors):
    factor = factors_on_gpu(batch, n, dtype)
    for name in SOLVES:
        assert_solves(name, factor, torch.randn(batch, n, vectors, dtype=dtype, device="cuda"))
    exact = torch.cholesky_inverse(factor.double())
    assert_as_accurate_as_pytorch(trilith.cholesky_inverse(factor), torch.cholesky_inverse(factor), exact)


@pytest.mark.parametrize(("n", "vectors"), [(46_400, 1), (46_400, 20), (1, 2**31 + 5), (200, 11_000_000)])
def test_more_elements_than_32_bits_can_count(n, vectors, require_memory):
    require_memory(50)
    factor, x = torch.zeros(n, n, device="cuda").fill_diagonal_(2), torch.full((n, vectors), 6.0, device="cuda")
    factor[-1, 0] += 1
    trilith.solve_triangular(factor, x, upper=False, out=x)
    assert (x[:-1] == 3).all()
    assert (x[-1] == (1.5 if n > 1 else 2)).all()


def test_a_shared_factor_is_not_copied_for_each_member():
    factor, b = factors_on_gpu(1, 1024)[0], torch.randn(100_000, 1024, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    x = trilith.cholesky_solve(b, factor)
    assert torch.cuda.max_memory_allocated() - before < 3.1 * b.nbytes
    torch.testing.assert_close(x[-1], torch.cholesky_solve(b[-1], factor), rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", ["gpu", "gpu-as-sm86"], indirect=True)
@pytest.mark.parametrize(
    ("algorithm", "batch", "n", "vectors"),
    [
        *(("wide", 60, 1024, 512), ("narrow", 300, 400, 400), ("resident", 900, 300, 16), ("streamed", 200, 1000, 3)),
        *(("bands", 2000, 100, 100), ("lone", 900, 500, 1), ("lone", 100, 1500, 1)),
    ],
)
def test_the_same_bits_while_memory_is_busy(device, dtype, use_algorithm, algorithm, batch, n, vectors):
    use_algorithm(algorithm)
    factor = factors_on_gpu(1, n, dtype).repeat(batch, 1, 1)
    b = torch.randn(n, vectors, dtype=dtype, device=device)
    for _ in range(5):
        x = trilith.cholesky_solve(b, factor)
        assert (x == x[0]).all()


def test_threads_and_streams_at_once():
    sizes = [(37, 19), (165, 3), (150, 140), (3000, 1), (1000, 1000)] * 2
    systems = [(torch.randn(n, vectors, device="cuda"), factors_on_gpu(3, n)) for n, vectors in sizes]
    expected = [trilith.cholesky_solve(*system) for system in systems]
    torch.cuda.synchronize()

    def repeats_exactly(system, x):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [trilith.cholesky_solve(*system) for _ in range(30)]
            return all(torch.equal(result, x) for result in results)

    with ThreadPoolExecutor(len(systems)) as pool:
        assert all(pool.map(repeats_exactly, systems, expected))


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_compute_sanitizer_finds_nothing_at_ragged_sizes(tool):
    assert_sanitizer_finds_nothing(tool, "-c", RAGGED_SIZES, *ALGORITHMS)


def test_racecheck_finds_nothing_in_the_kernels_that_it_can_follow():
    assert_sanitizer_finds_nothing("racecheck", "-c", RAGGED_SIZES, "in_block", "bands")

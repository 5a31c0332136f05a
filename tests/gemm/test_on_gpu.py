"""What the interpreter cannot show: the tensor cores' rounding, large sizes, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import assert_sanitizer_finds_nothing
from support.products import FP8, assert_float32_contract, relative_error

import trilith
from trilith import blas

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize(
    "sizes", [(4096, 4096, 4096), (3000, 2004, 128), (1001, 1003, 1005), (400, 400, 200_000)], ids=str
)
def test_the_float32_contract(sizes, draw):
    m, n, k = sizes
    a, b = draw(m, k, device="cuda"), draw(k, n, device="cuda")
    assert_float32_contract(a, b, trilith.matmul(a, b))


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_fp8_is_as_accurate_as_pytorch_at_the_same_accumulation(require_type, precision):
    require_type(FP8[0])
    (a, b), one = torch.randn(2, 4096, 4096, device="cuda").to(FP8[0]), torch.ones((), device="cuda")
    theirs = torch._scaled_mm(a, b.mT, one, one, out_dtype=torch.float32, use_fast_accum=precision == "fast")
    ours, exact = trilith.matmul(a, b.mT, out_dtype=torch.float32, precision=precision), a.double() @ b.double().mT
    assert relative_error(ours, exact) <= 1.1 * relative_error(theirs, exact)


def test_more_elements_than_32_bits_can_count():
    column = torch.arange(47_000, device="cuda").remainder(7).half()[:, None].expand(-1, 8).contiguous()
    product = trilith.matmul(column, column.mT)
    assert torch.equal(product[-1], 8 * column[-1, 0] * column[:, 0])
    assert torch.equal(
        trilith.matmul(product.mT, column.new_ones(47_000, 1), out_dtype=torch.float32)[-1],
        product[-1].sum(0, True, dtype=torch.float32),
    )
    assert torch.equal(blas.geam(product, product.mT, out=product.clone())[-1], 2 * product[-1])


def test_a_dot_product_and_a_batch_of_more_elements_than_32_bits_can_count():
    x = torch.zeros(5 << 30, dtype=torch.half, device="cuda")
    x[:: 1 << 28], x[-1] = 1, 3
    assert trilith.matmul(x, x) == 29
    tiny = x.view(-1, 8, 8)
    assert torch.equal(trilith.matmul(tiny, tiny)[-1], tiny[-1] @ tiny[-1])


def test_a_batch_past_a_grid_s_limit_and_a_broadcast_operand_that_is_not_copied():
    a, b = torch.randn(600, 600, device="cuda"), torch.randn(70_000, 600, 1, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = trilith.matmul(a, b)
    assert torch.cuda.max_memory_allocated() - before < 3 * result.nbytes
    torch.testing.assert_close(result[-1], a @ b[-1], rtol=1e-4, atol=1e-4)


def test_each_product_of_a_chain_waits_for_the_last():
    """Kernels start before the one ahead has finished, and memory is reused at once."""
    shift = torch.eye(2048, device="cuda").roll(1, 1)

    def chain(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, weight = start.clone(), shift.to(start.dtype)
            for _ in range(100):
                x = trilith.linear(x, weight)
            return torch.equal(x, start.roll(-100, 1))

    starts = [
        torch.randint(99, (m, 2048), device="cuda").to(dtype)
        for m in (1, 10, 400, 1024)
        for dtype in (torch.half, torch.float32)
    ]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(starts)) as pool:
        assert all(pool.map(chain, starts))


@pytest.mark.parametrize("n", [768, 1280])
def test_a_captured_graph_reads_new_data_and_new_scalars(n):
    a, b, c = torch.randn(3, n, n, device="cuda")
    alpha, beta, graph = a.new_ones(()), a.new_ones(()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        blas.gemm(a, b, c, alpha=alpha, beta=beta)
        corners = blas.gemm_batched([c[:9, :9], c[-9:, -9:]], [b[:9, :9]] * 2, alpha=alpha)
    for special in (torch.inf, 1):  # the device decides anew which way to go
        a.normal_()[0, 0] = special
        c.fill_(torch.nan), alpha.fill_(2), beta.zero_()
        graph.replay()
        torch.testing.assert_close(c, (2 * a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)
        torch.testing.assert_close(corners[1], 2 * c[-9:, -9:] @ b[:9, :9], rtol=1e-5, atol=1e-3)


RAGGED_SIZES = """
import torch, trilith
halves = [(9, 1002, 8200, torch.half), (531, 1002, 4104, torch.half)]
wide = [(1330, 1302, 1043), (701, 703, 333), (17, 35, 5001), (1, 1, 100003), (1, 1001, 333)]
for m, n, k, dtype in [*halves, *((*sizes, dtype) for sizes in wide for dtype in (torch.float32, torch.float64))]:
    x, weight, residual = (torch.ones(shape, dtype=dtype, device="cuda") for shape in ((m, k), (n, k), (m, n)))
    assert (trilith.linear(x, weight, residual=residual, beta=8, out=residual) == k + 8).all()
assert (trilith.matmul(torch.ones(1001, 3, 5, device="cuda"), torch.ones(1001, 5, 7, device="cuda")) == 5).all()
"""


def test_compute_sanitizer_finds_no_stray_address_at_ragged_sizes():
    assert_sanitizer_finds_nothing("memcheck", "-c", RAGGED_SIZES)

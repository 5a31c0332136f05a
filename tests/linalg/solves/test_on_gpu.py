"""What the emulator cannot show: large sizes, memory, streams and graphs."""

import pytest
import torch
from support.matrices import damped_gram
from support.solves import CASES, result_and_gradients
from torch.testing import assert_close

import trilith

pytestmark = pytest.mark.gpu

WITHOUT_WAITING = {
    **{name: CASES[name].ours for name in ("solve_triangular", "cholesky_solve", "cholesky_inverse")},
    **{name: CASES[name].ours for name in ("triangular_inverse", "gaussian_log_prob-factor")},
    "factor and solve": lambda a, b: trilith.cholesky_solve(b, trilith.cholesky_ex(a).L),
    "solve_spd_ex": lambda a, b: trilith.solve_spd_ex(a, b).result,
    "logdet_spd_ex": lambda a, b: trilith.logdet_spd_ex(a).result,
    "inverse_cholesky_ex": lambda a, b: trilith.inverse_cholesky_ex(a).result,
    "gaussian_log_prob_ex": lambda a, b: trilith.gaussian_log_prob_ex(b.mT, a[:, None]).result,
}


@pytest.mark.parametrize("n", [13, 300])
@pytest.mark.parametrize("name", WITHOUT_WAITING)
def test_a_captured_forward_and_backward_pass_work_on_new_data(name, n):
    inputs, new_inputs = (CASES["solve_spd"].inputs(2, n=n, device="cuda", dtype=torch.float32) for _ in range(2))
    expected = result_and_gradients(WITHOUT_WAITING[name], *new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = result_and_gradients(WITHOUT_WAITING[name], *inputs)
    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(captured, expected, rtol=0, atol=0)


def test_a_captured_graph_refreshes_info_and_cannot_raise():
    a = damped_gram(2, n=40).cuda()
    trilith.logdet_spd(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        info = trilith.logdet_spd_ex(a).info
        with pytest.raises(trilith.TrilithError, match="use logdet_spd_ex"):
            trilith.logdet_spd(a)
    for expected in ([0, 1], [0, 0]):
        a[1].neg_()
        graph.replay()
        assert info.tolist() == expected


def test_work_goes_to_the_current_stream(function):
    a, b = function.inputs(2, n=300, device="cuda", dtype=torch.float32)
    expected = result_and_gradients(function.ours, a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(a)
        torch.cuda._sleep(2**26)  # a launch on another stream would overtake the copy
        assert_close(result_and_gradients(function.ours, late.copy_(a), b), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("batch", "n", "k"), [(70_000, 2, 1), (300, 33, 40), (3, 1001, 1), (1, 2100, 2100)])
def test_sizes_that_fill_the_gpu(function, dtype, batch, n, k):
    a, b = function.inputs(batch, n=n, k=k, device="cuda")
    results = result_and_gradients(function.ours, a.to(dtype), b.to(dtype))
    for ours, exact in zip(results, result_and_gradients(function.theirs, a, b), strict=True):
        assert (ours - exact).norm() <= 200 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("name", ["solve_triangular", "cholesky_solve", "solve_spd", "gaussian_log_prob"])
def test_one_matrix_for_100_000_right_hand_sides_is_not_copied(name):
    a, _ = CASES[name].inputs(n=1024, device="cuda", dtype=torch.float32)
    b = torch.randn(100_000, 1024, 1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = CASES[name].ours(a, b)
    assert torch.cuda.max_memory_allocated() - before < 5 * b.nbytes
    assert_close(result[-2:], CASES[name].theirs(a, b[-2:]), rtol=1e-4, atol=1e-4)

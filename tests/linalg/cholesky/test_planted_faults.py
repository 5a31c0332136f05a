"""The emulator is only worth its place if a broken kernel fails in it."""

import pytest
import torch
from support.matrices import ORDERS, damped_gram

import trilith

FAULTS = {
    "no warp barrier": ("in_warp", "= entry;\n  __syncwarp();", "= entry;"),
    "no wait for the column": ("in_block", "arrive_and_wait(kColumnBarrier,", "arrive(kColumnBarrier,"),
    "a product left out": ("in_block", "multiply_add(small, a.low, b.high);", ""),
    "announced too early": ("tile_graph", "announcer = 0) {\n  __syncthreads();", "announcer = 0) {"),
    "no wait for a tile": ("tile_graph", "await_both(above.done, task.column + 1,", "await_both(above.done, 0,"),
    "no wait for a copy": ("tile_graph", "<Ring::kStages - 2>();", "<Ring::kStages - 1>();"),
    "no tickets": ("tile_graph", "atomicAdd(&tickets.value, 1)", "blockIdx.x"),
}


def is_right(a):
    try:
        return torch.allclose(trilith.cholesky_ex(a).L, torch.linalg.cholesky(a), rtol=0, atol=2e-5)
    except trilith.LaunchError:
        return False


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, monkeypatch, name):
    kernel_name, right, wrong = FAULTS[name]

    def faulty_source(kernel):
        assert kernel.source().count(right) == 1
        return kernel.source().replace(right, wrong)

    a = damped_gram(2, n=ORDERS[kernel_name], damping=0.1).float()
    assert is_right(a)
    monkeypatch.setattr(emulator, "source_of", faulty_source)
    assert not all(is_right(a) for _ in range(8))

"""The emulator is only worth its place if a broken kernel fails in it."""

from dataclasses import replace

import pytest
import torch
from support.emulator import Emulator
from support.matrices import ORDERS, damped_gram

import trilith
from trilith._jit import launcher

FAULTS = {
    "no warp barrier": ("in_warp", "= entry;\n  __syncwarp();", "= entry;"),
    "no wait for the turn": ("in_block", "bar_sync_either<kTurnBarrier>", "bar_arrive_either<kTurnBarrier>"),
    "no wait for a copy": ("in_block", "cp_async_wait_all(), __syncwarp();", ""),
    "a product left out": ("in_block", "a.low.pairs, b.high.pairs);", "Plane{}.pairs, b.high.pairs);"),
    "signalled too early": ("tile_graph", "written[slabs++].wait(phase);", "++slabs;"),
    "no wait for a slab": ("tile_graph", "kAllLanes, seen >= target", "kAllLanes, (seen = max(seen, target)) > 0"),
    "no wait for a free stage": ("tile_graph", "state.producer_acquire();", ""),
    "no wait for a product": (
        "tile_graph",
        "wgmma_wait_group<1>(), fence_operand(large)",
        "wgmma_wait_group<2>(), fence_operand(large)",
    ),
    "a static schedule": ("tile_graph", "graph.next_task()", "graph.task_for(blockIdx.x + phase * gridDim.x)"),
}


def is_right(a):
    try:
        return torch.allclose(trilith.cholesky_ex(a).L, torch.linalg.cholesky(a), rtol=0, atol=2e-5)
    except trilith.LaunchError:
        return False


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, name):
    kernel_name, right, wrong = FAULTS[name]

    a = damped_gram(n=ORDERS[kernel_name], damping=0.1).float()  # alone, so that its tasks run side by side
    assert is_right(a)
    emulator.plant(right, wrong)
    assert not all(is_right(a) for _ in range(8))


def test_a_leading_slab_that_is_not_awaited_is_caught(monkeypatch, seed):
    """Only with SMs to spare is the chain the limit."""
    emulator = Emulator(replace(trilith.device_info("sm_90"), sm_count=8), seed)
    monkeypatch.setattr(launcher, "current", emulator)
    a = damped_gram(n=ORDERS["tile_graph"], damping=0.1).float()
    assert is_right(a)
    emulator.plant("if (is_signalled || !any_lane(", "if (true || !any_lane(")
    assert not all(is_right(a) for _ in range(80))  # its reader is slow to emulate, and so mostly late

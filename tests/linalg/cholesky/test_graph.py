"""Every way in which the tile graph can cut up a batch, at sizes for which the planner would not choose it."""

from dataclasses import replace

import pytest
import torch
from support import bounds
from support.contract import assert_meets_contract
from support.emulator import Emulator
from support.matrices import damped_gram
from support.plans import forget_plans

import trilith
from trilith._bench.accuracy import backward_errors
from trilith._bench.matrices import rbf
from trilith._jit import launcher
from trilith._ops.potrf import plan


@pytest.fixture
def use_graph(device, monkeypatch):
    def use(tile, *, group=1, raster=1, is_chain_bound=False):
        if tile == 128 and not launcher.current.describe(0).has_wgmma:
            pytest.skip("needs Hopper")
        monkeypatch.setattr(plan, "_choose_schedule", lambda *_: plan.TileSchedule(tile, 1, group, raster))
        monkeypatch.setattr(plan, "_work_over_chain", lambda *_: 0 if is_chain_bound else 2)
        forget_plans()

    yield use
    forget_plans()


@pytest.mark.parametrize("tile", [64, 128])
def test_the_order_of_tasks_changes_no_bit(device, dtype, use_graph, tile):
    """The last group and the last raster are not full, and a matrix's first task follows another's last ones."""
    a = damped_gram(3, n=390).to(device, dtype)
    use_graph(tile)
    expected = trilith.cholesky(a)
    assert_meets_contract(a, expected)
    for group, raster in [(2, 3), (3, 2), (1, 16)]:
        use_graph(tile, group=group, raster=raster)
        assert torch.equal(trilith.cholesky(a), expected)


@pytest.mark.parametrize("tile", [64, 128])
@pytest.mark.parametrize("length", [0.05, 0.3], ids=["as floats", "as planes"])
def test_leading_slabs_meet_the_contract_whatever_an_earlier_call_left(device, dtype, use_graph, tile, length):
    use_graph(tile, is_chain_bound=True)
    for _ in range(2):
        a = rbf(torch.rand(1, 275, 2, dtype=dtype, device=device), length=length, noise=1e-2)
        assert bounds.cholesky(trilith.cholesky(a), a) <= bounds.c_for(275, is_random=True)


@pytest.mark.parametrize("tile", [64, 128])
def test_a_nan_that_looks_like_an_unwritten_slab_is_reported(device, dtype, use_graph, tile):
    use_graph(tile, is_chain_bound=True)
    a = damped_gram(n=310).to(device, dtype)
    a[130, 127:128].view(torch.int32).fill_(-1)
    assert trilith.cholesky_ex(a).info == 131


@pytest.mark.parametrize("device", ["emulator"], indirect=True)
def test_a_late_flag_for_leading_slabs_hangs_nothing(device, use_graph):
    """The diagonal tile needs only their data, so it could raise its row's flag first, and see it lowered again."""
    use_graph(64, is_chain_bound=True)
    a = damped_gram(n=310).float()
    expected = trilith.cholesky(a)
    before_last_flag = "if (task.is_diagonal()) report_failure(graph, shared, task);"
    delay = "else for (int turn = 0; turn < 300; ++turn) load_relaxed(&shared.failure);"
    launcher.current.plant(before_last_flag, before_last_flag + delay)
    for _ in range(3):
        assert torch.equal(trilith.cholesky(a), expected)


@pytest.mark.parametrize("tile", [64, 128])
def test_in_place_in_either_triangle(device, dtype, use_graph, tile):
    use_graph(tile, is_chain_bound=True)
    a = damped_gram(n=323).to(device, dtype)
    expected = trilith.cholesky(a)
    lower, upper = a.clone(), a.clone()
    assert torch.equal(trilith.cholesky(lower, out=lower), expected)
    assert torch.equal(trilith.cholesky(upper, upper=True, out=upper), expected.mT)


@pytest.mark.parametrize("tile", [64, 128])
def test_each_matrix_reports_its_own_first_failure(device, dtype, use_graph, tile):
    use_graph(tile, group=2)
    a = torch.eye(310, dtype=dtype, device=device).repeat(4, 1, 1)
    a[0, 5, 5] = a[0, 200, 200] = a[2, 128, 128] = a[3, 309, 309] = -1
    assert trilith.cholesky_ex(a).info.tolist() == [6, 0, 129, 310]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86"])
@pytest.mark.parametrize("batch", [1, 5], ids=["a block to an SM", "two"])
def test_gpus_without_hopper_s_instructions(monkeypatch, seed, dtype, architecture, batch):
    device = replace(trilith.device_info(architecture), sm_count=2)
    monkeypatch.setattr(launcher, "current", Emulator(device, seed))
    a = damped_gram(batch, n=310).to(dtype)
    assert_meets_contract(a, trilith.cholesky(a))
    if dtype == torch.float32:
        errors = backward_errors(a, trilith.cholesky(a, precision="fast"))
        assert 1e-6 < errors.min() <= errors.max() < 2.0**-11

"""Hopper's warp-specialised kernel: each tile, the edges, and the operands that it leaves to Triton's kernel."""

import contextlib
import dataclasses
import random as picking

import pytest
import torch
from support.emulator import Emulator
from support.products import FP8, assert_rounded_once, plan_like, random, scattered, type_name, whole_numbers

import trilith
from trilith._jit import launcher
from trilith._ops.gemm import sm90_plan
from trilith._ops.gemm.product import Sizes

H100 = trilith.device_info("sm_90")


@pytest.fixture
def hopper(device):
    if not launcher.current.describe(0).has_wgmma:
        pytest.skip("needs sm_90")
    return device


def hopper_plan(dtype, device, rows=64, columns=128, split_k=1, precision="full"):
    plan, tile = plan_like(4096, 4096, 4096, dtype, device, precision=precision), (rows, columns, 128 // dtype.itemsize)
    stages = sm90_plan.stages(tile, launcher.current.describe(0))
    return dataclasses.replace(plan, tile=tile, warps=sm90_plan.warps(tile), stages=stages, split_k=split_k)


def operands(m, n, k, dtype, device):
    return whole_numbers(m, k, dtype=dtype, device=device), whole_numbers(n, k, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [(dtype, tile[:2]) for dtype in (torch.half, FP8[0]) for tile in sm90_plan.tiles(dtype, "full", H100)],
    ids=lambda value: type_name(value) or str(value),
)
def test_every_tile(hopper, dtype, tile):
    x, weight = operands(200, 264, 272, dtype, hopper)
    result = trilith.linear(x, weight, out_dtype=torch.float32, plan=hopper_plan(dtype, hopper, *tile))
    assert torch.equal(result, x.float() @ weight.float().T)


@pytest.mark.parametrize("split_k", [1, 3, 7])
@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "full"), (FP8[1], "fast")], ids=type_name)
def test_ragged_sizes_and_any_result(hopper, dtype, precision, split_k, seed):
    pick, plan = picking.Random(seed), hopper_plan(dtype, hopper, split_k=split_k, precision=precision)
    for m, n, k in ((1, 1, 6416), (63, 130, 1040), (130, 67, 528)):
        x, weight = operands(m, n, k, dtype, hopper)
        out = scattered(torch.zeros(m, n, device=hopper), pick)
        trilith.linear(x, weight, out_dtype=out.dtype, precision=precision, plan=plan, out=out)
        assert torch.equal(out, x.float() @ weight.float().T)
        storage = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
        assert storage.isnan().sum() == storage.numel() - out.numel()


@pytest.mark.parametrize("n", [262, 264])
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_gated_result_in_place(hopper, n, split_k):
    x, weight = (random(rows, 192, dtype=torch.half, device=hopper) / 4 for rows in (100, n))
    bias, residual = (random(*shape, dtype=torch.half, device=hopper) for shape in ((n,), (100, n // 2)))
    gates, ups = (x.double() @ weight.double().T + bias).chunk(2, -1)
    exact, plan = residual + gates * gates.sigmoid() * ups, hopper_plan(torch.half, hopper, split_k=split_k)
    trilith.linear(x, weight, bias, activation="swiglu", residual=residual, plan=plan, out=residual)
    assert_rounded_once(residual, exact)


@pytest.mark.parametrize("dtype", [*FP8, torch.bfloat16], ids=type_name)
def test_narrow_results_are_rounded_to_nearest_and_keep_nan(hopper, dtype):
    x, weight = operands(70, 128, 128, torch.half, hopper)
    x[0], x[1] = torch.nan, 30_000 * x[1]
    exact = (x.float() @ weight.float().T).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    result = trilith.linear(x, weight, out_dtype=dtype, plan=hopper_plan(torch.half, hopper))
    torch.testing.assert_close(result.float(), exact.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_blas_s_rules_for_zeros(hopper, monkeypatch):
    monkeypatch.setattr(sm90_plan, "is_worth_it", lambda *_: True)
    a, b = operands(71, 136, 128, torch.half, hopper)
    c, zero = torch.full((71, 136), torch.nan, device=hopper).half(), torch.zeros((), device=hopper)
    assert torch.equal(trilith.blas.gemm(a, b.T, c, alpha=2, beta=zero), 2 * a @ b.T)
    assert torch.equal(trilith.blas.gemm(a * torch.nan, b.T, c, alpha=zero, beta=0.5), a @ b.T)


def test_both_kernels_take_a_factor_that_underflows_for_zero(hopper):
    (x, weight), plan = operands(70, 128, 128, torch.half, hopper), hopper_plan(torch.half, hopper)
    residual = torch.full((128,), torch.inf, device=hopper)
    for laid_out in (weight, weight.T.contiguous().T):
        assert torch.equal(trilith.linear(x, laid_out, residual=residual, beta=1e-50, plan=plan), x @ weight.T)


@pytest.mark.parametrize("tile", [(16, 64), (64, 256), (176, 256)])
def test_a_sm90_plan_also_serves_other_operands(hopper, tile):
    (x, weight), plan = operands(100, 130, 128, torch.half, hopper), hopper_plan(torch.half, hopper, *tile)
    batch = x.view(2, 50, 128), weight.view(2, 65, 128).mT
    for a, b in ((x, weight.T.contiguous()), (x[:, 1:], weight.T[1:]), batch):
        assert torch.equal(trilith.matmul(a, b, plan=plan), a @ b)


@pytest.fixture
def with_all_sms(hopper, monkeypatch, seed):
    if hopper.type == "cpu":
        monkeypatch.setattr(launcher, "current", Emulator(H100, seed))
    return hopper


@pytest.mark.parametrize(("rows", "columns", "split_k"), [(16, 64, 4), (80, 64, 3), (64, 128, 2)])
def test_a_cluster_adds_up_its_parts_and_finishes_them(with_all_sms, rows, columns, split_k):
    plan = hopper_plan(torch.half, with_all_sms, rows, columns, split_k)
    for m, n, k in (rows - 6, 72, 64), (rows + 9, 136, 392):
        assert sm90_plan.adds_in_cluster(plan.tile, split_k, plan.stages, Sizes(m, n, k, 1), H100)
        x, weight = operands(m, n, k, torch.half, with_all_sms)
        bias, out = (whole_numbers(*shape, dtype=torch.float32, device=with_all_sms) for shape in ((n,), (m, n)))
        exact = (x.float() @ weight.float().T + bias).relu() + out
        trilith.linear(x, weight, bias, activation="relu", residual=out, out_dtype=out.dtype, plan=plan, out=out)
        assert torch.equal(out, exact)


def test_a_thin_and_deep_product_is_one_launch(monkeypatch):
    monkeypatch.setattr(launcher, "current", emulator := Emulator(H100))
    x, weight = operands(3, 512, 2048, torch.half, "cpu")
    assert torch.equal(trilith.linear(x, weight, out_dtype=torch.float32), x.float() @ weight.float().T)
    assert [launch.cluster > 1 for launch in emulator.launches] == [True]


FAULTS = {
    "no wait for a free stage": ("state.producer_acquire();", ""),
    "a stage released too early": ("wgmma_wait_group<kSubtiles>();", "wgmma_wait_group<2 * kSubtiles>();"),
    "no wait for the last product": ("  }\n  wgmma_wait_group<0>();", "  }"),
    "no wait for the staging buffer": ("i % 4];\n  }\n  __syncwarp();", "i % 4];\n  }"),
    "shifted rows stored twice": ("row >= task.first_owned_row && row < end", "row < end"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, name):
    (x, weight), (right, wrong) = operands(70, 128, 1024, torch.half, "cpu"), FAULTS[name]

    def is_right():
        out = torch.ones(70, 128, dtype=torch.half)
        with contextlib.suppress(trilith.LaunchError):
            trilith.linear(x, weight, residual=out, plan=hopper_plan(torch.half, "cpu"), out=out)
            return torch.equal(out, x @ weight.T + 1)

    assert is_right()
    emulator.plant(right, wrong)
    assert not all(is_right() for _ in range(8))

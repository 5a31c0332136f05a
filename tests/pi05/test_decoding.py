"""The expert's attention in a cluster, against the plain formula."""

import contextlib
from dataclasses import replace

import pytest
import torch
from support.emulator import Emulator

import trilith
from trilith._jit import launcher
from trilith._torch.operation import launch
from trilith.pi05._network import decoding

HEADS, HEAD = 8, 256
FP8 = torch.float8_e4m3fn
SMALL_HOPPER = replace(trilith.device_info("sm_90"), sm_count=20)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch, seed):
    if request.param == "cpu":
        monkeypatch.setattr(launcher, "current", Emulator(SMALL_HOPPER, seed))
    elif not trilith.device_info().has_wgmma:
        pytest.skip("needs sm_90")
    return request.param


def drawn(tokens, capacity, valid, dtype, device):
    q = 3 * torch.randn(1, tokens, HEADS, HEAD, device=device).to(dtype)
    keys, values = torch.randn(2, capacity, HEAD, device=device).to(dtype)
    keys[valid:] = values[valid:] = torch.nan
    return q, keys, values, torch.tensor(valid, device=device)


def attended(q, keys, values, valid, out_scale=None):
    out = torch.full(q.shape, torch.nan, device=q.device).to(q.dtype if out_scale is None else FP8)
    cache = {"k": keys[None, :, None], "v": values[None, :, None], "valid": valid, "fresh_keys": q.shape[1]}
    assert launch(decoding.build, out=out, q=q, out_scale=out_scale, **cache)
    return out.double() * (1 if out_scale is None else out_scale)


def assert_attends(q, keys, values, valid, out_scale=None):
    weights = (q.double() @ keys[:valid].double().T / HEAD**0.5).softmax(-1)
    exact, sizes = weights @ values[:valid].double(), weights @ values[:valid].double().abs()
    bound = sizes * torch.finfo(q.dtype).eps + 1e-6
    if out_scale is not None:
        bound += exact.abs() * torch.finfo(FP8).eps / 2 + out_scale * 2**-10
    assert ((attended(q, keys, values, valid, out_scale) - exact).abs() <= bound).all()


@pytest.mark.parametrize(
    ("tokens", "capacity", "valid", "dtype"),
    [
        (1, 17, 1, torch.half),
        (3, 586, 570, torch.bfloat16),
        (4, 586, 129, torch.bfloat16),
        (11, 128, 128, torch.half),
        (5, 1024, 1023, torch.bfloat16),
    ],
)
def test_any_number_of_rows_and_keys(hopper, tokens, capacity, valid, dtype):
    assert_attends(*drawn(tokens, capacity, valid, dtype, hopper))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "capacity"), [(10, 586), (15, 1007), (16, 1024)])
def test_a_policy_s_sizes(tokens, capacity):
    if not trilith.device_info().has_wgmma:
        pytest.skip("needs sm_90")
    assert_attends(*drawn(tokens, capacity, capacity - 7, torch.bfloat16, "cuda"))


def test_an_fp8_result_is_scaled(hopper):
    assert_attends(*drawn(2, 100, 90, torch.bfloat16, hopper), torch.tensor(0.02, device=hopper))


@pytest.mark.parametrize("spoilt", ["keys", "values"])
def test_nan_in_the_cache_reaches_the_result(hopper, spoilt):
    q, keys, values, valid = drawn(1, 17, 17, torch.half, hopper)
    {"keys": keys, "values": values}[spoilt][16, 200] = torch.nan
    assert attended(q, keys, values, valid)[..., 200].isnan().all()


FAULTS = {
    "no wait for the queries": ("warp.load_the_rest(), __syncthreads();", "warp.load_the_rest();"),
    "no wait for the weights": ("warp.share_weights(), __syncthreads();", "warp.share_weights();"),
    "no wait for the parts": ("shared.has_parts.wait_for_cluster(0);", ""),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, name):
    monkeypatch.setattr(launcher, "current", emulator := Emulator(SMALL_HOPPER))
    problem = drawn(1, 17, 17, torch.half, "cpu")
    right = attended(*problem)
    emulator.plant(*FAULTS[name])
    with contextlib.suppress(trilith.LaunchError):
        assert not torch.equal(attended(*problem), right)

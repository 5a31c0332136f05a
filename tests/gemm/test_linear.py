import math

import pytest
import torch
from support.products import FP8, assert_rounded_once, plan_like, random, type_name, whole_numbers
from torch.nn import functional

import trilith

M, N, K = 150, 96, 256


def gelu(x):
    return functional.gelu(x, approximate="tanh")


ACTIVATIONS = {
    None: lambda y: y,
    "relu": functional.relu,
    "gelu_tanh": gelu,
    "silu": functional.silu,
    "geglu": lambda y: gelu(y[..., : N // 2]) * y[..., N // 2 :],
    "swiglu": lambda y: functional.silu(y[..., : N // 2]) * y[..., N // 2 :],
}


def check_everything_fused(device, dtype, activation, plan=None):
    def term(*shape):
        return random(*shape, dtype=torch.float32, device=device)

    wide = torch.float64 if dtype == torch.float64 else torch.float32
    x, weight = (random(*shape, dtype=dtype, device=device) for shape in ((2, M // 2, K), (N, K)))
    bias, x_scale, weight_scale = term(N), term(2, M // 2, 1) / 16, term(N)
    y = ACTIVATIONS[activation](x_scale.double() * weight_scale * (x.double() @ weight.double().T) + bias)
    residual, gate = term(*y.shape).to(wide), term(y.shape[-1])
    exact = (0.1 * residual.double() + gate * y) / 4

    options = {"residual_gate": gate, "x_scale": x_scale, "weight_scale": weight_scale, "out_dtype": wide, "plan": plan}
    options |= {"beta": 0.1, "out_scale": term(1).fill_(4), "activation": activation}
    assert trilith.linear(x, weight, bias, residual=residual, out=residual, **options) is residual
    assert_rounded_once(residual, exact, slack=5e-4 if dtype in FP8 else 4e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=type_name)
def test_every_activation(any_device, dtype, activation):
    check_everything_fused(any_device, dtype, activation)


@pytest.mark.parametrize("activation", ["gelu_tanh", "geglu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.half, FP8[0]], ids=type_name)
@pytest.mark.parametrize("like", [(4096, 4096, 4096), (500, 500, 50_000)], ids=str)
def test_epilogues_after_packing_and_after_a_split(device, require_type, like, dtype, activation):
    require_type(dtype)
    check_everything_fused(device, dtype, activation, plan_like(*like, dtype, device))


def test_row_scaled_fp8_that_is_ragged_and_not_aligned(device, require_type):
    require_type(FP8[0])
    memory, weight = (whole_numbers(*shape, dtype=FP8[0], device=device) for shape in ((1 + 257 * 64,), (16, 32)))
    x, x_scale = memory[1:].view(2 * 257, 32)[::2], torch.arange(257.0, device=device)[:, None]
    result = trilith.linear(x, weight, x_scale=x_scale, out_dtype=torch.float32)
    assert torch.equal(result.double(), x_scale * (x.double() @ weight.double().T))


@pytest.mark.parametrize("dtype", FP8, ids=type_name)
def test_an_fp8_result_saturates_and_keeps_nan(any_device, require_type, dtype):
    require_type(dtype)
    x = torch.tensor([[3.0], [1e6], [-math.inf], [math.nan]], device=any_device)
    result = trilith.linear(x, torch.ones(1, 1, device=any_device), out_scale=2, out_dtype=dtype)
    expected = torch.tensor([1.5, torch.finfo(dtype).max, torch.finfo(dtype).min, math.nan])
    torch.testing.assert_close(result.float().cpu()[:, 0], expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_activations_at_the_extremes(any_device, activation):
    x = torch.tensor([[math.nan], [math.inf], [1e30], [-1e30], [-200], [0]], device=any_device)
    result = trilith.linear(x, torch.ones(1, 1, device=any_device), activation=activation)
    torch.testing.assert_close(result, x.relu(), equal_nan=True, rtol=0, atol=1e-30)


def test_scales_may_be_numbers_and_a_zero_beta_ignores_nan(any_device):
    x, weight = torch.ones(4, device=any_device), torch.ones(3, 4, device=any_device)
    residual = torch.full((3,), math.nan, device=any_device)
    for beta in (0, x.new_zeros(())):
        assert trilith.linear(x, weight, x_scale=0.5, weight_scale=3, residual=residual, beta=beta).tolist() == [6] * 3

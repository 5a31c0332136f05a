"""Buckets, graphs, FP8's outliers, and the full model's kernels on other GPUs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.checkpoints import CHUNK, tiny_weights
from support.compiling import Recorder, assert_compile_for
from support.oracle import random_inputs

import trilith
from trilith._bench.accuracy import relative_error
from trilith._jit import launcher
from trilith._jit.triton_compiler import compile_for
from trilith._jit.triton_kernel import TritonKernel
from trilith.pi05 import Policy
from trilith.pi05._layout import PREFIX
from trilith.pi05._network import network
from trilith.pi05._network.projection import Projection, Storage
from trilith.pi05._network.saturation import Ledger
from trilith.pi05._random import FULL, TINY, random_state_dict


def policy_on(device, dtype="bf16", weights=None):
    return Policy.from_state_dict(weights or tiny_weights(), chunk=CHUNK, steps=2, dtype=dtype, device=device)


def test_padding_changes_no_action(monkeypatch):
    policy, inputs = policy_on("cpu", "fp32"), random_inputs(TINY, 1, 5, CHUNK)
    padded = policy.sample(*inputs)
    monkeypatch.setattr(network, "BUCKET", 1)
    torch.testing.assert_close(padded, policy.sample(*inputs))


def with_outliers(weights):
    """As in the released model: for a few tokens, one input of a `down` product is a million times the typical one."""
    weights, mlp = {name: weight.clone() for name, weight in weights.items()}, f"{PREFIX}.layers.0.mlp"
    weights[f"{mlp}.gate_proj.weight"][0] *= 300
    weights[f"{mlp}.up_proj.weight"][0] *= 300
    weights[f"{mlp}.down_proj.weight"][:, 0] = 0
    return weights


def test_a_product_whose_input_has_outliers_stays_in_16_bits_and_costs_no_accuracy(quick_device):
    def error_and_wide_products(weights):
        policy = policy_on(quick_device, "fp8", weights)
        wide = list(policy.calibrate([sample]).bf16_products)
        exact = policy_on("cpu", "fp32", weights)._sampler.network.trace(*inputs)
        return relative_error(policy._sampler.network.trace(*inputs).values[1].cpu(), exact.values[1].double()), wide

    sample, (images, *rest) = (random_inputs(TINY, 1, 5, CHUNK) for _ in range(2))
    inputs = images.movedim(1, -1), *rest
    (usual, none), (error, wide) = map(error_and_wide_products, (tiny_weights(), with_outliers(tiny_weights())))
    assert (none, wide) == ([], ["prefix.0.down"])
    assert error < 1.2 * usual


def test_inputs_may_be_twice_the_calibration_s_largest_before_they_saturate():
    product = Projection(torch.eye(16), None, Storage(torch.device("cpu"), torch.bfloat16, has_fp8=True))
    extent = product.start_measuring()
    product(torch.full((1, 16), 3.5, dtype=torch.bfloat16))
    product.scale_for(extent, Ledger(16, torch.device("cpu")))
    stored, _ = trilith.nn.quantize_fp8(torch.tensor([[3.5, 7.0, 9.0, -9.0] * 4]), product.input_scale)
    assert product(stored)[0, :4].tolist() == [3.5, 7, 7, -7]


@pytest.mark.gpu
def test_one_graph_serves_a_bucket_whatever_came_before():
    policy, (images, tokens, noise) = policy_on("cuda"), random_inputs(TINY, 2, 33, CHUNK)
    graphs = policy._sampler.network._graphs
    with mock.patch.object(graphs, "capture", wraps=graphs.capture) as capture:
        first, *_, again = (policy.sample(images, tokens[:length], noise) for length in (7, 32, 1, 20, 7))
        assert capture.call_count == 1
        policy.sample(images, tokens, noise)
        assert capture.call_count == 2
    assert torch.equal(first, again)
    assert relative_error(first.cpu(), policy_on("cpu", "fp32").sample(images, tokens[:7], noise).double()) < 0.02


@pytest.mark.gpu
def test_a_policy_outlasts_a_shutdown_and_a_new_calibration():
    policy, inputs = policy_on("cuda", "fp8"), random_inputs(TINY, 1, 5, CHUNK)
    policy.calibrate([inputs])
    first = policy.sample(*inputs)
    trilith.shutdown()
    assert torch.equal(policy.sample(*inputs), first)
    policy.calibrate([random_inputs(TINY, 1, 5, CHUNK)])
    assert 0 < relative_error(policy.sample(*inputs), first.double()) < 0.2


@pytest.mark.gpu
def test_a_dropped_policy_frees_its_memory_at_once():
    def use_a_policy():
        policy_on("cuda").sample(*random_inputs(TINY, 1, 5, CHUNK))
        return torch.cuda.memory_allocated()

    gc.collect()
    gc.disable()
    try:
        assert use_a_policy() == use_a_policy()
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "chunk"), [("fp8", 10), ("bf16", 50)])
def test_kernels_that_start_early_give_the_bits_of_kernels_that_wait_even_under_load(dtype, chunk):
    sizes = FULL._replace(vision_layers=2, layers=3, vocabulary=512)
    policy = Policy.from_state_dict(random_state_dict(sizes, device="cuda"), chunk=chunk, dtype=dtype)
    all_inputs = [random_inputs(sizes, 2, length, chunk, "cuda") for length in (40, 48, 64)]
    policy.calibrate(all_inputs)

    def queue_and_wait(*arguments):
        queue(*arguments)
        torch.cuda.synchronize()

    def keep_the_gpu_busy():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.ones(2048, 2048, device="cuda")
            for _ in range(1000):
                x @ x

    queue = launcher.current.queue
    with (
        mock.patch.object(launcher.current, "queue", queue_and_wait),
        mock.patch.object(policy._sampler.network, "_graphs", None),
    ):
        expected = [policy.sample(*inputs) for inputs in all_inputs]
    policy.sample(*all_inputs[0])
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(keep_the_gpu_busy)
        for _ in range(100):
            assert all(map(torch.equal, (policy.sample(*inputs) for inputs in all_inputs), expected))
        busy.result()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "dtype", "chunk"),
    [("sm_80", "fp16", 10), ("sm_86", "bf16", 50), ("sm_89", "fp8", 50), ("sm_100", "fp8", 10), ("sm_120", "fp8", 10)],
)
def test_the_full_model_s_kernels_compile_for_other_gpus(architecture, dtype, chunk, monkeypatch):
    """It needs no GPU, only more time than the other tests have."""
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    weights = random_state_dict(FULL._replace(vision_layers=1, layers=2, vocabulary=512), dtype=torch.bfloat16)
    model = Policy.from_state_dict(weights, chunk=chunk, steps=1, dtype=dtype, device="cpu")._sampler.network
    model.calibration = dict.fromkeys(model._scales._products, torch.ones(2))
    images, tokens, noise = random_inputs(TINY, 2, 48, chunk)
    recorder.kernels.clear()
    model.sample(images.movedim(1, -1), tokens, noise)
    in_triton = {kernel for kernel in recorder.kernels if isinstance(kernel, TritonKernel)}
    assert_compile_for(architecture, recorder.kernels - in_triton)
    for kernel in in_triton:
        assert compile_for(kernel, trilith.device_info(architecture)).cubin.startswith(b"\x7fELF")

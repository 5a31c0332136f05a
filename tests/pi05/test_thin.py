"""The expert's own kernels, against the general operators that define them."""

from unittest import mock

import pytest
import torch
from support.compiling import Recorder, adds_in_float32
from support.transformer import PLAIN, assert_near, rope_table

import trilith
from trilith._jit import launcher
from trilith._jit.triton_compiler import compile_for
from trilith.pi05._network import thin
from trilith.pi05._network.projection import Projection, Storage
from trilith.pi05._network.saturation import Ledger
from trilith.pi05._network.thin import functions
from trilith.pi05._network.thin.plan import plan_thin

HEAD = 32


@pytest.fixture(params=["bf16", "fp16", "fp8"])
def storage(request, device, require_type):
    if request.param == "fp8":
        require_type(torch.float8_e4m3fn)
    return Storage(device, torch.half if request.param == "fp16" else torch.bfloat16, request.param == "fp8")


def projection(columns, depth, storage):
    made = Projection(torch.randn(columns, depth) * torch.rand(columns, 1) / depth**0.5, None, storage)
    if storage.has_fp8:
        made.scale_for(torch.tensor([4.0, 1.0]), Ledger(depth, storage.device))
    return made


def input_for(reader, rows):
    x = torch.randn(rows, reader.weight.shape[1], device=reader.weight.device)
    return (x if reader.input_scale is None else x / reader.input_scale).to(reader.input_dtype)


def assert_as_defined(function, storage):
    with mock.patch.object(functions, "launch", wraps=functions.launch) as run:
        results = function()
    assert run.call_count == 1
    with mock.patch.object(launcher, "current", PLAIN):
        expected = function()
    for result, wanted in zip(results, expected, strict=True):
        assert_near(result, wanted, slack=torch.finfo(storage.dtype).eps)


@pytest.mark.parametrize("rows", [10, 50])
def test_queries_are_rotated_and_only_the_first_rows_of_the_caches_are_written(storage, rows):
    qkv = projection(4 * HEAD, 96, storage)
    x, table = input_for(qkv, rows), rope_table(rows, HEAD, torch.float32, first=500).to(storage.device)

    def rotated():
        caches = torch.ones(2, rows + 3, HEAD, dtype=storage.dtype, device=storage.device)
        return thin.rotated_queries(x, qkv, table, *caches).view(rows, -1), caches

    assert_as_defined(rotated, storage)


@pytest.mark.parametrize(("rows", "depth"), [(1, 64), (70, 64), (10, 3072)])
def test_geglu_is_stored_as_its_reader_takes_it(storage, rows, depth):
    gate_up, down = projection(192, depth, storage), projection(16, 96, storage)
    x = input_for(gate_up, rows)
    assert thin.gated(x, gate_up, down).dtype == down.input_dtype
    assert_as_defined(lambda: [thin.gated(x, gate_up, down)], storage)


@pytest.mark.parametrize("depth", [32, 4096])
def test_parts_add_up_to_the_product(storage, depth):
    down = projection(64, depth, storage)
    x = input_for(down, 10)
    assert len(thin.partial_sums(x, down)) > 1 or depth == 32
    assert_as_defined(lambda: [thin.partial_sums(x, down).sum(0)], storage)


@pytest.mark.parametrize("product", [thin.partial_sums, lambda x, down: down(x)], ids=["thin", "linear"])
@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "sm_120"])
def test_off_hopper_fp8_is_summed_in_float32(architecture, product, monkeypatch):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    down = projection(16_384, 1024, Storage(torch.device("cpu"), torch.bfloat16, has_fp8=True))
    product(input_for(down, 50), down)
    (kernel,) = recorder.kernels
    assert adds_in_float32(compile_for(kernel, trilith.device_info(architecture)).ptx) == (architecture != "sm_90")


def test_sizes_that_no_tile_divides_get_no_plan():
    device = trilith.device_info("sm_90")
    assert plan_thin(10, 1024, 2560, 256, 2, False, device)
    assert not plan_thin(10, 1000, 2560, 256, 2, False, device)
    assert not plan_thin(10, 1024, 240, 24, 2, False, device)

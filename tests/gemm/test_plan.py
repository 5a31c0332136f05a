import dataclasses
import re

import pytest
import torch
from support.compiling import Recorder, adds_in_float32, machine_code
from support.products import FLOATS, FP8, type_name

import trilith
from trilith._jit import launcher
from trilith._jit.device import ARCHITECTURES
from trilith._jit.kernel import Kernel
from trilith._jit.nvrtc import image_of, target_for
from trilith._jit.triton_compiler import compile_for
from trilith._ops.gemm import schedule

TYPES = [*FLOATS, FP8[0]]
SIZES = [0, 1, 50, 500, 5000, 100_000]


def supports(architecture, dtype):
    return trilith.device_info(architecture).capability >= {FP8[0]: (8, 9), torch.bfloat16: (8, 0)}.get(dtype, (7, 5))


def ptx_of(kernel, architecture):
    if not isinstance(kernel, Kernel):
        return compile_for(kernel, ARCHITECTURES[architecture]).ptx
    target = target_for(ARCHITECTURES[architecture].capability)
    assert image_of(kernel, target).startswith(b"\x7fELF")
    return image_of(kernel, target.replace("sm", "compute")).decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_product_has_a_plan_within_shared_memory(architecture):
    for dtype in filter(lambda dtype: supports(architecture, dtype), TYPES):
        for m, n, k in ((m, n, k) for m in SIZES for n in SIZES[1:] for k in SIZES[::2]):
            plan = trilith.plan_gemm(m, n, k, dtype, device=architecture)
            rows, columns, step = plan.tile
            assert plan.stages * (rows + columns) * step * dtype.itemsize <= ARCHITECTURES[architecture].shared_memory


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.half, FP8[0]], ids=type_name)
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"sm_87", "sm_103", "sm_110", "sm_121"}))
def test_kernels_compile_within_shared_memory_and_use_tensor_cores(monkeypatch, architecture, dtype):
    if not supports(architecture, dtype):
        with pytest.raises(trilith.UnsupportedDeviceError, match="needs sm_89 or later"):
            trilith.plan_gemm(1, 1, 1, dtype, device=architecture)
        return
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    monkeypatch.setattr(schedule, "suits_sm90", lambda _: False)
    for m, n, k in ((4096, 4096, 4096), (10, 1024, 8192)):
        x, weight, residual = (torch.empty(shape, dtype=dtype) for shape in ((m, k), (n, k), (m, n)))
        trilith.linear(x, weight, activation="silu", residual=None if dtype in FP8 else residual)
    code = "".join(ptx_of(kernel, architecture) for kernel in recorder.kernels)

    has_tensor_cores = architecture in ("sm_80", "sm_90") if dtype == torch.float64 else architecture != "sm_75"
    if has_tensor_cores:
        operand = {torch.float64: "f64", FP8[0]: "e4m3|f8f6f4"}.get(dtype, "f16")
        instruction = "wgmma" if architecture == "sm_90" and dtype != torch.float64 else "mma"
        assert re.search(rf"{instruction}\S*({operand})", code)
    assert "tf32" not in code


@pytest.mark.parametrize("architecture", ["sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("precision", ["full", "fast"])
def test_only_full_precision_moves_fp8_sums_out_of_the_tensor_core(monkeypatch, architecture, precision):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    monkeypatch.setattr(schedule, "suits_sm90", lambda _: False)
    x = torch.empty(4096, 4096, dtype=FP8[0])
    trilith.matmul(x, x.mT, precision=precision)
    (kernel,) = recorder.kernels
    assert adds_in_float32(compile_for(kernel, ARCHITECTURES[architecture]).ptx) == (precision == "full")


@pytest.mark.parametrize("architecture", ["sm_89", "sm_100", "sm_120"])
def test_off_hopper_no_step_of_a_full_fp8_product_is_longer_than_128(architecture):
    for m in SIZES[1:]:
        assert trilith.plan_gemm(m, 64, 100_000, FP8[0], device=architecture).tile[2] <= 128
    with pytest.raises(trilith.ArgumentError, match=r"a depth from \(32, 64, 128\)"):
        trilith.plan_gemm(64, 64, 4096, FP8[0], tile=(64, 64, 256), device=architecture)


@pytest.mark.parametrize(
    ("out_dtype", "residual_dtype"),
    [(torch.float32, None), (torch.half, torch.float32), (torch.half, torch.half), (FP8[0], torch.half)],
    ids=type_name,
)
def test_the_widest_tiles_leave_room_for_any_epilogue(monkeypatch, out_dtype, residual_dtype):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    x = torch.empty(4096, 4096, dtype=torch.half)
    whole = residual_dtype and torch.empty_like(x, dtype=residual_dtype)
    plan = trilith.plan_gemm(4096, 4096, 4096, torch.half, tile="wide", device="sm_90")
    trilith.linear(x, x, residual=whole, residual_gate=whole, out_dtype=out_dtype, plan=plan)
    (kernel,) = recorder.kernels
    assert compile_for(kernel, ARCHITECTURES["sm_90"]).shared_bytes > 140_000


@pytest.mark.parametrize("dtype", [*FLOATS[1:], *FP8], ids=type_name)
def test_the_sm90_kernel_compiles_for_every_type_of_addend_and_result(monkeypatch, dtype):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    a, c = torch.empty(4096, 512, dtype=FP8[0]), torch.empty(4096, 4096, dtype=dtype)
    trilith.blas.gemm(a, a.mT, c, alpha=2, beta=torch.ones((), dtype=torch.float64))
    (kernel,) = recorder.kernels
    assert image_of(kernel, "sm_90a").startswith(b"\x7fELF")


def test_the_smallest_sm90_kernel_has_the_registers_that_its_warps_share_out(monkeypatch):
    """With fewer, the warps that ask for more would wait for ever."""
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    x = torch.empty(256, 512, dtype=torch.half)
    trilith.linear(x, x, plan=trilith.plan_gemm(256, 256, 512, torch.half, tile=(64, 128, 64), device="sm_90"))
    (kernel,) = (kernel for kernel in recorder.kernels if isinstance(kernel, Kernel))
    assert "REG:168 " in machine_code(image_of(kernel, "sm_90a"), "-res-usage")


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_named_tile_shapes(dtype):
    tiles = {
        name: trilith.plan_gemm(4096, 4096, 4096, dtype, tile=name, device="sm_90").tile
        for name in ("square", "tall", "wide")
    }
    assert tiles["square"][0] == tiles["square"][1]
    assert tiles["tall"][0] > tiles["tall"][1]
    assert tiles["wide"][0] < tiles["wide"][1]


@pytest.mark.parametrize("dtype", TYPES, ids=type_name)
def test_a_plan_s_own_tile_gives_that_plan(dtype):
    for sizes in ((10, 1024, 4096), (700, 4096, 1024), (4096, 4096, 4096)):
        plan = trilith.plan_gemm(*sizes, dtype, device="sm_90")
        assert trilith.plan_gemm(*sizes, dtype, tile=plan.tile, device="sm_90") == plan


def test_the_depth_is_split_only_where_tiles_are_too_few():
    def split_k(*sizes):
        return trilith.plan_gemm(*sizes, torch.half, device="sm_90").split_k

    assert split_k(64, 64, 100_000) > 8
    assert split_k(10, 1024, 16_384) > 1
    assert split_k(4096, 4096, 100_000) == split_k(64, 64, 64) == 1


@pytest.mark.parametrize(("rows", "uses_pdl"), [(10, True), (50, False)])
def test_gathering_starts_early_only_if_it_has_few_sums(monkeypatch, rows, uses_pdl):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    trilith.matmul(torch.empty(rows, 4096, dtype=torch.half), torch.empty(4096, 1024, dtype=torch.half))
    (product,) = (kernel for kernel in recorder.kernels if kernel.function.__name__ == "product_kernel")
    assert len(recorder.kernels) == 2
    assert ("launch_dependents" in compile_for(product, ARCHITECTURES["sm_90"]).ptx) == uses_pdl


def test_a_plan_is_read_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        trilith.plan_gemm(1, 1, 1, torch.half, device="sm_80").warps = 1

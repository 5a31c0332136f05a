import itertools
import re
from dataclasses import replace

import pytest
import torch
from cuda.bindings import nvrtc
from support.compiling import ARCHITECTURES, assert_compile_for
from support.matrices import ORDERS

import trilith
from trilith._ops.potrf.plan import plan_cholesky

CASES = list(itertools.product([1, 7, 100, 5000], [*range(1, 330), 1000, 46_400], [torch.float32, torch.float64]))


def plans_for(architecture, precision="full"):
    return [plan_cholesky(*case, trilith.device_info(architecture), precision) for case in CASES]


def ptx_of(kernel, architecture):
    """Straight from NVRTC: cuda.core gives PTX only where there is a driver."""
    _, program = nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [f"-arch=compute_{architecture}".encode(), b"-default-device"])
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plans_fit_the_device_and_the_promised_workspace(architecture):
    for (batch, n, dtype), plan in zip(CASES, plans_for(architecture), strict=True):
        assert plan.launch.shared_bytes <= trilith.device_info(architecture).shared_memory
        workspace_bytes = plan.packed_bytes + 128 * plan.counters
        entry_bytes = 4.125 if dtype == torch.float32 else 8  # FP32 slabs also hold their blocks' forms
        assert workspace_bytes <= (n > 128) * batch * (n + 128) * (n + 256) / 2 * entry_bytes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_planned_kernel_compiles(architecture):
    plans = plans_for(architecture) + plans_for(architecture, "fast")
    assert_compile_for(architecture, {plan.launch.kernel for plan in plans})


@pytest.mark.parametrize("n", [ORDERS["in_block"], ORDERS["tile_graph"]])
@pytest.mark.parametrize(
    ("architecture", "dtype", "instructions"),
    [
        ("80", torch.float32, {"m16n8k16.row.col.f32.f16.f16.f32", "m16n8k8.row.col.f32.tf32.tf32.f32"}),
        ("80", torch.float64, {"m8n8k4.row.col.f64.f64.f64.f64"}),
        ("90", torch.float64, {"m16n8k16.row.col.f64.f64.f64.f64"}),
    ],
)
def test_products_are_on_tensor_cores(n, architecture, dtype, instructions):
    kernel = plan_cholesky(1000, n, dtype, trilith.device_info(f"sm_{architecture}")).launch.kernel
    ptx = ptx_of(kernel, architecture.replace("90", "90a"))
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", ptx)) == instructions


@pytest.mark.parametrize(("name", "n"), ORDERS.items())
def test_the_suite_s_orders_reach_every_kernel(name, n):
    for sm_count in (2, 132):
        device = replace(trilith.device_info("sm_90"), sm_count=sm_count)
        assert plan_cholesky(2, n, torch.float32, device).launch.kernel.entry == f"cholesky_{name}"


@pytest.mark.parametrize(("precision", "products"), [("full", 3 + 4), ("fast", 1)])
def test_hopper_s_long_products_are_by_warpgroups(precision, products):
    """Full precision has a loop without low * low, and one with it."""
    ptx = ptx_of(plan_cholesky(1, 4096, torch.float32, trilith.device_info("sm_90"), precision).launch.kernel, "90a")
    slabs_in_a_step = 2 if precision == "fast" else 1
    assert ptx.count("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16") == products * slabs_in_a_step


def test_groups_are_of_nearly_one_size():
    for batch in range(1, 700):
        group = plan_cholesky(batch, 1000, torch.float32, trilith.device_info("sm_90")).schedule.group
        assert -batch % group < batch / group


def test_a_type_with_no_kernel_is_not_taken_for_another_of_its_size():
    with pytest.raises(trilith.ArgumentError, match=r"no kernel for torch\.complex64"):
        plan_cholesky(1, 8, torch.complex64, trilith.device_info("sm_90"))


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(trilith.UnsupportedDeviceError, match="sm_80 or later, but T4 is sm_75"):
        plan_cholesky(1, 8, torch.float32, trilith.device_info("sm_75"))

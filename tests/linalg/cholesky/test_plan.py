import itertools
import re

import pytest
from cuda.bindings import nvrtc
from support.matrices import ORDERS

import trilith
from trilith._runtime.compiler import image_of, target_for
from trilith.linalg._cholesky.plan import plan_cholesky

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"]
CASES = list(itertools.product([1, 7, 100, 5000], [*range(1, 300), 1000, 46_400], [4, 8]))


def plans_for(architecture):
    return [plan_cholesky(*case, trilith.device_info(architecture)) for case in CASES]


def ptx_of(kernel, architecture):
    """Straight from NVRTC: cuda.core gives PTX only where there is a driver."""
    _, program = nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 2, [f"-arch=compute_{architecture}".encode(), b"-default-device"])
    ptx = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plans_fit_the_device_and_the_promised_workspace(architecture):
    for (batch, n, element_bytes), plan in zip(CASES, plans_for(architecture), strict=True):
        assert plan.launch.shared_bytes <= trilith.device_info(architecture).shared_memory
        if workspace := plan.workspace:
            padded_input = batch * (-(-n // 64) * 64) ** 2 * element_bytes
            assert workspace.packed_elements * element_bytes + 4 * workspace.counter_ints <= 0.7 * padded_input


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_planned_kernel_compiles(architecture):
    target = target_for(trilith.device_info(architecture).capability)
    assert target.startswith(architecture)
    for kernel in {plan.launch.kernel for plan in plans_for(architecture)}:
        image = image_of(kernel, target)
        assert image.startswith(b"\x7fELF")
        assert kernel.entry.encode() in image


@pytest.mark.parametrize("n", [ORDERS["in_block"], ORDERS["tile_graph"]])
@pytest.mark.parametrize(
    ("architecture", "element_bytes", "instruction"),
    [
        ("80", 4, "m16n8k16.row.col.f32.f16.f16.f32"),
        ("80", 8, "m8n8k4.row.col.f64.f64.f64.f64"),
        ("90", 8, "m16n8k4.row.col.f64.f64.f64.f64"),
    ],
)
def test_products_are_on_tensor_cores(n, architecture, element_bytes, instruction):
    kernel = plan_cholesky(2, n, element_bytes, trilith.device_info(f"sm_{architecture}")).launch.kernel
    ptx = ptx_of(kernel, architecture)
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", ptx)) == {instruction}


@pytest.mark.parametrize(("name", "n"), ORDERS.items())
def test_the_suite_s_orders_reach_every_kernel(name, n):
    assert plan_cholesky(2, n, 4, trilith.device_info("sm_90")).launch.kernel.entry == f"cholesky_{name}"


def test_a_gpu_that_is_too_old_is_named():
    with pytest.raises(trilith.UnsupportedDeviceError, match="sm_80 or later, but T4 is sm_75"):
        plan_cholesky(1, 8, 4, trilith.device_info("sm_75"))

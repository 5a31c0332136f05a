"""The CUDA kernels that take any strides: each variant, its edges, and the sizes that go to each."""

import contextlib
import dataclasses
import itertools
import math
import random as picking

import pytest
import torch
from support import bounds
from support.compiling import ARCHITECTURES, Recorder, assert_compile_for, machine_code
from support.emulator import Emulator
from support.plans import forget_plans
from support.products import FLOATS, assert_rounded_once, random, scattered, type_name, whole_numbers

import trilith
from trilith import blas
from trilith._jit import launcher
from trilith._jit.nvrtc import image_of
from trilith._ops.gemm import plan, strided_plan
from trilith._ops.gemm.product import GemmKernel
from trilith._ops.gemm.strided_launch import Divisor

VARIANTS = [(dtype, variant) for dtype, variants in strided_plan.VARIANTS.items() for variant in variants]
BF16X3 = [(dtype, variant) for dtype, variant in VARIANTS if variant.kernel is GemmKernel.BF16X3]
ONE_OF_EACH = [VARIANTS[0], VARIANTS[-1], BF16X3[-1]]


def name_of(case):
    dtype, variant = case
    return "-".join([type_name(dtype), variant.kernel.name, *map(str, variant.tile)])


@pytest.fixture(params=VARIANTS, ids=name_of)
def variant_type(request, device, monkeypatch):
    """Sends one variant every product that it can take, and gives its type."""
    dtype, variant = request.param
    if variant not in strided_plan.variants(dtype, launcher.current.describe(0)):
        pytest.skip("needs sm_90")
    monkeypatch.setattr(strided_plan, "VARIANTS", {dtype: [variant]})
    forget_plans()
    yield dtype
    forget_plans()


@pytest.fixture
def never_redone(monkeypatch):
    """The emulator shows a fault as NaN, which the kernel would sum again."""
    usual, test = Emulator.source_of, "if (!any_lane(zero != 0)) return;"
    monkeypatch.setattr(Emulator, "source_of", lambda *given: usual(*given).replace(test, "return;"))


def among_nan(x, before, after):
    """Its lines stay contiguous, but start anywhere."""
    return torch.nn.functional.pad(x, (before, after), value=math.nan)[..., before : before + x.shape[-1]]


def assert_only_wrote(out):
    storage = out.as_strided((out.untyped_storage().nbytes() // out.itemsize,), (1,), 0)
    assert storage.isnan().sum() == storage.numel() - out.numel()


@pytest.mark.parametrize("transposed", [False, True])
def test_every_variant_at_every_alignment(device, variant_type, never_redone, transposed):
    cases = {(3, 132, 100, 68): (0, 0), (133, 131, 291): (1, 2), (2, 17, 3, 65): (3, 2)}
    for (*batch, m, n, k), margins in cases.items():
        a, b = (whole_numbers(*batch, *shape, dtype=variant_type, device=device) for shape in ((m, k), (k, n)))
        given = [among_nan(x.mT, *margins).mT if transposed else among_nan(x, *margins) for x in (a, b)]
        out = among_nan(a.new_zeros(*batch, m, n), *margins)
        assert torch.equal(trilith.matmul(*given, out=out), a @ b)
        assert_only_wrote(out)


@pytest.mark.parametrize("variant_type", ONE_OF_EACH, ids=name_of, indirect=True)
@pytest.mark.parametrize("parts", [1, 5])
def test_triangles_and_lists(device, variant_type, monkeypatch, parts):
    monkeypatch.setattr(strided_plan, "splits", lambda *_: [parts])
    a, b, c = (whole_numbers(141, 141, dtype=variant_type, device=device) for _ in range(3))
    for upper, kept in ((False, torch.tril), (True, torch.triu)):
        assert torch.equal(blas.syrk(a, c.clone(), upper=upper, beta=1), kept(a @ a.T) + c)
        assert torch.equal(blas.trmm(a, b, upper=upper), kept(a) @ b)
    results = blas.gemm_batched([a[:70, 1:], a[3:73, :-1]], [b[1:, 2:9], c[:-1, :7]])
    assert torch.equal(torch.stack(results), torch.stack([a[:70, 1:] @ b[1:, 2:9], a[3:73, :-1] @ c[:-1, :7]]))


@pytest.mark.parametrize("variant_type", ONE_OF_EACH, ids=name_of, indirect=True)
def test_a_batch_of_three_axes_that_do_not_merge(device, variant_type):
    a = whole_numbers(2, 1, 3, 20, 64, dtype=variant_type, device=device)
    b = whole_numbers(1, 2, 3, 64, 24, dtype=variant_type, device=device)
    assert torch.equal(trilith.matmul(a, b), a @ b)


@pytest.mark.parametrize("variant_type", BF16X3, ids=name_of, indirect=True)
def test_what_overflows_only_in_the_planes_is_summed_again(device, variant_type):
    x = torch.randn(150, 96, device=device)
    x[3] *= 1e18
    x[70, 5], x[140, 90] = math.inf, math.nan
    gram = trilith.matmul(x, x.T.contiguous())
    torch.testing.assert_close(gram, gram.T, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(gram.nan_to_num()[70::70], (x.double() @ x.double().T).float().nan_to_num()[70::70])
    assert bounds.product(gram[:70, :70], x[:70], x[:70].T) < 16
    huge, tiny = x[:3] * 1e37, x[4:70].T * 1e-40
    assert bounds.product(trilith.matmul(huge, tiny), huge, tiny) < 16


@pytest.mark.parametrize("variant_type", BF16X3[:1], ids=name_of, indirect=True)
@pytest.mark.parametrize("decades", [0.01, 6, 24])
def test_sums_of_one_sign_are_not_biased(device, variant_type, decades):
    a, b = (10 ** (-decades * torch.rand(*shape, device=device)) for shape in ((64, 1024), (1024, 64)))
    assert (trilith.matmul(a, b) / (a.double() @ b.double()) - 1).mean().abs() < bounds.EPS / 2


@pytest.mark.parametrize("dtype", FLOATS, ids=type_name)
def test_batches_of_tiny_matrices(device, dtype, seed):
    pick = picking.Random(seed)
    for m, n, k in ((1, 1, 1), (2, 2, 2), (3, 7, 5), (16, 16, 16), (1, 8, 32), (128, 2, 2), (4, 1, 4)):
        batch = 1 + 4500 // (m * max(n, k))
        a, b, c = (random(batch, *shape, dtype=dtype, device=device) for shape in ((m, k), (k, n), (m, n)))
        out = scattered(c, pick)
        blas.gemm(scattered(a, pick), scattered(b, pick), out, alpha=2, beta=0.5)
        assert_rounded_once(out, 2 * a.double() @ b.double() + 0.5 * c.double())
        assert_only_wrote(out)


@pytest.mark.parametrize(("order", "entry"), [(4, "gemm_tiny"), (16, "gemm_dmma")])
def test_a_batch_is_folded_into_rows_unless_its_shared_factor_is_very_small(monkeypatch, order, entry):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    trilith.matmul(torch.empty(1000, order, order), torch.empty(order, order))
    assert [kernel.entry for kernel in recorder.kernels] == [entry]


@pytest.mark.parametrize("dtype", FLOATS, ids=type_name)
def test_dot_products_and_vectors(device, dtype, seed):
    pick = picking.Random(seed)
    for m, n, k in ((1, 1, 33), (1, 1, 70_001), (5, 1, 5000), (301, 1, 77), (1, 302, 77), (1, 300, 3), (7, 1, 0)):
        a, b, c = (random(2, *shape, dtype=dtype, device=device) for shape in ((m, k), (n, k), (m, n)))
        out = scattered(c, pick)
        blas.gemm(scattered(a, pick), b.mT, out, beta=1)
        assert_rounded_once(out, a.double() @ b.double().mT + c.double())
        assert_only_wrote(out)


def test_the_terms_of_a_vector_by_a_matrix(device):
    x, weight, bias, scale = (torch.randn(shape, device=device) for shape in ((70,), (300, 70), (300,), (300,)))
    exact = (scale * (weight.double() @ x.double()) + bias).relu()
    assert_rounded_once(trilith.linear(x, weight, bias, weight_scale=scale, activation="relu"), exact)


def test_a_long_dot_product_does_not_drift(device):
    x = torch.full((300_000,), 1.1, device=device)
    assert abs(trilith.matmul(x, x) / (x.double() @ x.double()) - 1) < 2 * bounds.EPS


def test_a_plan_for_a_kernel_that_cannot_take_the_product_gives_way(emulator):
    x, weight = (whole_numbers(rows, 80, dtype=torch.float32, device="cpu") for rows in (40, 60))
    for sizes in ((4, 4, 4), (1000, 1, 80), (700, 700, 700)):
        other = trilith.plan_gemm(*sizes, torch.float32, device="sm_90")
        assert torch.equal(trilith.linear(x[:, ::2], weight[:, ::2], plan=other), x[:, ::2] @ weight[:, ::2].T)
    tiny = dataclasses.replace(trilith.plan_gemm(4, 4, 4, torch.float32, device="sm_90"), split_k=2)
    with pytest.raises(trilith.ArgumentError, match="cannot run that"):
        trilith.matmul(x[:4, :4], x[:4, :4], plan=tiny)


def test_a_plan_whose_parts_32_bits_cannot_count_is_not_followed(monkeypatch):
    x, short = torch.empty((), dtype=torch.half).expand(2**32), trilith.plan_gemm(1, 1, 99, torch.half, device="sm_90")
    kernels = []
    for given in (short, None):
        monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
        trilith.matmul(x, x, plan=given)
        kernels.append(recorder.kernels)
    assert kernels[0] == kernels[1]
    with pytest.raises(trilith.ArgumentError, match="cannot run that"):
        trilith.matmul(x[:99], x[:99], plan=dataclasses.replace(short, split_k=2**24))


def test_division_by_a_product_is_exact(seed):
    pick = picking.Random(seed)
    for value in (1, 2, 3, 7, 255, 2**30 - 1, 2**30, *(pick.randrange(1, 2**30) for _ in range(200))):
        _, multiplier, shift = Divisor.of(value)
        last_multiple = (2**31 - 1) // value * value
        assert multiplier < 2**32
        assert all(x * multiplier >> shift == x // value for x in (0, last_multiple - 1, last_multiple, 2**31 - 1))


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ((4, 4, 4, 100_000), GemmKernel.TINY),
        ((1, 1, 10**8, 1), GemmKernel.SIMT),
        ((10**6, 1, 200, 1), GemmKernel.SIMT),
        ((16, 16, 10**7, 1), GemmKernel.DMMA),
        ((900, 900, 900, 1), GemmKernel.BF16X3),
        ((300, 300, 300, 50), GemmKernel.BF16X3),
        ((4096, 4096, 4096, 1), GemmKernel.TRITON),
    ],
)
def test_each_regime_has_its_kernel(sizes, kernel):
    assert trilith.plan_gemm(*sizes[:3], torch.float32, batch=sizes[3], device="sm_90")._kernel is kernel


def test_a_program_whose_sizes_grow_has_few_compilations(monkeypatch):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    for n in range(1, 2501):
        trilith.matmul(torch.empty(n, n), torch.empty(n, n))
    assert 1 <= len(recorder.kernels) <= 12


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_portable_kernels_compile(monkeypatch, architecture):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    for dtype, shape in itertools.product((torch.float64, torch.bfloat16), ((99, 4, 4), (1, 99_999))):
        trilith.matmul(torch.empty(shape, dtype=dtype), torch.empty(shape, dtype=dtype).mT)
    assert {kernel.entry for kernel in recorder.kernels} == {"gemm_tiny", "gemm_simt"}
    assert_compile_for(architecture, recorder.kernels)


@pytest.mark.parametrize("case", VARIANTS, ids=name_of)
def test_each_variant_compiles_with_hopper_s_instructions(monkeypatch, case):
    """ptxas makes each wgmma wait for the last if it cannot tell that their registers are ready."""
    (dtype, variant), h100 = case, trilith.device_info("sm_90")
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_90"))
    (chosen,) = (each for each in plan._strided_plans(dtype, "full", h100) if (each._kernel, each.tile) == variant[:2])
    x = torch.empty(256, 256, dtype=dtype)
    trilith.matmul(x, x, plan=chosen)
    (kernel,) = recorder.kernels
    code = machine_code(image_of(kernel, "sm_90a"))
    if variant.kernel is GemmKernel.DMMA:
        assert "DMMA.16x8" in code
    else:
        assert code.count("HGMMA") == 6 * code.count("WARPGROUP.DEPBAR") > 0
        shared_out = 2048 // variant.warps // 8 * 8  # with fewer registers, warps that ask for more would wait for ever
        assert f"REG:{shared_out} " in machine_code(image_of(kernel, "sm_90a"), "-res-usage")


FAULTS = {
    "no wait for a free stage": ("state.producer_acquire(), state", "state"),
    "no wait for free planes": ("state.producer_acquire();", ""),
    "no wait for the planes": ("state.consumer_wait();", ""),
    "no wait for the other warps' copies": ("bar_sync<1>(2 * kWarpgroupWarps);", ""),
    "too short a wait for copies": ("cp_async_wait_group<kLead - 1>()", "cp_async_wait_group<kLead>()"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(emulator, never_redone, name):
    a, b = (whole_numbers(*shape, dtype=torch.float32, device="cpu") for shape in ((64, 512), (512, 64)))
    (right, wrong), middle = FAULTS[name], trilith.plan_gemm(640, 640, 640, torch.float32, device="sm_90")

    def is_right():
        with contextlib.suppress(trilith.LaunchError):
            return torch.equal(trilith.matmul(a, b, plan=middle), a @ b)

    assert is_right()
    emulator.plant(right, wrong)
    assert not all(is_right() for _ in range(8))

"""QR's kernels: the contract, LAPACK's reflectors, and inputs that are not ordinary."""

import math
import random as picking

import pytest
import torch
from support import bounds
from support.compiling import ARCHITECTURES, Recorder, assert_compile_for
from support.matrices import qr_families
from support.plans import forget_plans, prefer
from support.processes import assert_sanitizer_finds_nothing
from support.products import scattered
from torch.testing import assert_close

import trilith
from trilith._jit import launcher
from trilith._jit.arguments import Pointer
from trilith._kernels import block_group, deal
from trilith._ops.gemm.product import GemmKernel
from trilith._ops.geqrf import build, larfb, panels
from trilith._tensor.folding import Operand


@pytest.fixture(params=["alone", "cluster", "grid", "by_parts"])
def panel_kernel(request, monkeypatch):
    """Sends every panel one way. Blocks are narrow, so that small matrices have several."""
    monkeypatch.setattr(larfb, "_LEAST_BLOCK", 36)
    monkeypatch.setattr(larfb, "_MAX_PARTIAL_SUMS", 5000)
    if request.param in ("cluster", "grid"):
        monkeypatch.setattr(deal, "_worthwhile_blocks", lambda *_: 2)
        monkeypatch.setattr(block_group, "largest_cluster", lambda x: 1 + (x.has_wgmma and request.param == "cluster"))
    if request.param == "by_parts":
        usual = panels.deals
        monkeypatch.setattr(panels, "_PART_ROWS", 40)
        monkeypatch.setattr(panels, "deals", lambda batch, rows, *rest: usual(batch, rows, *rest) if rows < 100 else ())
    forget_plans()
    yield
    forget_plans()


def assert_like_lapack(a):
    assert_close(tuple(trilith.geqrf(a)), tuple(torch.geqrf(a.cpu())), check_device=False, rtol=1e-10, atol=1e-10)


def assert_contract(matrices, device):
    a = torch.stack(list(matrices.values())).to(device)
    for name, *each in zip(matrices, *trilith.qr(a), a, strict=True):
        assert bounds.qr(*each) <= bounds.c_for(a.shape[-2], is_random=name != "ones"), name
        assert not each[1].tril(-1).any()


@pytest.mark.parametrize("shape", [(2, 130, 1), (2, 150, 49), (37, 60)], ids=str)
def test_float64_has_lapack_s_reflectors(device, panel_kernel, shape):
    assert_like_lapack(torch.randn(shape, dtype=torch.float64, device=device))


@pytest.mark.parametrize("shape", [(70, 1, 1), (35, 3, 4), (19, 7, 5), (9, 16, 8), (5, 3, 20), (5, 32, 32)], ids=str)
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_a_small_matrix_is_one_launch(device, shape, mode):
    a = torch.randn(shape, dtype=torch.float64, device=device)
    for each in (a, a.mT):
        assert_close(tuple(trilith.qr(each, mode)), tuple(torch.linalg.qr(each, mode)), check_stride=True)
        assert_like_lapack(each)
    if device.type == "cpu":
        assert [launch.kernel.entry for launch in launcher.current.launches] == ["qr_in_warp"] * 4


@pytest.mark.parametrize("shape", [(2, 90, 40), (45, 70)], ids=str)
@pytest.mark.parametrize("panel_kernel", ["alone"], indirect=True)
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_each_mode_is_pytorch_s(device, panel_kernel, shape, mode):
    a = torch.randn(shape, dtype=torch.float64, device=device)
    assert_close(tuple(trilith.qr(a, mode)), tuple(torch.linalg.qr(a, mode)), check_stride=True)


@pytest.mark.parametrize("shape", [(64, 5), (65, 32), (200, 9), (513, 33), (1025, 3), (2100, 3)], ids=str)
def test_each_height_as_planned(device, dtype, shape):
    assert_contract({"normal": torch.randn(shape, dtype=dtype)}, device)


def test_r_alone_of_a_very_tall_matrix_goes_by_halves(device, monkeypatch):
    monkeypatch.setattr(build, "_MAX_ROWS_AT_ONCE", 70)
    a = torch.randn(2, 201, 19, dtype=torch.float64, device=device)
    assert_close(trilith.qr(a, "r").R, torch.linalg.qr(a, "r").R)


@pytest.mark.parametrize("mode", ["reduced", "r"])
@pytest.mark.parametrize("shape", [(1, 2**24, 32), (1, 128, 2**20), (1000, 128, 1024), (1, 8192, 8192)], ids=str)
def test_the_workspace_is_within_twice_the_inputs_and_outputs(dtype, shape, mode):
    a = torch.empty(shape, dtype=dtype, device="meta")
    q, r = torch.linalg.qr(a)
    tensors = {"R": r, "Q": q if mode == "reduced" else q[..., :0], "A": a}
    operands = {name: Operand(Pointer(name, dtype), x.shape, x.stride()) for name, x in tensors.items()}
    program = build.qr(trilith.device_info("sm_90"), **operands, mode=mode)
    assert program.workspace_bytes <= 2 * sum(x.nbytes for x in tensors.values())


def test_columns_of_one_sign_whose_norms_are_near_overflow(device, dtype):
    a = torch.full((1000, 3), torch.finfo(dtype).max / 100, dtype=dtype)
    a[:, 0] = 1
    assert_contract({"ones": a}, device)


def test_a_long_chain_of_near_swaps_stays_orthogonal(device, monkeypatch):
    """One entry is carried through them all, so a bias in their Gram matrix would add up."""
    prefer(monkeypatch, GemmKernel.BF16X3)
    packed = torch.ones(199).diag(-1) + 1e-9 * torch.randn(200, 200)
    q = trilith.householder_product(packed.to(device), torch.ones(199, device=device)).double().cpu()
    forget_plans()
    assert (q.mT @ q - torch.eye(200)).abs().max() <= 16 * bounds.EPS


def test_only_one_triangle_of_a_wide_block_s_gram_matrix_and_weights_is_needed(device, monkeypatch):
    monkeypatch.setattr(larfb, "_LEAST_FOR_A_TRIANGLE", 8)
    forget_plans()
    packed, tau = torch.geqrf(torch.randn(90, 30, dtype=torch.float64, device=device))
    for transpose in (False, True):
        assert_close(*(ormqr(packed, tau, packed, True, transpose) for ormqr in (trilith.ormqr, torch.ormqr)))
    assert_close(trilith.householder_product(packed, tau), torch.linalg.householder_product(packed, tau))
    assert_contract({"normal": torch.randn(700, 80)}, device)
    forget_plans()


def test_a_column_without_a_tail_keeps_its_sign(device, panel_kernel):
    a = torch.randn(150, 20, dtype=torch.float64, device=device).triu()
    packed, tau = trilith.geqrf(a)
    assert torch.equal(packed, a)
    assert not tau.any()


@pytest.mark.parametrize("rows", [2, 40])
def test_a_tiny_head_still_gives_its_sign(device, rows):
    a = torch.full((rows, 1), 1e20, device=device)
    a[0] = -1e-30
    assert trilith.qr(a).R.item() > 0


@pytest.mark.parametrize("shape", [(8, 8), (31, 20)], ids=str)
def test_hard_small_matrices_meet_the_contract(device, dtype, shape):
    assert_contract(qr_families(*shape, dtype), device)


@pytest.mark.parametrize("panel_kernel", ["cluster", "by_parts"], indirect=True)
def test_hard_matrices_meet_the_contract(device, panel_kernel):
    assert_contract(qr_families(110, 38, torch.float32), device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(512, 512), (2500, 1100), (300, 700), (70_001, 70)], ids=str)
def test_large_hard_matrices_meet_the_contract(dtype, shape):
    assert_contract(qr_families(*shape, dtype), "cuda")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("rows", [7, 45])
def test_what_is_not_finite_is_not_lost_and_stays_in_its_matrix(device, value, rows):
    a = torch.randn(4, rows, min(rows, 35), device=device)
    clean = trilith.qr(a)
    a[0, -1, 3] = a[2] = a[3, 0, -1] = value
    q, r = trilith.qr(a)
    assert r.isfinite().flatten(1).all(1).tolist() == [False, True, False, False]
    assert_close((q[1], r[1]), (clean.Q[1], clean.R[1]))


@pytest.mark.parametrize("shape", [(2, 2, 9, 5), (2, 2, 40, 5), (2, 2, 35, 20)], ids=str)
def test_any_layout(device, seed, shape):
    pick, a = picking.Random(seed), torch.randn(shape, dtype=torch.float64, device=device)
    for _ in range(2):
        assert_like_lapack(scattered(a, pick))
        assert_close(tuple(trilith.qr(scattered(a, pick))), tuple(torch.linalg.qr(a)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_compile_within_shared_memory(monkeypatch, architecture):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    programs = []
    monkeypatch.setattr(recorder, "queue", lambda program, *_: programs.append(program))
    for rows in (32, 500, 3000, 20_000, 200_000):
        for dtype in (torch.float32, torch.float64):
            trilith.geqrf(torch.empty(rows, 32, dtype=dtype))
    launches = [x for each in programs for x in each.launches if "geqrf" in getattr(x.kernel, "path", "")]
    assert max(launch.shared_bytes for launch in launches) <= recorder.describe(0).shared_memory
    assert_compile_for(architecture, {(x.kernel.entry, x.cluster > 1): x.kernel for x in launches}.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(70_000, 5, 5), (9, 777, 777), (40_000, 515), (4501, 4501), (2, 30_001, 300), (1_200_003, 37), (300, 9001)],
    ids=str,
)
def test_large_matrices_and_batches(dtype, shape):
    a = torch.randn(shape, dtype=dtype, device="cuda")
    q, r = trilith.qr(a)
    assert bounds.qr(q, r, a) <= bounds.c_for(shape[-2], is_random=True)
    assert all(torch.equal(trilith.qr(a).Q, q) for _ in range(2))


RAGGED_SIZES = """
import torch, trilith
for dtype in (torch.float32, torch.float64):
    for shape in (9, 27, 11), (3, 50, 13), (200, 15), (1001, 11), (17_001, 11):
        trilith.geqrf(torch.randn(shape, dtype=dtype, device="cuda"))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_racecheck_finds_nothing_in_the_panels():
    assert_sanitizer_finds_nothing("racecheck", "-c", RAGGED_SIZES)

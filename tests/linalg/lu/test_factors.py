"""LU's kernels: the contract, LAPACK's pivots and info, and inputs that are not ordinary."""

import math
import random as picking

import pytest
import torch
from support import bounds
from support.compiling import ARCHITECTURES, Recorder, assert_compile_for
from support.matrices import lapack_s_kinds
from support.plans import forget_plans
from support.products import scattered

import trilith
from trilith._jit import launcher
from trilith._kernels import block_group, deal
from trilith._ops.getrf import build, panels


@pytest.fixture(params=["resident", "alone", "cluster", "grid", "in_memory"])
def panel_kernel(request, monkeypatch):
    """Sends every panel one way. Panels are narrow, so that small matrices have several, each of two slabs."""
    monkeypatch.setattr(panels, "_WIDTHS", {torch.float32: 34, torch.float64: 18})
    monkeypatch.setattr(panels, "_IN_MEMORY_THREADS", 64)
    if request.param != "resident":
        monkeypatch.setattr(panels, "_room_to_reside", lambda *_: 0)
    if request.param in ("cluster", "grid"):
        monkeypatch.setattr(deal, "_worthwhile_blocks", lambda *_: 2)
        monkeypatch.setattr(block_group, "largest_cluster", lambda x: 1 + (x.has_wgmma and request.param == "cluster"))
    if request.param == "in_memory":
        monkeypatch.setattr(deal, "largest_group", lambda _: 0)
    forget_plans()
    yield request.param
    forget_plans()


def assert_contract(a, factors, pivots, c=None):
    assert bounds.lu(factors, pivots, a) <= (c or bounds.c_for(min(a.shape[-2:])))
    assert factors.tril(-1).abs().max() <= 1


def assert_like_lapack(a):
    ours, theirs = trilith.lu_factor_ex(a), torch.linalg.lu_factor_ex(a.cpu())
    assert torch.equal(ours.pivots.cpu(), theirs.pivots)
    assert torch.equal(ours.info.cpu(), theirs.info)
    torch.testing.assert_close(ours.LU.cpu(), theirs.LU, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 37, 37), (300, 19), (2, 21, 50)], ids=str)
def test_float64_has_lapack_s_factors(device, panel_kernel, shape):
    assert_like_lapack(torch.randn(shape, dtype=torch.float64, device=device))


@pytest.mark.parametrize("panel_kernel", ["resident", "cluster"], indirect=True)
@pytest.mark.parametrize("shape", [(110, 103), (2, 120, 131)], ids=str)
def test_looking_ahead_gives_lapack_s_factors(device, panel_kernel, monkeypatch, shape):
    monkeypatch.setattr(build, "_LOOK_AHEAD_BLOCK", {torch.float64: 20})
    assert_like_lapack(torch.randn(shape, dtype=torch.float64, device=device))


@pytest.mark.parametrize("shape", [(70, 2, 2), (35, 3, 4), (19, 7, 5), (9, 11, 11), (5, 3, 20), (5, 32, 9)], ids=str)
@pytest.mark.parametrize("is_row_major", [True, False])
def test_matrices_that_share_a_warp_have_lapack_s_pivots_and_info(device, shape, is_row_major):
    """Half have one entry in each row, so that candidates tie and pivots are zero."""
    a = torch.randn(shape, dtype=torch.float64, device=device)
    a[::2] = a[::2].sign() * (a[::2] == a[::2].amax(-1, keepdim=True))
    assert_like_lapack(a if is_row_major else a.mT.contiguous().mT)


@pytest.mark.parametrize(
    "shape", [(32, 32), (33, 128), (100, 100), (150, 150), (250, 131), (510, 70), (600, 130)], ids=str
)
def test_each_height_as_planned(device, dtype, shape):
    a = torch.randn(shape, dtype=dtype, device=device)
    assert_contract(a, *trilith.lu_factor(a), bounds.c_for(min(shape), is_random=True))


def wilkinson(n):
    """Every candidate ties, and the last column doubles at each step."""
    a = torch.eye(n) - torch.ones(n, n).tril(-1)
    a[:, -1] = 1
    return a


def saddle_point(n):
    a, half = torch.randn(n, n), n // 2
    a[:half, :half] = 0
    return a


HARD = {
    "large growth": wilkinson,
    "saddle point": saddle_point,
    "graded rows": lambda n: torch.logspace(-15, 15, n)[torch.randperm(n), None] * torch.randn(n, n),
    "graded columns": lambda n: torch.logspace(18, -18, n) * torch.randn(n, n),
    "subnormal": lambda n: 1e-40 * torch.randn(n, n),
    "huge": lambda n: 1e36 * torch.randn(n, n),
    "low rank": lambda n: torch.randn(n, 3) @ torch.randn(3, n),
    "sparse": lambda n: torch.randn(n, n) * (torch.rand(n, n) < 0.1),
}


def assert_factors_and_solves(matrices, device, is_random=False):
    a = torch.stack(list(matrices.values())).to(device)
    b, c = a @ torch.randn_like(a[..., :2]), bounds.c_for(a.shape[-1], is_random)
    solutions, info = trilith.solve_ex(a, b)
    for name, *system, x, factors, pivots, zero in zip(
        matrices, a, b, solutions, *trilith.lu_factor_ex(a), strict=True
    ):
        assert_contract(system[0], factors, pivots, c)
        assert zero or bounds.lu_solve(x, factors, pivots, *system) <= c, name
    return dict(zip(matrices, info.tolist(), strict=True))


def test_hard_matrices_meet_the_contract(device, panel_kernel):
    assert_factors_and_solves({name: make(41) for name, make in HARD.items()}, device)


@pytest.mark.parametrize("n", [6, 31, 70, pytest.param(700, marks=pytest.mark.gpu)])
def test_lapack_s_kinds_of_matrix_meet_the_contract(device, dtype, n):
    if n > 100 and device.type == "cpu":
        pytest.skip("too large for the emulator")
    info = assert_factors_and_solves(lapack_s_kinds(n, dtype), device, is_random=True)
    zeros = {"first column zero": 1, "last column zero": n, "last half zero": n // 2 + 1}
    assert info == dict.fromkeys(info, 0) | zeros


def test_the_first_of_equal_candidates_in_swapped_order_is_the_pivot(device, panel_kernel):
    """With one entry in each row nothing is rounded, and displaced rows meet others of their size."""
    columns = torch.randint(35, (4, 200, 1), device=device)
    a = torch.zeros(4, 200, 35, dtype=torch.float64, device=device).scatter_(-1, columns, 1)
    assert_like_lapack(a * (2 * torch.randint_like(a, 2) - 1))


def test_a_zero_pivot_is_reported_and_leaves_right_factors(device, panel_kernel):
    a = torch.randn(4, 40, 40, dtype=torch.float64, device=device)
    a[0, :, 0] = a[2, :, 25] = a[2, :, 33] = a[3] = 0
    assert trilith.lu_factor_ex(a).info.tolist() == [1, 0, 26, 1]
    assert_like_lapack(a)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_stays_in_its_part_of_a_warp(device, value):
    a = torch.randn(5, 5, 5, device=device)
    clean = trilith.lu_factor(a[1::2])
    a[0, 3, 1] = a[2, :, 0] = a[4] = value
    factors, pivots, _ = trilith.lu_factor_ex(a)
    assert factors.isfinite().flatten(1).all(1).tolist() == [False, True, False, True, False]
    assert ((pivots > torch.arange(5, device=device)) & (pivots <= 5)).all()
    assert torch.equal(factors[1::2], clean.LU)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_is_not_lost_and_keeps_pivots_in_range(device, panel_kernel, value):
    a = torch.randn(3, 45, 36, device=device)
    clean = trilith.lu_factor(a[1])
    a[0, 40, 20] = a[2] = value
    factors, pivots, _ = trilith.lu_factor_ex(a)
    assert factors.isfinite().flatten(1).all(1).tolist() == [False, True, False]
    assert ((pivots > torch.arange(36, device=device)) & (pivots <= 45)).all()
    assert torch.equal(pivots[1], clean.pivots)


@pytest.mark.parametrize("shape", [(5, 5), (7, 3), (40, 23), (23, 40)], ids=str)
def test_a_pivot_that_overflows_is_nan_but_the_matrix_s_own_inf_stays(any_device, panel_kernel, shape):
    a, last = torch.eye(*shape, device=any_device).repeat(2, 1, 1), min(shape) - 1
    a[0, :2, :2] = 3e38 * a.new_tensor([[1, 1], [-1, 1]])
    a[1, 1, 1] = math.inf
    in_place, pivots = a.mT.contiguous().mT, a.new_empty(2, last + 1, dtype=torch.int32)
    trilith.lu_factor(in_place, out=(in_place, pivots))
    uneven = trilith.lu_factor(a.expand(2, -1, -1, -1)).LU[1]
    for factors in (trilith.lu_factor(a).LU, trilith.lu_factor(a, pivot=False).LU, in_place, uneven):
        assert (~factors.isfinite()).nonzero().tolist() == [[0, 1, 1], [0, last, last], [1, 1, 1]]
        assert factors.isinf().nonzero().tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("shape", [(40, 40), (40, 23), (23, 40), (7, 6)], ids=str)
def test_without_pivoting(any_device, panel_kernel, shape):
    a = torch.eye(*shape, device=any_device) + torch.randn(shape, device=any_device) / 30
    a[-1, 0] = 2
    factors, pivots = trilith.lu_factor(a, pivot=False)
    assert pivots.tolist() == list(range(1, min(shape) + 1))
    assert bounds.lu(factors, pivots, a) < 16
    a[0, 0] = 0
    with pytest.raises(trilith.SingularMatrixError, match="pivot number 1 is zero"):
        trilith.lu(a, pivot=False)


def test_any_layout_and_in_place(device, panel_kernel, seed):
    pick, a = picking.Random(seed), torch.randn(2, 2, 35, 20, dtype=torch.float64, device=device)
    expected = trilith.lu_factor(a)
    for _ in range(2):
        given, pivots = scattered(a, pick), expected.pivots.new_zeros(20, 2, 2).permute(2, 1, 0)
        for out in ((scattered(a, pick), expected.pivots.clone()), (given, pivots)):
            torch.testing.assert_close(tuple(trilith.lu_factor(given, out=out)), tuple(expected))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_compile_within_shared_memory(monkeypatch, architecture):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    programs = []
    monkeypatch.setattr(recorder, "queue", lambda program, *_: programs.append(program))
    for rows in (32, 100, 500, 3000, 20_000, 200_000):
        for dtype in (torch.float32, torch.float64):
            trilith.lu_factor_ex(torch.empty(rows, min(rows, 128), dtype=dtype))
    launches = [x for each in programs for x in each.launches if "getrf" in getattr(x.kernel, "path", "")]
    assert max(launch.shared_bytes for launch in launches) <= recorder.describe(0).shared_memory
    assert_compile_for(
        architecture, {(launch.kernel.entry, launch.cluster > 1): launch.kernel for launch in launches}.values()
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(70_000, 5, 5), (9, 777, 777), (3001, 3001), (9001, 700), (70_001, 150), (140_001, 70), (300, 9001)],
    ids=str,
)
def test_large_matrices_and_batches(dtype, shape):
    a = torch.randn(shape, dtype=dtype, device="cuda")
    factors, pivots = trilith.lu_factor(a)
    assert_contract(a, factors, pivots, bounds.c_for(min(shape[-2:]), is_random=True))
    assert all(torch.equal(trilith.lu_factor(a).LU, factors) for _ in range(3))

"""The kernels of eigh and the SVD: the contract, what is exact, and how they are planned."""

from dataclasses import replace

import pytest
import torch
from support import bounds
from support.compiling import ARCHITECTURES, assert_compile_for
from support.matrices import mirrored, normal, qr_families, spectra_families
from support.plans import forget_plans
from support.spectra import assert_contract
from torch.testing import assert_close

import trilith
from trilith._jit.arguments import Pointer
from trilith._ops.band import chase
from trilith._ops.gesvd.build import build as gesvd
from trilith._ops.syevd.build import build as syevd
from trilith._tensor.folding import Operand

either_kind = pytest.mark.parametrize("is_symmetric", [True, False], ids=["eigh", "svd"])


def decomposed(a, is_symmetric):
    return trilith.eigh_ex(a) if is_symmetric else trilith.svd_ex(a)


def values_of(a, is_symmetric):
    return trilith.eigvalsh(a) if is_symmetric else trilith.svdvals(a)


@either_kind
@pytest.mark.parametrize("n", [1, 2, 3, 11, 32, 33, 43])
def test_every_family(device, dtype, is_symmetric, n):
    assert_contract(spectra_families(n, dtype, is_symmetric), is_symmetric, device)


@either_kind
@pytest.mark.parametrize("n", [64, 65, 131])
def test_orders_with_several_panels_and_levels(device, is_symmetric, n):
    families = spectra_families(n, torch.float32, is_symmetric)
    assert_contract({name: families[name] for name in ("normal", "repeated", "wilkinson")}, is_symmetric, device)


def test_float64_sums_of_equal_terms_on_a_full_gpu(device):
    identity = torch.eye(112, dtype=torch.float64)
    assert_contract(
        {f"ones {shift}": 1.5567461072876463 - shift * identity for shift in (92.14638762349425, 7, 112)}, True, device
    )


@either_kind
def test_a_chase_that_spans_thread_blocks_and_goes_through_a_batch(device, monkeypatch, dtype, is_symmetric):
    a = mirrored(normal(3, 99, 99)).to(device, dtype)
    usual = decomposed(a, is_symmetric)
    monkeypatch.setattr(chase, "_REGISTER_BYTES", 2 * dtype.itemsize)
    monkeypatch.setattr(chase, "_SHARED_WARPS", 2)
    forget_plans()
    assert all(map(torch.equal, decomposed(a, is_symmetric), usual))
    forget_plans()
    assert_contract({"normal": a[0]}, is_symmetric, device)


@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (70, 12), (45, 34), (34, 45)], ids=str)
def test_rectangles(device, shape):
    families = qr_families(*shape, torch.float32)
    assert_contract(families | {"near overflow": torch.full(shape, 5e36)}, False, device)
    a = families["repeated columns"].to(device)
    assert bounds.svd(*trilith.svd(a, full_matrices=True), a) <= bounds.c_for(max(shape), is_random=True)


@either_kind
@pytest.mark.parametrize("n", [5, 40])
def test_bits_depend_on_neither_the_vectors_nor_the_neighbours(device, is_symmetric, n):
    a = mirrored(torch.randn(3, n, n, device=device))
    usual = decomposed(a, is_symmetric)
    assert torch.equal(values_of(a, is_symmetric), usual[0 if is_symmetric else 1])
    a[0], a[2, -1, 0] = 1, torch.inf
    *results, info = decomposed(a, is_symmetric)
    assert info.tolist() == [0, 0, 1]
    for result, expected in zip(results, usual, strict=False):
        assert torch.equal(result[1], expected[1])
        assert result[2].isnan().all()


@either_kind
@pytest.mark.parametrize("n", [12, 50])
def test_a_diagonal_matrix_keeps_its_entries(device, dtype, is_symmetric, n):
    entries = (normal(n) * 10 ** (20 * torch.rand(n) - 10)).index_fill(0, torch.tensor([3, 7]), 0).to(device, dtype)
    expected = entries.sort().values if is_symmetric else entries.abs().sort(descending=True).values
    assert_close(values_of(entries.diag(), is_symmetric), expected, rtol=torch.finfo(dtype).eps, atol=0)


def test_small_matrices_in_mixed_units_keep_their_small_values(device):
    """Scaled to one unit, the data are well-conditioned. So each value is determined to all its digits."""
    data = (normal(8, 200, 12) * 10 ** (5 * torch.rand(8, 1, 12) - 2.5)).float()
    exact = torch.linalg.svdvals(data.double())
    covariance = (data.double().mT @ data.double()).to(device, torch.float32)
    assert_close(trilith.svdvals(data.to(device)).double().cpu(), exact, rtol=1e-5, atol=0)
    assert_close(trilith.eigvalsh(covariance).double().cpu(), exact.square().flip(-1), rtol=1e-5, atol=0)


@either_kind
def test_a_small_square_is_one_launch(emulator, is_symmetric):
    decomposed(torch.randn(2, 5, 32, 32).mT, is_symmetric)
    assert [launch.kernel.entry for launch in emulator.launches] == ["jacobi_in_warp"]


def test_sweeps_converge_quickly_on_equal_singular_values(emulator):
    a = torch.linalg.qr(normal(8, 32, 32)).Q
    trilith.svd(a[0])
    emulator.plant("kMostSweeps = 60", "kMostSweeps = 20")
    assert_contract(dict(enumerate(a)), False, "cpu")


def test_sweeps_converge_quickly_on_exactly_singular_matrices(emulator):
    a = torch.cat([normal(4, 32, 32), torch.linalg.qr(normal(4, 32, 32)).Q])
    a[::2, -1], a[1::2, :, 3:6] = 0, 0
    trilith.svd(a[0])
    emulator.plant("kMostSweeps = 60", "kMostSweeps = 20")
    assert_contract(dict(enumerate(a)), False, "cpu")


@either_kind
@pytest.mark.parametrize("n", [3, 4, 6])
def test_small_integers_and_entries_near_the_floor(device, dtype, is_symmetric, n):
    floor = 2.0 ** (-100 if dtype == torch.float32 else -960)
    tiny = normal(200, n, n) * torch.where(torch.rand(200, n, n) < 0.6, normal(1).sign() * floor, 1)
    a = torch.cat([torch.randint(-1, 2, (400, n, n)), tiny]).to(device, dtype)
    a = mirrored(a) if is_symmetric else a
    *results, info = decomposed(a, is_symmetric)
    assert not info.any()
    assert (bounds.eigh if is_symmetric else bounds.svd)(*results, a) <= bounds.c_for(n, is_random=True)


def test_a_matrix_whose_sweeps_run_out_is_reported_alone(emulator):
    a = torch.stack([torch.eye(9), torch.randn(9, 9)])
    trilith.eigh(a)
    emulator.plant("kMostSweeps = 60", "kMostSweeps = 1")
    values, _, info = trilith.eigh_ex(a)
    assert info.tolist() == [0, 2]
    assert_close(values, torch.tensor([[1], [torch.nan]]).expand(2, 9), equal_nan=True)


def test_a_root_that_is_lost_is_reported_alone(emulator):
    a = torch.stack([torch.eye(40), mirrored(torch.randn(40, 40))])
    trilith.eigh(a)
    emulator.plant("node.value = root.value();", "node.value = count > 32 && own == 7 ? not_a_number() : root.value();")
    values, vectors, info = trilith.eigh_ex(a)
    assert info.tolist() == [0, 2]
    assert_close(values, torch.tensor([[1], [torch.nan]]).expand(2, 40), equal_nan=True)
    assert vectors[1].isnan().all()


def test_bisection_alone_finds_the_secular_roots(emulator):
    families = {"normal": mirrored(torch.randn(40, 40))}
    trilith.eigh(families["normal"])
    emulator.plant("is_trusted = least < next", "is_trusted = false && least < next")
    assert_contract(families, True, "cpu")


def built(device, dtype, shape, mode):
    """The program, and the bytes of its inputs and outputs."""
    a = torch.empty(shape, dtype=dtype, device="meta")
    (*batch, rows, columns), steps = shape, min(shape[-2:])
    left, right = (a.new_empty(*batch, 0 if "values" in mode else steps, side).mT for side in (rows, columns))
    values, info = a.new_empty(*batch, steps), a.new_empty(batch, dtype=torch.int32)
    tensors = (values, left, info, a) if "eigen" in mode else (values, left, right, info, a)
    operands = [Operand(Pointer(str(place), x.dtype), x.shape, x.stride()) for place, x in enumerate(tensors)]
    program = (
        syevd(device, *operands, False, "values" not in mode) if "eigen" in mode else gesvd(device, *operands, mode)
    )
    return program, sum(x.nbytes for x in tensors)


@pytest.mark.parametrize("mode", ["eigenvectors", "eigenvalues", "reduced", "values"])
@pytest.mark.parametrize("shape", [(5000, 33, 33), (1000, 65, 65), (100, 513, 513), (1, 2049, 2049)], ids=str)
def test_the_workspace_is_within_eight_times_the_inputs_and_outputs(dtype, shape, mode):
    program, nbytes = built(trilith.device_info("sm_90"), dtype, shape, mode)
    assert program.workspace_bytes <= 8 * nbytes


def test_an_order_whose_band_the_gpu_cannot_hold_is_refused():
    small = replace(trilith.device_info("sm_87"), sm_count=1)
    built(small, torch.float32, (1024, 1024), "eigenvalues")
    with pytest.raises(trilith.ArgumentError, match=r"order 1025, .* only up to 1024"):
        built(small, torch.float32, (1025, 1025), "eigenvalues")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_they_compile_and_fit(architecture):
    device, families = trilith.device_info(architecture), ("jacobi", "band", "stedc", "lascl")
    cases = (torch.float32, "eigenvectors"), (torch.float64, "reduced")
    programs = [built(device, dtype, (n, n), mode)[0] for dtype, mode in cases for n in (30, 1100)]
    launches = [
        x for each in programs for x in each.launches if getattr(x.kernel, "path", "/").split("/")[1] in families
    ]
    assert max(launch.shared_bytes for launch in launches) <= device.shared_memory
    assert_compile_for(architecture, {launch.kernel for launch in launches})

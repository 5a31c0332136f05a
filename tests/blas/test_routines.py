"""Each routine against its formula in float64, with NaN wherever it must not look."""

import itertools
import math
import random as picking

import pytest
import torch
from support.matrices import sorted_rbf
from support.products import FLOATS, assert_rounded_once, random, scattered, type_name

from trilith import blas

FLAGS = list(itertools.product([False, True], repeat=2))
KINDS = [*FLOATS, "packed"]


@pytest.fixture(params=KINDS, ids=lambda kind: type_name(kind) or kind)
def matrix(request, any_device):
    if request.param == "packed":
        request.getfixturevalue("always_packs")
    dtype = torch.float32 if request.param == "packed" else request.param
    return lambda *shape: random(*shape, dtype=dtype, device=any_device)


def triangle(x, upper, other=0.0, strict=False):
    kept = torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device)
    return x.where(kept.triu(int(strict)) if upper else kept.tril(-int(strict)), other)


def bits(x):
    return x.contiguous().view(torch.uint8)


def test_geam(matrix):
    a, b = matrix(2, 70, 90), matrix(90, 70).mT
    exact = 0.3 * a.double() - 2 * b.double()
    assert_rounded_once(blas.geam(a, b, alpha=0.3, beta=-2), exact)
    assert_rounded_once(blas.geam(b, a, alpha=-2, beta=0.3, out=a), exact)


def test_gemm(matrix):
    a, b, c = matrix(2, 40, 50), matrix(30, 50).mT, matrix(2, 30, 40).mT
    exact = 0.3 * a.double() @ b.double() - 2 * c.double()
    assert blas.gemm(a, b, c, alpha=0.3, beta=-2) is c
    assert_rounded_once(c, exact)


@pytest.mark.parametrize(("upper", "left"), [(False, True), (True, False)])
def test_symm(matrix, upper, left):
    a, b, c = matrix(70, 70), matrix(2, 70, 70), matrix(2, 70, 70)
    whole = (triangle(a, upper) + triangle(a, upper, strict=True).mT).double()
    exact = 0.3 * (whole @ b.double() if left else b.double() @ whole) + c
    assert_rounded_once(blas.symm(triangle(a, upper, math.nan), b, c, upper=upper, left=left, alpha=0.3, beta=1), exact)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("name", ["syrk", "syrkx", "syr2k"])
def test_rank_k_updates_touch_one_triangle(matrix, name, upper):
    a, b = matrix(150, 40), matrix(150, 40)
    operands = (a,) if name == "syrk" else (a, b)
    product = a.double() @ operands[-1].double().mT
    product = product + product.mT if name == "syr2k" else product
    c = triangle(matrix(150, 150), upper, math.nan).mT.contiguous().mT
    before = c.clone()

    assert getattr(blas, name)(*operands, c, upper=upper, alpha=0.3, beta=-2) is c
    assert_rounded_once(triangle(c, upper), triangle(0.3 * product - 2 * before.double(), upper))
    assert torch.equal(*(bits(triangle(x, not upper, strict=True)) for x in (c, before)))
    if upper:
        assert_rounded_once(getattr(blas, name)(*operands, upper=True), product.triu())


@pytest.mark.parametrize(("upper", "left"), FLAGS)
def test_trmm_in_and_out_of_place(matrix, upper, left):
    a, b, unit = matrix(140, 140), matrix(140, 20) if left else matrix(20, 140), upper == left
    whole = triangle(a, upper, strict=unit).double() + unit * torch.eye(140, device=a.device)
    exact = 0.3 * (whole @ b.double() if left else b.double() @ whole)
    options = {"upper": upper, "left": left, "unitriangular": unit, "alpha": 0.3}
    result = blas.trmm(triangle(a, upper, math.nan, unit), b, **options)
    assert_rounded_once(result, exact)
    assert torch.equal(blas.trmm(a, b, out=b, **options), result)


@pytest.mark.parametrize(("upper", "left"), FLAGS)
def test_trsm_is_backward_stable_on_an_ill_conditioned_factor(any_device, dtype, upper, left):
    factor = torch.linalg.cholesky(sorted_rbf(150, 1e-7), upper=upper).to(any_device, dtype)
    b = (
        factor @ random(2, 150, 5, dtype=dtype, device=any_device)
        if left
        else random(2, 5, 150, dtype=dtype, device=any_device) @ factor
    )
    x = b.clone()
    assert blas.trsm(triangle(factor, upper, math.nan), x, upper=upper, left=left, alpha=2, out=x) is x
    pair = [operand.double() for operand in ((factor, x) if left else (x, factor))]
    assert ((pair[0] @ pair[1] - 2 * b).abs() <= 16 * torch.finfo(dtype).eps * (pair[0].abs() @ pair[1].abs())).all()


def test_trsm_with_a_unit_diagonal_and_an_inverse_that_overflows(any_device):
    a = (-2 * torch.ones(199).diag(-1)).to(any_device)
    x = torch.ones(200, 3, device=any_device)
    assert torch.equal(blas.trsm(triangle(a, False, math.nan, True), a @ x + x, upper=False, unitriangular=True), x)


@pytest.mark.usefixtures("always_packs")
@pytest.mark.parametrize("routine", [blas.trmm, blas.trsm])
def test_nan_stays_in_its_right_hand_side_and_is_not_lost(device, routine):
    a, b = torch.eye(100, device=device), torch.ones(2, 100, 3, device=device)
    b[0, 40, 1] = math.nan
    result = routine(a, b, upper=False)
    assert result[0, 40, 1].isnan()
    assert (result[1] == 1).all()
    assert (result[0, :, ::2] == 1).all()


UPDATES = {
    "gemm": lambda a, b, c, **scalars: blas.gemm(a, b.mT, c, **scalars),
    "gemm_batched": lambda a, b, c, **scalars: blas.gemm_batched([a], [b.mT], [c], **scalars)[0],
    "symm": lambda a, b, c, **scalars: blas.symm(a, b, c, upper=True, **scalars),
    "syrk": lambda a, _, c, **scalars: blas.syrk(a, c, upper=True, **scalars),
    "syr2k": lambda a, b, c, **scalars: blas.syr2k(a, b, c, upper=True, **scalars),
    "geam": lambda a, _, c, **scalars: blas.geam(a, c, out=c, **scalars),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("place", ["host", "device"])
def test_a_zero_factor_leaves_out_nan(any_device, name, place):
    def corner(a, c, alpha, beta):
        a, c = torch.full((5, 5), a, device=any_device), torch.full((5, 5), c, device=any_device)
        alpha, beta = (x if place == "host" else a.new_tensor(x) for x in (alpha, beta))
        return UPDATES[name](a, a, c, alpha=alpha, beta=beta)[0, -1].item()

    assert corner(math.nan, 3.0, 0, 2) == 6
    assert corner(math.nan, math.nan, 0, 0) == 0
    assert corner(1.0, math.nan, 2, 0) == {"geam": 2, "syr2k": 20}.get(name, 10)
    assert math.copysign(1, corner(math.nan, -0.0, 0, 1)) == -1


@pytest.mark.parametrize("name", ["gemm", "gemm_batched", "syrk", "syr2k"])
def test_an_empty_sum_leaves_beta_times_c(any_device, name):
    empty, c = torch.empty(5, 0, device=any_device), torch.ones(5, 5, device=any_device)
    assert UPDATES[name](empty, empty, c, alpha=math.inf, beta=3)[0].tolist() == [3] * 5
    assert c[-1, 0] == (3 if name.startswith("gemm") else 1)


@pytest.mark.parametrize("routine", [blas.trmm, blas.trsm])
def test_a_zero_alpha_gives_zeros(any_device, routine):
    unread = torch.full((5, 5), math.nan, device=any_device)
    for alpha in (0, unread.new_zeros(())):
        assert (routine(unread, unread, upper=True, alpha=alpha) == 0).all()


def test_a_float64_alpha_keeps_all_its_bits(any_device):
    one = torch.ones(1, 1, dtype=torch.float64, device=any_device)
    assert blas.gemm(one, one, alpha=0.1).item() == blas.geam(one, one, alpha=0.1, beta=0).item() == 0.1


def test_16_bit_operands_may_update_a_float32_c(any_device):
    a, c = random(20, 30, dtype=torch.bfloat16, device=any_device), torch.zeros(20, 20, device=any_device)
    assert_rounded_once(blas.syr2k(a, a, c, upper=False), 2 * (a.double() @ a.double().mT).tril())


@pytest.mark.parametrize("left", [True, False])
def test_random_layouts_change_no_bit(device, seed, left):
    pick = picking.Random(seed)
    a, b, c = (torch.randint(-3, 4, (2, 20, 20)).float().to(device) for _ in range(3))
    for call in (
        lambda a, b, c: blas.symm(a, b, c, upper=left, left=left, beta=2),
        lambda a, b, c: blas.syr2k(a, b, c, upper=left, beta=2),
        lambda a, b, c: blas.trmm(a, b, upper=not left, left=left, out=c),
        lambda a, b, c: blas.trsm(a, b, upper=left, left=left, unitriangular=True, out=c),
        lambda a, b, c: blas.geam(a, b, out=c),
    ):
        assert torch.equal(call(*(scattered(x, pick) for x in (a, b, c))), call(a, b, c.clone()))


@pytest.mark.parametrize("name", ["symm", "syr2k", "trmm", "trsm", "geam", "gemm_batched"])
def test_compiled_and_mapped_calls_agree_with_eager_ones(name):
    def call(a, b, c):
        if name in UPDATES:
            return UPDATES[name](a, b, c, alpha=0.5, beta=0)
        return getattr(blas, name)(a, b, upper=True, left=False, alpha=0.5, out=c)

    torch.compiler.reset()
    a, b, c = torch.rand(3, 2, 4, 4, dtype=torch.float64) + 1
    expected = torch.stack([call(*operands) for operands in zip(a, b, c.clone(), strict=True)])
    torch.testing.assert_close(torch.vmap(call)(a, b, c.clone()), expected)
    target = c[0].clone()
    torch.compile(call, fullgraph=True, backend="aot_eager")(a[0].clone(), b[0].clone(), target)
    torch.testing.assert_close(target, expected[0])


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_trsm_scales_before_it_solves(any_device, size):
    a, b = size * torch.eye(3, device=any_device), torch.full((3, 2), 1 / size, device=any_device)
    for alpha in (size, a[0, 0].clone()):
        torch.testing.assert_close(blas.trsm(a, b, upper=True, alpha=alpha), b, rtol=1e-6, atol=0)

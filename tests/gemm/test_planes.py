"""FP32 through FP16 planes: the contract, and the inputs that must be sent the exact way."""

import math

import pytest
import torch
from support.matrices import sorted_rbf
from support.products import assert_float32_contract, random, relative_error

import trilith

pytestmark = pytest.mark.usefixtures("always_packs")

N, K = 80, 208


def decades(size, count):
    return 10 ** (count * (torch.rand(size) - 0.5))


OPERANDS = {
    "normal": lambda: (torch.randn(N, K), torch.randn(K, N)),
    "positive": lambda: (torch.rand(N, K), torch.rand(K, N)),
    "rows and columns over 30 decades": lambda: (
        torch.randn(N, K) * decades(N, 30)[:, None],
        torch.randn(K, N) * decades(N, 30),
    ),
    "huge by tiny": lambda: (torch.randn(N, K) * 1e35, torch.randn(K, N) * 1e-35),
    "subnormal": lambda: (torch.randn(N, K) * 1e-41, torch.randn(K, N) * 1e30),
    "kernel matrices": lambda: (sorted_rbf(K, 1e-4)[:N].float(), sorted_rbf(K, 1e-4)[:, :N].float().contiguous()),
    "a kernel matrix by its factor": lambda: (
        sorted_rbf(K, 1e-4).float(),
        torch.linalg.cholesky(sorted_rbf(K, 1e-4)).float(),
    ),
    "nearly diagonal": lambda: (torch.eye(N, K) + 1e-20 * torch.rand(N, K), torch.randn(K, N)),
    "blank rows": lambda: (torch.randn(N, K).tril(-5), torch.randn(K, N)),
}


def went_the_exact_way(a, b):
    """With one plane, only that way can be as accurate as FP32."""
    return relative_error(trilith.matmul(a, b, precision="fast"), a.double() @ b.double()) < 1e-6


@pytest.mark.parametrize("name", OPERANDS)
def test_the_contract_holds_on_the_fast_path(device, name):
    a, b = (operand.to(device) for operand in OPERANDS[name]())
    assert_float32_contract(a, b, trilith.matmul(a, b))
    assert not went_the_exact_way(a, b)
    assert relative_error(trilith.matmul(a, b, precision="fast"), a.double() @ b.double()) < 1e-3


@pytest.mark.parametrize("count", [2, 4, 8, 30])
def test_features_in_mixed_units_lose_nothing(device, count):
    a, b, units = torch.randn(N, K).to(device), torch.randn(K, N).to(device), decades(K, count).log2().round().exp2()
    a[::3, units > 1] = 0  # rows without the large features must not hide the others' trouble
    scaled = a * units.to(device), b / units.to(device)[:, None]
    assert_float32_contract(a, b, trilith.matmul(*scaled))
    assert went_the_exact_way(*scaled) == (count > 2)


@pytest.mark.parametrize("unit", [2.0**-28, 2.0**-40])
def test_outliers_do_not_hide_mixed_units(device, unit):
    units = torch.tensor([1, unit]).repeat(K // 2)
    a, b = torch.randn(N, K) * units, torch.randn(K, N) / units[:, None]
    a[:3, 1::2], b[::2, :3] = 1, 1 / unit
    a, b = a.to(device), b.to(device)
    assert relative_error(trilith.matmul(a, b)[3:, 3:], a[3:].double() @ b[:, 3:].double()) < 3e-7


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_inf_and_nan_reach_what_they_would_in_float32_and_spare_the_batch(device, value):
    a, b = torch.rand(3, N, K).to(device), torch.ones(3, K, N, device=device)
    clean = trilith.matmul(a, b)
    a[0, 5, 7], b[1, 100, 9] = value, value
    result = trilith.matmul(a, b)
    torch.testing.assert_close(result, (a.double() @ b.double()).float(), equal_nan=True)
    assert torch.equal(result[2], clean[2])


@pytest.mark.parametrize("value", [3.4e38, 1e35, 1e-37])
def test_the_ends_of_the_range(device, value):
    a = value * torch.eye(N, K, device=device)
    torch.testing.assert_close(trilith.matmul(a, torch.eye(K, N, device=device)), a[:, :N], rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (x(2, 1, 70, 65), x(3, 65, 30)),
        lambda x: (x(70, 65).expand(2, 70, 65), x(2, 30, 65).mT),
        lambda x: (a := x(2, 70, 65), a.mT),
        lambda x: (a := x(65, 65), a),
        lambda x: (x(65, 141)[:, 1::2].mT, x(65, 1)),
    ],
    ids=["broadcast", "expanded", "by its transpose", "by itself", "strided"],
)
def test_layouts(device, make):
    a, b = make(lambda *shape: random(*shape, dtype=torch.float32, device=device))
    assert_float32_contract(a, b, trilith.matmul(a, b))


def test_each_distinct_matrix_is_packed_once(emulator):
    def tiles_packed(a, b):
        trilith.matmul(a, b)
        return emulator.launches[-3].programs

    a = torch.randn(64, 64)
    assert tiles_packed(a, a.mT) == 1
    assert tiles_packed(a, torch.randn(3, 64, 64)) == 4

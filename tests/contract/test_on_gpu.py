"""What shows only at full size, or with the tensor cores' own rounding: bias, and programs that once went wrong."""

import pytest
import torch
from contract.draws import Draw
from support.bounds import EPS
from support.plans import forget_plans, prefer
from support.products import relative_error

import trilith
from trilith._ops.gemm.product import GemmKernel

pytestmark = pytest.mark.gpu

N = 1280

ONE_SIGN = {
    "uniform": lambda draw, *shape: draw.uniform(*shape),
    "half-normal": lambda draw, *shape: draw.normal(*shape).abs(),
    "narrow": lambda draw, *shape: 1.3 + draw.uniform(*shape) / 100,
    "sparse": lambda draw, *shape: draw.uniform(*shape) * (draw.uniform(*shape) < 0.1),
    "log-normal": lambda draw, *shape: (2 * draw.normal(*shape)).exp(),
    "wide log-normal": lambda draw, *shape: (3.5 * draw.normal(*shape)).exp(),
    "wider log-normal": lambda draw, *shape: (6 * draw.normal(*shape)).exp(),
    "log-uniform": lambda draw, *shape: (-80 * draw.uniform(*shape)).exp2(),
    "Pareto": lambda draw, *shape: 1 / (draw.uniform(*shape) + 1e-7),
}


@pytest.fixture
def draw(seed):
    return Draw(seed, torch.device("cuda"))


@pytest.mark.parametrize("device", ["gpu", "gpu-as-sm86"], indirect=True)
@pytest.mark.parametrize("depth", [64, 256, 2048, 16384])
@pytest.mark.parametrize("kind", ONE_SIGN)
@pytest.mark.parametrize("way", ["packed", "bf16x3"])
def test_sums_of_one_sign_have_no_bias(request, monkeypatch, device, draw, kind, depth, way):
    if way == "packed":
        request.getfixturevalue("always_packs")
    else:
        prefer(monkeypatch, GemmKernel.BF16X3)
        request.addfinalizer(forget_plans)
    a, b = ONE_SIGN[kind](draw, 2048, depth).float(), ONE_SIGN[kind](draw, depth, 2048).float()
    for signed in (a, -a):
        exact = signed.double() @ b.double()
        assert (trilith.matmul(signed, b) / exact - 1)[exact != 0].mean().abs() < EPS / 2


@pytest.mark.parametrize("device", ["gpu", "gpu-as-sm86"], indirect=True)
def test_log_determinant_of_brownian_motion(device, draw):
    n = 4096
    times = (0.7 * (draw.index(n) + 1) / n).float()
    kernel = times.minimum(times[:, None])
    exact = times.double().diff(prepend=draw.index(1)).log().sum()
    ours, stock = (
        (2 * cholesky(kernel).diagonal().double().log().sum() - exact).abs()
        for cholesky in (trilith.cholesky, torch.linalg.cholesky)
    )
    assert ours <= 5 * stock + 2e-6 * n


def worst_entry(result, exact):
    return (result / exact - 1)[exact > 1e-30].abs().max().item()


def assert_survives_acceleration(program, *inputs, error=relative_error):
    inputs = [x.float() for x in inputs]
    exact = program(*(x.double() for x in inputs))
    stock = error(program(*inputs), exact)
    with trilith.accelerate(matmul=True):
        ours = error(program(*inputs), exact)
    assert ours <= 5 * stock + 1e-6


@pytest.mark.parametrize("unit", [1e-6, 1e-10, 1e-25])
def test_equations_in_two_units(draw, unit):
    a = draw.normal(N, N) / N**0.5 + 3 * draw.identity(N)
    a[N // 3 :] *= unit
    assert_survives_acceleration(torch.linalg.solve, a, a @ draw.normal(N, N))


@pytest.mark.parametrize("vectors", [1, 512])
@pytest.mark.parametrize(("side", "penalty"), [(11, 1e20), (20, 1e12), (36, 1e30)])
def test_a_poisson_problem_with_a_penalty_on_its_boundary(draw, side, penalty, vectors):
    points = torch.cartesian_prod(draw.index(side), draw.index(side))
    is_edge = ((points == 0) | (points == side - 1)).any(1).double()
    a = (4 + penalty * is_edge).diag() - ((points[:, None] - points).abs().sum(-1) == 1).double()
    b = penalty * is_edge[:, None] * (1 + draw.uniform(side**2, vectors))
    assert_survives_acceleration(lambda a, b: torch.cholesky_solve(b, torch.linalg.cholesky(a)), a, b)


@pytest.mark.parametrize("real", [N // 2 - 9, N - 3])
def test_padding_stays_out_of_the_real_rows(draw, real):
    x, factor, b = draw.normal(real, real), draw.identity(N), draw.normal(N, N)
    factor[:real, :real], b[real:] = torch.linalg.cholesky(x @ x.mT / real + draw.identity(real)), 1e30
    assert_survives_acceleration(lambda b, factor: torch.cholesky_solve(b, factor)[:real], b, factor)


@pytest.mark.parametrize("spread", [4, 8, 12])
def test_a_product_of_probabilities(draw, spread):
    a, b = spread * draw.normal(2, 2048, 2048)
    assert_survives_acceleration(torch.matmul, a.softmax(1), b.softmax(0), error=worst_entry)


def test_a_high_power_of_a_markov_matrix(draw):
    """Each squaring doubles the bias so far."""
    steps = draw.uniform(2048, 2048)
    power = exact = (steps / steps.sum(1, keepdim=True)).float()
    for _ in range(10):
        power, exact = trilith.matmul(power, power), exact.double() @ exact.double()
    assert relative_error(power, exact) < 2**10 * EPS / 2


def test_a_lookup_by_a_product_keeps_every_bit(draw):
    rows, table = draw.integers(0, 2048, 2048), draw.integers(0, 2**24, 2048, 2048).float()
    for x in (table, table * torch.exp2(draw.index(2048) / 16 - 64).float()):
        with trilith.accelerate(matmul=True):
            assert torch.equal(draw.identity(2048).float()[rows] @ x, x[rows])


def test_a_sample_covariance_is_symmetric(draw):
    x = draw.normal(9000, N).float()
    with trilith.accelerate(matmul=True):
        covariance = (x - x.mean(0)).mT @ (x - x.mean(0))
    assert torch.equal(covariance, covariance.mT)

"""The contract on hard systems, and on magnitudes that FP16 planes cannot hold."""

import itertools

import pytest
import torch
from support.matrices import HARD
from support.systems import SOLVES, assert_as_accurate_as_pytorch, assert_solves, factors

import trilith

N, VECTORS = 150, 140


def hard_factors(kind, n, device):
    draws = 8 if device.type == "cuda" else 1
    return torch.stack([torch.linalg.cholesky(HARD[kind](n)) for _ in range(draws)]).to(device, torch.float32)


def assert_solves_one_by_one(name, factor, b):
    """Each vector is a draw. Where one small pivot decides the error, a mean of only eight varies twofold."""

    def solutions(library, dtype):
        return torch.cat([SOLVES[name](library, factor.to(dtype), each.to(dtype)) for each in b.split(1, -1)])

    exact = solutions(torch.linalg, torch.float64)
    assert_as_accurate_as_pytorch(solutions(trilith, b.dtype), solutions(torch.linalg, b.dtype), exact)


@pytest.mark.parametrize("kind", HARD)
def test_hard_systems(device, kind, size):
    n, vectors = size
    factor = hard_factors(kind, n, device)
    for name in ("lower", "cholesky"):
        assert_solves(name, factor, torch.randn(len(factor), n, vectors, device=device))


@pytest.mark.usefixtures("tile")
def test_a_gaussian_process_is_solved_nearly_as_exactly_as_by_plain_substitution(device):
    """A yardstick that is the same on every processor and GPU. Without low * low the ratio is 1.7.

    Single draws range from 1.27 to 1.46, so it is their mean that is held.
    """
    factor = torch.stack([torch.linalg.cholesky(HARD["rbf 1-D, noise 1e-4"](100)) for _ in range(8)]).float()
    b = torch.randn(len(factor), 100, 70)
    plain = b.clone()
    for k in range(100):
        plain[:, k] /= factor[:, k, k, None]
        plain[:, k + 1 :] -= factor[:, k + 1 :, k, None] * plain[:, k, None]
    x = trilith.solve_triangular(factor.to(device), b.to(device), upper=False).cpu()
    exact = torch.linalg.solve_triangular(factor.double(), b.double(), upper=False)
    ours, plains = (torch.linalg.matrix_norm(each - exact) for each in (x, plain))
    assert (ours / plains).mean() < 1.4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(
    ("algorithm", "n"),
    [("in_block", 100), ("bands", 100), ("resident", 300), ("streamed", 700), ("narrow", 700), ("wide", 700)],
)
def test_larger_hard_systems_and_their_inverses(use_algorithm, kind, algorithm, n):
    """A right-hand side in the matrix's range cancels most, as a Gaussian process's does."""
    factor = hard_factors(kind, n, torch.device("cuda"))
    exact = torch.cholesky_inverse(factor.double())
    use_algorithm("narrow" if algorithm in ("resident", "streamed") else algorithm)
    assert_as_accurate_as_pytorch(trilith.cholesky_inverse(factor), torch.cholesky_inverse(factor), exact)
    use_algorithm(algorithm)
    b = torch.randn(len(factor), n, 300, device="cuda")
    for name, given in itertools.product(SOLVES, (b, factor @ b)):
        assert_solves(name, factor, given)
        if algorithm not in ("narrow", "wide"):  # no lone vector goes to a tile graph
            assert_solves_one_by_one(name, factor, given[..., :16])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("n", [100, 700, 1100])
def test_larger_hard_systems_with_a_lone_vector(kind, n):
    factor, b = hard_factors(kind, n, torch.device("cuda")), torch.randn(8, n, 16, device="cuda")
    for name, given in itertools.product(SOLVES, (b, factor @ b)):
        assert_solves_one_by_one(name, factor, given)


@pytest.mark.parametrize(
    ("factor_scale", "b_scale"), [(1e25, 1e35), (1e-25, 1e-33), (1e-35, 1e-30), (1, 1e-34), (1e-10, 1e-35)]
)
@pytest.mark.usefixtures("tile")
def test_the_ends_of_the_range(device, factor_scale, b_scale):
    factor = (factors(n=N) * factor_scale).to(device, torch.float32)
    assert_solves("lower", factor, torch.randn(N, 20, device=device) * b_scale)


@pytest.mark.usefixtures("tile")
def test_each_vector_has_its_own_magnitude(device):
    factor, b = factors(n=N).to(device, torch.float32), torch.randn(N, VECTORS, device=device)
    scales = torch.exp2(torch.randint(-80, 80, (VECTORS,), device=device))
    assert torch.equal(trilith.cholesky_solve(b * scales, factor), trilith.cholesky_solve(b, factor) * scales)


@pytest.mark.parametrize("step", [2.0, 0.5])
@pytest.mark.usefixtures("tile")
def test_a_solution_that_grows_or_shrinks_with_every_entry(device, step):
    factor = torch.eye(N) - step * torch.ones(N - 1).diag(-1)
    b = torch.zeros(N, 20)
    b[0] = step**-75
    x = trilith.solve_triangular(factor.to(device), b.to(device), upper=False)
    assert torch.equal(x.cpu(), (step ** torch.arange(-75.0, N - 75))[:, None].expand(N, 20))


@pytest.mark.usefixtures("tile")
def test_rows_in_mixed_units_keep_their_digits_beside_an_ordinary_member(device):
    factor, b = factors(2, n=N).to(device, torch.float32), torch.randn(2, N, 20, device=device)
    expected = trilith.cholesky_solve(b, factor)
    units = torch.ones(2, N, 1, device=device)
    units[1] = torch.exp2(torch.randint(-30, 30, (N, 1)))
    x = trilith.cholesky_solve(b * units, factor * units) * units
    assert torch.equal(x[0], expected[0])
    assert (x[1] - expected[1]).norm() < 1e-6 * expected[1].norm()


def test_terms_that_cancel_before_a_small_pivot_do_not_overflow(device, size):
    n, vectors = size
    factor, b = torch.eye(n, device=device), torch.ones(n, vectors, device=device)
    factor[1, 0], factor[1, 1], b[:2] = 1, 1e-3, 1e36
    x = trilith.solve_triangular(factor, b, upper=False)
    b[1] = 0
    assert torch.equal(x, b)


@pytest.mark.usefixtures("tile")
@pytest.mark.parametrize("bits_apart", [14, 27, 40, 100])
def test_a_small_part_of_a_solution_keeps_its_digits(device, bits_apart):
    """Its first entries share a scale with one that is far larger, and has nothing to do with them."""
    factor = torch.block_diag(torch.ones(1, 1), factors(n=N - 1)).to(device, torch.float32)
    b = torch.randn(N, 20, device=device)
    b[0] = 2.0**bits_apart
    x = trilith.solve_triangular(factor, b, upper=False)[1:]
    exact = torch.linalg.solve_triangular(factor.double(), b.double(), upper=False)[1:]
    assert (x - exact).norm() < 1e-6 * exact.norm()

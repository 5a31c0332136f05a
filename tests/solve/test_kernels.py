"""Each kernel at its edges, through the public functions."""

import itertools

import pytest
import torch
from support.systems import SOLVES, assert_as_accurate_as_pytorch, assert_solves, factors, with_nan_above

import trilith

EDGES = {
    "in_block": [
        *((70, 1, 1), (300, 3, 2), (5, 4, 130), (9, 8, 1), (3, 16, 16), (5, 17, 3), (70, 17, 1), (5, 24, 1)),
        *((3, 64, 33), (1, 112, 130)),
    ],
    "bands": [(3, 1, 1), (2, 16, 32), (3, 20, 36), (2, 33, 31), (2, 64, 64), (1, 100, 132), (1, 34, 290)],
    "lone": [(5, 25, 1), (3, 32, 1), (2, 33, 1), (2, 256, 1), (2, 257, 1), (1, 1060, 1)],
    "resident": [(9, 33, 2), (5, 64, 8), (3, 68, 16), (2, 129, 17), (2, 292, 1)],
    "streamed": [(2, 33, 1), (1, 128, 16), (3, 129, 1), (1, 390, 5)],
    "narrow": [(2, 40, 1), (1, 128, 64), (1, 129, 65)],
    "wide": [(1, 129, 17), (1, 256, 128)],
}


@pytest.mark.parametrize(
    ("algorithm", "batch", "n", "vectors"), [(name, *size) for name in EDGES for size in EDGES[name]]
)
def test_sizes_at_the_edges_of_each_kernel(device, dtype, use_algorithm, algorithm, batch, n, vectors):
    use_algorithm(algorithm)
    factor, b = factors(batch, n=n).to(device, dtype), torch.randn(batch, n, vectors).to(device, dtype)
    for name in SOLVES:
        assert_solves(name, factor, b)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "batch", "n"),
    [
        *(("in_block", 40, 3), ("in_block", 3, 21), ("in_block", 2, 131)),
        *(("bands", 3, 21), ("bands", 2, 32), ("bands", 2, 76), ("bands", 1, 131), ("bands", 1, 136)),
        *(("narrow", 2, 140), ("wide", 1, 270)),
    ],
)
def test_inverses_have_exact_zeros_or_exact_symmetry(device, dtype, use_algorithm, algorithm, batch, n, upper):
    use_algorithm(algorithm)
    factor = factors(batch, n=n).to(device, dtype)
    given, triangle = (with_nan_above(factor).mT, factor.mT) if upper else (with_nan_above(factor), factor)
    identity = torch.eye(n, dtype=dtype, device=device)

    inverse = trilith.triangular_inverse(given, upper=upper)
    stock = torch.linalg.solve_triangular(triangle, identity, upper=upper)
    assert_as_accurate_as_pytorch(inverse, stock, triangle.double().inverse())
    assert torch.equal(inverse, inverse.triu() if upper else inverse.tril())

    inverse = trilith.cholesky_inverse(given, upper)
    assert_as_accurate_as_pytorch(inverse, torch.cholesky_inverse(factor), torch.cholesky_inverse(factor.double()))
    assert torch.equal(inverse, inverse.mT)


def test_a_unit_diagonal_is_not_read(device, dtype, size):
    n, vectors = size
    factor, b = (factors(n=n) / 4).to(device, dtype), torch.randn(n, vectors).to(device, dtype)
    x = trilith.solve_triangular(with_nan_above(factor, 0), b, upper=False, unitriangular=True)
    assert torch.equal(x, trilith.solve_triangular(factor.fill_diagonal_(1), b, upper=False))


def test_no_layout_changes_a_bit(device, size):
    n, vectors = size
    factor, b = factors(n=n).to(device, torch.float32), torch.randn(n, vectors, device=device)
    expected = trilith.cholesky_solve(b, factor)

    def spread(matrix):
        room = matrix.new_full((2 * len(matrix), 3 * matrix.shape[1] + 1), torch.nan)
        return room, room[::2, 1::3].copy_(matrix)

    assert torch.equal(trilith.cholesky_solve(b.mT.contiguous().mT, factor.contiguous()), expected)
    assert torch.equal(trilith.cholesky_solve(b, factor.mT, upper=True, out=torch.empty_like(b)), expected)
    room, in_place = spread(b)
    assert torch.equal(trilith.cholesky_solve(in_place, spread(factor)[1], out=in_place), expected)
    assert room.isnan().sum() == room.numel() - b.numel()


@pytest.mark.parametrize("name", SOLVES)
def test_bands_in_whole_words_either_way_round_give_the_same_bits(device, dtype, use_algorithm, name):
    use_algorithm("bands")
    factor, b = factors(2, n=36).to(device, dtype), torch.randn(2, 36, 44).to(device, dtype)
    expected = assert_solves(name, factor, b)

    def layouts(matrix):
        unaligned = matrix.new_empty(matrix.numel() + 1)[1:].view(matrix.shape).copy_(matrix)
        return matrix.contiguous(), matrix.mT.contiguous().mT, unaligned

    for given, sides, out in itertools.product(layouts(with_nan_above(factor)), layouts(b), layouts(b.clone())):
        if name == "cholesky":
            trilith.cholesky_solve(sides, given, out=out.fill_(torch.nan))
        else:
            upper = name == "upper"
            trilith.solve_triangular(given.mT if upper else given, sides, upper=upper, out=out.fill_(torch.nan))
        assert torch.equal(out, expected)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_inf_and_nan_stay_in_their_member_and_vector(device, size, fault):
    n, vectors = size
    factor, b = factors(3, n=n).to(device, torch.float32), torch.randn(3, n, vectors, device=device)
    clean = trilith.solve_triangular(factor, b, upper=False)
    vector = min(1, vectors - 1)
    factor[0, 20, 3] = b[2, 5, vector] = fault
    x = trilith.solve_triangular(factor, b, upper=False)
    spoilt = torch.zeros_like(b, dtype=torch.bool)
    spoilt[0, 20:] = spoilt[2, 5:, vector] = True
    assert torch.equal(~x.isfinite(), spoilt)
    assert torch.equal(x[1], clean[1])
    assert torch.equal(x[2][~spoilt[2]], clean[2][~spoilt[2]])


def test_a_zero_on_the_diagonal_shows(device, size):
    n, vectors = size
    factor = factors(n=n).to(device, torch.float32)
    factor[30, 30] = 0
    x = trilith.solve_triangular(factor, torch.randn(n, vectors, device=device), upper=False)
    assert x[:30].isfinite().all()
    assert not x[30:].isfinite().any()


@pytest.mark.parametrize(("algorithm", "n", "vectors"), [("streamed", 165, 3), ("lone", 1060, 1)])
def test_the_nan_that_looks_like_an_empty_handoff_hangs_nothing(device, dtype, use_algorithm, algorithm, n, vectors):
    use_algorithm(algorithm)
    b = torch.full((n, vectors), -1, dtype=torch.int32 if dtype == torch.float32 else torch.int64).view(dtype)
    assert trilith.solve_triangular(factors(n=n).to(device, dtype), b.to(device), upper=False).isnan().all()

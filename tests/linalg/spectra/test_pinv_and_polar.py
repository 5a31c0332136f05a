"""What is built on the SVD, at any rank and scale."""

import math

import pytest
import torch
from support import bounds
from support.matrices import mirrored, normal, with_condition
from torch.testing import assert_close

import trilith

SHAPES = [(6, 6), (9, 4), (4, 9)]


def assert_near(result, expected, roundings):
    largest = expected.abs().amax((-2, -1), keepdim=True)
    assert result.shape == expected.shape
    assert ((result.cpu() - expected).abs() <= roundings * torch.finfo(result.dtype).eps * largest).all()


def of_ranks(rows, columns, *ranks):
    """Small integers, so that the rank is exact in either type. Identities keep the condition number low."""

    def factor(side, rank):
        return 5 * torch.eye(side, rank, dtype=torch.float64) + torch.randint(-1, 2, (side, rank))

    return torch.stack([factor(rows, rank) @ factor(columns, rank).T for rank in ranks])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_pinv_at_any_rank_and_scale(any_device, dtype, shape):
    a = of_ranks(*shape, 0, 1, 3, min(shape))
    scales = 2.0 ** torch.tensor([-100, 0, 100], dtype=torch.float64)[:, None, None, None]
    assert_near(trilith.pinv((a * scales).to(any_device, dtype)), torch.linalg.pinv(a, rtol=1e-10) / scales, 200)


@pytest.mark.parametrize("hermitian", [False, True])
def test_pinv_where_a_singular_value_or_its_reciprocal_is_out_of_range(any_device, hermitian):
    signs = torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64)
    hadamard = signs.kron(signs).kron(signs).kron(signs)
    a = torch.stack([hadamard * 2.0**-131, (torch.ones(16, 16) + torch.eye(16) / 16).double() * 2.0**125])
    assert_near(trilith.pinv(a.to(any_device, torch.float32), hermitian=hermitian), a.inverse(), 5000)


@pytest.mark.parametrize("hermitian", [False, True])
@pytest.mark.parametrize(
    "tolerances",
    [
        {"rcond": 0.3},
        {"rcond": torch.tensor([0.3, 0.6])},
        {"atol": 1},
        {"atol": 1.5, "rtol": 0.4},
        {"atol": torch.tensor([[0], [1], [2]])},
        {"atol": torch.tensor(0.5), "rtol": torch.tensor([[0.1], [0.5], [1.0]])},
    ],
    ids=str,
)
def test_pinv_s_tolerances_are_pytorch_s(quick_device, hermitian, tolerances):
    a = mirrored(normal(2, 7, 7, device=quick_device))
    given = {name: x.to(quick_device) if torch.is_tensor(x) else x for name, x in tolerances.items()}
    read = a + torch.full_like(a, math.nan).triu(1) if hermitian else a
    expected = torch.linalg.pinv(a, hermitian=hermitian, **given)
    assert_close(trilith.pinv(read, hermitian=hermitian, **given), expected, check_stride=True)


@pytest.mark.parametrize("as_given", [float, torch.tensor])
def test_only_a_positive_atol_sets_the_usual_rtol_aside(as_given):
    a = torch.tensor([1, 2.0**-30, 0]).diag()
    assert trilith.pinv(a, atol=as_given(0.0)).diag().tolist() == [1, 0, 0]
    assert trilith.pinv(a, atol=as_given(1e-20)).diag().tolist() == [1, 2**30, 0]
    assert trilith.pinv(a, atol=as_given(-1.0), rtol=-1).diag().tolist() == [1, 2**30, 0]


@pytest.mark.parametrize("name", ["atol", "rtol", "rcond"])
def test_nan_in_a_tolerance_reaches_its_matrix_s_result(quick_device, name):
    a = torch.tensor([[1.0, 1e-20], [2, 0], [2, 1], [0, 0]], device=quick_device).diag_embed()
    x = trilith.pinv(a, **{name: a.new_tensor([math.nan, 0.1, math.inf, math.inf])})
    assert x[0].isnan().all()
    assert x[1:].flatten(1).tolist() == [[0.5, 0, 0, 0], [0] * 4, [0] * 4]


def test_vmap_over_a_tolerance():
    a, shares = normal(5, 4), torch.tensor([0.0, 0.5, 0.9])
    assert_close(torch.vmap(lambda share: trilith.pinv(a, share))(shares), torch.linalg.pinv(a, shares))


@pytest.mark.parametrize("shape", [*SHAPES, (37, 35)], ids=str)
def test_polar_meets_the_contract_at_any_rank_condition_and_scale(any_device, dtype, shape):
    (rows, columns), usual = shape, normal(*shape)
    hard = [usual, usual * 1e30, usual * 1e-30, with_condition(max(shape), 1e12)[:rows, :columns], torch.eye(*shape)]
    given = torch.cat([torch.stack(hard), of_ranks(*shape, 0, 1, 3)]).to(any_device, dtype)
    result = trilith.polar(given)
    a, u, h = (x.cpu().double() for x in (given, *result))
    limit = bounds.c_for(max(shape), is_random=False) * torch.finfo(dtype).eps
    allowed = limit * torch.linalg.matrix_norm(a, 2)
    assert (u.shape, h.shape[1:]) == (a.shape, (columns, columns))
    assert torch.equal(h, h.mT)
    assert (torch.linalg.eigvalsh(h)[:, 0] >= -allowed).all()
    assert (torch.linalg.matrix_norm(u @ h - a, 2) <= allowed).all()
    assert ((u.mT @ u if rows >= columns else u @ u.mT) - torch.eye(min(shape))).abs().max() <= limit


@pytest.mark.parametrize("shape", [(2, 3, 0), (2, 0, 3), (0, 3, 2)], ids=str)
def test_empty_matrices_and_their_gradients(any_device, shape):
    a = torch.empty(shape, device=any_device, requires_grad=True)
    inverse, (u, h) = trilith.pinv(a), trilith.polar(a)
    assert (inverse.shape, u.shape) == (a.mT.shape, a.shape)
    assert torch.equal(h, a.mT @ a)
    assert torch.autograd.grad(inverse.sum() + u.sum() + h.sum(), a)[0].shape == shape


def test_pinv_of_a_subnormal_block_beside_a_larger_entry(any_device):
    pair = torch.tensor([[1.0, 1], [1, -1]]).double()
    a = torch.block_diag(1e-20 * pair[:1, :1], 1e-39 * torch.kron(pair, pair)).float()
    assert_close(trilith.pinv(a.to(any_device), rtol=0.0).cpu(), a.double().inverse().float())

import math

import pytest
import torch
from support import real_data
from support.matrices import ORDERS, damped_gram

import trilith


@pytest.mark.parametrize("n", ORDERS.values())
@pytest.mark.parametrize("upper", [False, True])
def test_info_is_the_first_bad_minor_and_neighbours_are_undisturbed(any_device, dtype, n, upper):
    bad_pivots = [0, n // 2, n - 1]
    clean = damped_gram(len(bad_pivots) + 1, n=n).to(any_device, dtype)
    a = clean.clone()
    for matrix, pivot in zip(a, bad_pivots, strict=False):
        matrix[pivot, pivot] = matrix[-1, -1] = -1
    factor, info = trilith.cholesky_ex(a, upper=upper)
    assert info.dtype == torch.int32
    assert info.tolist() == [pivot + 1 for pivot in bad_pivots] + [0]
    assert torch.equal(factor[-1], trilith.cholesky(clean, upper=upper)[-1])


@pytest.mark.parametrize("n", [4, *ORDERS.values()])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_an_entry_that_is_not_finite_fails_its_row(any_device, dtype, n, value):
    places = [(1, 1), (n - 1, 0), (n - 2, n - 3)]
    a = damped_gram(len(places), n=n).to(any_device, dtype)
    for matrix, place in zip(a, places, strict=True):
        matrix[place] = value
    assert trilith.cholesky_ex(a).info.tolist() == [row + 1 for row, _ in places]


@pytest.mark.parametrize("n", ORDERS.values())
def test_an_entry_far_above_the_diagonal_s_size_fails_its_row(device, n):
    """It overflows FP16, which must not spoil an earlier pivot."""
    a = damped_gram(2, n=n).to(device, torch.float32)
    a[0, n - 2, 1], a[1, n - 2, 1] = 1e3, 1e38
    assert trilith.cholesky_ex(a).info.tolist() == [n - 1, n - 1]


@pytest.mark.parametrize("n", [3, *ORDERS.values()])
def test_a_zero_pivot_is_a_failure(any_device, dtype, n):
    a = torch.stack([torch.eye(n), torch.ones(n, n), torch.eye(n), torch.zeros(n, n)]).to(any_device, dtype)
    factor, info = trilith.cholesky_ex(a)
    assert info.tolist() == [0, 2, 0, 1]
    assert torch.equal(factor[::2], a[::2])


def test_the_error_names_the_matrix_and_the_minor(any_device):
    a = torch.eye(3, device=any_device).repeat(2, 2, 1, 1)
    a[1, 0, 1, 1] = -1
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 2\).*order 2 ") as caught:
        trilith.cholesky(a)
    assert isinstance(caught.value, trilith.NotPositiveDefiniteError)
    with pytest.raises(trilith.NotPositiveDefiniteError, match=r"cholesky: A is not .* order 2 "):
        trilith.cholesky_ex(a[1, 0], check_errors=True)


def test_a_real_singular_covariance(any_device, dtype):
    assert trilith.cholesky_ex(real_data.digits_pixel_covariance().to(any_device, dtype)).info == 1


def test_a_real_kernel_with_too_little_noise(device):
    assert trilith.cholesky_ex(real_data.co2_kernel(1e-8)[:300, :300].to(device, torch.float32)).info > 0


def test_a_gram_matrix_of_too_few_tokens_needs_its_damping(device):
    n = 300 if device.type == "cpu" else 768
    gram = damped_gram(n=n, rank=200, damping=0)
    damped = gram + 0.01 * gram.diagonal().mean() * torch.eye(n)
    info = trilith.cholesky_ex(torch.stack([gram, damped]).to(device, torch.float32)).info
    assert info[0] > 190
    assert info[1] == 0

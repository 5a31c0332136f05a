"""`precision="fast"`."""

import pytest
import torch
from support.matrices import ORDERS, damped_gram, sorted_rbf, with_scaled_rows

import trilith
from trilith._bench.accuracy import backward_errors, residual_ratios

LEADERBOARD_LIMIT = 20
N = ORDERS["tile_graph"]


@pytest.mark.parametrize("n", [225, N, 450])
def test_it_has_about_tf32_s_accuracy(device, n):
    a = damped_gram(n=n).to(device, torch.float32)
    factor = trilith.cholesky(a, precision="fast")
    assert 1e-6 < backward_errors(a, factor) < 2.0**-11
    assert residual_ratios(a, factor) < LEADERBOARD_LIMIT
    assert (factor.triu(1) == 0).all()


def test_it_does_not_depend_on_the_rows_scales(device):
    a = with_scaled_rows(damped_gram(n=N), 24).to(device, torch.float32)
    scales = a.diagonal().rsqrt()[:, None]
    assert backward_errors(a * scales * scales.mT, trilith.cholesky(a, precision="fast") * scales) < 2.0**-11


def test_a_breakdown_that_it_causes_is_reported(device):
    a = sorted_rbf(N, 1e-5).to(device, torch.float32)
    assert trilith.cholesky_ex(a).info == 0
    assert trilith.cholesky_ex(a, precision="fast").info > 0
    with pytest.raises(trilith.NotPositiveDefiniteError):
        trilith.cholesky(a, precision="fast")


@pytest.mark.parametrize(("n", "dtype"), [(N, torch.float64), (13, torch.float32), (70, torch.float32)])
def test_it_changes_nothing_in_float64_or_for_small_matrices(any_device, n, dtype):
    a = damped_gram(2, n=n).to(any_device, dtype)
    assert torch.equal(trilith.cholesky(a, precision="fast"), trilith.cholesky(a))


def test_it_reaches_the_kernel_by_every_way(device):
    a = damped_gram(n=N).to(device, torch.float32)
    expected = trilith.cholesky(a, precision="fast")
    assert not torch.equal(trilith.cholesky(a), expected)
    assert torch.equal(trilith.cholesky(a, precision="fast", out=torch.empty_like(a)), expected)
    assert torch.equal(trilith.cholesky_ex(a.clone().requires_grad_(), precision="fast").L, expected)
    assert torch.equal(torch.vmap(lambda each: trilith.cholesky(each, precision="fast"))(a[None])[0], expected)

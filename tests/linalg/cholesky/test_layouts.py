import math

import pytest
import torch
from support.matrices import ORDERS, damped_gram

import trilith

# Even orders as well: whole, aligned blocks take the kernels' vector paths.
SIZES = [*ORDERS.values(), 48, 272]


def blank(*shape, like):
    return like.new_full(shape, math.nan)


# Each gives (storage, view) for matrices of the shape (2, n, n).
LAYOUTS = {
    "row-major": lambda a, n: (s := blank(2, n, n, like=a), s),
    "column-major": lambda a, n: (s := blank(2, n, n, like=a), s.mT),
    "every second row": lambda a, n: (s := blank(2, 2 * n, n, like=a), s[:, ::2]),
    "every third column": lambda a, n: (s := blank(2, n, 3 * n, like=a), s[..., 1::3]),
    "storage offset 1": lambda a, n: (s := blank(2 * n * n + 2, like=a), s[1:-1].view(2, n, n)),
    "padded columns": lambda a, n: (s := blank(2, n + 1, n + 3, like=a), s[:, :n, :n].mT),
    "batch innermost": lambda a, n: (s := blank(n, n, 2, like=a), s.permute(2, 0, 1)),
}


@pytest.mark.parametrize("n", SIZES)
def test_strides_of_input_and_output_change_no_bit(device, dtype, n):
    a = damped_gram(2, n=n).to(device, dtype)
    expected = trilith.cholesky(a)
    layouts = list(LAYOUTS.values())
    for input_layout, output_layout in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        strided, (storage, out) = input_layout(a, n)[1].copy_(a), output_layout(a, n)
        assert trilith.cholesky(strided, out=out) is out
        assert torch.equal(out, expected)
        assert torch.equal(strided, a)
        assert storage.isnan().sum() == storage.numel() - out.numel()


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("upper", [False, True])
def test_only_one_triangle_is_read_and_the_input_may_be_the_output(any_device, dtype, n, upper):
    a = damped_gram(2, n=n).to(any_device, dtype)
    lower = trilith.cholesky(a)
    half = a.where(torch.ones_like(a, dtype=torch.bool).tril(), math.nan)
    half, expected = (half.mT.contiguous(), lower.mT) if upper else (half, lower)

    factor = trilith.cholesky(half, upper=upper)
    torch.testing.assert_close(factor, expected, rtol=0, atol=1e3 * torch.finfo(dtype).eps)
    assert torch.equal(factor, factor.triu() if upper else factor.tril())
    assert torch.equal(trilith.cholesky(half, upper=upper, out=half), factor)


@pytest.mark.parametrize("n", ORDERS.values())
def test_batches_that_are_broadcast_or_unevenly_spaced(device, n):
    a = damped_gram(2, n=n).to(device, torch.float32)
    expected = trilith.cholesky(a)
    assert torch.equal(trilith.cholesky(a[0].expand(2, n, n)), expected[0].expand(2, n, n))
    assert torch.equal(trilith.cholesky(a.expand(2, 2, n, n)), expected.expand(2, 2, n, n))

    out, info = a.new_empty(2, 2, n, n).transpose(0, 1), torch.full((2, 4), -1, dtype=torch.int32, device=device)
    trilith.cholesky_ex(a.repeat(2, 1, 1, 1), out=(out, info[:, ::2]))
    assert torch.equal(out, expected.expand(2, 2, n, n))
    assert info.tolist() == [[0, -1, 0, -1]] * 2


@pytest.mark.parametrize(
    "shape", [(0, 0), (1, 1), (5, 5), (0, 4, 4), (3, 0, 0), (3, 1, 1), (2, 1, 3, 4, 4), (2, 0, 2, 2)]
)
@pytest.mark.parametrize("upper", [False, True])
def test_results_have_pytorch_s_shapes_and_strides(any_device, shape, upper):
    a = damped_gram(*shape[:-2], n=shape[-1]).to(any_device)
    for ours, theirs in zip(trilith.cholesky_ex(a, upper=upper), torch.linalg.cholesky_ex(a, upper=upper), strict=True):
        torch.testing.assert_close(ours, theirs, check_stride=True)


@pytest.mark.parametrize("n", [2, 3, 10, 32])
def test_matrices_that_share_a_warp_stay_apart(device, n):
    roots = torch.arange(1.0, 132, device=device)[:, None, None]
    assert torch.equal(trilith.cholesky(roots**2 * torch.eye(n, device=device)), roots * torch.eye(n, device=device))


def test_disjoint_blocks_of_one_matrix(any_device):
    whole = damped_gram(n=80).to(any_device)
    expected = trilith.cholesky(whole[:40, :40])
    assert torch.equal(trilith.cholesky(whole[:40, :40], out=whole[:40, 40:]), expected)


def test_an_empty_output_is_resized(any_device):
    a = damped_gram(2, n=5).to(any_device)
    out = a.new_empty(0), a.new_empty(0, dtype=torch.int32)
    result = trilith.cholesky_ex(a, out=out)
    assert result.L is out[0]
    torch.testing.assert_close(out, tuple(trilith.cholesky_ex(a)), check_stride=True)


def test_a_lazily_negated_view(any_device):
    a = damped_gram(n=5).to(any_device)
    negated = torch.complex(torch.zeros_like(a), -a).conj().imag
    assert negated.is_neg()
    assert torch.equal(trilith.cholesky(negated), trilith.cholesky(a))


def test_a_tensor_of_zeros_that_has_no_memory(any_device):
    assert trilith.cholesky_ex(torch._efficientzerotensor(4, 4, device=any_device)).info == 1

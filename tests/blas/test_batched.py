import pytest
import torch
from support.products import assert_rounded_once, random, type_name

from trilith import ArgumentError, blas


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.half], ids=type_name)
def test_separate_tensors_and_a_repeated_one(any_device, dtype):
    a, c = ([random(*shape, dtype=dtype, device=any_device) for _ in range(3)] for shape in ((20, 32), (20, 16)))
    b = [random(32, 16, dtype=dtype, device=any_device)] * 3
    products, before = torch.stack(a).double() @ b[0].double(), torch.stack(c).double()
    assert_rounded_once(torch.stack(blas.gemm_batched(a, b)), products)
    assert all(map(torch.Tensor.is_set_to, blas.gemm_batched(a, b, c, alpha=2, beta=-1), c))
    assert_rounded_once(torch.stack(c), 2 * products - before)


def test_unaligned_blocks_of_one_matrix_and_mixed_strides(any_device):
    whole = torch.randint(9, (9, 9)).float().to(any_device)
    a, c = [whole[6:, 6:], whole[:3, :3]], [whole[:3, 3:6], whole[3:6, 3:6]]
    for b in (a, [a[0], a[1].mT]):
        blas.gemm_batched(a, b, c)
        assert torch.equal(torch.stack(c), torch.stack(a) @ torch.stack(b))


def test_more_matrices_than_one_table_holds_take_one_product_kernel(emulator):
    a = list(torch.arange(170.0).view(-1, 1, 1))[::-1]
    assert torch.equal(torch.stack(blas.gemm_batched(a, a)), torch.stack(a) ** 2)
    assert [launch.kernel.entry.startswith("gemm") for launch in emulator.launches] == [False, False, True]


def test_no_matrices():
    assert blas.gemm_batched([], []) == []


def test_outputs_that_overlap_are_refused_beside_a_negated_view():
    a, c = torch.ones(2, 2), torch.zeros(3, 2)
    with pytest.raises(ArgumentError, match="overlaps"):
        blas.gemm_batched([torch._neg_view(a), a], [a, a], [c[:2], c[1:]])

"""LU at the edges: empty and odd shapes, shared memory, repeated calls, and what it refuses."""

import pytest
import torch
from support.matrices import normal
from torch.testing import assert_close

import trilith


def test_one_empty_tensor_cannot_take_two_results():
    a, empty, integers = normal(3, 3), normal(0), torch.empty(0, dtype=torch.int32)
    with pytest.raises(trilith.ArgumentError, match=r"out\[1\] shares its memory with out\[2\]"):
        trilith.lu(a, out=(normal(0), empty, empty))
    with pytest.raises(trilith.ArgumentError, match=r"out\[1\] shares its memory with out\[2\]"):
        trilith.lu_factor_ex(a, out=(a, integers, integers.detach()))
    assert_close(tuple(trilith.lu(a, out=(normal(0), normal(0), empty))), tuple(torch.linalg.lu(a)))


@pytest.mark.parametrize("name", ["lu", "lu_factor"])
def test_a_matrix_that_needs_pivoting_is_not_just_called_singular(name):
    with pytest.raises(trilith.SingularMatrixError, match=rf"trilith.{name}\(pivot=False\): .* or needs pivoting"):
        getattr(trilith, name)(torch.eye(2).flip(0), pivot=False)


def test_more_rows_than_pivots_can_name_are_refused():
    with pytest.raises(trilith.ArgumentError, match="2147483648 rows"):
        trilith.lu_factor_ex(torch.empty(2**31, 1, device="meta"))


@pytest.mark.gpu
def test_the_last_row_that_a_pivot_can_name():
    rows = 2**31 - 1
    if torch.cuda.mem_get_info()[0] < 5 * rows:
        pytest.skip("needs 10 GiB")
    a = torch.ones(rows, 1, device="cuda")
    a[-1] = 2
    assert trilith.lu_factor(a, out=(a, a.new_empty(1, dtype=torch.int32))).pivots.item() == rows
    assert (a[0].item(), a[-1].item()) == (2, 0.5)


@pytest.mark.parametrize("pivot", [True, False])
@pytest.mark.parametrize("shape", [(2, 3, 0), (2, 0, 3)], ids=str)
def test_info_is_written_for_empty_matrices(any_device, shape, pivot):
    a, info = normal(*shape, device=any_device), torch.ones(2, dtype=torch.int32, device=any_device)
    trilith.lu_factor_ex(a, pivot=pivot, out=(a, info.new_empty(2, 0), info))
    assert info.tolist() == [0, 0]


@pytest.mark.parametrize(
    "shape", [(1, 129), (64, 9), (65, 9), (2, 513, 2), (1024, 9), (1025, 3), (2048, 2), (2049, 3)], ids=str
)
def test_both_sides_of_each_kernel_s_limit(device, shape):
    a = normal(*shape, device=device)
    assert_close(tuple(trilith.lu_factor_ex(a)), tuple(torch.linalg.lu_factor_ex(a.cpu())), check_device=False)


SYSTEMS = {
    "expanded": lambda x: (x[:, :4].expand(2, 4, 4), x[:, 4:]),
    "augmented": lambda x: x.split(4, 1),
    "transposed": lambda x: (x[:, :4], x[:, :4].mT),
    "overlapping": lambda x: (x.as_strided((2, 4, 4), (2, 1, 1)), x[0, :4]),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_repeated_solves_with_views_of_one_tensor(device, name):
    for whole in normal(3, 4, 8, device=device):
        a, b = SYSTEMS[name](whole)
        assert_close(tuple(trilith.solve_ex(a, b)), tuple(torch.linalg.solve_ex(a, b)))

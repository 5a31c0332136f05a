import gc
import weakref

import pytest
import torch

import trilith


@pytest.mark.parametrize(
    ("address", "shape", "strides", "message"),
    [
        (0, (2,), None, "not null"),
        (None, (2,), None, "not null"),
        ("0x100", (2,), None, "an integer is needed"),
        (258, (2,), None, "a multiple of 4"),
        (256, (-1,), None, "negative"),
        (256, (2,), (-1,), "negative"),
        (256, (2.0,), None, "a sequence of integers"),
        (256, (2, 2), (1,), "needs 2 of them"),
        (256, (2**40, 2**40), None, "overflow"),
        (256, (2**40, 2**40), (0, 0), "overflow"),
        (2**63 - 4, (2,), None, "overflow"),
    ],
)
def test_impossible_extents_are_refused(address, shape, strides, message):
    with pytest.raises(trilith.ArgumentError, match=message):
        trilith.from_pointer(address, shape, torch.float32, strides=strides)


@pytest.mark.gpu
def test_a_column_major_matrix_is_factored_where_it_lies():
    memory = 4 * torch.eye(5, device="cuda")
    a = trilith.from_pointer(memory.data_ptr(), (3, 3), torch.float32, strides=(1, 5), device=0)
    trilith.cholesky(a, out=a)
    assert memory.diagonal().tolist() == [2, 2, 2, 4, 4]


@pytest.mark.gpu
def test_the_owner_lives_as_long_as_any_view():
    memory = torch.ones(8, device="cuda")
    view, owner = trilith.from_pointer(memory.data_ptr(), (8,), torch.float32, owner=memory)[2:], weakref.ref(memory)
    del memory
    gc.collect()
    assert owner() is not None
    del view
    gc.collect()
    assert owner() is None


@pytest.mark.gpu
def test_memory_that_the_gpu_does_not_hold_is_refused():
    on_host, on_gpu = torch.ones(8), torch.ones(8, device="cuda")
    with pytest.raises(trilith.ArgumentError, match="not in any GPU's memory"):
        trilith.from_pointer(on_host.data_ptr(), (8,), torch.float32)
    with pytest.raises(trilith.ArgumentError, match="the allocation ends"):
        trilith.from_pointer(on_gpu.data_ptr(), (2**40,), torch.float32)

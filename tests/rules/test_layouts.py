"""Any sizes and strides, with nothing written outside an output."""

import random

import pytest
import torch
from rules.calls import assert_near, assert_same_bits
from rules.catalogue import USUAL, for_entries
from rules.draws import Sizes
from support.products import scattered
from support.transformer import memory_of

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def every_second_row(x):
    """Among NaN, from the storage's second entry on."""
    memory = torch.full((2 * x.numel() + 2,), torch.nan).to(x.dtype)
    return memory[1:-1].view(*x.shape[:-1], 2, x.shape[-1])[..., 0, :].copy_(x)


def bytes_around(x):
    """A copy of the tensor's whole storage, with its own entries zeroed."""
    memory = memory_of(x).clone()
    memory.as_strided(x.shape, x.stride(), x.storage_offset()).zero_()
    return memory


def assert_right_and_within_bounds(call):
    expected = call.reference().outcome()
    inputs, outputs = call.tensors(call.inputs), call.tensors(call.updates)
    before = [x.clone() for x in inputs], list(map(bytes_around, outputs))
    assert_near(call.outcome(), expected)
    assert_same_bits(inputs, before[0])
    assert_same_bits(list(map(bytes_around, outputs)), before[1])


@for_entries()
def test_random_sizes_types_and_strides(entry, seed):
    pick = random.Random(seed)
    for _ in range(2):
        batch = pick.choice([(), (1,), (2,), (2, 1, 2)])
        sizes = Sizes(batch, *(pick.choice([1, 2, 7, 13, 37]) for _ in "mnk"))
        call = entry.call(sizes=sizes, dtype=pick.choice(entry.dtypes))
        assert_right_and_within_bounds(call.with_out().map(lambda x: scattered(x, pick) if x.ndim else x))


@for_entries()
def test_every_second_row_at_a_storage_offset_of_one(entry):
    assert_right_and_within_bounds(entry.call().with_out().map(every_second_row))


@for_entries()
def test_a_batch_that_repeats_one_member(entry):
    def repeated(x):
        return x[:1].expand_as(x) if x.shape[:1] == USUAL.batch else x

    call = entry.call()
    assert_right_and_within_bounds(call.map(repeated, entry.may_share or call.inputs))


@for_entries()
def test_lazily_negated_views(entry):
    call = entry.call()
    names = [name for name in call.arrays if not name.endswith("_cache")]  # those are refused
    expected = call.reference().outcome()
    outcome = call.map(lambda x: torch._neg_view(-x), names).outcome()
    assert_near([x.resolve_neg() for x in outcome], expected)

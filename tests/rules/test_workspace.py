"""The memory that a call takes on an H100. Its kernels are planned and their workspace allocated, but none is run."""

from itertools import accumulate

import pytest
import torch
from rules.catalogue import for_entries
from rules.draws import Sizes
from support.plans import forget_plans

import trilith

pytestmark = pytest.mark.usefixtures("recorder")


def bytes_in(tensors):
    return sum(x.nbytes for x in tensors)


def peak_bytes(call):
    """The most that it holds at one time, its results included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(changes, key=lambda x: x.start_ns())), initial=0))


@pytest.mark.usefixtures("always_packs")
@for_entries(lambda entry: not entry.waits)  # with no kernel to write it, info would be anything
def test_workspace_is_at_most_twice_the_inputs_and_outputs_or_eight_times_for_a_spectrum(entry):
    order = 256 if entry.name == "attention" else 384  # whole tiles, and past the kernels that need no workspace
    call = entry.call(sizes=Sizes((2,), 128, order, 128))
    counted = None if entry.is_spectral or entry.name == "qr" else 1
    results = 0 if entry.updates else bytes_in(call.results()[:counted])
    padded = 1.05 * (bytes_in(call.tensors()) + results)  # a packed triangle has its diagonal tiles whole
    assert 0 <= peak_bytes(call) - results <= (8 if entry.is_spectral else 2) * padded


@pytest.mark.parametrize("packs", [False, True], ids=["as planned", "packed"])
@for_entries(lambda entry: entry.may_share and not entry.waits)
def test_an_operand_that_the_batch_shares_is_not_copied_for_each_member(request, entry, packs):
    if packs:
        request.getfixturevalue("always_packs")
    one = entry.call(sizes=Sizes((1,), 256, 256, 2))
    call = one.map(lambda x: x.expand(200, *x.shape[1:]) if x.ndim > 1 and len(x) == 1 else x)
    call = call.map(torch.Tensor.contiguous, [name for name in call.arrays if name not in entry.may_share])
    assert peak_bytes(call) < bytes_in(call.tensors(entry.may_share[:1])) / 4


def test_a_first_call_that_cannot_be_replayed_does_not_keep_its_temporaries():
    a, b = torch.randn(2, 20_000, 40), torch.randn(2, 20_000, 1)
    forget_plans()
    assert peak_bytes(lambda: trilith.lstsq(a, b)) <= 8 * bytes_in([a, b])


@pytest.mark.parametrize("function", [trilith.eigvalsh, trilith.svdvals, trilith.pinv], ids=lambda x: x.__name__)
def test_a_matrix_that_is_repeated_is_decomposed_once(function):
    a = torch.empty(256, 256)
    results = function(a.expand(200, -1, -1), check_errors=False)
    assert peak_bytes(lambda: function(a.expand(200, -1, -1), check_errors=False)) < results.nbytes + 20 * a.nbytes

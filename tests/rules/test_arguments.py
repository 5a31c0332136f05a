"""Each argument of each function is spoilt in turn. The families' own tests have the messages in full."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from rules.calls import assert_same_bits
from rules.catalogue import for_entries, writes
from support.transformer import tensors_in
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import trilith

BAD_TENSORS = [
    (lambda x: "text", TypeError),
    (lambda x: torch.zeros(x.shape, dtype=torch.complex64), ValueError),
    (lambda x: torch.zeros(x.shape).to_sparse(), NotImplementedError),
]
BAD_OPTIONS = {
    **dict.fromkeys(["upper", "left", "unitriangular", "check_errors", "interleaved"], (1, TypeError)),
    "precision": ("tf32", ValueError),
    "out_dtype": (torch.int8, NotImplementedError),
}


@pytest.fixture
def good(entry, recorder):
    call = entry.call().with_out()
    call.rehearse()
    return call


@pytest.fixture
def assert_refused(recorder, good):
    before = good.clone()

    def check(call, message, pytorch_s_type=ValueError):
        recorder.kernels.clear()
        with pytest.raises(trilith.ArgumentError, match=message) as caught:
            call()
        assert isinstance(caught.value, pytorch_s_type)
        assert not recorder.kernels
        assert_same_bits(good.tensors(), before.tensors())

    return check


@for_entries()
def test_what_is_no_dense_real_array(entry, good, assert_refused):
    without_out = entry.call()
    without_out.rehearse()
    for call in (good, without_out):
        for name in call.arrays:
            for spoil, pytorch_s_type in BAD_TENSORS:
                assert_refused(call.map(spoil, [name]), rf"^{name}\b.* is .*, but ", pytorch_s_type)


@for_entries()
def test_another_device_or_shape(good, assert_refused):
    for name in good.arrays[1:]:
        assert_refused(good.map(lambda x: x.to("meta"), [name]), rf"\b{name}\b.* is on ")
        assert_refused(good.map(lambda x: x.new_empty([size + 1 for size in x.shape]), [name]), rf"\b{name}\b")


@for_entries(lambda entry: any(map(entry.call().takes, BAD_OPTIONS)))
def test_a_bad_option(good, assert_refused):
    for name in filter(good.takes, BAD_OPTIONS):
        value, pytorch_s_type = BAD_OPTIONS[name]
        assert_refused(good.given(**{name: value}), rf"^{name} is {value!r}, but ", pytorch_s_type)


@for_entries(writes)
def test_an_output_that_overlaps_itself(good, assert_refused):
    for name in good.updates:
        assert_refused(good.map(lambda x: x[:1].expand_as(x), [name]), rf"^{name}\b.* an address of its own")


def overlapping(call, first, second):
    """Moves two arguments into one buffer, where the second starts one entry of the wider type after the first."""
    memory = torch.zeros(2**16, dtype=torch.uint8)
    one, other = (tensors_in(call.arguments[name])[0] for name in (first, second))
    if one.numel() < other.numel():
        one, other = other, one
    starts = {id(one): 0, id(other): max(one.itemsize, other.itemsize)}

    def moved(x):
        return memory[starts[id(x)] :][: x.nbytes].view(x.dtype).view(x.shape) if id(x) in starts else x

    return call.map(moved)


@for_entries(writes)
def test_an_output_that_overlaps_another_argument(good, assert_refused):
    for output in good.updates:
        for other in (name for name in good.arrays if name != output):
            message = rf"^({output}\S* overlaps {other}|{other}\S* overlaps {output})\b"
            assert_refused(overlapping(good, output, other), message)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "kind",
    [lambda x: x.as_subclass(Subclass), partial(torch.nn.Parameter, requires_grad=False)],
    ids=["subclass", "parameter"],
)
def test_outputs_and_inputs_that_are_subclasses_may_not_overlap(kind):
    a, room = torch.eye(3), torch.zeros(4, 3)
    for call, message in [
        (lambda: trilith.qr(a, out=(kind(room[:3]), kind(room[1:]))), r"out\[1\] overlaps out\[0\]"),
        (lambda: trilith.cholesky(kind(room[:3]), out=room[1:]), "out overlaps A"),
        (lambda: trilith.blas.gemm(room[:3], a, kind(room[1:])), "c overlaps a"),
        (lambda: trilith.blas.gemm_batched([a, a], [a, a], [kind(room[:3]), room[1:]]), "overlaps c_list"),
        (lambda: trilith.inv(room[1:], out=kind(room[:0])), "is an empty view|shares its memory with A"),
    ]:
        with pytest.raises(trilith.ArgumentError, match=message):
            call()
    assert not room.any()
    for out in (reused := kind(torch.empty(0)), kind(a)):
        assert torch.equal(trilith.inv(a, out=out), torch.eye(3))
    assert torch.equal(trilith.inv(a, out=reused.resize_(0)), torch.eye(3))


@pytest.mark.parametrize("way", ["negated", "subclass", "forward mode", "dispatch mode"])
def test_outputs_that_overlap_in_a_call_that_goes_through_the_dispatcher(way):
    """Its results are computed apart, but one would still be copied over another."""
    a, room = torch.eye(3), torch.zeros(4, 3)
    a = {"negated": torch._neg_view(a), "subclass": a.as_subclass(Subclass)}.get(way, a)
    watching = {"forward mode": forward_ad.dual_level, "dispatch mode": partial(FlopCounterMode, display=False)}
    with watching.get(way, nullcontext)():
        with pytest.raises(trilith.ArgumentError, match=r"^out\[1\] overlaps out\[0\]"):
            trilith.qr(a, out=(room[:3], room[1:]))
        with pytest.raises(trilith.ArgumentError, match=r"^out is an empty view"):
            trilith.inv(a, out=room[:0])
    assert not room.any()


@for_entries(writes)
def test_an_output_that_was_made_in_inference_mode(good, assert_refused):
    for name in good.updates:
        with torch.inference_mode():
            frozen = good.map(torch.clone, [name])
        assert_refused(frozen, rf"^{name}\b.* was made in inference mode")

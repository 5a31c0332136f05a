"""A derivative is right or is refused. Nothing is detached in silence."""

import pytest
import torch
from rules.calls import assert_near, assert_same_bits
from rules.catalogue import for_entries, writes
from support.transformer import tensors_in
from torch.autograd import forward_ad

import trilith


def real_arrays(call):
    return [name for name in call.arrays if call.tensors([name])[0].is_floating_point()]


def wanting_a_gradient(call, name):
    return call.map(lambda x: x.detach().requires_grad_(x.is_floating_point()), [name])


def with_a_tangent(call, name):
    return call.map(lambda x: forward_ad.make_dual(x, torch.ones_like(x)), [name])


def last_real(results):
    return [x for x in tensors_in(results) if x.is_floating_point() and x.numel()][-1]


def gradient(call, name):
    wanting = wanting_a_gradient(call, name)
    (result,) = torch.autograd.grad(last_real(wanting.outcome()).sin().sum(), wanting.arguments[name])
    return result


def tangent(call, name):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(last_real(with_a_tangent(call, name).outcome())).tangent


@for_entries(lambda entry: entry.differentiable)
def test_the_derivatives_by_each_argument_alone_are_the_reference_s(quick_device, tf32_allowed, entry):
    call = entry.call(quick_device)
    for name in real_arrays(call):
        expected = gradient(call.reference(), name)
        if name == entry.factors and not (entry.is_general or entry.is_a_downdate):  # the reference reads one triangle
            expected = (expected + expected.mT) / 2
        with torch.autocast(quick_device):
            ours = [gradient(call, name), tangent(call, name)]
        assert_near(ours, [expected, tangent(call.reference(), name)])


@for_entries(lambda entry: not entry.differentiable)
@pytest.mark.parametrize("way", ["reference", "kernels"])
def test_a_function_that_has_no_derivatives_refuses_them(request, entry, way):
    if way == "kernels":
        request.getfixturevalue("recorder")
    call = entry.call()
    before = call.clone()
    for name in real_arrays(call):
        with torch.no_grad():
            wanting_a_gradient(call.clone(), name)()
        with pytest.raises(trilith.ArgumentError, match="a derivative is wanted"):
            wanting_a_gradient(call, name)()
        if not call.tensors([name])[0].isnan().all():  # what is only overwritten loses its tangent, rightly
            with forward_ad.dual_level(), pytest.raises(trilith.ArgumentError, match="a derivative is wanted"):
                with_a_tangent(call, name)()
        assert_same_bits(call.tensors(), before.tensors())


@for_entries(lambda entry: entry.call().takes("out"))
def test_a_call_with_out_refuses_a_gradient(entry):
    call = entry.call().with_out()
    for name in real_arrays(call):
        with pytest.raises(trilith.ArgumentError, match="a derivative is wanted"):
            wanting_a_gradient(call, name)()


@for_entries(lambda entry: writes(entry) and not entry.waits)
def test_autograd_learns_of_every_write_and_of_no_other(recorder, entry):
    original = entry.call().with_out()
    for call in (original.clone(), original.clone()):  # a repeat takes another way
        versions = {name: call.tensors([name])[0]._version for name in call.arrays}
        call()
        assert {name for name, old in versions.items() if call.tensors([name])[0]._version > old} == set(call.updates)

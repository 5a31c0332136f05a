"""Arrays of other libraries, through DLPack. NumPy's stand for all; the tests on a GPU have CuPy's and JAX's."""

import numpy as np
import pytest
from rules.calls import assert_near, assert_same_bits
from rules.catalogue import for_entries, writes

import trilith


def shared(x):
    return x if x.itemsize == 1 else x.numpy()  # NumPy has no FP8


def read_only(x):
    return np.broadcast_to(x.numpy(), x.shape)


def backwards(x):
    return np.flip(np.flip(x.numpy()).copy())


@for_entries()
def test_arrays_are_read_and_written_where_they_are(entry):
    for call in (entry.call(), entry.call().with_out()):
        twin = call.clone()
        assert_same_bits(call.map(shared).results(), twin.results())
        assert_same_bits(call.tensors(), twin.tensors())


@for_entries()
def test_inputs_may_be_read_only_or_have_negative_strides(entry):
    call = entry.call()
    expected = call.clone().results()
    for convert in (read_only, backwards):
        assert_near(call.clone().map(convert, call.inputs).results(), expected)


@for_entries(lambda entry: writes(entry) and "fp8" not in entry.name)
def test_outputs_may_not(entry):
    call = entry.call().with_out()
    before = call.clone()
    for name in call.updates:
        for convert, message in ((read_only, "is an immutable"), (backwards, "has a negative stride")):
            with pytest.raises(trilith.ArgumentError, match=rf"^{name}\S* {message}"):
                call.map(convert, [name])()
    assert_same_bits(call.tensors(), before.tensors())

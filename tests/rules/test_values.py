"""What a call returns, what it leaves alone, and what may not disturb it."""

import math

import pytest
import torch
from rules.calls import assert_near, assert_same_bits
from rules.catalogue import USUAL, for_entries
from support.transformer import tensors_in

import trilith


@for_entries()
def test_a_call_gives_its_reference_and_the_same_bits_again_and_leaves_its_inputs(any_device, require_type, entry):
    require_type(torch.float8_e4m3fn if "fp8" in entry.name else torch.half)
    original = entry.call(any_device)
    first, repeat = original.clone(), original.clone()  # a repeat skips checks, and its threads take another order
    outcome = first.outcome()
    assert_near(outcome, original.reference().outcome())
    assert_same_bits(repeat.outcome(), outcome)
    assert {x.device.type for x in outcome} == {any_device.type}
    for call in (first, repeat):
        assert_same_bits(call.tensors(call.inputs), original.tensors(call.inputs))


@for_entries()
def test_each_size_may_be_zero(any_device, entry):
    for empty in ({"batch": (0,)}, {"batch": (2, 0)}, {"m": 0}, {"n": 0}, {"k": 0}):
        call = entry.call(any_device, USUAL._replace(**empty))
        if call.tensors() and all(x.numel() for x in call.tensors()):
            continue  # it has no such size
        for each in (call.clone(), call.with_out()):
            expected = each.reference().outcome()
            assert_near(each.outcome(), expected)


@for_entries()
def test_tf32_flags_and_autocast_change_no_bit(quick_device, request, entry):
    dtypes = entry.dtypes if quick_device == "cpu" else entry.dtypes[:1]  # on a GPU, each is compiled
    calls = [entry.call(quick_device, dtype=dtype) for dtype in dtypes]
    expected = [call.clone().outcome() for call in calls]
    request.getfixturevalue("tf32_allowed")
    with torch.autocast(quick_device):
        outcomes = [call.outcome() for call in calls]
    assert_same_bits(tensors_in(outcomes), tensors_in(expected))


@pytest.fixture
def medium_precision(monkeypatch):
    """What `set_float32_matmul_precision("medium")` sets for the CPU, and what one with AMX then does."""

    def rounding(multiply):
        return lambda *given: multiply(
            *(x.bfloat16().float() if getattr(x, "dtype", None) == torch.float32 else x for x in given)
        )

    monkeypatch.setattr(torch.Tensor, "__matmul__", rounding(torch.matmul))
    monkeypatch.setattr(torch, "einsum", rounding(torch.einsum))
    settings = torch.backends.mkldnn.matmul
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    yield
    settings.fp32_precision = before


@pytest.mark.usefixtures("medium_precision")
@for_entries(lambda entry: torch.float64 in entry.dtypes)
def test_a_cpu_that_may_round_float32_products_loses_no_digit(entry):
    call = entry.call()
    expected = call.reference().outcome()
    assert_near(call.outcome(), expected)


@pytest.mark.usefixtures("medium_precision")
def test_nor_does_it_round_float16_to_bfloat16():
    x = torch.full((1, 1), 1 + 2**-10, dtype=torch.half)
    assert trilith.matmul(x, x, out_dtype=torch.float32).item() == (1 + 2**-10) ** 2


@pytest.mark.usefixtures("medium_precision")
def test_nor_the_products_in_attention():
    q, k, v = torch.randn(3, 1, 5, 2, 16)
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)))
    torch.testing.assert_close(trilith.nn.attention(q, k, v), exact.transpose(1, 2).float())


def by_member(call):
    """Of each result that has one, the part for each member of the batch."""
    outcome = call.outcome()
    parts = [torch.stack(outcome[:3])] if call.takes("a_list") else [x for x in outcome if x.numel() > 1]
    return [part.reshape(*USUAL.batch, -1) for part in parts]


@for_entries(lambda entry: not entry.waits and not entry.mixes_members)
def test_inf_and_nan_stay_in_their_member_of_the_batch_and_nan_is_not_lost(any_device, entry):
    clean = entry.call(any_device)
    expected = by_member(clean.clone())
    for name in (name for name in clean.inputs if len(clean.arguments[name]) == USUAL.batch[0]):
        if not clean.arguments[name][0].is_floating_point():
            continue
        call = clean.clone()
        call.arguments[name][0].fill_(math.inf)
        call.arguments[name][2].fill_(math.nan)
        parts = by_member(call)
        assert_same_bits([part[1] for part in parts], [part[1] for part in expected])
        is_reported = entry.factors == name and not entry.is_spectral and parts[-1][2] > 0
        assert is_reported or any(part[2].float().isnan().any() for part in parts), name


@for_entries(lambda entry: entry.is_spectral and entry.waits)
def test_a_matrix_that_has_no_spectrum_is_reported(any_device, entry):
    call = entry.call(any_device)
    call.arguments["A"][1, 2, 2] = math.inf
    with pytest.raises(trilith.ConvergenceError, match=rf"^trilith.{entry.name}: \(Batch element 1\): A holds Inf"):
        call()


@for_entries(lambda entry: entry.factors and not entry.is_spectral)
def test_a_singular_matrix_is_reported(any_device, entry):
    call = entry.call(any_device)
    call.arguments[entry.factors][1].fill_(1)
    if entry.waits:
        error = trilith.SingularMatrixError if entry.is_general else trilith.NotPositiveDefiniteError
        matrix = "the changed matrix" if entry.is_a_downdate else entry.factors
        with pytest.raises(error, match=rf"Batch element 1\): {matrix} is (not|singular)"):
            call()
    else:
        assert (call().info > 0).tolist() == [False, True, False]

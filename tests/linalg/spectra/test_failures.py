"""A matrix that has no spectrum is reported alone, and nothing finite comes of it."""

import math

import pytest
import torch
from support.matrices import normal
from torch.testing import assert_close

import trilith
from trilith.linalg._failures import NO_SPECTRUM

UNCHECKED = {
    "eigh": lambda a: trilith.eigh_ex(a)[:2],
    "eigvalsh": lambda a: [trilith.eigvalsh(a, check_errors=False)],
    "svd": lambda a: trilith.svd_ex(a[..., :3])[:3],
    "svdvals": lambda a: [trilith.svdvals(a, check_errors=False)],
    "pinv": lambda a: [trilith.pinv(a[..., :3], atol=math.inf, check_errors=False)],
    "pinv, symmetric": lambda a: [trilith.pinv(a, hermitian=True, check_errors=False)],
    "polar": lambda a: trilith.polar(a[..., :3], check_errors=False),
}


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("name", UNCHECKED)
def test_one_bad_entry_makes_nan_of_all_its_matrix_s_results_and_of_no_others(any_device, name, value):
    a = torch.randn(3, 5, 5, device=any_device)
    clean = UNCHECKED[name](a)
    a[1, 4, 2] = value
    for result, expected in zip(UNCHECKED[name](a), clean, strict=True):
        assert result[1].isnan().all()
        assert torch.equal(result[::2], expected[::2])


@pytest.mark.parametrize("function", [trilith.eigh_ex, trilith.svd_ex])
def test_info_has_the_batch_s_shape_and_raises_on_request(any_device, function):
    a = torch.randn(2, 2, 4, 4, device=any_device)
    a[1, 0, 3, 0] = math.nan
    assert function(a).info.tolist() == [[0, 0], [1, 0]]
    with pytest.raises(torch.linalg.LinAlgError, match=r"\(Batch element 2\): A holds Inf or NaN$"):
        function(a, check_errors=True)
    with pytest.raises(trilith.ConvergenceError, match=r"^trilith\.\w+: A holds"):
        function(a[1, 0], check_errors=True)


def test_a_call_that_raises_leaves_its_outputs(any_device):
    a = torch.full((3, 3), math.nan, device=any_device)
    out = a.new_zeros(3), a.new_zeros(3, 3)
    with pytest.raises(trilith.ConvergenceError):
        trilith.eigh(a, out=out)
    assert not any(x.any() for x in out)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_the_reference_reports_the_matrix_on_which_lapack_does_not_converge(monkeypatch, name):
    def failing(a, *options):
        if (a == 7).any():
            raise torch.linalg.LinAlgError
        return stock(a, *options)

    a, stock, function = normal(3, 4, 4), getattr(torch.linalg, name), getattr(trilith, f"{name}_ex")
    *clean, _ = function(a)
    a[0, 0, 0], a[2, 3, 3] = 7, math.inf
    monkeypatch.setattr(torch.linalg, name, failing)
    *results, info = function(a)
    assert info.tolist() == [2, 0, 1]
    assert all(x[::2].isnan().all() for x in results)
    assert_close([x[1] for x in results], [x[1] for x in clean])
    with pytest.raises(trilith.ConvergenceError, match=r"element 0\): the iteration on A failed to converge$"):
        NO_SPECTRUM.raise_first(info, name)


def test_compiled_code_raises():
    torch.compiler.reset()
    compiled = torch.compile(trilith.svdvals, fullgraph=True, backend="aot_eager")
    with pytest.raises(trilith.ConvergenceError):
        compiled(torch.full((3, 3), math.nan))

"""PyTorch's own samples for the functions that it has too."""

import functools

import pytest
import torch
from torch.testing import assert_close

import trilith

NAMES = ["linalg.cholesky", "linalg.solve_triangular", "cholesky_solve", "cholesky_inverse"]
NAMES += [f"linalg.{name}" for name in ("lu", "lu_factor", "lu_factor_ex", "lu_solve", "det", "slogdet")]
NAMES += [f"linalg.{name}" for name in ("solve", "solve_ex", "inv", "inv_ex")]
NAMES += ["linalg.qr", "linalg.householder_product", "ormqr"]
NAMES += [f"linalg.{name}" for name in ("eigh", "eigvalsh", "svd", "svdvals", "pinv", "pinv:hermitian")]


@functools.cache
def entry_for(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    name, _, variant = name.partition(":")
    return next(entry for entry in op_db if entry.name == name and variant in ("", entry.variant_test_name))


def differentiable_parts(results):
    if isinstance(results, torch.Tensor):
        return results
    return torch.cat([x.flatten() for x in results if x.requires_grad])


@pytest.mark.parametrize("name", NAMES)
def test_results_and_gradients_on_pytorch_s_samples(quick_device, dtype, name):
    entry, ours = entry_for(name), getattr(trilith, name.removeprefix("linalg.").partition(":")[0])
    samples = list(entry.sample_inputs(quick_device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        arguments = sample.input, *sample.args
        wanting = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
        if name.endswith("hermitian"):  # the samples are not, and PyTorch's gradient reads both triangles
            arguments = (sample.input + sample.input.mT,)
        result, expected = ours(*arguments, **sample.kwargs), entry.op(*arguments, **sample.kwargs)
        if name in ("linalg.eigh", "linalg.svd"):  # the samples say how to leave out what is not unique
            result, expected = sample.output_process_fn_grad(result), sample.output_process_fn_grad(expected)
        result, expected = differentiable_parts(result), differentiable_parts(expected)
        weights = torch.randn_like(expected)
        gradients, theirs = (
            list(torch.autograd.grad(x, wanting, weights, retain_graph=True, materialize_grads=True))
            for x in (result, expected)
        )
        if name.startswith("cholesky_"):  # PyTorch gives the factor's unread triangle a gradient
            theirs[-1] = theirs[-1].triu() if sample.kwargs.get("upper") else theirs[-1].tril()
        for x, y in zip([result, *gradients], [expected, *theirs], strict=True):
            scale = y.abs().max().item() if y.numel() else 0
            assert_close(x, y, rtol=0, atol=1000 * torch.finfo(dtype).eps * scale)


def test_least_squares_on_pytorch_s_samples(quick_device, dtype):
    """They differ in PyTorch's driver too, which makes no difference at full rank."""
    for sample in entry_for("linalg.lstsq").sample_inputs(quick_device, dtype, requires_grad=True):
        inputs = sample.input, *sample.args
        result, expected = trilith.lstsq(*inputs).solution, torch.linalg.pinv(inputs[0]) @ inputs[1]
        weights = torch.randn_like(expected)
        gradients, theirs = (torch.autograd.grad(x, inputs, weights) for x in (result, expected))
        for x, y in zip([result, *gradients], [expected, *theirs], strict=True):
            assert_close(x, y, rtol=0, atol=1e4 * torch.finfo(dtype).eps * y.abs().max().item())

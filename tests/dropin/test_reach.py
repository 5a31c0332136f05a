"""The manual's table of the operators that PyTorch's other calls come down to, against what `report()` sees."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import linalg
from torch.nn import functional

import trilith
from trilith._dropin import rules

N = 600
MANUAL = Path(__file__).parents[2] / "docs" / "dropin.md"


def backward_of(function, *inputs):
    """The forward pass is made here, before anything is counted."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    return partial(torch.autograd.grad, function(*leaves).sum(), leaves)


def calls_on(device):
    """By the manual's words. Each makes a call that takes no arguments."""
    a = torch.eye(N, device=device)
    vector, batch, small = a[0], a.repeat(2, 1, 1), a[:8, :8].repeat(2, 2, 1, 1)
    pivots = torch.arange(1, N + 1, dtype=torch.int32, device=device)

    def call(function, *arguments, **options):
        return lambda: partial(function, *arguments, **options)

    def compiled(function, *arguments):
        function = torch.compile(function, fullgraph=True)
        function(*arguments)
        return partial(function, *arguments)

    return {
        "`@` of two matrices": call(torch.matmul, a, a),
        "`@` of a contiguous batch and a matrix": call(torch.matmul, batch, a),
        "`F.linear` without a bias": call(functional.linear, batch, a),
        "`tensordot`": call(torch.tensordot, batch, a, 1),
        "`inner`": call(torch.inner, a, a),
        "`linalg.multi_dot`": call(linalg.multi_dot, [a, a, a]),
        "`linalg.matrix_power`": call(linalg.matrix_power, a, 5),
        "`cov`": call(torch.cov, a),
        "`cdist`": call(torch.cdist, a, a),
        "`@` of two batches": call(torch.matmul, batch, batch),
        "`@` of a matrix and a batch": call(torch.matmul, a, batch),
        "`einsum`": call(torch.einsum, "ij,jk->ik", a, a),
        "`F.bilinear`": call(functional.bilinear, a, a, batch),
        "`F.linear` with a bias": call(functional.linear, batch, a, vector),
        "`addbmm`": call(torch.addbmm, a, batch, batch),
        "`linalg.cholesky`": call(linalg.cholesky, a),
        "`MultivariateNormal` and its `log_prob`": call(
            lambda: torch.distributions.MultivariateNormal(vector, a).log_prob(vector)
        ),
        "`linalg.solve`": call(linalg.solve, a, a),
        "`linalg.inv`": call(linalg.inv, a),
        "`linalg.lu_solve`": call(linalg.lu_solve, a, pivots, a),
        "`linalg.lstsq`": call(linalg.lstsq, a, a),
        "the backward pass of `F.linear`": partial(backward_of, functional.linear, batch, a, vector),
        "the backward pass of `linalg.cholesky`": partial(backward_of, linalg.cholesky, a),
        "the backward pass of `linalg.solve_triangular`": partial(
            backward_of, partial(linalg.solve_triangular, upper=False), a, a
        ),
        "`@` of matrices under `torch.compile`": partial(compiled, torch.matmul, a, a),
        "`F.linear` with a bias under `torch.compile`": partial(compiled, functional.linear, a, a, vector),
        "`@` of a matrix and a vector": call(torch.matmul, a, vector),
        "`@` of a vector and a matrix": call(torch.matmul, vector, a),
        "`mv`": call(torch.mv, a, vector),
        "`addmv`": call(torch.addmv, vector, a, vector),
        "`dot`": call(torch.dot, vector, vector),
        "`outer`": call(torch.outer, vector, vector),
        "`_addmm_activation`": call(torch._addmm_activation, vector, a, a),
        "cuDNN's convolutions": call(functional.conv2d, small, small),
        "fused `scaled_dot_product_attention`": call(functional.scaled_dot_product_attention, small, small, small),
        "`triangular_solve`": call(torch.triangular_solve, a, a),
        "`torch.cholesky`": call(torch.cholesky, a),
        "`logdet`": call(torch.logdet, a),
        **{f"`linalg.{name}`": call(getattr(linalg, name), a) for name in ("lu_factor", "lu", "det", "slogdet")},
        **{
            f"`linalg.{name}`": call(getattr(linalg, name), a)
            for name in ("eigvalsh", "svdvals", "matrix_rank", "cond")
        },
        "`torch.svd`": call(torch.svd, a),
        "`linalg.pinv`": call(linalg.pinv, a),
        "the spectral `linalg.matrix_norm`": call(linalg.matrix_norm, a, 2),
    }


def manual_s_table():
    section = MANUAL.read_text().partition("## Which calls get there")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (.+) \| (.+) \|$", section, re.MULTILINE)[1:]
    return {call: set(re.findall("`(.+?)`", operators)) for calls, operators in rows for call in calls.split(", ")}


def test_every_call_in_the_manual_s_table_is_tried():
    assert manual_s_table().keys() == calls_on("meta").keys()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dropin_device", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", calls_on("meta"))
def test_a_call_reaches_the_operators_that_the_manual_says(device, monkeypatch, name):
    monkeypatch.setattr(rules, "_TYPES", ())  # declined calls are counted too, and need no kernels
    call = calls_on(device)[name]()
    with trilith.accelerate(matmul=True) as handle:
        call()
    assert {operator.removeprefix("torch.") for operator in handle.report()} == manual_s_table()[name]

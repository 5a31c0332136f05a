"""Derivatives, vmap and torch.compile."""

import pytest
import torch
from support.products import assert_rounded_once, random
from torch.autograd import gradcheck, gradgradcheck

import trilith


@pytest.mark.parametrize(
    "shapes", [((2, 3), (3, 2)), ((2, 2, 3), (3,)), ((2, 3), (2, 3, 2)), ((2, 1, 1, 2), (2, 2, 1))]
)
def test_derivatives_match_finite_differences(shapes):
    operands = [random(*shape, dtype=torch.float64, device="cpu").requires_grad_() for shape in shapes]
    assert gradcheck(trilith.matmul, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(trilith.matmul, operands, check_fwd_over_rev=True)


def test_gradients_through_the_kernels_keep_their_operands_type(device):
    a, b = (random(*shape, dtype=torch.bfloat16, device=device).requires_grad_() for shape in ((3, 20, 30), (30, 10)))
    weights = random(3, 20, 10, dtype=torch.float32, device=device)
    gradients = torch.autograd.grad(trilith.matmul(a, b, out_dtype=torch.float32), (a, b), weights)
    assert_rounded_once(gradients[0], weights.double() @ b.double().mT)
    assert_rounded_once(gradients[1], (a.double().mT @ weights.double()).sum(0))


@pytest.mark.parametrize(
    ("weight_batch", "multiply"),
    [*((batch, trilith.matmul) for batch in [(), (1, 1), (2, 1)]), ((), torch.vmap(trilith.matmul, (1, None), 1))],
    ids=["()", "(1, 1)", "(2, 1)", "vmap"],
)
def test_a_broadcast_operand_s_gradient_is_one_long_sum(weight_batch, multiply):
    x, weight = torch.randn(2, 50, 1, 30), torch.randn(*weight_batch, 30, 30, requires_grad=True)
    loss = multiply(x, weight).sum()
    with torch.profiler.profile(profile_memory=True) as profile:
        (gradient,) = torch.autograd.grad(loss, weight)
    assert max(event.cpu_memory_usage for event in profile.events()) < 50 * 30 * 30 * x.itemsize
    torch.testing.assert_close(gradient, *torch.autograd.grad((x @ weight).sum(), weight))


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev, torch.func.hessian])
@pytest.mark.parametrize("in_dims", [(0, None), (None, 1), (1, 0)], ids=str)
def test_transforms_nest(transform, in_dims):
    a, b = (random(*shape, dtype=torch.float64, device="cpu") for shape in ((2, 2, 3), (2, 2, 3, 2)))
    plan = trilith.plan_gemm(2, 2, 3, torch.float64, device="sm_80")
    ours, theirs = (
        transform(torch.vmap(multiply, in_dims), (0, 1))(a, b)
        for multiply in (lambda a, b: trilith.matmul(a, b, plan=plan), torch.matmul)
    )
    torch.testing.assert_close(ours, theirs)


def test_vmap_over_any_argument(any_device):
    x, weights, biases = (
        random(*shape, dtype=torch.float64, device=any_device) for shape in ((4, 3), (5, 2, 3), (2, 5))
    )
    result = torch.vmap(lambda w, bias: trilith.linear(x, w, bias, x_scale=2), (1, 0))(weights, biases)
    torch.testing.assert_close(result, 2 * x @ weights.permute(1, 2, 0) + biases[:, None])
    only_bias = torch.vmap(lambda bias: trilith.linear(x, weights[:, 0], bias))(biases)
    torch.testing.assert_close(only_bias, x @ weights[:, 0].mT + biases[:, None])


@pytest.mark.parametrize(("members", "n"), [(3, 4), (40, 1), (40, 3), (40, 50)])
def test_vmap_gives_each_vector_its_own_scalars(device, members, n):
    """The vectors become the rows of one matrix, and so a scalar differs from row to row."""
    x, weight, c = (random(*shape, dtype=torch.float32, device=device) for shape in ((members, 1, 20), (n, 20), (n,)))
    scalars = torch.arange(1.0, members + 1, device=device)
    exact, each = x.double() @ weight.double().T, scalars[:, None, None]

    def layer(x, scalar):
        return trilith.linear(x, weight, residual=c, beta=scalar - 1, out_scale=scalar)

    assert_rounded_once(torch.vmap(layer)(x, scalars), ((each - 1) * c.double() + exact) / each)
    scaled = torch.vmap(lambda x, alpha: trilith.blas.gemm(x, weight.T, alpha=alpha))(x, scalars - 1)
    assert_rounded_once(scaled, (each - 1) * exact)


def test_the_operator_passes_pytorch_s_own_checks():
    a, b = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (4, 5)))
    assert set(torch.library.opcheck(torch.ops.trilith.matmul, (a, b, a.dtype, "full", None)).values()) == {"SUCCESS"}


def test_compiled_products(any_device):
    def layer(x, weight, residual, scale):
        trilith.linear(x, weight.detach(), activation="swiglu", x_scale=scale, residual=residual, out=residual)
        return trilith.matmul(weight, x.mT).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows, scale in ((5, 0.5), (9, 0.3)):
        x, weight = (random(*shape, dtype=torch.float64, device=any_device) for shape in ((rows, 3), (8, 3)))
        residuals, outcomes = x.new_ones(2, rows, 4).unbind(), []
        for function, residual in zip((layer, compiled), map(torch.clone, residuals), strict=True):
            loss = function(x, weight.requires_grad_(), residual, scale)
            outcomes.append((loss, residual, torch.autograd.grad(loss, weight)))
        torch.testing.assert_close(*outcomes)

"""Derivatives against finite differences and PyTorch's own: in both modes, twice, and where values repeat."""

import pytest
import torch
from support.matrices import normal
from support.transformer import PLAIN
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import trilith
from trilith._jit import launcher
from trilith.linalg import _eigh, _svd


def symmetric(a):
    square = a[..., : min(a.shape[-2:]), : min(a.shape[-2:])]
    return square + square.mT


def without_signs(*results):
    return tuple(x.abs() for x in results)


def projectors(a):
    """Onto what the further columns of U and V span."""
    (u, _, vh), count = trilith.svd(a), min(a.shape[-2:])
    return u[..., count:] @ u[..., count:].mT, vh[..., count:, :].mT @ vh[..., count:, :], u[..., :count].abs()


FUNCTIONS = {
    "eigh": lambda a: without_signs(*trilith.eigh(symmetric(a))),
    "eigvalsh": lambda a: (trilith.eigvalsh(symmetric(a), "U"),),
    "svd": lambda a: without_signs(*trilith.svd(a, False)),
    "svd, complete": projectors,
    "svdvals": lambda a: (trilith.svdvals(a),),
    "pinv": lambda a: (trilith.pinv(a),),
    "pinv, symmetric": lambda a: (trilith.pinv(symmetric(a), hermitian=True),),
    "polar": lambda a: tuple(trilith.polar(a)),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
each_shape = pytest.mark.parametrize("shape", [(2, 3, 3), (5, 3), (2, 4)], ids=str)


def assert_differentiable_twice(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


def loss_of(function):
    return lambda a: sum(x.sin().sum() for x in function(a))


@each_shape
@each_function
def test_against_finite_differences(quick_device, function, shape):
    assert_differentiable_twice(function, normal(*shape, device=quick_device))


@each_function
def test_the_kernels_give_the_reference_s_derivatives(device, function):
    def derivatives(a, change):
        return func.grad(loss_of(function))(a), func.jvp(function, (a,), (change,))[1]

    a, change = normal(2, 2, 7, 5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "current", PLAIN)
        expected = derivatives(a, change)
    assert_close(derivatives(a.to(device), change.to(device)), expected, check_device=False)


@each_function
def test_transforms_agree(quick_device, function):
    a, loss = normal(2, 4, 3, device=quick_device), loss_of(function)
    gradient = func.grad(loss)(a)
    assert_close(torch.vmap(function, 1)(a.transpose(0, 1)), function(a))
    assert_close(torch.vmap(func.grad(loss))(a), gradient)
    assert_close(func.grad(lambda x: torch.vmap(loss)(x).sum())(a), gradient)
    assert_close(func.jacfwd(loss)(a), gradient)
    hessian = torch.autograd.functional.hessian(loss, a[0], vectorize=True)
    assert_close(func.hessian(loss)(a[0]), hessian)
    assert_close(func.jacrev(func.jacfwd(loss))(a[0]), hessian)


@each_function
def test_one_compiled_graph_and_its_gradient_serve_other_sizes(quick_device, function):
    torch.compiler.reset()
    loss = loss_of(function)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, columns in ((6, 4), (9, 5)):
        a = normal(2, rows, columns, device=quick_device).requires_grad_()
        with torch.compiler.set_stance("default" if rows == 6 else "fail_on_recompile"):
            assert_close(*(torch.autograd.grad(each(a), a) for each in (compiled, loss)))


def test_inductor_finds_the_strides_that_it_expects(quick_device):
    def every_function(a):
        return [x + 1 for function in FUNCTIONS.values() for x in function(a)]

    torch.compiler.reset()
    a = normal(2, 4, 3, device=quick_device)
    assert_close(torch.compile(every_function, fullgraph=True)(a), every_function(a))


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)], ids=str)
@pytest.mark.parametrize("name", ["pinv", "polar"])
def test_repeated_singular_values_do_no_harm_to(quick_device, name, shape):
    assert_differentiable_twice(FUNCTIONS[name], torch.eye(*shape, dtype=torch.float64, device=quick_device))


def test_polar_of_a_square_matrix_with_one_zero_value(quick_device):
    """U jumps there, but is smooth with its determinant held, as a rotation that fits points in a plane is."""
    a = torch.tensor([2.0, 1, 0], device=quick_device).diag()
    change = torch.randn_like(a)
    u, tangent = func.jvp(lambda x: trilith.polar(x).U, (a,), (change,))
    nearby = a + 1e-7 * u * (a.diag() == 0)
    assert_close(tangent, func.jvp(lambda x: trilith.polar(x).U, (nearby,), (change,))[1])


@pytest.mark.parametrize("sides", [(4, 4), (5, 3), (3, 5)], ids=str)
def test_pinv_along_matrices_of_one_rank(quick_device, sides):
    factors = (normal(side, 2, device=quick_device) for side in sides)
    assert_differentiable_twice(lambda left, right: trilith.pinv(left @ right.T, rtol=1e-10), *factors)


VALUES = {
    "eigh": lambda a: trilith.eigh(a).eigenvalues,
    "eigvalsh": trilith.eigvalsh,
    "svd": lambda a: trilith.svd(a).S,
    "svdvals": trilith.svdvals,
}


@pytest.mark.parametrize("name", VALUES)
def test_a_gradient_through_the_values_alone_is_right_where_they_repeat(any_device, name):
    a = torch.tensor([2.0, 0, 2, 0, 1], device=any_device).diag().requires_grad_()
    assert_close(torch.autograd.grad(VALUES[name](a).square().sum(), a)[0], 2 * a)


@pytest.mark.parametrize(("module", "function"), [(_eigh, trilith.eigvalsh), (_svd, trilith.svdvals)])
def test_values_alone_come_with_vectors_only_for_a_derivative_and_in_one_pass(monkeypatch, module, function):
    def counted(*arguments):
        widths.append((results := operation(*arguments))[1].shape[-1])
        return results

    name, a, widths = module.__name__.rpartition("_")[2].upper(), torch.randn(4, 4, requires_grad=True), []
    operation = getattr(module, name)
    monkeypatch.setattr(module, name, counted)
    with torch.no_grad():
        function(a)
    function(a.detach())
    function(a).sum().backward()
    assert widths == [0, 0, 4]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("shape", [(4, 4), (6, 3), (3, 6)], ids=str)
@each_function
def test_derivatives_in_float32_at_far_scales(quick_device, function, shape, scale):
    """Changes have the size of what they change, so that every right answer is in range."""

    def derivatives(x):
        results, backward = func.vjp(function, x)
        sizes = [size.to(x.dtype) for size in magnitudes]
        (gradient,) = backward(tuple((y / size).cos() / size for y, size in zip(results, sizes, strict=True)))
        return gradient, *func.jvp(function, (x,), (x.flip(-2, -1),))[1]

    spread = torch.eye(*shape) * torch.arange(1, shape[1] + 1) + torch.randn(shape) / 8
    a = spread.to(quick_device) * scale
    magnitudes = [y.abs().max() if y.any() else y.new_ones(()) for y in function(a.double())]
    for ours, exact in zip(derivatives(a), derivatives(a.double()), strict=True):
        assert (ours - exact).abs().max() <= 1e-3 * exact.abs().max()


@pytest.mark.parametrize(("scale", "step"), [(1e-30, 1e-30), (1e30, 1e30), (1e30, 1)])
@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)], ids=str)
@each_function
def test_second_derivatives_in_float32_at_far_scales(quick_device, function, shape, scale, step):
    """The loss is near `scale / step`, so that every right answer is near `1 / scale`."""

    def loss(x):
        return sum((y * weight.to(x)).sum() for y, weight in zip(function(x), weights, strict=True))

    def derivatives(x):
        gradient, change = func.grad(loss), direction.to(x)
        return func.vjp(gradient, x)[1](change)[0], func.jvp(gradient, (x,), (change,))[1]

    spread = torch.eye(*shape) * torch.arange(1, shape[1] + 1) + torch.randn(shape) / 8
    a, direction = spread.to(quick_device) * scale, torch.randn(shape) * step
    weights = [torch.randn_like(y) * (scale / step) / (y.abs().max() if y.any() else 1) for y in function(a.double())]
    if max(weight.abs().max() for weight in weights) > 1e38:
        pytest.skip("the weights are out of range")
    for ours, exact in zip(derivatives(a), derivatives(a.double()), strict=True):
        assert (ours - exact).abs().max() <= 1e-3 * exact.abs().max()


TURNING = {
    "eigh": lambda a: trilith.eigh(a).eigenvectors.abs(),
    "svd": lambda a: trilith.svd(a, False).U.abs(),
    "polar": lambda a: trilith.polar(a).U,
}


def turns(name, a, change):
    """In both modes."""
    return func.jvp(TURNING[name], (a,), (change,))[1], func.vjp(TURNING[name], a)[1](change)[0]


@pytest.mark.parametrize("name", TURNING)
def test_values_whose_sums_or_gaps_overflow(quick_device, name):
    a = torch.tensor([[3e38, 5e37], [5e37, -2e38]], device=quick_device)
    change = torch.tensor([[1e37, 5e37], [-2e37, 3e37]], device=quick_device)
    assert_close(turns(name, a, change), turns(name, a.double(), change.double()), rtol=0, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(("name", "columns"), [*((name, 2) for name in TURNING), ("svd", 1), ("polar", 1)])
def test_a_value_that_overflows_does_not_pass_for_a_zero_derivative(quick_device, name, columns):
    a = torch.tensor([[3e38, 2e38], [2e38, 2.5e38]], device=quick_device)[:, :columns]
    change = 1e37 * torch.eye(2, columns, device=quick_device)
    assert all(x.isnan().any() for x in turns(name, a, change))


def test_the_gradient_of_eigh_is_exactly_symmetric(quick_device):
    gradient = func.grad(loss_of(trilith.eigh))(torch.randn(2, 9, 9, device=quick_device))
    assert torch.equal(gradient, gradient.mT)

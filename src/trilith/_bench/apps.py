"""Whole tasks beside stock PyTorch, and what `accelerate` costs a call that it passes on."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trilith import linalg
from trilith._bench.accuracy import relative_error, solution_error
from trilith._bench.cholesky import damped_gram
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._bench.timing import rotation_of
from trilith._dropin.switch import accelerate, restore_pytorch
from trilith.blas._matmul import matmul

STOCK = "torch"
_GP_INPUTS = 8
_GP_STEPS_A_ROUND = 2
_MLP_LAYERS = 4
_MLP_STEPS_A_ROUND = 32  # the first few after `accelerate` has registered its kernels are slow
_SHAMPOO_RATE = 0.05
_OVERHEAD_ENTRIES_A_ROUND = 1 << 16

_Pair = tuple[Tensor, Tensor]


@contextlib.contextmanager
def _accelerated(matmul: bool) -> Iterator[None]:
    """The overrides are gone afterwards, or the baseline would pay their overhead."""
    try:
        with accelerate(matmul=matmul):
            yield
    finally:
        restore_pytorch()


def unchanged(call: Callable[[Any], Any], *, matmul: bool = True, **fields: Any) -> Workload:
    """One program, with `accelerate` and without."""
    return Workload(calls={OURS: call, STOCK: call}, settings={OURS: partial(_accelerated, matmul)}, **fields)


def _errors_against(exact: _Pair, value_name: str) -> dict[str, Any]:
    """For calls that return a value, and its gradient or covariance."""
    return {
        "error": lambda _, result: relative_error(result[1], exact[1]),
        "other_errors": {value_name: lambda _, result: relative_error(result[0], exact[0])},
    }


def _gp_step(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    from trilith._bench.exact_gp import ExactGP, training_step

    points = torch.rand(*shape, _GP_INPUTS, dtype=dtype, device=device).squeeze(0)
    values = (math.pi * points).sin().mean(-1) + 0.1 * torch.randn_like(points[..., 0])
    exact = training_step(ExactGP(points.double(), values.double()))
    inputs = [ExactGP(points, values)] * _GP_STEPS_A_ROUND
    return unchanged(training_step, inputs=inputs, **_errors_against(exact, "loss"))


def _mlp_step(tensors: list[Tensor]) -> _Pair:
    """The loss, and of all the gradients that of the first weights, which depends on every layer."""
    x, target, *parameters = tensors
    for layer, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
        x = functional.linear(functional.gelu(x) if layer else x, weight, bias)
    loss = functional.mse_loss(x, target)
    return loss.detach(), torch.autograd.grad(loss, parameters)[0]


def _mlp(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    width, batch = shape
    random = partial(torch.randn, dtype=dtype, device=device)
    parameters = [random(each) / math.sqrt(width) for each in ((width, width), (width,)) * _MLP_LAYERS]
    tensors = [random(batch, width), random(batch, width), *(x.requires_grad_() for x in parameters)]
    exact = _mlp_step([x.double() for x in tensors])
    return unchanged(_mlp_step, inputs=[tensors] * _MLP_STEPS_A_ROUND, **_errors_against(exact, "loss"))


def _solves(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    batch, n, columns = shape

    def system() -> _Pair:
        lower = torch.linalg.cholesky(damped_gram(batch, n, dtype, device))
        return lower, torch.randn(batch, n, columns, dtype=dtype, device=device)

    return unchanged(
        lambda pair: torch.linalg.solve_triangular(*pair, upper=False),
        inputs=rotation_of(system, batch * n * (n + columns) * dtype.itemsize),
        error=lambda pair, x: solution_error([pair[0]], pair[1], x),
    )


class _Filters(NamedTuple):
    """A batch of Kalman filters. Vectors are columns."""

    state: Tensor
    covariance: Tensor
    transition: Tensor
    process_noise: Tensor
    observation: Tensor
    measurement_noise: Tensor
    measurement: Tensor


def _kalman_step(
    product: Callable[..., Tensor], cholesky_ex: Callable[..., Any], solve: Callable[..., Tensor], at: _Filters
) -> _Pair:
    """Predict and update: the new state and its covariance."""
    state = product(at.transition, at.state)
    covariance = product(product(at.transition, at.covariance), at.transition.mT) + at.process_noise
    cross = product(at.observation, covariance)
    gain = solve(cross, cholesky_ex(product(cross, at.observation.mT) + at.measurement_noise).L).mT
    surprise = at.measurement - product(at.observation, state)
    return state + product(gain, surprise), covariance - product(gain, cross)


def _kalman(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    count, n, m = shape
    random = partial(torch.randn, count, dtype=dtype, device=device)
    noise = partial(damped_gram, count, dtype=dtype, device=device)

    def filters() -> _Filters:
        return _Filters(random(n, 1), noise(n), random(n, n) / n, noise(n), random(m, n), noise(m), random(m, 1))

    inputs = rotation_of(filters, count * 3 * (n + m) * n * dtype.itemsize)
    stock = partial(_kalman_step, torch.bmm, torch.linalg.cholesky_ex, torch.cholesky_solve)
    return Workload(
        inputs=inputs,
        calls={OURS: partial(_kalman_step, matmul, linalg.cholesky_ex, linalg.cholesky_solve), STOCK: stock},
        **_errors_against(stock(_Filters(*(x.double() for x in inputs[0]))), "state"),
    )


def _with_gradient(log_prob: Callable[[Tensor, Tensor], Tensor], given: _Pair) -> _Pair:
    y, covariance = (tensor.detach().requires_grad_() for tensor in given)
    value = log_prob(y, covariance)
    return value.detach(), torch.autograd.grad(value, (y, covariance))[1]


def _stock_log_prob(y: Tensor, covariance: Tensor) -> Tensor:
    normal = torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance, validate_args=False)
    return normal.log_prob(y)  # type: ignore[no-any-return]


def _log_prob(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    (n,) = shape
    inputs = rotation_of(
        lambda: (torch.randn(n, dtype=dtype, device=device), damped_gram(1, n, dtype, device)[0]),
        n * n * dtype.itemsize,
    )
    y, covariance = inputs[0]
    return Workload(
        inputs=inputs,
        calls={
            OURS: partial(_with_gradient, linalg.gaussian_log_prob),
            STOCK: partial(_with_gradient, _stock_log_prob),
        },
        **_errors_against(_with_gradient(_stock_log_prob, (y.double(), covariance.double())), "value"),
    )


def _three_calls(hessian: Tensor) -> Tensor:
    factor: Tensor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    return factor


def _gptq(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    (n,) = shape
    inputs = rotation_of(lambda: damped_gram(1, n, dtype, device)[0], n * n * dtype.itemsize)
    exact = _three_calls(inputs[0].double())
    return Workload(
        inputs=inputs,
        calls={OURS: partial(linalg.inverse_cholesky, upper=True), STOCK: _three_calls},
        error=lambda _, result: relative_error(result, exact),
    )


def _shampoo_step(given: _Pair) -> Tensor:
    """From square blocks of a gradient, and their left statistics followed by their right ones, to the direction."""
    gradient, statistics = given
    statistics = statistics.lerp(torch.cat([gradient @ gradient.mT, gradient.mT @ gradient]), _SHAMPOO_RATE)
    values, vectors = torch.linalg.eigh(statistics)
    left, right = (vectors * values[:, None, :] ** -0.25 @ vectors.mT).chunk(2)
    direction: Tensor = left @ gradient @ right
    return direction


def _shampoo(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    blocks, n = shape
    gradient = torch.randn(blocks, n, n, dtype=dtype, device=device) / math.sqrt(n)
    statistics = damped_gram(2 * blocks, n, dtype, device)
    exact = _shampoo_step((gradient[:1].double(), statistics[::blocks].double()))
    inputs = [(gradient, statistics)]
    return unchanged(_shampoo_step, matmul=False, inputs=inputs, error=lambda _, x: relative_error(x[:1], exact))


def _passed_on(call: Callable[[Tensor], Tensor], shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    (n,) = shape
    matrix = damped_gram(1, n, dtype, device)[0]
    expected = call(matrix)
    inputs = [matrix] * math.ceil(_OVERHEAD_ENTRIES_A_ROUND / n**2)
    return unchanged(call, inputs=inputs, error=lambda _, result: float((result - expected).abs().max()))


_GPTQ = Suite(
    name="apps-gptq",
    dimensions=("n",),
    shapes=((4096,), (11008,)),
    cpu_shapes=((256,),),
    dtypes=(torch.float32,),
    baselines=(STOCK,),
    error_name="relative error",
    elements=lambda shape: 8 * shape[0] ** 2,
    workload=_gptq,
)
_OVERHEAD = _GPTQ._replace(shapes=((8,),), cpu_shapes=((8,),), error_name="difference from PyTorch's result")

APPS_SUITES = (
    _GPTQ._replace(
        name="apps-gp",
        dimensions=("batch", "n"),
        shapes=((1, 4096), (1, 16384), (8, 2048)),
        cpu_shapes=((1, 256), (2, 128)),
        error_name="relative error of the gradient",
        elements=lambda shape: 12 * shape[0] * shape[1] ** 2,
        workload=_gp_step,
    ),
    _GPTQ._replace(
        name="apps-log-prob", shapes=((8192,),), error_name="relative error of the gradient", workload=_log_prob
    ),
    _GPTQ,
    _GPTQ._replace(
        name="apps-mlp",
        dimensions=("width", "batch"),
        shapes=((128, 64), (512, 8192), (768, 4096), (1024, 2048), (1024, 4096)),
        cpu_shapes=((32, 16),),
        error_name="relative error of the gradient",
        elements=lambda shape: 4 * _MLP_LAYERS * shape[0] * sum(shape),
        workload=_mlp,
    ),
    _GPTQ._replace(
        name="apps-solves",
        dimensions=("batch", "n", "columns"),
        shapes=((2000, 260, 8), (1500, 300, 16)),
        cpu_shapes=((8, 26, 4),),
        elements=lambda shape: 3 * shape[0] * shape[1] * (shape[1] + shape[2]),
        workload=_solves,
    ),
    _GPTQ._replace(
        name="apps-kalman",
        dimensions=("filters", "states", "measurements"),
        shapes=((100_000, 4, 2),),
        cpu_shapes=((100, 4, 2),),
        error_name="relative error of the covariance",
        elements=lambda shape: 8 * shape[0] * (shape[1] + shape[2]) ** 2,
        workload=_kalman,
    ),
    _GPTQ._replace(
        name="apps-shampoo",
        dimensions=("blocks", "n"),
        shapes=((30, 1024),),
        cpu_shapes=((2, 64),),
        error_name="relative error of the direction",
        elements=lambda shape: 24 * shape[0] * shape[1] ** 2,
        workload=_shampoo,
    ),
    _OVERHEAD._replace(name="apps-toll-mm", workload=partial(_passed_on, lambda a: torch.mm(a, a))),
    _OVERHEAD._replace(
        name="apps-toll-solve",
        dtypes=(torch.complex64,),
        workload=partial(_passed_on, lambda a: torch.linalg.solve_triangular(a, a, upper=False)),
    ),
)

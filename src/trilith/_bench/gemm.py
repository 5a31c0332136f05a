"""Products beside cuBLAS, as PyTorch calls it: square, batched, thin, and the layers of the pi0.5 policy."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trilith._bench.accuracy import entry_error, product_error, relative_error
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._bench.timing import rotation_of
from trilith._tensor.checks import Precision
from trilith._torch.internals import scaled_mm
from trilith.blas._matmul import linear, matmul

_FP8 = torch.float8_e4m3fn
_LAYERS = (
    *((10, 2560, 1024), (10, 1024, 2048), (10, 8192, 1024), (10, 1024, 4096), (50, 8192, 1024), (50, 1024, 4096)),
    *((512, 3456, 1152), (512, 1152, 4304), (528, 32768, 2048), (528, 2048, 16384)),
)
_MAX_ORDER_IN_GRAPH = 512
_LOGITS_SPREAD = 8


class _Layer(NamedTuple):
    x: Tensor
    bias: Tensor
    gate: Tensor
    residual: Tensor


_Call = Callable[[_Layer, Tensor], Tensor]


def random(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Normally distributed entries of any type."""
    return torch.randn(shape, dtype=torch.float32 if dtype == _FP8 else dtype, device=device).to(dtype)


def _vendor_product(a: Tensor, b: Tensor, unit_scale: Tensor, precision: Precision) -> Tensor:
    if a.dtype != _FP8:
        return a @ b
    return scaled_mm(a, b, unit_scale, unit_scale, out_dtype=torch.bfloat16, use_fast_accum=precision == "fast")


def _row_major(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """But in FP8, cuBLAS takes only a transposed second operand."""
    return a, b.mT if b.dtype == _FP8 else b


def _softmaxes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (_LOGITS_SPREAD * a).softmax(-1), (_LOGITS_SPREAD * b).softmax(-2)


def _square(
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    precision: Precision = "full",
    operands_from: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = _row_major,
    error: Callable[[Tensor, Tensor, Tensor], float] = product_error,
    max_order_in_graph: float = _MAX_ORDER_IN_GRAPH,
) -> Workload:
    (*batch, n), one = shape, torch.ones((), device=device)

    def operands() -> tuple[Tensor, Tensor]:
        return operands_from(*(random((*batch, n, n), dtype, device) for _ in range(2)))

    return Workload(
        inputs=rotation_of(operands, 2 * math.prod(shape) * n * dtype.itemsize),
        calls={
            OURS: lambda pair: matmul(pair[0], pair[1], precision=precision),
            "cuBLAS": lambda pair: _vendor_product(pair[0], pair[1], one, precision),
        },
        error=lambda pair, result: error(pair[0], pair[1], result),
        in_graph=n <= max_order_in_graph,
    )


def _thin(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """A side of 1 makes its operand a vector, and other equal sides make the product X.T @ X."""
    m, n, k = shape

    def operands() -> tuple[Tensor, Tensor]:
        b = random((k, n), dtype, device).squeeze(1)
        return b.mT if m == n > 1 else random((m, k), dtype, device).squeeze(0), b

    return Workload(
        inputs=rotation_of(operands, (m + n) * k * dtype.itemsize),
        calls={OURS: lambda pair: matmul(pair[0], pair[1]), "cuBLAS": lambda pair: pair[0] @ pair[1]},
        error=lambda pair, result: relative_error(result, pair[0].double() @ pair[1].double()),
    )


def _plain_layer(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    one = torch.ones((), device=device)
    return _layer(
        lambda at, w: linear(at.x, w), lambda at, w: _vendor_product(at.x, w.mT, one, "full"), shape, dtype, device
    )


def _layer(ours: _Call, theirs: _Call, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """Each call has weights of its own, as in a model, so that none are found in the cache."""
    m, n, k = shape
    layer = _Layer(*(random(each, dtype, device) for each in ((m, k), (n,), (n,), (m, n))))
    layer = layer if dtype == _FP8 else layer._replace(x=layer.x / math.sqrt(k))
    in_float64 = _Layer(*(tensor.double() for tensor in layer))
    return Workload(
        inputs=rotation_of(lambda: random((n, k), dtype, device), n * k * dtype.itemsize),
        calls={OURS: partial(ours, layer), "torch": partial(theirs, layer)},
        error=lambda weight, result: relative_error(result, theirs(in_float64, weight.double())),
        in_graph=True,
    )


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _geglu(joined: Tensor) -> Tensor:
    gates, ups = joined.chunk(2, -1)
    return _gelu(gates) * ups


def _square_suite(name: str, dtypes: tuple[torch.dtype, ...], orders: tuple[int, ...], **options: Any) -> Suite:
    return Suite(
        name=name,
        dimensions=("n",),
        shapes=tuple((n,) for n in orders),
        cpu_shapes=((64,),),
        dtypes=dtypes,
        baselines=("cuBLAS",),
        error_name="relative error",
        elements=lambda shape: 3 * math.prod(shape) * shape[-1],
        workload=partial(_square, **options),
    )


def _layer_suite(name: str, dtypes: tuple[torch.dtype, ...], workload: Callable[..., Workload]) -> Suite:
    return Suite(
        name=name,
        dimensions=("m", "n", "k"),
        shapes=_LAYERS,
        cpu_shapes=((16, 64, 64),),
        dtypes=dtypes,
        baselines=("torch",),
        error_name="relative error",
        elements=lambda shape: shape[1] * shape[2] + shape[0] * (shape[1] + shape[2]),
        workload=workload,
    )


def _fused_suite(name: str, ours: _Call, theirs: _Call) -> Suite:
    return _layer_suite(name, (torch.float16,), partial(_layer, ours, theirs))


_FLOAT32 = _square_suite("gemm-float32", (torch.float32,), (64, 128, 256, 512, 768, 1024, 2048, 4096, 8192))
_BATCHED = _FLOAT32._replace(
    name="gemm-batched",
    dimensions=("batch", "n"),
    shapes=((1024, 64), (256, 128), (64, 256), (16, 512), (16, 1024)),
    cpu_shapes=((4, 32),),
)

GEMM_SUITES = (
    _FLOAT32,
    _BATCHED,
    _BATCHED._replace(
        name="gemm-middle",
        shapes=((1, 640), (1, 768), (1, 1001), (200, 128), (64, 256), (16, 500)),
        workload=partial(_square, operands_from=lambda a, b: (a.squeeze(0), b.squeeze(0)), max_order_in_graph=math.inf),
    ),
    _BATCHED._replace(
        name="gemm-tiny", shapes=tuple((100_000, n) for n in (2, 3, 4, 5, 6, 7, 8, 12, 16)), cpu_shapes=((100, 3),)
    ),
    _FLOAT32._replace(
        name="gemm-thin",
        dimensions=("m", "n", "k"),
        shapes=((1, 1, 2 * 10**8), (10**6, 1, 200), (1, 200, 10**6), (200, 200, 10**6), (16, 16, 10**7)),
        cpu_shapes=((1, 1, 1000), (1000, 1, 8), (1, 8, 1000), (8, 8, 1000)),
        elements=lambda shape: 2 * (shape[0] + shape[1]) * shape[2] + shape[0] * shape[1],
        workload=_thin,
    ),
    _square_suite("gemm-others", (torch.float64, torch.bfloat16, torch.float16, _FP8), (4096, 8192)),
    _square_suite("gemm-fast", (_FP8,), (4096, 8192), precision="fast"),
    _layer_suite("gemm-layers", (torch.float16, _FP8), _plain_layer),
    _fused_suite(
        "gemm-gelu",
        lambda at, w: linear(at.x, w, at.bias, activation="gelu_tanh"),
        lambda at, w: _gelu(functional.linear(at.x, w, at.bias)),
    ),
    _fused_suite("gemm-geglu", lambda at, w: linear(at.x, w, activation="geglu"), lambda at, w: _geglu(at.x @ w.mT)),
    _fused_suite(
        "gemm-residual",
        lambda at, w: linear(at.x, w, residual=at.residual, residual_gate=at.gate),
        lambda at, w: torch.addcmul(at.residual, at.gate, at.x @ w.mT),
    ),
    _square_suite("wide-gemm", (torch.float32,), (4096,), operands_from=_softmaxes, error=entry_error)._replace(
        error_name="relative error of an entry"
    ),
)

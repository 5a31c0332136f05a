"""Cases for products and level 3."""

from functools import partial

import torch
from torch import Tensor, bfloat16, float16, float32, float64
from torch import float8_e4m3fn as float8
from torch.nn.functional import gelu

from trilith import blas
from trilith._check.case import Case, Draw, name_of, normal
from trilith.blas._matmul import linear, matmul

_PACKED = 1031, 1043, 1027  # large enough for FP16 planes
_MIDDLE = 901, 903, 307  # on Hopper, these are split inside the product's kernel


def _product(m: int, n: int, k: int, dtype: torch.dtype, *batch: int) -> Case:
    inputs = normal(*batch, m, k, dtype=dtype), normal(*batch, k, n, dtype=dtype)
    return Case(name_of("matmul", dtype, *batch, m, n, k), matmul, torch.matmul, inputs)


def _long_sums(dtype: torch.dtype) -> Case:
    """Of integers, which are exact in any order. Otherwise a CPU's own float32 sums would be over the limit."""

    def whole(draw: Draw) -> Draw:
        return lambda generator: (4 * draw(generator)).round()

    case = _product(3, 1, 100_003, dtype)
    return case._replace(inputs=[*map(whole, case.inputs)])


def _layer(m: int, n: int, k: int, dtype: torch.dtype) -> Case:
    """With every part of the epilogue."""

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return linear(x, weight, bias, x_scale=k**-0.5, activation="gelu_tanh", residual=residual, out_dtype=bias.dtype)

    def exact(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return residual + gelu(x @ weight.mT * k**-0.5 + bias, approximate="tanh")

    wide = float16 if dtype == float8 else dtype
    inputs = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype), normal(n, dtype=wide), normal(m, n, dtype=wide)
    return Case(name_of("linear", dtype, m, n, k), ours, exact, inputs, rounds_as=wide)


def _in_mixed_units(a: Tensor, b: Tensor) -> Tensor:
    """Powers of two change no digit of the product."""
    units = a.new_tensor([2.0 ** (column % 61 - 30) for column in range(len(b))])
    return matmul(a * units, b / units[:, None])


def _one_hot(rows: int, depth: int, generator: torch.Generator) -> Tensor:
    return torch.eye(depth, dtype=float32)[torch.randint(depth, (rows,), generator=generator)]


def _with_outliers(a: Tensor, b: Tensor) -> Tensor:
    """They meet zeros, but put their rows out of the planes' range. So few do not change the split."""
    a, b = a.clone(), b.clone()
    a[::500, 0], b[0] = 2.0**110, 0
    return matmul(a, b)


def _gram(a: Tensor) -> tuple[Tensor, Tensor]:
    """With the number of entries that differ from their mirror images."""
    gram = matmul(a, a.mT)
    return gram, (gram != gram.mT).sum()


def _on_planes(size: str, m: int, n: int, k: int) -> tuple[Case, ...]:
    """With each kind of input that goes a way of its own."""
    usual, name = _product(m, n, k, float32), f"{size} matmul"
    return (
        usual,
        usual._replace(name=f"{name}, in mixed units", ours=_in_mixed_units),
        usual._replace(name=f"{name}, one-hot", inputs=[partial(_one_hot, m, k), usual.inputs[1]], rounds_as=float64),
        Case(
            f"{name}, of one sign", lambda a, b: matmul(a.abs(), b.abs()), lambda a, b: a.abs() @ b.abs(), usual.inputs
        ),
        usual._replace(name=f"{name}, with outliers", ours=_with_outliers, exact=lambda a, b: a[:, 1:] @ b[1:]),
        Case(f"{name}, by its transpose", _gram, lambda a: (a @ a.mT, a.new_zeros(())), usual.inputs[:1]),
    )


PRODUCTS = (
    *_on_planes("large", *_PACKED),
    *_on_planes("middle", *_MIDDLE),
    _product(*_PACKED, float32)._replace(
        name="matmul, fast precision", ours=partial(matmul, precision="fast"), rounds_as=float16
    ),
    _product(124, 120, 132, float32, 130),
    _product(1404, 1402, 130, float64),
    *(_product(7, 5, 6, dtype, 1003) for dtype in (float64, float32, bfloat16)),
    *(_long_sums(dtype) for dtype in (float64, float32, bfloat16)),
    *(_product(131, 77, 203, dtype) for dtype in (float64, float32, float16, bfloat16)),
    *(_layer(*size, dtype) for dtype in (float16, bfloat16, float8) for size in ((10, 200, 4112), (531, 2056, 528))),
    _layer(10, 1000, 2064, bfloat16),  # on Hopper, clusters split it
    Case(
        "linear, with a scale for each row",
        ours=lambda x, weight, rows, columns: linear(x, weight, x_scale=rows, weight_scale=columns, out_dtype=bfloat16),
        exact=lambda x, weight, rows, columns: rows * (x @ weight.mT) * columns,
        inputs=[*[normal(257, 528, dtype=float8)] * 2, normal(257, 1, dtype=float32), normal(257, dtype=float32)],
        rounds_as=bfloat16,
    ),
)

_SQUARE, _TALL = normal(131, 131, dtype=float32), normal(131, 77, dtype=float32)

LEVEL_3 = (
    Case("geam", lambda a, b: blas.geam(a, b.mT, alpha=2, beta=3), lambda a, b: 2 * a + 3 * b.mT, [_SQUARE] * 2),
    Case(
        "gemm_batched",
        ours=lambda a, b: blas.gemm_batched([a, b], [b, a]),
        exact=lambda a, b: [a @ b, b @ a],
        inputs=[_SQUARE] * 2,
    ),
    Case("symm", partial(blas.symm, upper=False), lambda a, b: (a.tril() + a.tril(-1).mT) @ b, [_SQUARE, _TALL]),
    Case("trmm", partial(blas.trmm, upper=True), lambda a, b: a.triu() @ b, [_SQUARE, _TALL]),
    Case("syrk", partial(blas.syrk, upper=False, beta=1), lambda a, c: (a @ a.mT).tril() + c, [_TALL, _SQUARE]),
    Case("syr2k", partial(blas.syr2k, upper=True), lambda a, b: (a @ b.mT + b @ a.mT).triu(), [_TALL] * 2),
)

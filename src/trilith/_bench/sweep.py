"""PyTorch's operators at seeded shapes, with `accelerate` and without: a search for a call that it slows down."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trilith._bench.accuracy import relative_error
from trilith._bench.apps import STOCK, unchanged
from trilith._bench.cholesky import damped_gram
from trilith._bench.suite import Allowance, Shape, Suite, Workload
from trilith._bench.timing import rotation_of, round_lasting

_ALLOWANCE = Allowance(share=0.05, microseconds=8)
_PRODUCT_CASES, _LINALG_CASES = 18, 9
_MAX_SIDE, _MAX_BATCH = 4096, 100_000
# These keep a call to a few milliseconds.
_MAX_ENTRIES, _MAX_TERMS = 1 << 25, 1 << 36
# PyTorch's eigh and SVD take milliseconds for each matrix past order 32, one after another.
_MAX_SPECTRAL_SIDE, _MAX_BATCHED_SIDE, _MAX_LOOPED_ROWS = 1536, 32, 1024
_EVEN_SIDE = 16
_SECONDS_A_ROUND = 4e-3

_Operands = Callable[..., Sequence[Tensor]]
"""From a batch, the sides, a type and a device to row-major tensors."""


def _log_uniform(draw: random.Random, least: float, most: float) -> float:
    return least * math.pow(most / least, draw.random())


def _shapes(name: str, count: int, sides: int, is_batched: bool, longest: int = _MAX_SIDE) -> tuple[Shape, ...]:
    """Their scales rise. Two in three are about square, and one in three has sides that are multiples of 16."""
    draw, shapes = random.Random(name), []
    for case in range(count):
        scale = math.pow(longest, (case + draw.random()) / count)
        others = (scale / 2, min(2 * scale, longest)) if case % 3 else (1, longest)
        sizes = [math.ceil(size) for size in (scale, *(_log_uniform(draw, *others) for _ in range(sides - 1)))]
        if draw.random() < 1 / 3:
            sizes = [size - size % _EVEN_SIDE or size for size in sizes]
        factors = (*[sizes[0]] * (3 - sides), *sizes)
        terms = math.prod(factors)
        most = max(1, min(_MAX_BATCH, _MAX_TERMS // terms, _MAX_ENTRIES * min(factors) // terms))
        batch = [round(_log_uniform(draw, 1, most))] * is_batched
        shapes.append((*batch, *sizes, 1 + int(draw.random() * 2 ** min(sides, 2))))
    return tuple(shapes)


def _factors(*shape: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """And an addend: a bias for one product, and whole matrices for a batch."""
    *batch, m, n, k = shape
    shapes = (*batch, m, k), (*batch, k, n), (*batch, m, n) if batch else (n,)
    return [torch.randn(each, dtype=dtype, device=device) for each in shapes]


def _covariances(batch: int, n: int, *, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [damped_gram(batch, n, dtype, device).squeeze(0)]


def _rectangles(*shape: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [torch.randn(shape, dtype=dtype, device=device).squeeze(0)]


def _systems(batch: int, n: int, *columns: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Lower triangles, and right-hand sides if they have columns."""
    lower = torch.linalg.cholesky(*_covariances(batch, n, dtype=dtype, device=device)).contiguous()
    return [lower, *(lower.new_empty(*lower.shape[:-1], count).normal_() for count in columns)]


def _reflectors(batch: int, n: int, *columns: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """With their taus, and matrices to multiply if those have columns."""
    packed, tau = torch.geqrf(*_covariances(batch, n, dtype=dtype, device=device))
    return [packed.contiguous(), tau, *(packed.new_empty(*tau.shape, count).normal_() for count in columns)]


def _workload(
    operands: _Operands, call: Callable[..., Tensor], shape: Shape, dtype: torch.dtype, device: torch.device
) -> Workload:
    """In layout 2 the first operand is column-major, in 3 the second, and in 4 both."""
    *sizes, layout = shape
    given = [
        x.mT.contiguous().mT if place < 2 <= x.ndim and (layout - 1) >> place & 1 else x
        for place, x in enumerate(operands(*sizes, dtype=dtype, device=device))
    ]
    exact = call(*(x.double() for x in given))
    inputs = rotation_of(lambda: [x.clone() for x in given], sum(x.nbytes for x in given) + exact.nbytes)
    inputs = round_lasting(_SECONDS_A_ROUND, lambda each: call(*each), inputs, device)
    return unchanged(lambda each: call(*each), inputs=inputs, error=lambda _, result: relative_error(result, exact))


def _elements(is_batched: bool, shape: Shape) -> int:
    batch, sides = (shape[0], shape[1:-1]) if is_batched else (1, shape[:-1])
    return 4 * batch * (math.prod(sorted(sides)[1:]) if len(sides) == 3 else sides[0] * max(sides))


def _suite(name: str, dimensions: str, operands: _Operands, call: Callable[..., Tensor]) -> Suite:
    names, is_product = dimensions.split(), operands is _factors
    is_batched = names[0] == "batch"
    return Suite(
        name=f"sweep-{name}",
        dimensions=(*names, "layout"),
        shapes=_shapes(name, _PRODUCT_CASES if is_product else _LINALG_CASES, len(names) - is_batched, is_batched),
        cpu_shapes=((*range(3, 3 + len(names)), 2),),
        dtypes=(torch.float32,) if is_product else (torch.float32, torch.float64),
        baselines=(STOCK,),
        error_name="relative difference from PyTorch's result in float64",
        elements=partial(_elements, is_batched),
        workload=partial(_workload, operands, call),
        is_pooled=True,
        allowance=_ALLOWANCE,
    )


def _spectral(name: str, dimensions: str, operands: _Operands, call: Callable[..., Tensor]) -> Suite:
    """The calls return values, since vectors' signs are free."""
    drawn = _shapes(name, _LINALG_CASES, len(dimensions.split()) - 1, True, _MAX_SPECTRAL_SIDE)
    shapes = (
        (
            min(batch, math.ceil(_MAX_LOOPED_ROWS / max(sides))) if max(sides) > _MAX_BATCHED_SIDE else batch,
            *sides,
            layout,
        )
        for batch, *sides, layout in drawn
    )
    return _suite(name, dimensions, operands, call)._replace(shapes=tuple(shapes))


SWEEP_SUITES = (
    _suite("mm", "m n k", _factors, lambda a, b, _: torch.mm(a, b)),
    _suite("addmm", "m n k", _factors, lambda a, b, c: torch.addmm(c, a, b)),
    _suite("bmm", "batch m n k", _factors, lambda a, b, _: torch.bmm(a, b)),
    _suite("baddbmm", "batch m n k", _factors, lambda a, b, c: torch.baddbmm(c, a, b, alpha=0.5)),
    _suite("cholesky", "batch n", _covariances, lambda a: torch.linalg.cholesky_ex(a).L),
    _suite("triangular", "batch n columns", _systems, partial(torch.linalg.solve_triangular, upper=False)),
    _suite("solve", "batch n columns", _systems, lambda lower, b: torch.cholesky_solve(b, lower)),
    _suite("inverse", "batch n", _systems, torch.cholesky_inverse),
    _suite("lu", "batch n", _covariances, lambda a: torch.linalg.lu_factor_ex(a).LU),
    _suite("inv", "batch n", _covariances, lambda a: torch.linalg.inv_ex(a).inverse),
    _suite("qr", "batch n", _covariances, lambda a: torch.linalg.qr(a).Q),
    _suite("geqrf", "batch n", _covariances, lambda a: torch.geqrf(a).a),
    _suite("orgqr", "batch n", _reflectors, torch.linalg.householder_product),
    _suite("ormqr", "batch n columns", _reflectors, torch.ormqr),
    _spectral("eigh", "batch n", _covariances, lambda a: torch.linalg.eigh(a).eigenvalues),
    _spectral("eigvalsh", "batch n", _covariances, torch.linalg.eigvalsh),
    _spectral("svd", "batch m n", _rectangles, lambda a: torch.linalg.svd(a, full_matrices=False).S),
    _spectral("svdvals", "batch m n", _rectangles, torch.linalg.svdvals),
)

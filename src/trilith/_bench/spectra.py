"""eigh beside cuSOLVER's routine for batches, and the SVD beside PyTorch's."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._bench.accuracy import CHECKED_MEMBERS, factors_error
from trilith._bench.cusolver import batched_eigh
from trilith._bench.matrices import HARD_SPECTRA
from trilith._bench.suite import OURS, Allowance, Shape, Suite, Workload, on_normal_matrices
from trilith.linalg import eigh_ex, eigvalsh, svd_ex, svdvals

_EIGH_SHAPES = (16384, 3), (4096, 32), (256, 128), (40, 176), (40, 352), (640, 512), (60, 1024), (8, 2048), (1, 4096)
_RAGGED = (30_000, 5), (5000, 13), (3000, 27), (700, 70), (10, 150), (100, 333), (1, 750), (10, 1500), (1, 3001)
_SQUARES = (16384, 3), (4096, 32), (256, 128), (16, 512), (4, 1024), (1, 4096)
# Past these orders, a rival's call takes tens of milliseconds or more.
_MAX_QUICK_EIGH, _MAX_QUICK_SVD = 256, 32
_DISTINCT_MEMBERS = 4
_CUSOLVER, _GAUSSIAN = "cusolver", "Gaussian"


def _eigh_error(a: Tensor, result: Any) -> float:
    return _svd_error(a, (result[1], result[0], result[1].mT))


def _svd_error(a: Tensor, result: Any) -> float:
    u, values, vh = (each[:CHECKED_MEMBERS].double() for each in result[:3])
    return max(factors_error(a, (u, values[..., None] * vh)), factors_error(a.mT, (vh.mT, values[..., None] * u.mT)))


def _values_error(exact_of: Callable[[Tensor], Tensor], a: Tensor, values: Tensor) -> float:
    exact = exact_of(a[:CHECKED_MEMBERS].double())
    return float((values[:CHECKED_MEMBERS] - exact).abs().max() / exact.abs().max())


def _singular_values(a: Tensor) -> Tensor:
    """Good enough to judge float32 by, and far quicker than PyTorch's own in float64."""
    squares: Tensor = torch.linalg.eigvalsh(a.mT @ a if a.shape[-2] >= a.shape[-1] else a @ a.mT)
    return squares.flip(-1).clamp(min=0).sqrt()


def _eigh(has_vectors: bool, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """PyTorch runs only where it does not loop over a batch."""

    def by_cusolver(a: Tensor) -> Any:
        results = batched_eigh(a, has_vectors)
        return results if has_vectors else results[0]

    batch, n = shape
    ours: Any = eigh_ex if has_vectors else partial(eigvalsh, check_errors=False)
    stock = torch.linalg.eigh if has_vectors else torch.linalg.eigvalsh
    rivals = {_CUSOLVER: by_cusolver if device.type == "cuda" else stock} | ({"torch": stock} if batch == 1 else {})
    error = _eigh_error if has_vectors else partial(_values_error, torch.linalg.eigvalsh)
    normal = on_normal_matrices({OURS: ours, **rivals}, error, (batch, n, n), dtype, device)
    return replace(normal, inputs=[a + a.mT for a in normal.inputs], slow=tuple(rivals) if n > _MAX_QUICK_EIGH else ())


def _svd(has_vectors: bool, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    calls: dict[str, Any] = {OURS: partial(svdvals, check_errors=False), "torch": torch.linalg.svdvals}
    if has_vectors:
        calls = {OURS: partial(svd_ex, full_matrices=False), "torch": partial(torch.linalg.svd, full_matrices=False)}
    error = _svd_error if has_vectors else partial(_values_error, _singular_values)
    slow = ("torch",) if max(shape[1:]) > _MAX_QUICK_SVD else ()
    return replace(on_normal_matrices(calls, error, shape, dtype, device), slow=slow)


def _beside_gaussian(kind: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """An input is a hard batch and a Gaussian one. A call returns the one that it took, with its result."""

    def on(place: int, call: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
        return lambda pair: (pair[place], call(pair[place]))

    (batch, n), usual = shape, _eigh(True, shape, dtype, device)
    distinct = torch.stack([HARD_SPECTRA[kind](n, device) for _ in range(_DISTINCT_MEMBERS)])
    hard = ((distinct + distinct.mT) / 2).to(dtype)[torch.arange(batch) % _DISTINCT_MEMBERS]
    return Workload(
        inputs=[(hard.clone(), a) for a in usual.inputs],
        calls={OURS: on(0, eigh_ex), _GAUSSIAN: on(1, eigh_ex), _CUSOLVER: on(0, usual.calls[_CUSOLVER])},
        error=lambda _, taken: _eigh_error(*taken),
        slow=(_CUSOLVER,),
    )


_EIGH = Suite(
    name="eigh",
    dimensions=("batch", "n"),
    shapes=_EIGH_SHAPES,
    cpu_shapes=((16, 3), (1, 64)),
    dtypes=(torch.float32, torch.float64),
    baselines=(_CUSOLVER, "torch"),
    error_name="backward error, or the largest in V^T V",
    elements=lambda shape: 12 * shape[0] * shape[1] ** 2,
    workload=partial(_eigh, True),
)
_SVD = _EIGH._replace(
    name="svd",
    dimensions=("batch", "m", "n"),
    shapes=(*((batch, n, n) for batch, n in _SQUARES), (1, 65536, 512)),
    cpu_shapes=((16, 3, 3), (1, 256, 32)),
    baselines=("torch",),
    error_name="backward error, or the largest in U^T U and V^T V",
    elements=lambda shape: 12 * math.prod(shape),
    workload=partial(_svd, True),
)
_IN_FLOAT32 = _EIGH._replace(dtypes=(torch.float32,))
_OF_VALUES = "error of a value, relative to the largest"

SPECTRA_SUITES = (
    _EIGH,
    _IN_FLOAT32._replace(name="eigh-ragged", shapes=_RAGGED, cpu_shapes=((10, 5), (1, 70))),
    _IN_FLOAT32._replace(name="eigh-values", error_name=_OF_VALUES, workload=partial(_eigh, False)),
    _SVD,
    _SVD._replace(name="svd-values", dtypes=(torch.float32,), error_name=_OF_VALUES, workload=partial(_svd, False)),
    *(
        _IN_FLOAT32._replace(
            name=f"spectra-{kind}",
            shapes=((4096, 32), (256, 128), (8, 1024)),
            cpu_shapes=((2, 50),),
            baselines=(_GAUSSIAN, _CUSOLVER),
            workload=partial(_beside_gaussian, kind),
            is_pooled=True,
            allowance=Allowance(share=1, microseconds=0),
        )
        for kind in HARD_SPECTRA
    ),
)

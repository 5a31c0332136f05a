"""Batched Cholesky beside `torch.linalg.cholesky_ex`: GPU MODE's 15 leaderboard shapes, and a ladder of others."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trilith._bench.accuracy import backward_errors, residual_ratios
from trilith._bench.matrices import rbf
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._bench.timing import inputs_to_rotate
from trilith.linalg import cholesky_ex, cholesky_update_ex

_LEADERBOARD = (
    *((4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (640, 512), (4, 1024), (60, 1024)),
    *((2, 2048), (8, 2048), (1, 4096), (2, 4096), (1, 8192), (1, 16384), (1, 32768)),
)

# Each order comes alone, as ten if those fit in 1 GiB of FP32, and as many as fill 128 MiB if that is more.
_LADDER = (4, 11, 27, 70, 150, 333, 750, 1500, 3001, 7000, 20000)
_FEW, _FULL_ENTRIES, _MAX_ENTRIES = 10, 1 << 25, 1 << 28

# PyTorch has another route for a single matrix, which can win for a few large ones.
_MAX_LOOPED_BATCH = 64

_ANEW = "factoring anew"

Factor = Callable[[Tensor], Tensor | list[Tensor]]
Errors = Callable[[Tensor, Tensor], Tensor]
Draw = Callable[[int, int, torch.dtype, torch.device], Tensor]


def _batches_of(n: int) -> list[int]:
    few = [_FEW] if _FEW * n**2 <= _MAX_ENTRIES else []
    full = [_FULL_ENTRIES // n**2] if _FULL_ENTRIES // n**2 > _FEW else []
    return [1, *few, *full]


def _workload(
    draw: Draw, ours: Factor, errors: Errors, shape: Shape, dtype: torch.dtype, device: torch.device
) -> Workload:
    batch, n = shape
    calls: dict[str, Factor] = {OURS: ours, "torch": lambda a: torch.linalg.cholesky_ex(a).L}
    if 1 < batch <= _MAX_LOOPED_BATCH:
        calls["torch loop"] = lambda a: [torch.linalg.cholesky_ex(matrix).L for matrix in a]
    inputs = [draw(batch, n, dtype, device) for _ in range(inputs_to_rotate(batch * n * n * dtype.itemsize))]
    return Workload(inputs=inputs, calls=calls, error=partial(_worst, errors))


def damped_gram(batch: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """X X^T / n + 0.01 I, for normally distributed X."""
    x = torch.randn(batch, n, n, dtype=dtype, device=device)
    gram = (x @ x.mT).div_(n)
    gram.diagonal(dim1=1, dim2=2).add_(0.01)
    return gram


def _short_rbf(batch: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the unit square, with so short a length scale that its entries reach down to underflow."""
    return rbf(torch.rand(batch, n, 2, dtype=dtype, device=device), length=0.05, noise=1e-2)


def _worst(errors: Errors, a: Tensor, factors: Tensor | list[Tensor]) -> float:
    return errors(a, torch.stack(factors) if isinstance(factors, list) else factors).max().item()


def _update(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    """The rivals factor the changed matrix, which they are given. An input is that, the old factor, and V."""
    batch, n, rank = shape

    def drawn() -> tuple[Tensor, Tensor, Tensor]:
        a, v = damped_gram(batch, n, dtype, device), torch.randn(batch, n, rank, dtype=dtype, device=device) / 4
        return a.baddbmm(v, v.mT), cholesky_ex(a).L, v

    return Workload(
        inputs=[drawn() for _ in range(inputs_to_rotate(batch * n * n * dtype.itemsize))],
        calls={
            OURS: lambda given: cholesky_update_ex(*given[1:]).L,
            _ANEW: lambda given: cholesky_ex(given[0]).L,
            "torch": lambda given: torch.linalg.cholesky_ex(given[0]).L,
        },
        error=lambda given, factors: _worst(backward_errors, given[0], factors),
    )


_CHOLESKY = Suite(
    name="cholesky",
    dimensions=("batch", "n"),
    shapes=_LEADERBOARD,
    cpu_shapes=((256, 32), (16, 128), (1, 512)),
    dtypes=(torch.float32, torch.float64),
    baselines=("torch", "torch loop"),
    error_name="backward error",
    elements=lambda shape: 2 * shape[0] * shape[1] ** 2,
    workload=partial(_workload, damped_gram, lambda a: cholesky_ex(a).L, backward_errors),
)

CHOLESKY_SUITES = (
    _CHOLESKY,
    _CHOLESKY._replace(
        name="cholesky-general",
        shapes=tuple((batch, n) for n in _LADDER for batch in _batches_of(n)),
        cpu_shapes=((1, 11), (10, 150)),
        dtypes=(torch.float32,),
    ),
    _CHOLESKY._replace(
        name="cholesky-fast",
        cpu_shapes=((1, 512),),
        dtypes=(torch.float32,),
        error_name="residual in units of n eps (1-norm)",
        workload=partial(_workload, damped_gram, lambda a: cholesky_ex(a, precision="fast").L, residual_ratios),
    ),
    _CHOLESKY._replace(
        name="cholesky-update",
        dimensions=("batch", "n", "rank"),
        shapes=((100_000, 6, 2), (256, 128, 4), (60, 1024, 4), (1, 4096, 1), *((1, 16384, rank) for rank in (1, 4, 8))),
        cpu_shapes=((4, 50, 2),),
        dtypes=(torch.float32,),
        baselines=(_ANEW, "torch"),
        elements=lambda shape: 6 * shape[0] * shape[1] ** 2,
        workload=_update,
    ),
    _CHOLESKY._replace(
        name="wide-cholesky",
        shapes=((256, 128), (60, 1024), (1, 4096), (1, 16384)),
        cpu_shapes=((16, 128), (1, 512)),
        dtypes=(torch.float32,),
        workload=partial(_workload, _short_rbf, lambda a: cholesky_ex(a).L, backward_errors),
    ),
)

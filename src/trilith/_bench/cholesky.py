"""Batched Cholesky beside `torch.linalg.cholesky_ex`, on the 15 shapes of GPU MODE's leaderboard."""

from collections.abc import Callable

import torch
from torch import Tensor

from trilith._bench.accuracy import backward_errors
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._bench.timing import inputs_to_rotate
from trilith.linalg import cholesky_ex

_SHAPES = (
    *((4096, 32), (1024, 64), (256, 128), (64, 256), (16, 512), (640, 512), (4, 1024), (60, 1024)),
    *((2, 2048), (8, 2048), (1, 4096), (2, 4096), (1, 8192), (1, 16384), (1, 32768)),
)
# PyTorch has another route for a single matrix, which can win for a few large ones.
_MAX_LOOPED_BATCH = 64


def _workload(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    batch, n = shape
    calls: dict[str, Callable[[Tensor], Tensor | list[Tensor]]] = {
        OURS: lambda a: cholesky_ex(a).L,
        "torch": lambda a: torch.linalg.cholesky_ex(a).L,
    }
    if 1 < batch <= _MAX_LOOPED_BATCH:
        calls["torch loop"] = lambda a: [torch.linalg.cholesky_ex(matrix).L for matrix in a]
    count = inputs_to_rotate(batch * n * n * dtype.itemsize)
    return Workload(inputs=[_damped_gram(batch, n, dtype, device) for _ in range(count)], calls=calls, error=_error)


def _damped_gram(batch: int, n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = torch.randn(batch, n, n, dtype=dtype, device=device)
    gram = (x @ x.mT).div_(n)
    gram.diagonal(dim1=1, dim2=2).add_(0.01)
    return gram


def _error(a: Tensor, factors: Tensor | list[Tensor]) -> float:
    return backward_errors(a, torch.stack(factors) if isinstance(factors, list) else factors).max().item()


CHOLESKY = Suite(
    name="cholesky",
    dimensions=("batch", "n"),
    shapes=_SHAPES,
    cpu_shapes=((256, 32), (16, 128), (1, 512)),
    dtypes=(torch.float32, torch.float64),
    rivals=("torch", "torch loop"),
    error_name="backward error",
    elements=lambda shape: 2 * shape[0] * shape[1] ** 2,
    workload=_workload,
)

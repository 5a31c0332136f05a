"""QR beside PyTorch's, on normally distributed matrices."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trilith._bench.accuracy import CHECKED_MEMBERS, factors_error, relative_error
from trilith._bench.suite import OURS, Suite, on_normal_matrices
from trilith.linalg import geqrf, qr

_SQUARES = (20, 32), (40, 176), (40, 352), (640, 512), (60, 1024), (8, 2048), (2, 4096), (1, 16384)
_TALL = (1, 1 << 20, 64), (1, 65536, 512), (256, 1024, 64), (8192, 16, 8)
_RAGGED = (
    *((30_000, 5, 5), (3000, 27, 27), (700, 70, 70), (10, 150, 150), (100, 333, 111)),
    *((1, 750, 750), (10, 700, 1500), (1, 3001, 3001), (1, 100_003, 13)),
)


def _packed_error(a: Tensor, result: Any) -> float:
    packed, tau = (each[:CHECKED_MEMBERS].double() for each in result)
    restored = torch.ormqr(packed[..., : tau.shape[-1]], tau, packed.triu())
    return relative_error(restored, a[:CHECKED_MEMBERS].double())


_FACTOR = Suite(
    name="qr-factor",
    dimensions=("batch", "m", "n"),
    shapes=tuple((batch, n, n) for batch, n in _SQUARES),
    cpu_shapes=((16, 32, 32), (1, 256, 256)),
    dtypes=(torch.float32, torch.float64),
    baselines=("torch",),
    error_name="backward error",
    elements=lambda shape: 12 * math.prod(shape),
    workload=partial(on_normal_matrices, {OURS: geqrf, "torch": torch.geqrf}, _packed_error),
)

QR_SUITES = (
    _FACTOR,
    _FACTOR._replace(name="qr-ragged", shapes=_RAGGED, cpu_shapes=((10, 11, 7), (1, 50, 150)), dtypes=(torch.float32,)),
    _FACTOR._replace(
        name="qr-tall",
        shapes=_TALL,
        cpu_shapes=((16, 16, 8), (1, 1024, 64)),
        error_name="backward error, or the largest in Q^T Q",
        workload=partial(on_normal_matrices, {OURS: qr, "torch": torch.linalg.qr}, factors_error),
    ),
)

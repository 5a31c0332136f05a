"""What a call costs the host: each time, and the first time."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from trilith._bench.accuracy import backward_errors, product_error
from trilith._bench.cholesky import damped_gram
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._gemm.functions import matmul
from trilith._runtime import cache, launcher
from trilith.linalg import cholesky_ex

_CALLS_A_ROUND = 50  # few enough for the GPU's queue


def _on_new_addresses(a: Tensor) -> Tensor:
    launcher.current.forget_addresses()
    return matmul(a, a)


def _product(ours: Callable[[Tensor], Tensor], shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    return Workload(
        inputs=[torch.randn(2 * shape, dtype=dtype, device=device)] * _CALLS_A_ROUND,
        calls={OURS: ours, "torch": lambda a: a @ a},
        error=lambda a, result: product_error(a, a, result),
        on_host=True,
    )


@contextlib.contextmanager
def _unloaded() -> Iterator[None]:
    launcher.shutdown()
    yield


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Only the kernels are hidden: the self-check's records lie beside them."""
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.object(cache, "directory", return_value=Path(empty)),
        _unloaded(),
    ):
        yield


def _first_call(
    state: Callable[[], AbstractContextManager[None]], shape: Shape, dtype: torch.dtype, device: torch.device
) -> Workload:
    """The rival's call is not its first."""
    return Workload(
        inputs=[damped_gram(shape[0], shape[1], dtype, device)],
        calls={OURS: cholesky_ex, "torch": torch.linalg.cholesky_ex},
        error=lambda a, result: float(backward_errors(a, result.L).max()),
        settings={OURS: state},
        on_host=True,
    )


_PRODUCT = Suite(
    name="host-matmul",
    dimensions=("n",),
    shapes=((64,), (512,), (1024,)),
    cpu_shapes=((16,),),
    dtypes=(torch.float32,),
    rivals=("torch",),
    error_name="relative error",
    elements=lambda shape: _CALLS_A_ROUND * shape[0] ** 2,
    workload=partial(_product, lambda a: matmul(a, a)),
)
_FIRST_CALL = _PRODUCT._replace(
    dimensions=("batch", "n"),
    shapes=((16, 32), (16, 128), (16, 512)),
    cpu_shapes=((2, 16),),
    error_name="backward error",
    elements=lambda shape: 2 * shape[0] * shape[1] ** 2,
)

HOST_SUITES = (
    _PRODUCT,
    _PRODUCT._replace(name="host-new-addresses", workload=partial(_product, _on_new_addresses)),
    _FIRST_CALL._replace(name="host-load", workload=partial(_first_call, _unloaded)),
    _FIRST_CALL._replace(name="host-compile", workload=partial(_first_call, _uncompiled)),
)

"""What queueing a product costs the host."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trilith._bench.accuracy import product_error
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith._jit import launcher
from trilith.blas._matmul import matmul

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


_PRODUCT = Suite(
    name="host-matmul",
    dimensions=("n",),
    shapes=((64,), (1024,), (2048,)),
    cpu_shapes=((16,),),
    dtypes=(torch.float32,),
    baselines=("torch",),
    error_name="relative error",
    elements=lambda shape: _CALLS_A_ROUND * shape[0] ** 2,
    workload=partial(_product, lambda a: matmul(a, a)),
)

HOST_SUITES = (
    _PRODUCT,
    _PRODUCT._replace(name="host-new-addresses", workload=partial(_product, _on_new_addresses)),
)

"""What working in panels costs: a matrix that is cut across one rank, beside the plain call on the same GPU."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from trilith._bench.accuracy import backward_errors
from trilith._bench.suite import OURS, Shape, Suite, Workload
from trilith.blas import syrk
from trilith.linalg import cholesky_ex

_PLAIN = "plain call"


@functools.cache
def _mesh_of_one_rank(device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if not distributed.is_initialized():
        backend = "nccl" if device_type == "cuda" else "gloo"
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        atexit.register(distributed.destroy_process_group)
    assert distributed.group.WORLD is not None
    return DeviceMesh.from_group(distributed.group.WORLD, device_type)


def on_one_rank(device: torch.device) -> Callable[[Tensor], Any]:
    """What makes a matrix a DTensor that is cut by rows. Its panels are dealt and broadcast as for any other count."""
    from torch.distributed.tensor import DTensor, Shard

    return functools.partial(DTensor.from_local, device_mesh=_mesh_of_one_rank(device.type), placements=[Shard(0)])


def lower_gram(n: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The lower triangle of X X^T / n + 0.01 I, for normally distributed X."""
    gram = syrk(torch.randn(n, n, dtype=dtype, device=device), upper=False, alpha=1 / n)
    gram.diagonal().add_(0.01)
    return gram


def _workload(shape: Shape, dtype: torch.dtype, device: torch.device) -> Workload:
    cut = on_one_rank(device)

    def in_panels(a: Tensor) -> Any:
        factor: Any = cholesky_ex(cut(a)).L
        return factor.to_local()

    return Workload(
        inputs=[lower_gram(shape[0], dtype, device)],
        calls={OURS: in_panels, _PLAIN: lambda a: cholesky_ex(a).L},
        error=lambda a, factor: backward_errors(a, factor).item(),
    )


DISTRIBUTED_SUITE = Suite(
    name="distributed",
    dimensions=("n",),
    shapes=((32768,),),
    cpu_shapes=((1100,),),
    dtypes=(torch.float32,),
    baselines=(_PLAIN,),
    error_name="backward error",
    elements=lambda shape: 2 * shape[0] ** 2,
    workload=_workload,
)

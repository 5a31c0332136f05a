"""How a DTensor meets an operator: each rank runs it on its own matrices. Importing this imports DTensor.

Autograd sees the local call, so that derivatives need no sharding rules for the PyTorch operators that they use.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from trilith._errors import ArgumentError


def run_on_shards(
    operator: Callable[..., Any],
    arguments: Sequence[Any],
    allocate: Callable[..., Any] | None,
    keep: Callable[..., Sequence[Any]] | None = None,
    core: int = 2,
) -> Any:
    """The results are sharded as the batch is. A tensor that is sharded in another way is redistributed first.

    `allocate` gives the whole results' layouts, from meta tensors. A check has none.
    `keep` is as in `Derivatives`. The batch is all but the last `core` dimensions.
    """
    sharded = [x for x in arguments if isinstance(x, DTensor)]
    mesh = sharded[0].device_mesh
    if other_meshes := [x.device_mesh for x in sharded if x.device_mesh != mesh]:
        raise ArgumentError(f"the operands are on {mesh} and on {other_meshes[0]}, but need one mesh")
    if mesh.get_coordinate() is None:
        raise ArgumentError(f"the operands are on ranks {mesh.mesh.tolist()}, but rank {mesh.get_rank()} is calling")
    if allocate is None:  # each rank answers for its own matrices
        return operator(*(x.to_local() if isinstance(x, DTensor) else x for x in arguments))

    shapes = [x.shape[: max(x.ndim - core, 0)] for x in arguments if isinstance(x, Tensor)]
    batch = _Batch(torch.broadcast_shapes(*shapes), core)
    placements = [_batch_placement(sharded, batch, mesh_axis) for mesh_axis in range(mesh.ndim)]
    parts = operator(*(_part_of(x, batch, mesh, placements) if isinstance(x, Tensor) else x for x in arguments))
    wholes = allocate(*(_outline_of(x) if isinstance(x, Tensor) else x for x in arguments))

    def joined(part: Tensor, whole: Tensor) -> Tensor:
        return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())

    results = joined(parts, wholes) if isinstance(parts, Tensor) else tuple(map(joined, parts, wholes))
    kept = keep(results, *arguments) if keep else ()
    return guarded(results, kept) if isinstance(results, Tensor) else tuple(guarded(x, kept) for x in results)


def cutting_axis(x: DTensor) -> int | None:
    """For one matrix that is cut by one axis of its mesh, and replicated along any others: that axis."""
    axes = [axis for axis, placement in enumerate(x.placements) if not placement.is_replicate()]
    is_cut = x.ndim == 2 and len(axes) == 1 and type(x.placements[axes[0]]) is Shard
    return axes[0] if is_cut and x.device_mesh.get_coordinate() is not None else None


def as_dtensor(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor counts as replicated."""
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh)


def share_of(x: DTensor, gradient_placements: Sequence[Placement] | None = None) -> Tensor:
    """`to_local()`, but its gradient gets the strides of `x`.

    PyTorch 2.11 guesses them wrongly where shares are uneven, and then gathers the whole gradient to store it.
    """
    share: Tensor = _ShareOf.apply(x, gradient_placements or x.placements)  # type: ignore[no-untyped-call]
    return share


def from_share(share: Tensor, like: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """It has the shape of `like`, and its order in memory."""
    whole = torch.empty_like(_outline_of(like))
    order = sorted(range(whole.ndim), key=whole.stride, reverse=True)
    dense = share.permute(order).contiguous().permute([order.index(axis) for axis in range(whole.ndim)])
    return DTensor.from_local(dense, mesh, placements, shape=whole.shape, stride=whole.stride())


def guarded(result: Tensor, kept: Sequence[Any]) -> Tensor:
    """The result, but its backward pass raises if a DTensor among `kept` has been changed in place.

    Autograd has saved only their shares, whose version counters do not see such a change.
    """
    wholes = [x for x in kept if isinstance(x, DTensor)]
    if wholes and result.requires_grad:
        result = _Guard.apply(result, wholes)  # type: ignore[no-untyped-call]
    return result


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: DTensor, kept: Sequence[DTensor]) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None) -> tuple[DTensor | None, None]:
        _ = ctx.saved_tensors  # which compares their versions
        return gradient, None


class _ShareOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: DTensor, gradient_placements: Sequence[Placement]) -> Tensor:
        ctx.whole = _outline_of(x), x.device_mesh, gradient_placements
        return x.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[DTensor, None]:
        return from_share(gradient, *ctx.whole), None


class _Batch(NamedTuple):
    shape: torch.Size
    core: int

    def own_axis(self, x: Tensor, axis: int) -> int | None:
        """Which of a tensor's axes is this one of the batch; None if it is broadcast along it."""
        own = axis - len(self.shape) + x.ndim - self.core
        return own if own >= 0 and x.shape[own] == self.shape[axis] else None


def _batch_placement(sharded: Sequence[DTensor], batch: _Batch, mesh_axis: int) -> Placement:
    """That of the first tensor which this axis of the mesh cuts along the batch."""
    for x in sharded:
        placement = x.placements[mesh_axis]
        if type(placement) is Shard:
            for axis in range(len(batch.shape)):
                if batch.own_axis(x, axis) == placement.dim:
                    return Shard(axis)
    return Replicate()


def _part_of(x: Tensor, batch: _Batch, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """What this rank's results depend on."""
    needed: list[Placement] = []
    of_gradient: list[Placement] = []
    for placement in placements:
        own = batch.own_axis(x, placement.dim) if isinstance(placement, Shard) else None
        needed.append(Replicate() if own is None else Shard(own))
        is_shared_by_the_ranks = own is None and isinstance(placement, Shard)
        of_gradient.append(Partial() if is_shared_by_the_ranks else needed[-1])
    return share_of(as_dtensor(x, mesh).redistribute(placements=needed), of_gradient)


def _outline_of(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

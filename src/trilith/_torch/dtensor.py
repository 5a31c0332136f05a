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

Placements = Sequence[Placement]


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
        return from_share(part, whole, mesh, placements)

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
    # In inference mode, PyTorch 2.11 cannot make a DTensor of what requires a gradient.
    return x if isinstance(x, DTensor) else DTensor.from_local(x if torch.is_grad_enabled() else x.detach(), mesh)


def share_of(x: DTensor, placements: Placements | None = None, of_gradient: Placements | None = None) -> Tensor:
    """`redistribute(placements).to_local(of_gradient)`, with sound derivatives.

    PyTorch 2.11 drops the second derivatives of those. Where shares are uneven it also guesses the gradient's strides
    wrongly, and then gathers the whole gradient to store it.
    """
    placements = placements or x.placements
    share: Tensor = _ShareOf.apply(x, placements, of_gradient or placements)  # type: ignore[no-untyped-call]
    return share


def from_share(share: Tensor, like: Tensor, mesh: DeviceMesh, placements: Placements) -> DTensor:
    """It has the shape of `like`, and its order in memory."""
    return _from_share(share, _Whole(_outline_of(like), mesh), placements, placements)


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


class _Whole(NamedTuple):
    outline: Tensor
    mesh: DeviceMesh

    def of(self, share: Tensor, placements: Placements) -> DTensor:
        shape, strides = self.outline.shape, self.outline.stride()
        return DTensor.from_local(share.detach(), self.mesh, placements, shape=shape, stride=strides)

    def moved(self, share: Tensor, old: Placements, new: Placements) -> Tensor:
        """This rank's share, if the tensor is placed in another way."""
        return share if tuple(old) == tuple(new) else self.of(share, old).redistribute(placements=new).to_local()


class _ShareOf(torch.autograd.Function):
    """It and `_FromShare` are each other's backward pass, so every order works."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, placements: Placements, of_gradient: Placements) -> Tensor:
        whole = _Whole(_outline_of(x), x.device_mesh)
        ctx.options = whole, of_gradient, _summed(x.placements)
        ctx.set_materialize_grads(False)
        return whole.moved(x.to_local(), x.placements, placements).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[DTensor | None, None, None]:
        return None if gradient is None else _from_share(gradient, *ctx.options), None, None


class _FromShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, whole: _Whole, old: Placements, new: Placements) -> DTensor:
        ctx.options = _summed(old), old
        ctx.set_materialize_grads(False)
        outline = torch.empty_like(whole.outline)
        order = sorted(range(outline.ndim), key=outline.stride, reverse=True)
        dense = whole.moved(share, old, new).permute(order).contiguous()
        return _Whole(outline, whole.mesh).of(dense.permute([order.index(axis) for axis in range(len(order))]), new)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor | None) -> tuple[Tensor | None, None, None, None]:
        return None if gradient is None else share_of(gradient, *ctx.options), None, None, None


def _from_share(share: Tensor, whole: _Whole, old: Placements, new: Placements) -> DTensor:
    joined: DTensor = _FromShare.apply(share, whole, old, new)  # type: ignore[no-untyped-call]
    return joined


def _summed(placements: Placements) -> Placements:
    return [Replicate() if placement.is_partial() else placement for placement in placements]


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


def _part_of(x: Tensor, batch: _Batch, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """What this rank's results depend on."""
    needed: list[Placement] = []
    of_gradient: list[Placement] = []
    for placement in placements:
        own = batch.own_axis(x, placement.dim) if isinstance(placement, Shard) else None
        needed.append(Replicate() if own is None else Shard(own))
        is_shared_by_the_ranks = own is None and isinstance(placement, Shard)
        of_gradient.append(Partial() if is_shared_by_the_ranks else needed[-1])
    return share_of(as_dtensor(x, mesh), needed, of_gradient)


def _outline_of(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

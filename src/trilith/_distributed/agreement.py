"""Before any work, the ranks compare their calls. One that raised alone would leave the others waiting.

All ranks of the mesh take part, also those that only replicate the matrix. They are numbered in the mesh's order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from trilith._distributed.shares import run_of
from trilith._errors import ArgumentError, TrilithError
from trilith._tensor.outputs import Output
from trilith._torch.operation import check_apart

_MAX_BYTES = 1024
_FAULT = "!"
_ROUNDINGS = 64  # in eps; ranks that each compute a tensor may round it differently


def agree(matrix: DTensor, function: str, arguments: Mapping[str, Any]) -> None:
    """Raise the same error on every rank, unless all have like arguments, with sound shares. This waits for the GPU."""
    if matrix.is_cuda and torch.cuda.is_current_stream_capturing():
        raise TrilithError("ranks that share a matrix wait for each other, which a CUDA graph cannot")
    named = [
        (name, x) for name, value in arguments.items() for x in (value if type(value) in (tuple, list) else [value])
    ]
    own = f"{function}({', '.join(f'{name}={_described(x)}' for name, x in named)})"
    if faults := [fault for name, x in named if (fault := _fault_of(name, x, matrix))]:
        own = _FAULT + faults[0]
    elif fault := _overlap_among(named):
        own = _FAULT + fault
    calls = _gathered_texts(matrix.device_mesh, own, matrix.device)
    for rank, call in enumerate(calls):
        if call.startswith(_FAULT):
            raise ArgumentError(f"on rank {rank}, {call.removeprefix(_FAULT)}")
    for rank, call in enumerate(calls):
        if call != calls[0]:
            raise ArgumentError(
                f"rank {rank} calls {call}, but rank 0 calls {calls[0]}; all need to make the same call"
            )


def agree_on_values(mesh: DeviceMesh, plain: Tensor) -> None:
    """Raise on every rank unless all have the same values. Each rank reads only some rows of its own."""
    if mesh.size() == 1 or not plain.numel():
        return
    checksums, slack = _gathered(mesh, _checksum(plain).double()).tolist(), _ROUNDINGS * torch.finfo(plain.dtype).eps
    largest, total, norm = checksums[0]
    for rank, (its_largest, its_total, _) in enumerate(checksums):
        if abs(its_largest - largest) > slack * largest or abs(its_total - total) > slack * norm:
            raise ArgumentError(
                f"a plain tensor of shape {tuple(plain.shape)} has other values on rank {rank} than on rank 0; "
                "all need the same ones, so broadcast it, or make a DTensor of the ranks' parts"
            )


def _checksum(plain: Tensor) -> Tensor:
    """The largest magnitude; and in units of that, a sum with irregular weights, and the norm."""
    x = plain.detach().nan_to_num(0, 0, 0)
    largest = torch.linalg.vector_norm(x, torch.inf).clamp_(min=torch.finfo(x.dtype).tiny)
    x.div_(largest).masked_fill_(~plain.isfinite(), 2)  # unlike any other entry, but too small to hide the others
    norm = torch.linalg.vector_norm(x)
    while x.ndim:
        places = torch.arange(x.shape[-1], dtype=torch.float64, device=x.device)
        x = x.mul_(places.add_(x.ndim).square_().sin_()).sum(-1)
    return torch.stack([largest, x, norm])


def _gathered(mesh: DeviceMesh, row: Tensor) -> Tensor:
    """Every rank's row. A mesh has groups only along its axes, so each gathers what the later ones have."""
    rows = row[None]
    for axis in reversed(range(mesh.ndim)):
        group = mesh.get_group(axis)
        table = rows.new_zeros(group.size(), *rows.shape)
        table[group.rank()] = rows
        distributed.all_reduce(table, group=group)
        rows = table.flatten(0, 1)
    return rows


def _gathered_texts(mesh: DeviceMesh, text: str, device: torch.device) -> list[str]:
    codes = torch.tensor(list(text.encode()[:_MAX_BYTES].ljust(_MAX_BYTES, b"\0")), dtype=torch.int32, device=device)
    return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in _gathered(mesh, codes).tolist()]


def _described(value: Any) -> str:
    """All that a check or the order of the collectives can depend on."""
    if value is None or isinstance(value, (int, str)):
        return repr(value)
    if not isinstance(value, Tensor):
        return f"<{type(value).__name__} {getattr(value, 'dtype', '')} {getattr(value, 'shape', '')}>"
    facts = [f"{value.dtype} {tuple(value.shape)} on {value.device.type}"]
    facts += map(repr, value.placements) if isinstance(value, DTensor) else []
    facts += ["with a gradient"] * (value.requires_grad and torch.is_grad_enabled())
    return f"<{', '.join(facts)}>"


def _overlap_among(named: Sequence[tuple[str, Any]]) -> str | None:
    """The function's own check, which finds nothing on a rank whose share is empty, or lies elsewhere."""
    outs = [x for name, x in named if name == "out" and x is not None]
    outputs = [Output(f"out[{place}]" if len(outs) > 1 else "out", x, x.shape) for place, x in enumerate(outs)]
    try:
        if outputs:
            check_apart(outputs, {}, {name: x for name, x in named if name != "out"})
    except ArgumentError as error:
        return str(error)
    return None


def _fault_of(name: str, value: Any, matrix: DTensor) -> str | None:
    """What the function's own checks would miss, or find on only some ranks."""
    mesh = matrix.device_mesh
    if isinstance(value, Tensor) and value.device != matrix.device:
        return f"{name} is on {value.device}, but the matrix is on {matrix.device}"
    if not isinstance(value, DTensor):
        is_output = name == "out" and value is not None
        return f"out is a {type(value).__name__}, but the result is a DTensor" if is_output else None
    if value.device_mesh != mesh:
        return f"{name} is on {value.device_mesh}, but the matrix is on {mesh}"
    if list(mesh.get_coordinate() or ()) != [mesh.get_local_rank(axis) for axis in range(mesh.ndim)]:
        # DTensor cuts by the mesh's order and gathers by the group's, so nothing tells which share a rank holds.
        return f"{name} is on a mesh of ranks {mesh.mesh.tolist()}, but they need the order of their process groups"
    needed, found = list(value.shape), tuple(value.to_local().shape)
    for axis, placement in enumerate(value.placements):
        if type(placement) is Shard:
            needed[placement.dim] = len(run_of(mesh.get_local_rank(axis), mesh.size(axis), needed[placement.dim]))
        elif not (placement.is_replicate() or placement.is_partial()):
            return f"{name} is placed as {placement!r}, but Shard, Replicate or Partial is needed"
    if found != tuple(needed):
        return f"the share of {name} has shape {found}, but torch.chunk cuts {tuple(needed)} from {tuple(value.shape)}"
    return None

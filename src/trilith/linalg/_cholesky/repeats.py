"""A call like an earlier one goes straight to its launches: checks cost the host more than a small factorisation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._runtime import launcher
from trilith._runtime.allocation import allocator_for
from trilith._runtime.layouts import batch_stride
from trilith._runtime.operands import Precision
from trilith._runtime.operators import PLAIN_TYPES, is_watched
from trilith._runtime.sequence import Launches
from trilith.linalg._cholesky.kernels import launches_for

_MAX_KNOWN = 4096

Room = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Known(NamedTuple):
    launches: Launches
    device: int
    factor: Room
    info: Room


KNOWN: dict[tuple[Any, ...], _Known] = {}


def repeat(a: Any, upper: Any, precision: Any) -> tuple[Tensor, Tensor] | None:
    """For unchecked arguments: the factor and info, if nothing but known launches is needed."""
    if is_watched() or type(a) not in PLAIN_TYPES or a.is_neg() or a._is_zerotensor():
        return None
    if a.requires_grad and torch.is_grad_enabled():
        return None
    try:
        launches, device, factor_room, info_room = KNOWN[_key(a, upper, precision)]
        address = a.data_ptr()
    except (KeyError, RuntimeError, TypeError):  # also a tensor or an option that the checks will refuse
        return None
    allocate = allocator_for(device)
    factor, info = allocate(*factor_room), allocate(*info_room)
    launcher.current.run(launches, device, {"a": address, "l": factor.data_ptr(), "info": info.data_ptr()})
    return factor, info


def remember(a: Tensor, upper: bool, precision: Precision, factor: Tensor, info: Tensor) -> None:
    """Note a checked call and its new results, if launches were all its work."""
    key = _key(a, upper, precision)
    if key in KNOWN or not launcher.current.runs_kernels_on(a):
        return
    if not a.numel() or batch_stride(a.shape, a.stride()) is None:
        return
    device, layout = a.get_device(), (a.shape, a.stride(), factor.stride(), a.dtype)
    launches = launches_for(*layout, upper, precision, False, launcher.current.describe(device))
    factor_room, info_room = ((tuple(result.shape), result.stride(), result.dtype) for result in (factor, info))
    if len(KNOWN) >= _MAX_KNOWN:
        KNOWN.clear()
    KNOWN[key] = _Known(launches, device, factor_room, info_room)


def _key(a: Tensor, upper: Any, precision: Any) -> tuple[Any, ...]:
    return a.shape, a.stride(), a.dtype, a.device, upper, type(upper), precision, launcher.current

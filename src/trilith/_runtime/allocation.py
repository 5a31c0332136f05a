"""New tensors at the least cost to the host, for calls in which that shows."""

from collections.abc import Callable

import torch
from torch import Tensor

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
"""From a shape, strides and a type to room that is not filled in."""

# What `torch.compile`'s own code allocates with. It skips the dispatcher, and so takes half the time.
_on_current_gpu: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocator_for(device: int) -> Allocator:
    """The quickest allocator for a device, which is a GPU's index or -1, as `Tensor.get_device` gives it."""
    if device >= 0 and device == torch._C._cuda_getDevice():
        return _on_current_gpu
    place = device if device >= 0 else "cpu"
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=place)

"""New tensors at the least cost to the host, for calls in which that shows."""

import torch
from torch import Tensor

# What `torch.compile`'s own code allocates with. It skips the dispatcher, and so takes half the time.
_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int) -> Tensor:
    """Room that is not filled in. `device` is as `Tensor.get_device` gives it: a GPU's index, or -1."""
    if device >= 0 and device == torch._C._cuda_getDevice():
        return _on_current_gpu(shape, strides, dtype)  # type: ignore[no-any-return]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device if device >= 0 else "cpu")

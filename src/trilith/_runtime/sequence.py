"""The kernels of one call, and the memory that they share."""

from typing import Any, NamedTuple

import torch

from trilith._runtime import launcher
from trilith._runtime.kernel import Launch
from trilith._runtime.triton_kernel import TritonLaunch


class Launches(NamedTuple):
    """Kernels in order, and their one allocation."""

    kernels: tuple[Launch | TritonLaunch, ...]
    workspace_words: int = 0
    workspace_offsets: tuple[tuple[str, int], ...] = ()
    zeroed_words: int = 0

    def run(self, values: dict[str, Any], device: torch.device, device_index: int) -> None:
        """Queue them all, with the operands' addresses and numbers by name."""
        through = launcher.current
        if self.workspace_words:
            # PyTorch may reuse it once it is dropped, but only for later work on this stream.
            workspace = torch.empty(self.workspace_words, dtype=torch.int32, device=device)
            start = workspace.data_ptr()
            for name, offset in self.workspace_offsets:
                values[name] = start + offset
            if self.zeroed_words:
                through.zero(start, self.zeroed_words, device_index)
        for launch in self.kernels:
            through.launch(launch, device_index, values)

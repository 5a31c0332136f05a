"""The launch of a kernel that is built on lines.cuh."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT
from trilith._jit.kernel import Kernel, Launch
from trilith._rounding import divide_up, next_power_of_2, round_up

_THREADS = 128


class Lines(NamedTuple):
    """How part of a warp holds a matrix."""

    width: int
    """The lanes that it has."""
    length: int
    """The entries that each holds."""
    dtype: torch.dtype

    @classmethod
    def of(cls, n: int, dtype: torch.dtype) -> "Lines":
        """For an order of up to 32."""
        width = max(2, next_power_of_2(n))
        return cls(width, min(width, round_up(n, 4)), dtype)

    def launch(self, kernel_with: Callable[..., Kernel], matrices: int, other_entries: int, ints: int = 0) -> Launch:
        """Beside its `Square`, each matrix has so many entries and integers in shared memory."""
        unpadded = (self.width * (self.width + 1) + other_entries) * self.dtype.itemsize + 4 * ints
        scratch_bytes = round_up(unpadded, min(ALIGNMENT, self.width * self.dtype.itemsize))
        kernel = kernel_with(WIDTH=self.width, LENGTH=self.length, SCRATCH_BYTES=scratch_bytes)
        together = _THREADS // self.width
        return Launch(kernel, divide_up(matrices, together), _THREADS, together * scratch_bytes)

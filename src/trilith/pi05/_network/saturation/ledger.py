"""One buffer for all FP8 activations, so that a few passes check what a thousand kernels have stored."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trilith._jit import launcher
from trilith._jit.arguments import ALIGNMENT, Count
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._jit.triton_kernel import triton_launch
from trilith._rounding import divide_up, round_up
from trilith._tensor.folding import Operand
from trilith._torch.operation import launch

FP8 = torch.float8_e4m3fn

_ROWS = 8192
"""Of the widest activation. None has a quarter as many, so a product's input and result never overlap."""
_MAGNITUDE_BITS, _LARGEST_BITS = 0x7F, 0x7E


class Ledger:
    """Activations follow each other in it. It is checked whenever it is full, and then used again."""

    @torch.inference_mode(False)  # or a later call from outside that mode could not write to it
    def __init__(self, width: int, device: torch.device) -> None:
        self._bytes = torch.empty(_ROWS * width, dtype=torch.uint8, device=device)
        self._used = 0
        self._actions: Tensor | None = None

    @contextlib.contextmanager
    def watching(self, actions: Tensor) -> Iterator[None]:
        """If an activation made inside has FP8's largest magnitude, or is NaN, the first of the actions becomes NaN."""
        self._actions, self._used = actions, 0
        try:
            yield
            self._check()
        finally:
            self._actions = None

    def room(self, shape: Sequence[int]) -> Tensor:
        """For an activation, which must be written before more room is asked for."""
        size = math.prod(shape)
        padded = round_up(size, ALIGNMENT)
        if self._used + padded > len(self._bytes):
            self._check()
        room = self._bytes[self._used : self._used + padded]
        self._used += padded
        if padded > size:
            room[size:].zero_()
        return room[:size].view(FP8).view(*shape)

    def _check(self) -> None:
        assert self._actions is not None
        stored, self._used = self._bytes[: self._used], 0
        if not len(stored):
            return
        if launcher.current.runs_kernels_on(stored):
            launch(_build, actions=self._actions, words=stored.view(torch.int32))
        elif (stored & _MAGNITUDE_BITS).max() >= _LARGEST_BITS:
            self._actions[0, 0] = torch.nan


def _build(_: DeviceInfo, actions: Operand, words: Operand) -> Program:
    """`words` has the stored bytes, in whole vectors."""
    from trilith.pi05._network.saturation.kernels import BLOCK, saturation_kernel

    (count,) = words.shape
    arguments = actions.data, words.data, Count(count, ALIGNMENT)
    return Program(triton_launch(saturation_kernel, divide_up(count, BLOCK.value), *arguments, warps=8))

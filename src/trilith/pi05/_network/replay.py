"""A CUDA graph of the whole inference for each size of input."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from trilith.pi05._network.frame import Frame

Size = tuple[int, int]
"""Views, and the tokens that there is room for."""

_Outputs = TypeVar("_Outputs")
_Result = TypeVar("_Result")


class Graphs(Generic[_Outputs]):
    """Replays follow each other on the GPU, whichever streams they are on, since they use the same buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Size, tuple[Frame, torch.cuda.CUDAGraph, _Outputs]] = {}
        self._last_replay = torch.cuda.Event()

    def __contains__(self, size: Size) -> bool:
        return size in self._captured

    @torch.inference_mode(False)  # or a later call from outside that mode could not fill the frame
    @torch.no_grad()
    def capture(self, size: Size, make_frame: Callable[[int, int], Frame], run: Callable[[Frame], _Outputs]) -> None:
        """Other threads may go on using the GPU."""
        with torch.cuda.device(self._device):
            frame, graph = make_frame(*size), torch.cuda.CUDAGraph()
            run(frame)  # compiles and loads the kernels
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                outputs = run(frame)
        self._captured[size] = frame, graph, outputs

    def replay(self, size: Size, inputs: tuple[Tensor, Tensor, Tensor], read: Callable[[_Outputs], _Result]) -> _Result:
        """`read` copies what it wants before the next replay overwrites it."""
        frame, graph, outputs = self._captured[size]
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._last_replay)
        frame.fill(*inputs)
        graph.replay()
        result = read(outputs)
        self._last_replay.record(stream)
        return result

    def clear(self) -> None:
        """Wait for the last replay, so that what the graphs read may be freed."""
        self._last_replay.synchronize()
        self._captured.clear()

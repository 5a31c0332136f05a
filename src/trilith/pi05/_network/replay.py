"""A CUDA graph of the whole inference for each size of input."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import torch

from trilith.graph import Graph
from trilith.pi05._network.frame import Frame
from trilith.pi05._tensors import Inputs


class Kind(NamedTuple):
    """What one graph serves."""

    views: int
    capacity: int
    """The tokens that there is room for."""
    is_widened: bool
    """Whether an FP8 network runs in BF16."""
    holds_actions: bool
    """Whether the first actions are given. One graph serves any number of them."""


_Outputs = TypeVar("_Outputs")
_Result = TypeVar("_Result")


class Graphs(Generic[_Outputs]):
    """Replays follow each other on the GPU, whichever streams they are on, since they use the same buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._captured: dict[Kind, tuple[Frame, Graph]] = {}
        self._last_replay = torch.cuda.Event()

    def __contains__(self, kind: Kind) -> bool:
        return kind in self._captured

    @torch.inference_mode(False)  # or a later call from outside that mode could not fill the frame
    @torch.no_grad()
    def capture(
        self, kind: Kind, make_frame: Callable[[int, int, bool], Frame], run: Callable[[Frame], _Outputs]
    ) -> None:
        """Other threads may go on using the GPU."""
        frame, graph = make_frame(kind.views, kind.capacity, kind.holds_actions), Graph(streams=1)
        graph.task(lambda _images: run(frame), frame.images).named("pi0.5")  # the argument says which GPU
        with self._in_turn():
            graph.run()
        self._captured[kind] = frame, graph

    def replay(self, kind: Kind, inputs: Inputs, read: Callable[[_Outputs], _Result]) -> _Result:
        """`read` copies what it wants before the next replay overwrites it."""
        frame, graph = self._captured[kind]
        with self._in_turn():
            frame.fill(*inputs)
            graph.run()
            return read(graph.tasks[0].result)

    def clear(self) -> None:
        """Wait for the last replay, so that what the graphs read may be freed."""
        self._last_replay.synchronize()
        self._captured.clear()

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._last_replay)
        yield
        self._last_replay.record(stream)

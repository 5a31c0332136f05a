"""Times of calls as a user makes them: eagerly, allocation and the host's work included, or in a CUDA graph."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from trilith._bench.machine import wait_for
from trilith._jit.device import MIB, device_info

_ROTATED_BYTES = 256 * MIB
_MAX_INPUTS = 16
_MAX_REPEATS = 4
_TRIAL_CALLS, _MAX_CALLS = 3, 128
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_SECONDS_FOR_ROUNDS = 0.5

Settings = Mapping[str, Callable[[], AbstractContextManager[Any]]]
"""By contender, for those that need one: a context that is entered before the clock starts."""


def inputs_to_rotate(bytes_each: int) -> int:
    """How many different inputs a round should go through, so that none is found in the cache."""
    return max(1, min(_MAX_INPUTS, _ROTATED_BYTES // bytes_each))


def rotation_of(make: Callable[[], Any], bytes_each: int) -> list[Any]:
    """A round's inputs. A few large ones come again in turn, so that the round's first moments weigh little."""
    distinct = [make() for _ in range(inputs_to_rotate(bytes_each))]
    return distinct * min(_MAX_REPEATS, max(1, _MAX_INPUTS // len(distinct)))


def round_lasting(seconds: float, call: Callable[[Any], Any], inputs: Sequence[Any], device: torch.device) -> list[Any]:
    """The inputs in turn, for about that long. A round's first call is slow, and a short round would show mostly it."""

    def trial() -> None:
        _each(call, [inputs[0]] * _TRIAL_CALLS)
        wait_for(device)

    trial()  # fills the allocator's cache
    count = min(_MAX_CALLS, math.ceil(seconds * _TRIAL_CALLS / _host_seconds(trial, device)))
    return [inputs[place % len(inputs)] for place in range(count)]


def median_seconds(
    calls: Mapping[str, Callable[[Any], Any]],
    inputs: Sequence[Any],
    device: torch.device,
    in_graph: bool = False,
    settings: Settings | None = None,
    on_host: bool = False,
    slow: Sequence[str] = (),
) -> dict[str, float]:
    """Each contender's time for one call. They take turns, since a GPU's clock follows its recent load."""
    taken = {name: inputs[:1] if name in slow else inputs for name in calls}
    rounds: dict[str, Callable[[], Any]] = {name: partial(_each, call, taken[name]) for name, call in calls.items()}

    def seconds_of(name: str) -> float:
        with (settings or {}).get(name, nullcontext)():
            return (_host_seconds if on_host or device.type != "cuda" else _gpu_seconds)(rounds[name], device)

    for name, run in rounds.items():
        seconds_of(name)  # compiles, and fills the allocator's cache
        if in_graph:
            rounds[name] = captured(run)
    times: list[dict[str, float]] = []
    deadline = time.perf_counter() + _SECONDS_FOR_ROUNDS
    while len(times) < _MIN_ROUNDS or (len(times) < _MAX_ROUNDS and time.perf_counter() < deadline):
        times.append({name: seconds_of(name) for name in rounds})
    return {name: statistics.median(each[name] for each in times) / len(taken[name]) for name in calls}


def _each(call: Callable[[Any], Any], inputs: Sequence[Any]) -> list[Any]:
    """The results are kept, so that each call writes to memory of its own."""
    return [call(each) for each in inputs]


def captured(run: Callable[[], Any]) -> Callable[[], None]:
    """Replays its work from a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _host_seconds(run: Callable[[], Any], device: torch.device) -> float:
    wait_for(device)
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _gpu_seconds(run: Callable[[], Any], device: torch.device) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream = torch.cuda.current_stream(device)
    torch.zeros(3 * device_info(device).l2_cache, dtype=torch.uint8, device=device)  # flushes L2
    wait_for(device)  # or the host would get ahead, and its share would not show
    start.record(stream)
    _results = run()  # freed once the clock has stopped
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3

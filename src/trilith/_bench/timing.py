"""Times of eager calls, as a user makes them: allocation and the host's work included."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trilith._bench.machine import wait_for
from trilith._runtime.device import MIB, device_info

_ROTATED_BYTES = 256 * MIB
_MAX_INPUTS = 16
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_SECONDS_FOR_ROUNDS = 0.5


def inputs_to_rotate(bytes_each: int) -> int:
    """How many different inputs a round should go through, so that none is found in the cache."""
    return max(1, min(_MAX_INPUTS, _ROTATED_BYTES // bytes_each))


def median_seconds(
    calls: Mapping[str, Callable[[Any], Any]], inputs: Sequence[Any], device: torch.device
) -> dict[str, float]:
    """Each contender's time for one call. They take turns, since a GPU's clock follows its recent load."""
    for call in calls.values():
        _time_round(call, inputs, device)  # compiles, and fills the allocator's cache
    rounds: list[dict[str, float]] = []
    deadline = time.perf_counter() + _SECONDS_FOR_ROUNDS
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline):
        rounds.append({name: _time_round(call, inputs, device) for name, call in calls.items()})
    return {name: statistics.median(times[name] for times in rounds) / len(inputs) for name in calls}


def _time_round(call: Callable[[Any], Any], inputs: Sequence[Any], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        _results = [call(each) for each in inputs]
        return time.perf_counter() - began

    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.zeros(3 * device_info(device).l2_cache, dtype=torch.uint8, device=device)  # flushes L2
    wait_for(device)  # or the host would get ahead, and its share would not show
    start.record(stream)
    _results = [call(each) for each in inputs]  # kept, so that each call writes to memory of its own
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3

"""What a benchmark suite is, and how one of its cases is measured."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from trilith._bench.timing import Settings, inputs_to_rotate, median_seconds

OURS = "trilith"

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One case, ready to run."""

    inputs: Sequence[Any]
    calls: Mapping[str, Callable[[Any], Any]]
    """By contender: `OURS`, the suite's baseline, and those other baselines that suit this case."""
    error: Callable[[Any, Any], float]
    """Of an input and a contender's result."""
    other_errors: Mapping[str, Callable[[Any, Any], float]] = field(default_factory=dict)
    """Likewise, for further parts of the result, by name."""
    in_graph: bool = False
    """For work so short that the host would be timed instead."""
    settings: Settings = field(default_factory=dict)
    on_host: bool = False
    """Only the host's time to queue the work counts."""
    slow: Sequence[str] = ()
    """Contenders whose calls are so long that a round of theirs takes only the first input."""


def on_normal_matrices(
    calls: Mapping[str, Callable[[Any], Any]],
    error: Callable[[Any, Any], float],
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
) -> Workload:
    """Each input is one tensor of normally distributed entries."""
    count = inputs_to_rotate(math.prod(shape) * dtype.itemsize)
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(count)]
    return Workload(inputs=inputs, calls=calls, error=error)


class Allowance(NamedTuple):
    """How much longer than the baseline a case may take: the larger of the two."""

    share: float
    microseconds: float

    def is_exceeded(self, ours: float, baseline: float) -> bool:
        """Of times in microseconds."""
        return ours - baseline > max(self.share * baseline, self.microseconds)


class Suite(NamedTuple):
    """A family of cases: every shape in every type."""

    name: str
    dimensions: tuple[str, ...]
    """What the numbers of a shape are."""
    shapes: tuple[Shape, ...]
    cpu_shapes: tuple[Shape, ...]
    """Small enough to take seconds where there is no GPU."""
    dtypes: tuple[torch.dtype, ...]
    baselines: tuple[str, ...]
    """The first is the baseline, which runs every case."""
    error_name: str
    elements: Callable[[Shape], int]
    """About how many a case's input and result have."""
    workload: Callable[[Shape, torch.dtype, torch.device], Workload]
    is_pooled: bool = False
    """It is reported in one table with the rest of its family, whose baselines are the same."""
    allowance: Allowance | None = None
    """Its report lists the cases that exceed this."""

    def peak_bytes(self, shape: Shape, dtype: torch.dtype) -> int:
        """A round's inputs and results, and as much again as one of each for workspace."""
        size = self.elements(shape) * dtype.itemsize
        return (inputs_to_rotate(size) + 1) * size


@dataclass(frozen=True)
class Measurement:
    """One case's times and errors, by contender."""

    shape: Shape | tuple[str]
    """In a pooled series, the case's name."""
    microseconds: dict[str, float]
    errors: dict[str, float]
    in_graph: bool
    other_errors: dict[str, dict[str, float]]
    """By part of the result, then by contender."""

    def speedup(self, baseline: str | None = None) -> float:
        """Over a named baseline, or over the fastest."""
        times = {name: time for name, time in self.microseconds.items() if name != OURS}
        return (times[baseline] if baseline else min(times.values())) / self.microseconds[OURS]


@dataclass(frozen=True)
class Series:
    """A suite's measurements in one type."""

    suite: Suite
    dtype: torch.dtype
    measurements: list[Measurement]

    @property
    def type_name(self) -> str:
        """Such as "float32"."""
        return str(self.dtype).removeprefix("torch.")

    def mean_speedup(self, baseline: str | None = None) -> float:
        """The geometric mean, over a named baseline or over each case's fastest."""
        return statistics.geometric_mean(measurement.speedup(baseline) for measurement in self.measurements)


def measure(suite: Suite, shape: Shape, dtype: torch.dtype, device: torch.device) -> Measurement:
    """Time a case's contenders, then check the results of the same calls."""
    torch.manual_seed(0)
    workload = suite.workload(shape, dtype, device)
    in_graph = workload.in_graph and device.type == "cuda"
    seconds = median_seconds(
        workload.calls, workload.inputs, device, in_graph, workload.settings, workload.on_host, workload.slow
    )
    sample = workload.inputs[0]
    errors: dict[str, float] = {}
    other_errors: dict[str, dict[str, float]] = {part: {} for part in workload.other_errors}
    for name, call in workload.calls.items():
        with workload.settings.get(name, nullcontext)():
            result = call(sample)
        errors[name] = workload.error(sample, result)
        for part, error in workload.other_errors.items():
            other_errors[part][name] = error(sample, result)
        del result  # before the next one takes as much memory
    return Measurement(shape, {name: 1e6 * time for name, time in seconds.items()}, errors, in_graph, other_errors)


def pooled(all_series: Sequence[Series]) -> list[Series]:
    """The same measurements, with one series for each type of a family that is pooled."""
    results: dict[tuple[str, torch.dtype], Series] = {}
    for series in all_series:
        suite, rows = series.suite, series.measurements
        if suite.is_pooled:
            family, _, member = suite.name.partition("-")
            suite = suite._replace(name=family, dimensions=("case",))
            rows = [replace(row, shape=(f"{member} {label(row.shape)}",)) for row in rows]
        results.setdefault((suite.name, series.dtype), Series(suite, series.dtype, [])).measurements.extend(rows)
    return list(results.values())


def label(shape: Shape | tuple[str]) -> str:
    """A shape as the command line writes it."""
    return "x".join(map(str, shape))

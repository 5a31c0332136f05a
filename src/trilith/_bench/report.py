"""Measurements as a table and as JSON."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.table import Table

import trilith
from trilith._bench.suite import OURS, Allowance, Series, label

_JSON_VERSION = 1


def table_of(series: Series, device_name: str) -> Table:
    """A row for each shape, then the geometric means."""
    suite, primary = series.suite, series.suite.baselines[0]
    contenders = (OURS, *suite.baselines)
    table = Table(
        title=f"{suite.name}, {series.type_name}, on {device_name}",
        caption=f"times in microseconds; error is the worst {suite.error_name}"
        + "; * in a CUDA graph" * any(row.in_graph for row in series.measurements),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    compared = (primary, None) if len(suite.baselines) > 1 else (primary,)
    speedups = (f"speed-up\n{baseline or 'fastest'}" for baseline in compared)
    parts = ("error", *(f"in {part}" for part in series.measurements[0].other_errors))
    errors = (f"{part}\n{name}" for part in parts for name in (OURS, primary))
    for heading in (" x ".join(suite.dimensions), *contenders, *speedups, *errors):
        table.add_column(heading, justify="right")
    for row in series.measurements:
        table.add_row(
            label(row.shape) + "*" * row.in_graph,
            *(_format_time(row.microseconds.get(name)) for name in contenders),
            *(f"{row.speedup(baseline):.2f}x" for baseline in compared),
            *(f"{each[name]:.1e}" for each in (row.errors, *row.other_errors.values()) for name in (OURS, primary)),
        )
    means = (f"{series.mean_speedup(baseline):.2f}x" for baseline in compared)
    table.add_row("geomean", *[""] * len(contenders), *means, style="bold")
    if suite.allowance:
        _list_losses(table, series, suite.allowance)
    return table


def _list_losses(table: Table, series: Series, allowance: Allowance) -> None:
    """A line under the table counts the cases that take too long, and a line each names them."""
    times = {label(row.shape): row.microseconds for row in series.measurements}
    primary = series.suite.baselines[0]
    losses = [
        f"SLOWER: {name} takes {_format_time(each[OURS])} for {primary}'s {_format_time(each[primary])}"
        for name, each in times.items()
        if allowance.is_exceeded(each[OURS], each[primary])
    ]
    limit = f"{allowance.share:.0%} and {allowance.microseconds:g} microseconds"
    count = f"{len(losses)} of {len(times)} cases are slower than {primary} by more than both {limit}"
    table.caption, table.caption_justify = "\n".join([str(table.caption), count, *losses]), "left"


def json_of(all_series: Sequence[Series], device_name: str) -> str:
    """Everything measured, in the format that docs/commands.md describes."""
    report = {
        "version": _JSON_VERSION,
        "device": device_name,
        "trilith": trilith.__version__,
        "torch": torch.__version__,
        "series": [_record_of(series) for series in all_series],
    }
    return json.dumps(report, indent=2) + "\n"


def _record_of(series: Series) -> dict[str, Any]:
    primary = series.suite.baselines[0]
    return {
        "suite": series.suite.name,
        "dtype": series.type_name,
        "baseline": primary,
        "mean_speedup": series.mean_speedup(primary),
        "mean_speedup_over_fastest": series.mean_speedup(),
        "cases": [
            {
                "shape": dict(zip(series.suite.dimensions, row.shape, strict=True)),
                "in_graph": row.in_graph,
                "microseconds": row.microseconds,
                "errors": _finite_or_none(row.errors),
                "other_errors": {part: _finite_or_none(errors) for part, errors in row.other_errors.items()},
                "speedup": row.speedup(primary),
                "speedup_over_fastest": row.speedup(),
            }
            for row in series.measurements
        ],
    }


def _finite_or_none(errors: dict[str, float]) -> dict[str, float | None]:
    return {name: error if math.isfinite(error) else None for name, error in errors.items()}


def _format_time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{1 if microseconds < 100 else 0}f}"

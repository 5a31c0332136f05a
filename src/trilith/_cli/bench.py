"""`trilith bench`."""

import re
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from trilith._bench import SUITES
from trilith._bench.machine import device_name, free_bytes
from trilith._bench.report import json_of, table_of
from trilith._bench.suite import Series, Shape, Suite, label, measure
from trilith._cli.console import CommandError, check_writable, choose_device, remark, remark_if_no_gpu, require_extra
from trilith._runtime.files import replacing

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_STANDARD_OUTPUT = Path("-")


def bench(
    suite: Annotated[str | None, typer.Argument(metavar="[SUITE]", help=f"{', '.join(SUITES)}. [default: all]")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A shape such as 16x512; may be repeated.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="A type such as float32; may be repeated.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results to this file; - prints them instead.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the speed-ups to a .png, .svg or .pdf file.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")] = None,
) -> None:
    """Time Trilith beside its rivals, and check the results."""
    if suite is not None and suite not in SUITES:
        raise CommandError(f"there is no suite {suite!r}; choose among {', '.join(SUITES)}")
    _check_outputs(json, plot)
    target = choose_device(device)
    planned = [
        (Series(each, each_type, []), _shapes_for(each, shape, target))
        for each in (SUITES.values() if suite is None else [SUITES[suite]])
        for each_type in _types_for(each, dtype)
    ]
    remark_if_no_gpu(device)
    _measure_all(planned, target)
    results = [series for series, _ in planned if series.measurements]
    if not results:
        raise CommandError("no case fits in memory")
    _report(results, device_name(target), json, plot)


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    if json and json != _STANDARD_OUTPUT:
        check_writable(json)
    if plot:
        require_extra("matplotlib", "plot")
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise CommandError(f"{plot}: the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
        check_writable(plot)
        if json and json.resolve() == plot.resolve():
            raise CommandError(f"--json and --plot are both {plot}, but each needs a file of its own")


def _shapes_for(suite: Suite, requested: list[str] | None, device: torch.device) -> list[Shape]:
    if not requested:
        return list(suite.shapes if device.type == "cuda" else suite.cpu_shapes)
    for text in requested:
        if not re.fullmatch("x".join(["[1-9][0-9]{0,8}"] * len(suite.dimensions)), text):
            raise CommandError(
                f"--shape is {text!r}, but {suite.name} needs {' x '.join(suite.dimensions)}, "
                f"such as {label(suite.shapes[0])}"
            )
    return [tuple(map(int, text.split("x"))) for text in requested]


def _types_for(suite: Suite, requested: list[str] | None) -> list[torch.dtype]:
    known = {str(dtype).removeprefix("torch."): dtype for dtype in suite.dtypes}
    for name in requested or ():
        if name not in known:
            raise CommandError(f"--dtype is {name!r}, but {suite.name} has {', '.join(known)}")
    return [known[name] for name in requested or known]


def _measure_all(planned: list[tuple[Series, list[Shape]]], device: torch.device) -> None:
    cases = [(series, shape) for series, shapes in planned for shape in shapes]
    console = Console(stderr=True)
    # Drawn only between cases: a refreshing thread would take the interpreter from the calls being timed.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=len(cases))
        for done, (series, shape) in enumerate(cases):
            name = f"{series.suite.name} {label(shape)} {series.type_name}"
            progress.update(bar, description=name, completed=done, refresh=True)
            if series.suite.peak_bytes(shape, series.dtype) <= free_bytes(device):
                series.measurements.append(measure(series.suite, shape, series.dtype, device))
            else:
                remark(f"{name} does not fit in memory, and is left out")


def _report(results: list[Series], where: str, json: Path | None, plot: Path | None) -> None:
    if json == _STANDARD_OUTPUT:
        typer.echo(json_of(results, where), nl=False)
    else:
        for series in results:
            Console(markup=False).print(table_of(series, where))
        if json:
            with replacing(json) as staged:
                staged.write_text(json_of(results, where), encoding="utf-8")
    if plot:
        from trilith._bench.plot import save_plot

        with replacing(plot) as staged:
            save_plot(results, where, staged)

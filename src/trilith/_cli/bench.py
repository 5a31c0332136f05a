"""`trilith bench`."""

import re
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from trilith._bench.machine import device_name, free_bytes
from trilith._bench.report import json_of, table_of
from trilith._bench.suite import Series, Shape, Suite, label, measure, pooled
from trilith._cli.console import CommandError, DeviceOption, choose_device, remark, remark_if_no_gpu
from trilith._errors import require_extra
from trilith._files import check_writable, replacing

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_STANDARD_OUTPUT = Path("-")
_WIDER_THAN_ANY_TABLE = 1000  # to fit a narrow window, Rich would break numbers across lines


def bench(
    suites: Annotated[list[str] | None, typer.Argument(metavar="SUITE", help="One or more. [default: all]")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A shape such as 16x512; may be repeated.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="A type such as float32; may be repeated.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results to this file; - prints them instead.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the speed-ups to a .png, .svg or .pdf file.")] = None,
    device: DeviceOption = None,
) -> None:
    """Time Trilith beside its baselines, and check the results."""
    _check_outputs(json, plot)
    target = choose_device(device)
    planned = _planned(_suites_named(suites or []), shape or [], dtype or [], target)
    remark_if_no_gpu(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)  # CUDA graphs and cuBLAS use the current one
    _measure_all(planned, target)
    results = pooled([series for series, _ in planned if series.measurements])
    if not results:
        raise CommandError("nothing could be measured")
    _report(results, device_name(target), json, plot)


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    if json and json != _STANDARD_OUTPUT:
        check_writable(json)
    if plot:
        require_extra("plot", "matplotlib")
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise CommandError(f"{plot}: the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
        check_writable(plot)
        if json and json.resolve() == plot.resolve():
            raise CommandError(f"--json and --plot are both {plot}, but each needs a file of its own")


def _suites_named(names: list[str]) -> list[Suite]:
    """Each once, in the order of the names."""
    from trilith._bench.catalogue import SUITES

    chosen: dict[str, Suite] = {}
    for name in names:
        family = {suite.name: suite for suite in SUITES if suite.name.partition("-")[0] == name}
        found = {suite.name: suite for suite in SUITES if suite.name == name} or family
        if not found:
            raise CommandError(f"there is no suite {name!r}; choose among {', '.join(suite.name for suite in SUITES)}")
        chosen |= found
    return list(chosen.values() or SUITES)


def _planned(
    suites: list[Suite], shapes: list[str], dtypes: list[str], device: torch.device
) -> list[tuple[Series, list[Shape]]]:
    """Each shape and type that is asked for goes to those suites that take it."""
    for text in shapes:
        if not any(_shape_for(suite, text) for suite in suites):
            forms = {" x ".join(suite.dimensions): label(suite.shapes[0]) for suite in suites}
            wanted = " or ".join(f"{form}, such as {example}" for form, example in forms.items())
            raise CommandError(f"--shape is {text!r}, but this needs {wanted}")
    all_series = [Series(suite, dtype, []) for suite in suites for dtype in suite.dtypes]
    known = dict.fromkeys(series.type_name for series in all_series)
    for name in dtypes:
        if name not in known:
            raise CommandError(f"--dtype is {name!r}, but this has {', '.join(known)}")

    def shapes_of(suite: Suite) -> list[Shape]:
        if shapes:
            return [shape for text in shapes if (shape := _shape_for(suite, text))]
        return list(suite.shapes if device.type == "cuda" else suite.cpu_shapes)

    planned = [(series, shapes_of(series.suite)) for series in all_series if not dtypes or series.type_name in dtypes]
    if not any(its_shapes for _, its_shapes in planned):
        raise CommandError("no part takes such a --shape in such a --dtype" if shapes else "this needs a GPU")
    return planned


def _shape_for(suite: Suite, text: str) -> Shape | None:
    fits = re.fullmatch("x".join(["[1-9][0-9]{0,8}"] * len(suite.dimensions)), text)
    return tuple(map(int, text.split("x"))) if fits else None


def _measure_all(planned: list[tuple[Series, list[Shape]]], device: torch.device) -> None:
    cases = [(series, shape) for series, shapes in planned for shape in shapes]
    console = Console(stderr=True)
    # Drawn only between cases: a refreshing thread would take the interpreter from the calls being timed.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=len(cases))
        for done, (series, shape) in enumerate(cases):
            name = f"{series.suite.name} {label(shape)} {series.type_name}"
            progress.update(bar, description=name, completed=done, refresh=True)
            if series.suite.peak_bytes(shape, series.dtype) > free_bytes(device):
                remark(f"{name} does not fit in memory, and is left out")
                continue
            try:
                series.measurements.append(measure(series.suite, shape, series.dtype, device))
            except (ImportError, RuntimeError) as error:  # a missing extra, or a type or shape that cannot run here
                remark(f"{name} is left out: {str(error).splitlines()[0]}")


def _report(results: list[Series], where: str, json: Path | None, plot: Path | None) -> None:
    if json == _STANDARD_OUTPUT:
        typer.echo(json_of(results, where), nl=False)
    else:
        for series in results:
            Console(markup=False, width=_WIDER_THAN_ANY_TABLE).print(table_of(series, where))
        if json:
            with replacing(json) as staged:
                staged.write_text(json_of(results, where), encoding="utf-8")
    if plot:
        from trilith._bench.plot import save_plot

        with replacing(plot) as staged:
            save_plot(results, where, staged)

"""`trilith verify`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trilith._cli.console import CommandError, choose_device
from trilith._cli.observations import read_observations
from trilith._cli.policy import CalibrationOption, Load, loads_a_policy

_REFERENCES = ("recorded", "lerobot", "plain")
_DISAGREEMENT = 3
"""The exit status. 1 and 2 say that nothing could be compared."""


@loads_a_policy
def verify(
    load: Load,
    observations: Annotated[
        Path | None, Argument(metavar="[OBSERVATIONS]", help="An .npz file, or a folder of them. [default: made up]")
    ] = None,
    reference: Annotated[str | None, Option(help="recorded, lerobot or plain. [default: the first that can]")] = None,
    reference_device: Annotated[str, Option(help="Where the reference runs, in FP32.")] = "cpu",
    tolerance: Annotated[float | None, Option(help="The largest error that passes. [default: by the type]")] = None,
    dtype: Annotated[str, Option(help="bf16, fp16 or fp8; on the CPU also fp32.")] = "bf16",
    calibration: CalibrationOption = None,
) -> None:
    """Compare pi0.5's actions with a reference's."""
    if reference not in (None, *_REFERENCES):
        raise CommandError(f"--reference is {reference!r}, but one of {', '.join(_REFERENCES)} is needed")
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise CommandError(f"--tolerance is {tolerance}, but a finite number above 0 is needed")
    if dtype == "fp8" and calibration is None:
        raise CommandError("--dtype fp8 needs --calibration, a file from trilith calibrate")
    place = choose_device(reference_device, "--reference-device")
    given = None if observations is None else read_observations(observations)
    from trilith._cli.verify import comparison, references, trials

    ours = trials.run(load, given, dtype, calibration)
    wider = trials.run(load, given, "bf16", None) if dtype == "fp8" else None  # FP8's limit would hide a wrong option
    if not comparison.report(ours, wider, references.choose(reference, load, ours, place), tolerance):
        raise typer.Exit(_DISAGREEMENT)

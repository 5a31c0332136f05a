"""How far two sets of actions are apart, and the verdict."""

import itertools

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from trilith._cli.console import CommandError, progress
from trilith._cli.verify.references import Answer, Reference
from trilith._cli.verify.trials import Trial, Trials, naming
from trilith.pi05 import _aloha
from trilith.pi05._robots import as_array
from trilith.pi05._statistics import Floats
from trilith.pi05._translator import Translator

_LIMITS = {"fp32": 1e-3, "fp16": 0.005, "bf16": 0.02, "fp8": 0.25}
_LEAST_UNIT = 1e-3
"""Of a column's own size. For a joint that rested in training, float32's rounding would else count as an error."""


def report(trials: Trials, wider: Trials | None, reference: Reference, tolerance: float | None) -> bool:
    """Print the errors and the verdict, and return whether they agree. `wider`, the same in BF16, must agree too."""
    answers = _answers_of(reference, trials)
    differences, errors = _measured(trials, answers)
    limit = tolerance or _limit_for(trials.dtype, reference)

    typer.echo(f"Trilith: {trials.dtype} on {trials.device}")
    typer.echo(f"reference: {reference.name}")
    typer.echo(f"observations: {len(answers)}{', made up' if trials.are_made_up else ''}")
    _print_columns(errors.max(axis=0), differences.max(axis=(0, 1)))
    if reference.untested:
        typer.echo(f"not compared: {reference.untested}")
    if trials.max_delay and not any(trial.delay for trial in trials.each):
        typer.echo("not compared: real-time chunking, which needs recorded actions that begin with a prefix")
    problems = [_first_other_token(trials, answers), _excess(errors, limit)]
    if wider and (excess := _excess(_measured(wider, answers)[1], tolerance or _limit_for(wider.dtype, reference))):
        problems.append(f"in BF16, {excess}")
    if any(problems):
        typer.echo(f"FAILED: {'; '.join(filter(None, problems))}. Do not drive a robot until you know why.")
    else:
        typer.echo(f"Passed: the largest error is {errors.max():.2g}, and the limit is {limit:g}.")
    return not any(problems)


def _limit_for(dtype: str, reference: Reference) -> float:
    """A reference of unknown type is taken to run in BF16, as both runtimes usually do."""
    return _LIMITS[dtype] if reference.is_exact else max(_LIMITS[dtype], _LIMITS["bf16"])


def _measured(trials: Trials, answers: list[Answer]) -> tuple[Floats, Floats]:
    """Every difference, and each observation's error by column. Held actions are copies, so they do not lower it."""
    ours, theirs = np.stack([trial.actions for trial in trials.each]), np.stack([each.actions for each in answers])
    differences = np.abs(ours - theirs)
    computed = np.array([[len(trial.actions) - trial.delay] for trial in trials.each])
    return differences, np.sqrt(np.sum((differences / _units(trials.translator, theirs)) ** 2, axis=1) / computed)


def _answers_of(reference: Reference, trials: Trials) -> list[Answer]:
    answers = []
    with progress("the reference") as advance:
        for number, trial in enumerate(trials.each):
            with naming(number):
                answers.append(_checked(reference.answer(trial), trial))
            advance("the reference", len(trials.each))
    return answers


def _checked(answer: Answer, trial: Trial) -> Answer:
    actions, shape = as_array("actions", answer.actions), trial.actions.shape
    if actions.shape not in (shape, (1, *shape)):
        raise CommandError(f"the reference's actions have shape {actions.shape}, but Trilith's have {shape}")
    if not np.isfinite(actions).all():
        raise CommandError("the reference's actions hold Inf or NaN")
    return answer._replace(actions=actions.reshape(shape).astype(np.float64))


def _units(translator: Translator, actions: Floats) -> Floats:
    """How far each column moves the robot, when the network's output moves by 1."""
    factors = translator.action_scaling.factor[: actions.shape[-1]]
    ends: Floats = np.stack([np.zeros_like(factors), factors])
    start, end = _aloha.actions_for_robot(ends) if translator.converts_aloha else ends
    units: Floats = np.maximum(np.abs(end - start), _LEAST_UNIT * np.abs(actions).max(axis=(0, 1)))
    return units.clip(min=np.finfo(np.float32).tiny)


def _print_columns(errors: Floats, differences: Floats) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("column", "error", "largest difference, in the robot's units"):
        table.add_column(heading, justify="right")
    for column, (error, difference) in enumerate(zip(errors, differences, strict=True)):
        table.add_row(str(column), f"{error:.1e}", f"{difference:.1e}")
    Console(markup=False).print(table)


def _first_other_token(trials: Trials, answers: list[Answer]) -> str:
    """One wrong token may move the actions less than rounding does."""
    for number, (trial, answer) in enumerate(zip(trials.each, answers, strict=True)):
        pairs = () if answer.tokens is None else itertools.zip_longest(trial.request.tokens.tolist(), answer.tokens)
        for place, (ours, theirs) in enumerate(pairs):
            if ours != theirs:
                return f"token {place} of observation {number} is {ours}, but the reference's is {theirs}"
    return ""


def _excess(errors: Floats, limit: float) -> str:
    if not (count := (~(errors <= limit)).any(axis=1).sum()):
        return ""
    number, column = np.unravel_index(errors.argmax(), errors.shape)
    worst = f"the worst is {errors.max():.2g}, in column {column} of observation {number}"
    return f"{count} of {len(errors)} observations have an error above {limit:g}, and {worst}"

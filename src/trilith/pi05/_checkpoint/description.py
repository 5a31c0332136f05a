"""What either format says about a policy, and the caller's choices that apply to both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trilith._errors import ArgumentError
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError
from trilith.pi05._layout import ACTION_WIDTH
from trilith.pi05._options import Options, PathName, chosen
from trilith.pi05._robots import ROBOTS, Robot
from trilith.pi05._statistics import Scaling, Statistics
from trilith.pi05._training_range import TrainingRange
from trilith.pi05._translator import Translator

NORM_STATS = "norm_stats.json"

StoredType = Callable[[str], torch.dtype | None]
"""A weight's type as training left it, if that is known."""


class Description(NamedTuple):
    """All but the weights."""

    chunk: int
    steps: int
    round_frequencies: bool
    translator: Translator | None
    """A bare state dict has none."""
    reset_pose: Sequence[float] | None = None
    max_delay: int = 0
    """The longest prefix of actions that training held fixed."""


def read_statistics(source: PathName | Mapping[str, Any]) -> tuple[Statistics, Statistics]:
    """Of the state and the actions, from openpi's norm_stats.json or a lerobot data set's meta/stats.json."""
    if isinstance(source, Mapping):
        found = Settings("norm_stats", source)
    else:
        path = Path(source).expanduser()
        found = Settings.read(path / NORM_STATS if path.is_dir() else path)
    if "norm_stats" in found:
        found = found.section("norm_stats")
    state = found.section("observation.state" if "observation.state" in found else "state")
    actions = found.section("action" if "action" in found else "actions")
    return Statistics(state.where, state.left), Statistics(actions.where, actions.left)


def training_range(statistics: Statistics) -> TrainingRange | None:
    """None if they give none, or if no column ever moved."""
    bounds = statistics.bounds()
    return TrainingRange(*bounds) if bounds and (bounds[1] > bounds[0]).any() else None


def fitting_robots(named: str | None, state: Scaling, actions: Scaling) -> list[Robot]:
    """The one that was named, or else the simulator if its sizes fit. A real arm's client is never guessed."""
    if named is None:
        libero = ROBOTS["libero"]
        return (
            [libero] if (libero.state_size, libero.action_size) == (state.unpadded_size, actions.unpadded_size) else []
        )
    robot = ROBOTS[named]
    if not state.fits(robot.state_size) or not actions.fits(robot.action_size):
        raise CheckpointError(
            f"robot {named!r} has a state of {robot.state_size} and actions of {robot.action_size}, "
            f"but the checkpoint's statistics have {state.unpadded_size} and {actions.unpadded_size} columns"
        )
    return [robot]


def check_order(cameras: Sequence[str], orders: list[tuple[str, ...]]) -> None:
    """Of the checkpoint's orders that know the most of the caller's keys, one must agree with the caller's."""
    known = max(len(set(order) & set(cameras)) for order in orders)
    orders = [order for order in orders if len(set(order) & set(cameras)) == known]

    def agrees(order: tuple[str, ...]) -> bool:
        if len(order) == len(cameras):
            return all(key == name or key not in order for key, name in zip(cameras, order, strict=True))
        return [key for key in cameras if key in order] == [name for name in order if name in cameras]

    if not any(map(agrees, orders)):
        raise ArgumentError(f"cameras is {list(cameras)}, but the checkpoint was trained with the order {orders[0]}")


def customised(robots: Iterable[Robot], options: Options, actions: Scaling) -> tuple[Robot, ...]:
    """With the caller's own keys and size."""
    changes: dict[str, Any] = {}
    if options.cameras:
        changes |= {"cameras": tuple(options.cameras), "optional_cameras": (), "camera_names": ()}
        changes["untrained_cameras"] = ()
    if options.state_keys:
        changes["state_keys"] = tuple(options.state_keys)
    if options.action_size:
        changes["action_size"] = options.action_size
    changed = tuple(robot._replace(**changes) for robot in robots)
    for robot in changed:
        if robot.action_size > (most := min(actions.size, ACTION_WIDTH)):
            raise CheckpointError(f"action_size is {robot.action_size}, but the checkpoint gives {most} columns")
    return changed


def relative_columns(default: Iterable[int], options: Options, robots: tuple[Robot, ...]) -> tuple[int, ...]:
    """Each must be a column of the actions and of the state."""
    columns = tuple(chosen(options.relative_actions, default))
    shared = min(min(robot.action_size, robot.state_size) for robot in robots)
    if columns and max(columns) >= shared:
        raise ArgumentError(
            f"relative_actions has column {max(columns)}, but the state and actions share only {shared}"
        )
    return columns

"""Real-time chunking: the actions that a robot carries out while it waits, with which the next chunk must begin."""

import reprlib

import numpy as np
from torch import Tensor

from trilith._errors import ArgumentError
from trilith.pi05._faults import Faults
from trilith.pi05._options import is_whole
from trilith.pi05._robots import Observation, as_array
from trilith.pi05._statistics import Floats, Scaling

LEFT_OVER, DELAY = "prev_chunk_left_over", "inference_delay"
NO_GUIDANCE = "guided real-time chunking is not supported"

_GUIDED_KEYS = ("prev_action_chunk", "execution_horizon", "max_guidance_weight", "prefix_attention_schedule")
_NEAR, _APART = 0.1, 0.25
"""From a joint to its next target, in the network's units."""
_LEAST_JOINTS = 4
"""Fewer may be near by chance."""


def held_in(observation: Observation, action_size: int, max_delay: int) -> Floats | None:
    """The first `inference_delay` of the actions that are left over, or None if there are none to hold."""
    if guided := [key for key in _GUIDED_KEYS if observation.get(key) is not None]:
        raise ArgumentError(
            f"the observation has {', '.join(guided)}, but {NO_GUIDANCE}. "
            f"The trained form takes only {LEFT_OVER} and {DELAY}"
        )
    if observation.get("action_prefix") is not None:
        raise ArgumentError(f"the observation has action_prefix, which only sample takes: give {LEFT_OVER} and {DELAY}")
    left_over, delay = observation.get(LEFT_OVER), delay_in(observation)
    if left_over is None and not delay:
        return None
    check_trained(f"the observation has {DELAY if left_over is None else LEFT_OVER}", max_delay)
    if left_over is None or delay is None:
        raise ArgumentError(f"the observation has only one of {LEFT_OVER} and {DELAY}, but both are needed")
    if delay > max_delay:
        raise ArgumentError(f"{DELAY} is {delay}, but max_delay, the longest in training, is {max_delay}")
    actions = as_array(LEFT_OVER, left_over)
    if not delay and not actions.size:
        return None
    rows = actions[0] if actions.ndim == 3 and len(actions) == 1 else actions
    if rows.ndim != 2 or len(rows) < delay or rows.shape[1] != action_size:
        needed = f"({delay} or more, {action_size})"
        raise ArgumentError(f"{LEFT_OVER} has shape {actions.shape}, but with that {DELAY} {needed} is needed")
    if not np.isfinite(rows[:delay]).all():
        raise ArgumentError(f"{LEFT_OVER} holds Inf or NaN, but finite numbers are needed")
    return rows[:delay].astype(np.float64) if delay else None


def check_trained(request: str, max_delay: int) -> None:
    """Other weights would take a prefix too, and answer wrongly."""
    if not max_delay:
        raise ArgumentError(
            f"{request}, but max_delay is 0: the weights were not trained with a prefix of actions, "
            f"and {NO_GUIDANCE}. If they were, give max_delay"
        )


def check_not_normalised(first: Floats, state: Floats, scaling: Scaling, faults: Faults) -> None:
    """In lerobot the prefix is normalised, and as degrees that lies well inside the training range.

    It shows if the first action is where the arm is only once it is restored. A gripper may be off its target.
    """
    if len(state) < len(first):
        return
    joints, units = state[: len(first)], scaling.factor[: len(first)]
    is_near = np.abs(scaling.restored(first) - joints) <= _NEAR * units
    is_apart = np.abs(first - joints) > _APART * units
    if is_near.sum() >= max(len(first) - 1, _LEAST_JOINTS) and (is_near & is_apart).sum() > 1:
        faults.report(
            "far_prefix",
            f"{LEFT_OVER} starts far from the state, but at the state if it is taken as normalised. "
            "It must be in the robot's units, as infer returns it",
        )


def delay_in(observation: Observation) -> int | None:
    """How many actions it asks to hold, if it says."""
    if (value := observation.get(DELAY)) is None:
        return None
    number = value.item() if isinstance(value, np.ndarray | Tensor) and value.shape in ((), (1,)) else value
    if not is_whole(number, 0):
        raise ArgumentError(f"{DELAY} is {reprlib.repr(value)}, but a whole number of actions, 0 or more, is needed")
    return int(number)

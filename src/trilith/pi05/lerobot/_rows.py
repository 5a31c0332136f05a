"""Trilith's policy between lerobot's steps, which rename, normalise, and make actions relative or absolute."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith.pi05._checkpoint.processors import STATE
from trilith.pi05._chunking import DELAY, LEFT_OVER, held_in
from trilith.pi05._faults import FAULTS, Faults
from trilith.pi05._layout import ACTION_WIDTH
from trilith.pi05._policy import Policy
from trilith.pi05._robots import Robot, as_array
from trilith.pi05._statistics import Scaling
from trilith.pi05.lerobot.configuration_trilith import TrilithOptions

_log = logging.getLogger("trilith.pi05")
_PROMPT = re.compile(r"Task: (.*), State: [-\d ]*;\nAction: ")


class Rows:
    """A batch's rows take turns.

    Images and tokens are made by Trilith, which knows how the checkpoint was trained; lerobot's version may not.
    """

    def __init__(self, policy: Policy, image_features: Sequence[str], options: TrilithOptions) -> None:
        self._loaded = loaded = policy._needed_translator()
        robot = _after_renaming(loaded.robots, image_features)
        others = () if options.cameras else tuple(key for key in image_features if key not in robot.cameras)
        self._robot = robot = robot._replace(state_keys=(STATE,), untrained_cameras=others)
        self._allowed, self._reported = options.allow, set[str]()
        self.policy = policy.fork()
        self.policy._translator = loaded._replace(
            robots=(robot,),
            state_scaling=Scaling.identity(robot.state_size),
            state_range=None,
            action_scaling=Scaling.identity(robot.action_size),
            action_range=None,
            relative_actions=(),
        )

    def __deepcopy__(self, _: Any) -> Self:
        """The network is shared. lerobot's real-time loop copies its preprocessor, which refers to the policy."""
        return self

    def actions_for(self, batch: Mapping[str, Any], noise: Any, left_over: Any, delay: Any) -> Tensor:
        """Normalised, as (batch, chunk, action size) on the policy's device."""
        if not isinstance(batch, Mapping):
            raise ArgumentTypeError(f"batch is a {type(batch).__name__}, but a mapping is needed")
        tasks, policy = _tasks_in(batch), self.policy
        keys = (*self._robot.cameras, *self._robot.untrained_cameras, STATE)
        entries = {key: _with_rows(key, batch[key], len(tasks)) for key in keys if batch.get(key) is not None}
        if noise is None:  # as lerobot draws it, so that a seed gives the same actions
            noise = torch.randn(len(tasks), policy.chunk, ACTION_WIDTH, dtype=torch.float32, device=policy.device)
        entries["noise"] = _with_rows("noise", noise, len(tasks))
        if left_over is not None:
            shared = as_array(LEFT_OVER, left_over)
            if shared.ndim == 2 or shared.shape[:-2] == (1,):
                shared = np.broadcast_to(shared, (len(tasks), *shared.shape[-2:]))
            entries[LEFT_OVER] = _with_rows(LEFT_OVER, shared, len(tasks))
            entries[DELAY] = [0 if delay is None else delay] * len(tasks)
        entries["task"] = tasks
        rows = [self._answer({key: each[row] for key, each in entries.items()}) for row in range(len(tasks))]
        return torch.from_numpy(np.stack(rows)).to(policy.device)

    def _answer(self, observation: dict[str, Any]) -> Any:
        """What lerobot has normalised is judged in the robot's units, as `Policy.infer` would judge it."""
        loaded, is_warm_up = self._loaded, self._is_warm_up(observation)
        faults = Faults(FAULTS if is_warm_up else self._allowed)
        held = held_in(observation, self._robot.action_size, self.policy.max_delay)
        if held is not None:
            steady = loaded.normalised(loaded.action_scaling.before_normalising(held), None, faults)
            observation = observation | {LEFT_OVER: steady}
        reply = self.policy.infer(observation)
        if loaded.state_range:
            loaded.state_range.check(loaded.state_scaling.before_normalising(self._robot.state_in(observation)), faults)
        if not is_warm_up:
            self._report({*reply["faults"], *faults.found})
        if held is not None:
            reply["actions"][: len(held)] = held
        return reply["actions"]

    def _report(self, faults: set[str]) -> None:
        for fault in sorted(faults - self._reported):
            _log.warning("an observation has the fault %r, which is allowed and is not reported again", fault)
        self._reported |= faults

    def _is_warm_up(self, observation: Mapping[str, Any]) -> bool:
        """Lerobot's server starts with an observation of zeros, and throws the answer away."""
        frames = (observation.get(key, 0) for key in self._robot.cameras)
        return observation["task"] == "warmup" and not any(map(np.any, frames))


def _after_renaming(robots: Sequence[Robot], image_features: Sequence[str]) -> Robot:
    """The keys from before the renaming come first among a checkpoint's, and may be the same ones in another order."""
    for robot in reversed(robots):
        if tuple(key for key in image_features if key in robot.cameras) == robot.cameras:
            return robot
    raise ArgumentError(
        f"input_features has the cameras {tuple(image_features)}, but the checkpoint needs {robots[1].cameras}"
    )


def _tasks_in(batch: Mapping[str, Any]) -> list[str]:
    """The preprocessor has put each into a prompt. Without that, the state would not be normalised either."""
    prompts = batch.get("task")
    found = [_PROMPT.fullmatch(str(each)) for each in prompts] if isinstance(prompts, list | tuple) else []
    if not found or not all(found):
        raise ArgumentError(
            "the batch's task is not a list of pi0.5's prompts: run the checkpoint's preprocessor first"
        )
    return [each[1].replace(" ", "_") for each in found if each]  # or spaces that were underscores would be stripped


def _with_rows(name: str, value: Any, count: int) -> Any:
    array = as_array(name, value)
    if array.ndim < 2 or len(array) != count:
        raise ArgumentError(f"{name} has shape {array.shape}, but a batch of {count}, one for each task, is needed")
    return array

"""From a robot's observation to the network's inputs, and from its output to the robot's actions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith.pi05 import _aloha
from trilith.pi05._calibration import short_digest
from trilith.pi05._chunking import LEFT_OVER, check_not_normalised
from trilith.pi05._faults import Faults
from trilith.pi05._images import Framing
from trilith.pi05._prompt import Wording
from trilith.pi05._robots import Observation, Robot, prompt_in, sender_of
from trilith.pi05._statistics import Floats, Scaling
from trilith.pi05._tokenizer import Tokenizer
from trilith.pi05._training_range import TrainingRange


class Request(NamedTuple):
    """The network's inputs, and what is needed to answer afterwards."""

    images: Tensor
    tokens: Tensor
    state: Floats | None
    action_size: int
    optional_cameras: frozenset[str]
    """Those that the observation has."""


class Translator(NamedTuple):
    """All that a checkpoint does around its network."""

    robots: tuple[Robot, ...]
    framing: Framing
    wording: Wording
    default_prompt: str | None
    tokenizer: Tokenizer
    state_scaling: Scaling
    state_range: TrainingRange | None
    action_scaling: Scaling
    action_range: TrainingRange | None
    relative_actions: tuple[int, ...]
    """The columns to which the state is added."""
    converts_aloha: bool

    def request_for(self, observation: Observation, device: torch.device, faults: Faults) -> Request:
        """A state that the checkpoint does not use may be missing."""
        needs_state = self.wording.has_state or bool(self.relative_actions)
        robot = sender_of(observation, self.robots, needs_state)
        state = self._state_of(robot, observation) if needs_state else None
        if state is not None and self.state_range:
            self.state_range.check(state, faults)
        in_prompt = self.state_scaling.normalised(state) if state is not None and self.wording.has_state else None
        tokens = self.wording.tokens_of(prompt_in(observation, self.default_prompt), in_prompt, self.tokenizer, faults)
        frames = robot.images_in(observation)
        images = self.framing.images_of(frames, device, faults)
        return Request(images, tokens, state, robot.action_size, frozenset(frames).intersection(robot.optional_cameras))

    def actions_for(self, request: Request, normalised: Floats) -> Floats:
        """Nothing is clipped, as in both references."""
        actions = self.action_scaling.restored(normalised[:, : request.action_size])
        if request.state is not None and self.relative_actions:
            columns = list(self.relative_actions)
            actions[:, columns] += request.state[columns]
        return (_aloha.actions_for_robot(actions) if self.converts_aloha else actions).astype(np.float32)

    def normalised(self, actions: Floats, state: Floats | None, faults: Faults) -> Floats:
        """The inverse of `actions_for`. An earlier chunk's actions become relative to the state, if that is given."""
        if (columns_given := actions.shape[1]) < (size := self.action_scaling.unpadded_size):
            raise ArgumentError(f"{LEFT_OVER} needs all {size} columns of training, but action_size is {columns_given}")
        actions = _aloha.actions_for_network(actions) if self.converts_aloha else actions.copy()
        if state is not None and self.relative_actions:
            columns = list(self.relative_actions)
            actions[:, columns] -= state[columns]
        elif state is not None:
            check_not_normalised(actions[0], state, self.action_scaling, faults)
        if self.action_range:
            for row, action in enumerate(actions):
                name = f"row {row} of {LEFT_OVER}{', less the state,' if self.relative_actions else ''}"
                self.action_range.check(action, faults, "far_prefix", name)
        return self.action_scaling.normalised(self.action_scaling.steadied(actions))

    def view_counts(self) -> set[int]:
        """How many images an observation may give."""
        return {views for robot in self.robots for views in range(len(robot.needed_cameras), len(robot.cameras) + 1)}

    def conditions(self) -> dict[str, str]:
        """What decides the network's inputs for a given observation, under the names of `load`'s options."""
        return {
            "tokenizer": self.tokenizer.digest,
            "norm_stats": short_digest(self.state_scaling.origin.tobytes() + self.state_scaling.divisor.tobytes()),
            "state_in_prompt": str(self.wording.has_state),
            "pad_state": str(bool(self.wording.padded_state_size)),
            "image_padding": str(self.framing.padding),
            "convert_aloha": str(self.converts_aloha),
            "max_tokens": str(self.wording.max_tokens),
        }

    def _state_of(self, robot: Robot, observation: Observation) -> Floats:
        state = robot.state_in(observation)
        if len(state) != robot.state_size:
            keys, needed = " and ".join(robot.state_keys), robot.state_size
            raise ArgumentError(f"the state, from {keys}, has {len(state)} numbers, but the checkpoint's has {needed}")
        return _aloha.state_for_network(state) if self.converts_aloha else state

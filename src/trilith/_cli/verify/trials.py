"""Trilith's own answers, to the user's observations or to made-up ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trilith._cli.console import CommandError
from trilith._cli.observations import Arrays
from trilith._cli.policy import Load
from trilith._errors import TrilithError
from trilith.pi05._chunking import delay_in
from trilith.pi05._faults import FAULTS, Faults
from trilith.pi05._statistics import Floats
from trilith.pi05._translator import Request, Translator

_PROMPTS = ("put the bowl on the plate", "open the top drawer", "Pick up 2 red_cubes.", "fold the towel")
_UNKNOWN_SHAPE = (240, 320)
"""Not a square, so that the frame is scaled and padded."""
_BLOCK = 32


class Trial(NamedTuple):
    """One observation, and what Trilith made of it."""

    observation: Arrays
    noise: Tensor
    request: Request
    """On the host."""
    actions: Floats

    @property
    def delay(self) -> int:
        """How many of the actions were given."""
        return delay_in(self.observation) or 0


class Trials(NamedTuple):
    """They outlive the policy, whose memory the reference may need."""

    each: list[Trial]
    translator: Translator
    are_made_up: bool
    dtype: str
    device: torch.device
    max_delay: int


def run(load: Load, given: list[Arrays] | None, dtype: str, calibration: str | None) -> Trials:
    """A call that saturates FP8 is an error, since an answer in BF16 would pass for FP8's."""
    if given is None:  # with ALOHA's conversions, the training range is not in the robot's units
        load = load._replace(options=load.options | {"allow": sorted({"far_state", *(load.options["allow"] or ())})})
    policy = load(dtype=dtype, calibration=calibration, on_saturation="raise")
    translator, generator, trials = policy._needed_translator(), torch.Generator().manual_seed(0), []
    for number, observation in enumerate(given or _made_up(translator)):
        with naming(number):
            seen = {key: array for key, array in observation.items() if key != "noise"}
            noise = policy._limits.noise_from(observation.get("noise", policy._limits.drawn_noise(generator)), None)
            actions = policy.fork().infer(seen, noise=noise)["actions"]
            request = translator.request_for(seen, torch.device("cpu"), Faults(FAULTS))
        trials.append(Trial(observation, noise, request, actions))
    return Trials(trials, translator, given is None, dtype, policy.device, policy.max_delay)


@contextmanager
def naming(number: int) -> Iterator[None]:
    """Say which observation an error is about."""
    try:
        yield
    except (TrilithError, CommandError) as error:
        raise CommandError(f"observation {number}: {error}") from error


def _made_up(translator: Translator) -> Iterator[Arrays]:
    """The same in every run. Only the state's whole length matters, so later keys get one number each."""
    robot, generator = translator.robots[0], np.random.default_rng(0)
    size, shapes = robot.state_size, translator.framing.trained_shapes
    low, high = translator.state_range or (-np.ones(size), np.ones(size))
    for prompt in _PROMPTS:
        state = generator.uniform(low[:size], high[:size]).astype(np.float32)
        parts = np.split(state, range(size + 1 - len(robot.state_keys), size))
        frames = {key: _frame(generator, *shapes.get(key, _UNKNOWN_SHAPE)) for key in robot.cameras}
        yield frames | dict(zip(robot.state_keys, parts, strict=True)) | {"prompt": np.array(prompt)}


def _frame(generator: np.random.Generator, height: int, width: int) -> NDArray[np.uint8]:
    """Blocks of colour with some grain, and nowhere black."""
    colours = generator.integers(16, 224, (height // _BLOCK + 1, width // _BLOCK + 1, 3))
    blocks = colours.repeat(_BLOCK, 0).repeat(_BLOCK, 1)[:height, :width]
    return (blocks + generator.integers(32, size=blocks.shape)).astype(np.uint8)

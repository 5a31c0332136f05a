"""Where a robot's observation keeps its images, its state and its prompt."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith.pi05._statistics import Floats

Observation = Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "task")
"""openpi's and lerobot's."""
_ABSENT = object()


class Robot(NamedTuple):
    """A key with a slash may also be a path through nested mappings."""

    cameras: tuple[str, ...]
    """In the order in which the network sees them."""
    state_keys: tuple[str, ...]
    state_size: int
    action_size: int
    optional_cameras: tuple[str, ...] = ()
    camera_names: tuple[str, ...] = ()
    """If any, all that may be under `images`, where a misspelt optional camera would else go unnoticed."""
    untrained_cameras: tuple[str, ...] = ()
    """The checkpoint lists them, but training did not have them."""

    @property
    def needed_cameras(self) -> tuple[str, ...]:
        """Those without which an observation is refused."""
        return tuple(key for key in self.cameras if key not in self.optional_cameras)

    def images_in(self, observation: Observation) -> dict[str, NDArray[Any]]:
        """By key, in order."""
        if self.camera_names:
            names = {str(key).removeprefix("images/") for key in observation if str(key).startswith("images/")}
            names.update(group if isinstance(group := observation.get("images"), Mapping) else ())
            for name in names.difference(self.camera_names):
                raise ArgumentError(f"images has {reprlib.repr(name)}, but only {self.camera_names} are known")
        for key in self.untrained_cameras:
            if _look_up(observation, key) is not None:
                raise ArgumentError(
                    f"the observation has {key}, but the checkpoint's files show training with only {self.cameras}. "
                    "Leave it out, or give cameras"
                )
        found = {key: _look_up(observation, key, _ABSENT) for key in self.cameras}
        if failed := [key for key, image in found.items() if image is None]:
            raise ArgumentError(f"{failed[0]} is None, but an image is needed: has that camera failed?")
        return {key: as_array(key, image) for key, image in found.items() if image is not _ABSENT}

    def state_in(self, observation: Observation) -> Floats:
        """Its parts, joined."""
        parts = [_state_part(key, _look_up(observation, key)) for key in self.state_keys]
        return np.concatenate(parts, dtype=np.float64)


ROBOTS = {
    "libero": Robot(("observation/image", "observation/wrist_image"), ("observation/state",), 8, 7),
    "droid": Robot(
        cameras=("observation/exterior_image_1_left", "observation/wrist_image_left"),
        state_keys=("observation/joint_position", "observation/gripper_position"),
        state_size=8,
        action_size=8,
    ),
    "aloha": Robot(
        cameras=("images/cam_high", "images/cam_left_wrist", "images/cam_right_wrist"),
        state_keys=("state",),
        state_size=14,
        action_size=14,
        optional_cameras=("images/cam_left_wrist", "images/cam_right_wrist"),
        camera_names=("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist"),
    ),
}


class Rig:
    """The optional cameras of one robot: those of its first observation, which every later one must have too."""

    def __init__(self) -> None:
        self._cameras: frozenset[str] | None = None

    def check(self, cameras: frozenset[str]) -> None:
        """The first call only notes them."""
        if self._cameras is None:
            self._cameras = cameras
        elif changed := ", ".join(sorted(self._cameras ^ cameras)):
            change = "has vanished" if self._cameras > cameras else "has appeared or vanished"
            raise ArgumentError(
                f"{changed} {change} since the first observation. For another robot, connect again or call fork"
            )


def sender_of(observation: Observation, robots: Sequence[Robot], needs_state: bool) -> Robot:
    """The first robot whose keys are all there."""
    if not isinstance(observation, Mapping):
        raise ArgumentTypeError(f"the observation is a {type(observation).__name__}, but a mapping is needed")
    shortfalls = []
    for robot in robots:
        keys = robot.needed_cameras + (robot.state_keys if needs_state else ())
        missing = [key for key in keys if _look_up(observation, key) is None]
        if not missing:
            return robot
        shortfalls.append((len(missing) / len(keys), missing))
    _, missing = min(shortfalls, key=lambda shortfall: shortfall[0])
    present = ", ".join(str(key)[:60] for key in list(observation)[:12]) or "nothing"
    raise ArgumentError(f"the observation lacks {', '.join(missing)}; it has {present}")


def prompt_in(observation: Observation, default: str | None) -> str:
    """Clients also send it as UTF-8 bytes, or as an array or batch of one."""
    prompt = next((observation[key] for key in _PROMPT_KEYS if observation.get(key) is not None), default)
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    elif isinstance(prompt, list | tuple) and len(prompt) == 1:
        (prompt,) = prompt
    if prompt is None:
        raise ArgumentError("the observation lacks prompt")
    if not isinstance(prompt, str | bytes):
        raise ArgumentTypeError(f"prompt is a {type(prompt).__name__}, but text is needed")
    try:
        return (prompt if isinstance(prompt, bytes) else prompt.encode()).decode()
    except UnicodeError as error:
        raise ArgumentError(f"prompt is not valid UTF-8: {error}") from error


def as_array(name: str, value: Any) -> NDArray[Any]:
    """Real numbers on the host, without a copy if they are there already."""
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy(force=True)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not an array: {error}") from error
    if array.dtype.kind not in "buif":
        raise ArgumentTypeError(f"{name} is a {type(value).__name__} of {array.dtype}, but real numbers are needed")
    return array


def _look_up(observation: Observation, key: str, default: Any = None) -> Any:
    if key in observation:
        return observation[key]
    group, _, rest = key.partition("/")
    inner = observation.get(group)
    return _look_up(inner, rest, default) if isinstance(inner, Mapping) else default


def _state_part(key: str, value: Any) -> NDArray[Any]:
    part = np.atleast_1d(as_array(key, value))
    if part.size != part.shape[-1]:
        raise ArgumentError(f"{key} has shape {part.shape}, but a number or one vector is needed")
    if not np.isfinite(part).all():
        raise ArgumentError(f"{key} holds Inf or NaN, but finite numbers are needed")
    return part.reshape(-1)

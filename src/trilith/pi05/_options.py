"""The caller's choices in `Policy.load`, checked before any file is read. None leaves a choice to the checkpoint."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self, TypeVar

import torch

from trilith._errors import ArgumentError
from trilith._jit.device import Device, gpu_index
from trilith._tensor.checks import is_integer
from trilith.pi05._faults import FAULTS
from trilith.pi05._layout import MAX_CHUNK, MAX_STEPS, MAX_VIEWS
from trilith.pi05._robots import ROBOTS

PathName = str | os.PathLike[str]
Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Options:
    """`Policy.load` describes them."""

    openpi_config: str | None = None
    base_model: PathName | None = None
    lora_merged: bool | None = None
    lora_scales: Sequence[float] | None = None
    tokenizer: PathName | None = None
    norm_stats: PathName | Mapping[str, Any] | None = None
    calibration: PathName | None = None
    on_saturation: str | None = None
    state_in_prompt: bool | None = None
    pad_state: bool | None = None
    round_frequencies: bool | None = None
    convert_aloha: bool | None = None
    robot: str | None = None
    cameras: Sequence[str] | None = None
    state_keys: Sequence[str] | None = None
    relative_actions: Sequence[int] | None = None
    action_size: int | None = None
    chunk: int | None = None
    steps: int | None = None
    max_delay: int | None = None
    image_padding: float | None = None
    default_prompt: str | None = None
    reset_pose: Sequence[float] | None = None
    allow: Sequence[str] | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Those of a call's arguments that are options."""
        return cls(**{name: value for name, value in arguments.items() if name in _RULES})

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (is_valid, needed) = getattr(self, field.name), _RULES[field.name]
            if value is not None and not is_valid(value):
                raise ArgumentError(f"{field.name} is {value!r}, but {needed} is needed")


def chosen(choice: Value | None, default: Value) -> Value:
    """The caller's choice, if there is one."""
    return default if choice is None else choice


def device_for(dtype: str, device: Device, calibration: PathName | None) -> torch.device:
    """Also checks that the type suits the device and the calibration."""
    on_cpu = not torch.cuda.is_available() if device is None else str(device).partition(":")[0] == "cpu"
    dtypes = ("bf16", "fp16", "fp8", "fp32") if on_cpu else ("bf16", "fp16", "fp8")
    if dtype not in dtypes:
        raise ArgumentError(f"dtype is {dtype!r}, but one of {', '.join(map(repr, dtypes))} is needed")
    if calibration is not None and dtype != "fp8":
        raise ArgumentError(f"calibration is given and dtype is {dtype!r}, but only 'fp8' has a calibration")
    return torch.device("cpu") if on_cpu else torch.device("cuda", gpu_index(device))


def is_whole(value: Any, least: int, most: float = math.inf) -> bool:
    """True and False do not count."""
    return is_integer(value) and least <= value <= most


def is_path(value: Any) -> bool:
    """Whether it is a `PathName`."""
    return isinstance(value, str | os.PathLike)


def _are_distinct(values: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple | range) and all(map(is_valid, values)) and len(set(values)) == len(values)


def _are_keys(values: Any, most: float = math.inf) -> bool:
    return _are_distinct(values, lambda key: isinstance(key, str)) and 1 <= len(values) <= most


def _is_pose(values: Any) -> bool:
    is_list = isinstance(values, list | tuple) and len(values) > 0
    return is_list and all(isinstance(value, Real) and math.isfinite(value) for value in values)


_FLAGS = ("state_in_prompt", "pad_state", "round_frequencies", "convert_aloha", "lora_merged")
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_FLAGS, (lambda value: isinstance(value, bool), "True or False")),
    **dict.fromkeys(("tokenizer", "base_model"), (is_path, "a path or a hub name")),
    **dict.fromkeys(("openpi_config", "default_prompt"), (lambda value: isinstance(value, str), "text")),
    "reset_pose": (_is_pose, "a list of finite numbers"),
    "lora_scales": (lambda value: _is_pose(value) and len(value) == 2, "a pair of finite numbers"),
    "allow": (lambda value: _are_distinct(value, FAULTS.__contains__), f"a list of some of {', '.join(FAULTS)}"),
    "calibration": (is_path, "a path"),
    "on_saturation": (lambda value: value in ("bf16", "raise"), "'bf16' or 'raise'"),
    "norm_stats": (lambda value: is_path(value) or isinstance(value, Mapping), "a path or a mapping"),
    "robot": (lambda value: value in tuple(ROBOTS), f"one of {', '.join(ROBOTS)}"),
    "cameras": (lambda value: _are_keys(value, MAX_VIEWS), f"a list of 1 to {MAX_VIEWS} different keys"),
    "state_keys": (_are_keys, "a list of different keys"),
    "relative_actions": (
        lambda value: _are_distinct(value, lambda column: is_whole(column, 0)),
        "a list of different column numbers, or an empty one,",
    ),
    "action_size": (lambda value: is_whole(value, 1), "a positive whole number"),
    "chunk": (lambda value: is_whole(value, 1, MAX_CHUNK), f"a whole number from 1 to {MAX_CHUNK}"),
    "steps": (lambda value: is_whole(value, 1, MAX_STEPS), f"a whole number from 1 to {MAX_STEPS}"),
    "max_delay": (lambda value: is_whole(value, 0), "a whole number, 0 or more,"),
    "image_padding": (lambda value: isinstance(value, Real) and -3 <= float(value) <= 1, "a number from -3 to 1"),
}

"""Checkpoints as lerobot and openpi write them. Whatever changes the actions is honoured, or refused by name."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from trilith._errors import ArgumentError, require_extra
from trilith.pi05._checkpoint import lerobot, openpi, openpi_jax, orbax
from trilith.pi05._checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter
from trilith.pi05._checkpoint.description import Description, StoredType
from trilith.pi05._checkpoint.processors import PREPROCESSOR
from trilith.pi05._checkpoint.questions import Questions
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError, MissingOptionError
from trilith.pi05._files import (
    CONFIG,
    PARAMS,
    WEIGHTS,
    checkpoint_folder,
    has_file,
    large_file,
    large_folder,
    read_tensors,
)
from trilith.pi05._options import Options, PathName
from trilith.pi05._weights import under_usual_names


def read_checkpoint(source: PathName, options: Options) -> tuple[dict[str, Tensor], Description]:
    """The weights are fetched last, unless only their types can settle an option."""
    folder = checkpoint_folder(source)
    is_jax = (folder / PARAMS).is_dir() and not has_file(source, folder, WEIGHTS)  # as openpi chooses
    if options.lora_scales is not None and not is_jax:
        raise ArgumentError(f"lora_scales is given, but {folder} is not a JAX checkpoint")
    if (folder / ADAPTER_CONFIG).exists():
        return _read_adapted(source, folder, options)
    if options.base_model is not None:
        raise ArgumentError(f"base_model is given, but {folder} has no {ADAPTER_CONFIG}")
    if is_jax:
        return _read_jax(source, folder, options)
    if (problem := _near_to_jax(folder)) and not has_file(source, folder, WEIGHTS):
        raise CheckpointError(f"{folder} {problem}")
    weights = functools.cache(lambda: _weights_of(source, folder))

    def stored_type(name: str) -> torch.dtype | None:
        return weights()[name].dtype if name in weights() else None

    description = describe(folder, options, stored_type)
    return weights(), description


def describe(folder: Path, options: Options, stored_type: StoredType) -> Description:
    """Read all but the weights."""
    if (inner := folder / "pretrained_model").is_dir() and not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder} is a whole training state: the policy is in {inner}")
    if not (folder / CONFIG).exists() and not (folder / PREPROCESSOR).exists():
        return openpi.describe(folder, None, options, stored_type)
    config = Settings.read(folder / CONFIG)
    if "type" in config:
        return lerobot.describe(folder, config, options, Questions(folder, options), stored_type)
    if "action_horizon" in config:
        return openpi.describe(folder, config, options, stored_type)
    raise CheckpointError(f"{folder / CONFIG} has neither lerobot's type nor openpi's action_horizon")


def _weights_of(source: PathName, folder: Path) -> dict[str, Tensor]:
    return under_usual_names(read_tensors(large_file(source, folder, WEIGHTS))[0])


def _read_jax(source: PathName, folder: Path, options: Options) -> tuple[dict[str, Tensor], Description]:
    """JAX never rounds RoPE's frequencies, so the weights' types settle nothing."""
    require_extra("jax", "orbax", "orbax.checkpoint")
    if options.lora_merged:
        raise ArgumentError(f"lora_merged is given, but {folder} is a JAX checkpoint, whose adapters are merged here")
    openpi_jax.check_names(orbax.names_in(folder / PARAMS), options.lora_scales)
    description = openpi.describe(folder, None, options, lambda _: None)
    arrays = orbax.read_arrays(large_folder(source, folder, PARAMS))
    return openpi_jax.converted(arrays, options.lora_scales), description


def _near_to_jax(folder: Path) -> str:
    """What is wrong, if it is a level above or below a JAX checkpoint, or is not yet whole."""
    if (folder / orbax.METADATA).exists():
        return f"holds only Orbax's arrays: load the folder that holds {PARAMS} and assets"
    if any(folder.glob(f"{PARAMS}{orbax.UNFINISHED}*")):
        return "is unfinished: training is still saving it, or stopped while it did"
    inner = sorted(path.parent.name for path in folder.glob(f"*/{PARAMS}") if orbax.UNFINISHED not in path.parent.name)
    return f"holds checkpoints, and is not one: load a local folder among {', '.join(inner)}" if inner else ""


def _read_adapted(source: PathName, folder: Path, options: Options) -> tuple[dict[str, Tensor], Description]:
    """The settings and statistics are the adapter's. Of the base model only the weights count."""
    adapter, config, questions = read_adapter(folder), Settings.read(folder / CONFIG), Questions(folder, options)
    base = questions.attempt(lambda: _base_of(adapter, options.base_model))
    # A push leaves an earlier run's files in place, and use_peft stays true after a merge.
    if (is_unused := config.left.get("use_peft") is not True) or has_file(source, folder, WEIGHTS):
        doubt = f"use_peft is not true in {CONFIG}" if is_unused else f"there is a {WEIGHTS} too"
        questions.ask(
            "base_model",
            f"the PEFT adapter's base, recorded as {adapter.base_model!r}, but only if the adapter is meant. It may be "
            f"an earlier run's, since {doubt}. To run {WEIGHTS}, load a copy of the folder without {ADAPTER_CONFIG}",
        )
    description = lerobot.describe(folder, config, options, questions, lambda _: None)
    assert base is not None
    changes, _ = read_tensors(large_file(source, folder, ADAPTER_WEIGHTS))
    return adapter.merged(_weights_of(*base), changes), description


def _base_of(adapter: Adapter, choice: PathName | None) -> tuple[PathName, Path]:
    if choice is not None:
        return choice, checkpoint_folder(choice)
    try:
        return adapter.base_model, checkpoint_folder(adapter.base_model, adapter.revision)
    except CheckpointError as error:
        raise MissingOptionError(
            "base_model",
            "the folder or hub name of the model that this PEFT adapter was trained on. "
            f"Its base_model_name_or_path does not lead there: {error}",
        ) from error

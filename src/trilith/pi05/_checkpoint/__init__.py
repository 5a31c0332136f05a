"""Checkpoints as lerobot and openpi write them. Whatever changes the actions is honoured, or refused by name."""

from pathlib import Path

from trilith.pi05._checkpoint import lerobot, openpi
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._checkpoint.processors import PREPROCESSOR
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError
from trilith.pi05._files import CONFIG, WEIGHTS
from trilith.pi05._options import Options


def describe(folder: Path, options: Options) -> Description:
    """Read all but the weights, which may not have been fetched yet."""
    if (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{folder} holds a PEFT adapter (adapter_config.json): merge it into its base model")
    if (folder / "params").is_dir() and not (folder / WEIGHTS).exists():
        raise CheckpointError(f"{folder} is a JAX checkpoint: convert it with openpi's convert_jax_model_to_pytorch.py")
    if (inner := folder / "pretrained_model").is_dir() and not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder} is a whole training state: the policy is in {inner}")
    if not (folder / CONFIG).exists() and not (folder / PREPROCESSOR).exists():
        return openpi.describe_from_trainer(folder, options)
    config = Settings.read(folder / CONFIG)
    if "type" in config:
        return lerobot.describe(folder, config, options)
    if "action_horizon" in config:
        return openpi.describe(folder, config, options)
    raise CheckpointError(f"{folder / CONFIG} has neither lerobot's type nor openpi's action_horizon")

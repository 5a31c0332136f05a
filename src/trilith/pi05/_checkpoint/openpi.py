"""openpi's checkpoints. They record little: the rest is in the training program, so the caller must say it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trilith._errors import ArgumentError
from trilith.pi05._checkpoint import description
from trilith.pi05._checkpoint.description import NORM_STATS, Description, StoredType
from trilith.pi05._checkpoint.openpi_configs import CONFIGS, config_named, filled_in
from trilith.pi05._checkpoint.questions import Questions
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError, MissingOptionError
from trilith.pi05._files import CONFIG, tokenizer_file
from trilith.pi05._images import BLACK, Framing
from trilith.pi05._layout import ACTION_WIDTH, EMBEDDING, MAX_CHUNK, STEPS
from trilith.pi05._options import Options, PathName, chosen
from trilith.pi05._prompt import MAX_TOKENS, Wording
from trilith.pi05._robots import ROBOTS, Robot
from trilith.pi05._statistics import Scaling
from trilith.pi05._tokenizer import read_tokenizer
from trilith.pi05._translator import Translator

_ASSET_OF_CONFIG = {"libero": "physical-intelligence/libero", "droid": "droid", "aloha": "trossen"}
"""The asset_id of each of openpi's configs, by its robot."""
_KEYS_OF_ASSET = {Path(asset).name: robot for robot, asset in _ASSET_OF_CONFIG.items()}
"""An asset's name says whose statistics were taken. It decides no conversion."""
_VARIANTS = ("gemma_2b", "gemma_300m", "dummy", "gemma_2b_lora", "gemma_300m_lora")
_ALOHA_SIZES = ROBOTS["aloha"].state_size, ROBOTS["aloha"].action_size

_HOW_TO_FIND = {
    "chunk": f"the training config's action_horizon. Neither of openpi's trainers writes a {CONFIG} to say it",
    "state_in_prompt": "the training config's discrete_state_input, which is true unless it is set",
    "relative_actions": (
        "the columns of the training config's DeltaActions, or none. They are 0 to 5 with extra_delta_transform, "
        "0 to 6 with DROID's JOINT_POSITION, and 0 to 5 and 7 to 12 with use_delta_joint_actions, "
        "which is true for ALOHA unless it is set"
    ),
    "convert_aloha": "the training config's adapt_to_pi, which is true unless it is set; false if it is not ALOHA's",
    "robot": (
        f"{' or '.join(ROBOTS)}, for the keys of that client of openpi's; or else cameras and state_keys. "
        f"Statistics in a folder called {' or '.join(_KEYS_OF_ASSET)}, or of LIBERO's sizes, need neither"
    ),
    "lora_merged": (
        "true, only if the adapters were merged before the conversion. This is a LoRA fine-tune, and openpi's "
        "convert_jax_model_to_pytorch.py drops the adapters, which leaves the model without its fine-tuning. "
        "Load the JAX checkpoint itself, and they are merged"
    ),
}
_ALL_AT_ONCE = (
    f"If it was trained with one of {', '.join(CONFIGS)}, unchanged, openpi_config sets what that config says."
)


def describe(folder: Path, config: Settings | None, options: Options, stored_type: StoredType) -> Description:
    """The converter from JAX writes a config. The PyTorch trainer writes a pickle, which is never opened."""
    horizon, has_lora = (None, False) if config is None else _read_config(config)
    options, needs_all_cameras = _with_training_config(options, horizon)
    questions = Questions(folder, replace(options, lora_merged=options.lora_merged or None))
    if has_lora:
        questions.ask("lora_merged", _HOW_TO_FIND["lora_merged"])
    if horizon is None:
        questions.ask("chunk", _HOW_TO_FIND["chunk"])
    translator = _translator(folder, options, questions)
    if needs_all_cameras:
        translator = translator._replace(robots=tuple(each._replace(optional_cameras=()) for each in translator.robots))
    if (rounds := options.round_frequencies) is None:  # JAX never rounds them, and PyTorch does in a BF16 model
        rounds = config is None and stored_type(EMBEDDING) == torch.bfloat16
    chunk = chosen(options.chunk, horizon)
    assert chunk is not None
    return Description(chunk, chosen(options.steps, STEPS), rounds, translator, options.reset_pose)


def _read_config(config: Settings) -> tuple[int, bool]:
    """The horizon, and whether LoRA was trained."""
    horizon = config.count("action_horizon", MAX_CHUNK)
    config.among("action_dim", ACTION_WIDTH)
    names = ("paligemma_variant", "action_expert_variant")
    for name in names:
        if name not in config:
            raise config.error(name, None, "the converter's own entry, which says whether LoRA was trained,")
    variants = [config.among(name, *_VARIANTS) for name in names]
    config.finish(harmless=["precision"])
    return horizon, any(variant.endswith("_lora") for variant in variants)


def _with_training_config(options: Options, horizon: int | None) -> tuple[Options, bool]:
    """And whether training had all of the robot's cameras."""
    if options.openpi_config is None:
        return options, False
    config = config_named(options.openpi_config)
    if options.chunk is None and horizon not in (None, config.horizon):
        raise CheckpointError(
            f"the checkpoint's action_horizon is {horizon}, but that of {options.openpi_config} is {config.horizon}, "
            "so another config trained it. If the horizon is all that was changed, give chunk too"
        )
    return replace(filled_in(options, config), chunk=chosen(options.chunk, config.horizon)), config.needs_all_cameras


def _translator(folder: Path, options: Options, questions: Questions) -> Translator:
    for option in ("state_in_prompt", "relative_actions"):
        questions.ask(option, _HOW_TO_FIND[option])
    source = options.norm_stats
    if source is None:
        source = questions.attempt(lambda: _statistics_in(folder, options))
    robots, is_aloha, advice = None, options.robot == "aloha", "" if options.openpi_config else _ALL_AT_ONCE
    if source is not None:
        state_statistics, action_statistics = description.read_statistics(source)
        state, actions = state_statistics.as_openpi(), action_statistics.as_openpi()
        robots = questions.attempt(lambda: _robots(options.robot or _robot_of(source), options, state, actions))
        is_aloha = (robots[0].state_size if robots else state.unpadded_size) == ROBOTS["aloha"].state_size
    elif options.robot is None:  # only the statistics can tell which of these are needed
        if options.cameras is None:
            questions.ask("robot", _HOW_TO_FIND["robot"])
        if options.convert_aloha is None:
            advice = f"Only if the state has 14 columns, add convert_aloha: {_HOW_TO_FIND['convert_aloha']}. {advice}"
    if is_aloha:
        questions.ask("convert_aloha", _HOW_TO_FIND["convert_aloha"])
    tokenizer = questions.attempt(lambda: tokenizer_file(options.tokenizer, folder))
    questions.settle(advice)
    assert robots is not None and tokenizer is not None  # noqa: PT018

    if options.convert_aloha and (robots[0].state_size, robots[0].action_size) != _ALOHA_SIZES:
        raise ArgumentError("convert_aloha is true, but that needs ALOHA's state of 14 and its 14 actions")
    return Translator(
        robots=robots,
        framing=Framing(as_openpi=True, padding=float(chosen(options.image_padding, BLACK))),
        wording=Wording(bool(options.state_in_prompt), ACTION_WIDTH if options.pad_state else 0, MAX_TOKENS),
        default_prompt=options.default_prompt,
        state_scaling=state,
        state_range=description.training_range(state_statistics),
        action_scaling=actions,
        action_range=description.training_range(action_statistics),
        relative_actions=description.relative_columns((), options, robots),
        converts_aloha=bool(options.convert_aloha),
        tokenizer=read_tokenizer(tokenizer),
    )


def _statistics_in(folder: Path, options: Options) -> Path:
    found = sorted((folder / "assets").rglob(NORM_STATS))
    if not found:
        raise MissingOptionError(
            "norm_stats",
            f"there is no {NORM_STATS} under {folder / 'assets'}. Training saves it in the assets beside a JAX "
            "checkpoint's params, and openpi's converter leaves it behind",
        )
    if len(found) > 1:
        asset = options.openpi_config and _ASSET_OF_CONFIG[config_named(options.openpi_config).options["robot"]]
        if not asset or (own := folder / "assets" / asset / NORM_STATS) not in found:
            names = ", ".join(str(path.parent.relative_to(folder)) for path in found)
            raise MissingOptionError("norm_stats", f"that of the training config's asset_id, among {names}")
        found = [own]
    if options.robot and _robot_of(found[0]) not in (None, options.robot):
        raise MissingOptionError("norm_stats", f"robot is {options.robot!r}, but the only statistics are {found[0]}")
    return found[0]


def _robot_of(statistics: PathName | Mapping[str, Any]) -> str | None:
    """By the name of the asset, which is the folder that holds the statistics."""
    if isinstance(statistics, Mapping):
        return None
    path = Path(statistics).expanduser().absolute()
    return _KEYS_OF_ASSET.get((path if path.is_dir() else path.parent).name)


def _robots(name: str | None, options: Options, state: Scaling, actions: Scaling) -> tuple[Robot, ...]:
    if name is None and options.cameras:
        sizes = state.unpadded_size, actions.unpadded_size
        robots = [Robot(tuple(options.cameras), (key,), *sizes) for key in ("state", "observation/state")]
    elif not (robots := description.fitting_robots(name, state, actions)):
        raise MissingOptionError("robot", _HOW_TO_FIND["robot"])
    elif options.cameras:
        description.check_order(options.cameras, [robots[0].cameras])
    return description.customised(robots, options, actions)

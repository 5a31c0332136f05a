"""openpi's PyTorch checkpoints. They record little: the rest is in the training program, so the caller must say it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trilith._runtime.errors import ArgumentError
from trilith.pi05 import _aloha
from trilith.pi05._checkpoint import description
from trilith.pi05._checkpoint.description import NORM_STATS, Description
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError, warn
from trilith.pi05._files import CONFIG, tokenizer_file
from trilith.pi05._images import BLACK, Framing
from trilith.pi05._layout import ACTION_WIDTH, MAX_CHUNK, STEPS
from trilith.pi05._options import Options, PathName, chosen
from trilith.pi05._prompt import MAX_TOKENS, Wording, read_tokenizer
from trilith.pi05._robots import ROBOTS, Robot
from trilith.pi05._statistics import Scaling
from trilith.pi05._translator import Translator

_ROBOT_OF_ASSET = {"libero": "libero", "droid": "droid", "trossen": "aloha"}
_RELEASED_DROID_CHUNK = 15


def describe(folder: Path, config: Settings, options: Options) -> Description:
    """One that was converted from JAX, where RoPE's frequencies are not rounded."""
    horizon = config.count("action_horizon", MAX_CHUNK)
    config.among("action_dim", ACTION_WIDTH)
    config.among("paligemma_variant", "gemma_2b", "gemma_300m", "dummy")  # the converter drops LoRA's weights
    config.among("action_expert_variant", "gemma_300m", "gemma_2b", "dummy")
    config.finish(harmless=["precision"])
    chunk, rounds = chosen(options.chunk, horizon), chosen(options.round_frequencies, False)
    return Description(chunk, chosen(options.steps, STEPS), rounds, _translator(folder, options, {horizon, chunk}))


def describe_from_trainer(folder: Path, options: Options) -> Description:
    """The PyTorch trainer keeps its settings in a pickle, which is never opened. It works in BF16 by default."""
    if options.chunk is None:
        raise CheckpointError(
            f"there is no file {folder / CONFIG}. If openpi's PyTorch trainer wrote the folder, give its "
            "action_horizon as chunk"
        )
    rounds = chosen(options.round_frequencies, True)
    return Description(
        options.chunk, chosen(options.steps, STEPS), rounds, _translator(folder, options, {options.chunk})
    )


def _translator(folder: Path, options: Options, chunks: set[int]) -> Translator:
    """`chunks` are the checkpoint's and the caller's."""
    if options.state_in_prompt is None:
        raise CheckpointError(
            "an openpi checkpoint does not say whether the state goes in the prompt, so give state_in_prompt: "
            "false for pi05_libero, true for pi05_droid and pi05_aloha, and else its discrete_state_input"
        )
    source = _statistics_in(folder, options.robot) if options.norm_stats is None else options.norm_stats
    state, actions = (statistics.as_openpi() for statistics in description.read_statistics(source))
    name = options.robot or _robot_of(source)
    robots = description.customised(_robots(name, options, state, actions), options, actions)
    converts_aloha = chosen(options.convert_aloha, name == "aloha")
    if converts_aloha and (name != "aloha" or robots[0].action_size != ROBOTS["aloha"].action_size):
        raise ArgumentError("convert_aloha is true, but that needs robot 'aloha' with its 14 actions")
    # Of openpi's two ways to fine-tune for DROID, one has relative actions.
    if options.relative_actions is None and (name is None or (name == "droid" and chunks != {_RELEASED_DROID_CHUNK})):
        warn("an openpi checkpoint does not say if its actions are relative. None are taken so: give relative_actions")
    return Translator(
        robots=robots,
        framing=Framing(as_openpi=True, padding=float(chosen(options.image_padding, BLACK))),
        wording=Wording(options.state_in_prompt, ACTION_WIDTH if options.pad_state else 0, MAX_TOKENS),
        state_scaling=state,
        action_scaling=actions,
        relative_actions=description.relative_columns(_aloha.JOINTS if name == "aloha" else (), options, robots),
        converts_aloha=converts_aloha,
        tokenizer=read_tokenizer(tokenizer_file(options.tokenizer, folder)),
    )


def _statistics_in(folder: Path, robot: str | None) -> Path:
    found = sorted((folder / "assets").rglob(NORM_STATS))
    if not found:
        raise CheckpointError(f"there is no {NORM_STATS} under {folder / 'assets'}: give the file as norm_stats")
    fitting = found if len(found) == 1 else [path for path in found if robot and _robot_of(path) == robot]
    if len(fitting) != 1:
        names = ", ".join(str(path.parent.relative_to(folder)) for path in found)
        raise CheckpointError(f"{folder} has statistics in {names}: choose with robot or norm_stats")
    if robot and _robot_of(fitting[0]) not in (None, robot):
        raise CheckpointError(f"robot is {robot!r}, but the only statistics are {fitting[0]}: give norm_stats")
    return fitting[0]


def _robot_of(statistics: PathName | Mapping[str, Any]) -> str | None:
    """By the name of the asset, which is the folder that holds the statistics."""
    if isinstance(statistics, Mapping):
        return None
    path = Path(statistics).expanduser().absolute()
    return _ROBOT_OF_ASSET.get((path if path.is_dir() else path.parent).name)


def _robots(name: str | None, options: Options, state: Scaling, actions: Scaling) -> list[Robot]:
    if name is None and options.cameras:
        sizes = state.unpadded_size, actions.unpadded_size
        return [Robot(tuple(options.cameras), (key,), *sizes) for key in ("state", "observation/state")]
    if robots := description.fitting_robots(name, state, actions):
        return robots
    raise CheckpointError("the statistics are neither LIBERO's nor DROID's: give robot, or cameras and state_keys")

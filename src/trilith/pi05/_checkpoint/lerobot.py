"""lerobot's checkpoints: config.json, and the steps that come before and after the network."""

from pathlib import Path

from trilith._errors import ArgumentError
from trilith.pi05._checkpoint import description, lerobot_cameras
from trilith.pi05._checkpoint.description import Description, StoredType
from trilith.pi05._checkpoint.lerobot_padding import Vintage
from trilith.pi05._checkpoint.processors import ACTION, STATE, Normaliser, Processors, read_processors
from trilith.pi05._checkpoint.questions import Questions
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError
from trilith.pi05._files import tokenizer_file
from trilith.pi05._images import Framing
from trilith.pi05._layout import ACTION_WIDTH, IMAGE_SIZE, MAX_CHUNK, MAX_STEPS, STEPS
from trilith.pi05._options import Options, chosen, is_whole
from trilith.pi05._prompt import Wording
from trilith.pi05._statistics import LEROBOT_MODES, Scaling, Statistics
from trilith.pi05._tokenizer import read_tokenizer
from trilith.pi05._translator import Translator

FIXED = {
    "type": "pi05",
    "n_obs_steps": 1,
    "max_action_dim": ACTION_WIDTH,
    "image_resolution": [IMAGE_SIZE, IMAGE_SIZE],
    "min_period": 4e-3,
    "max_period": 4.0,
    "use_visual_memory": False,
    "use_proprioceptive_memory": False,
}
_FOR_TRAINING = ("optimizer_", "scheduler_", "time_sampling_")
_HARMLESS = (
    *("paligemma_variant", "action_expert_variant"),  # the weights' shapes say the same
    *("tokenizer_max_length", "text_tokenizer_name", "action_feature_names"),  # the processors' copies count
    *("memory_frames", "memory_stride", "memory_temporal_attention_every"),  # memory is off
    "rtc_config",  # it acts only on an earlier chunk, and a call that has one chooses the form itself
    "use_peft",  # it stays true after a merge
    *("n_action_steps", "empty_cameras", "device", "use_amp", "compile_model", "compile_mode"),
    *("gradient_checkpointing", "freeze_vision_encoder", "train_expert_only"),
    *("push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision"),
)
_PLUG_IN_S = ("tokenizer", "base_model", "cameras", "pad_state", "image_padding", "round_frequencies")
"""Those of its options that change the actions by more than rounding."""
_MAX_STATE_SIZE = 1024
_MAX_DELAY = "rtc_training_max_delay"


def describe(
    folder: Path, config: Settings, options: Options, questions: Questions, stored_type: StoredType
) -> Description:
    """As the lerobot that trained it runs it, where a model in BF16 also has RoPE's frequencies in BF16."""
    for name, value in FIXED.items():
        config.among(name, value)
    for name in ("openpi_config", "lora_merged"):
        if getattr(options, name):
            raise ArgumentError(f"{name} is given, but {folder} is a lerobot checkpoint, which has its own settings")
    if options.convert_aloha:
        raise ArgumentError("convert_aloha is true, but lerobot trains on a robot's own angles")
    plug_in = config.section("trilith")
    for name in filter(plug_in.__contains__, _PLUG_IN_S):
        questions.ask(name, f"{plug_in.where} gives the plug-in {plug_in.left[name]!r}, and only the plug-in reads it")
    return Description(
        chunk=chosen(options.chunk, config.count("chunk_size", MAX_CHUNK, default=50)),
        steps=chosen(options.steps, config.count("num_inference_steps", MAX_STEPS, default=STEPS)),
        round_frequencies=chosen(options.round_frequencies, config.among("dtype", "float32", "bfloat16") == "bfloat16"),
        max_delay=_max_delay(config, options),
        translator=_translator(folder, config, options, questions, stored_type),
        reset_pose=options.reset_pose,
    )


def _max_delay(config: Settings, options: Options) -> int:
    """Where the files record it, a longer prefix is one that the weights have never seen."""
    is_recorded = _MAX_DELAY in config
    trained = config.count(_MAX_DELAY, MAX_CHUNK, default=0, least=0)
    if is_recorded and (options.max_delay or 0) > trained:
        raise ArgumentError(f"max_delay is {options.max_delay}, but {config.where} has {_MAX_DELAY} {trained}")
    return trained


def _translator(
    folder: Path, config: Settings, options: Options, questions: Questions, stored_type: StoredType
) -> Translator:
    vintage, is_relative = Vintage.of(config), config.take("use_relative_actions", bool, False)
    padded_size = config.count("max_state_dim", _MAX_STATE_SIZE, default=ACTION_WIDTH)
    inputs, outputs, modes = map(config.section, ("input_features", "output_features", "normalization_mapping"))
    excluded = config.texts("relative_exclude_joints") if "relative_exclude_joints" in config else None
    config.finish([*_HARMLESS, *(name for name in config if name.startswith(_FOR_TRAINING))])
    processors = read_processors(folder, is_relative)
    if is_relative and excluded not in (None, processors.absolute_joints):
        questions.ask(
            "relative_actions",
            f"the columns that were relative in training. {config.where}: relative_exclude_joints is {excluded}, "
            f"but the preprocessor's exclude_joints is {processors.absolute_joints}",
        )

    state_size, action_size = _size_of(inputs.section(STATE)), _size_of(outputs.section(ACTION))
    cameras = lerobot_cameras.cameras_of(inputs, processors)
    own = lerobot_cameras.own_robot(cameras, processors, options, questions)
    modes.among("VISUAL", "IDENTITY")
    if statistics := questions.attempt(lambda: _statistics(processors, options)):
        state = _scaling(modes, "STATE", processors.state, statistics[0], state_size)
        actions = _scaling(modes, "ACTION", processors.actions, statistics[1], action_size)
        _check_action_size(outputs, action_size, actions, options)
        own = own._replace(state_size=state.size, action_size=min(action_size, actions.size))
        keys = lerobot_cameras.robots_for(own, processors, options, state, actions)
    padding = vintage.padding(options, questions, ACTION in processors.actions.recorded(), stored_type)
    names = processors.tokenizer_name, processors.tokenizer_folder
    tokenizer = questions.attempt(lambda: tokenizer_file(options.tokenizer, folder, *names))
    questions.settle()
    assert statistics and tokenizer  # noqa: PT018

    robots = description.customised(keys, options, actions)
    relative = processors.relative_columns(min(robot.action_size for robot in robots))
    has_state = chosen(options.state_in_prompt, True)
    return Translator(
        robots=robots,
        framing=Framing(False, padding.around_frames, lerobot_cameras.shapes_by_key(cameras, own, robots)),
        wording=Wording(has_state, padded_size if padding.pads_state else 0, processors.max_tokens),
        default_prompt=options.default_prompt,
        state_scaling=state,
        state_range=description.training_range(statistics[0]),
        action_scaling=actions,
        action_range=description.training_range(statistics[1]),
        relative_actions=description.relative_columns(relative, options, robots),
        converts_aloha=False,
        tokenizer=read_tokenizer(tokenizer),
    )


def _size_of(feature: Settings) -> int:
    shape = feature.take("shape", list, [ACTION_WIDTH])
    if len(shape) != 1 or not is_whole(shape[0], 1, _MAX_STATE_SIZE):
        raise feature.error("shape", shape, "one size")
    return int(shape[0])


def _check_action_size(outputs: Settings, size: int, actions: Scaling, options: Options) -> None:
    """Only a base model, whose actions have the network's whole width, takes any robot's statistics."""
    fits = actions.size == size if options.norm_stats is None else size == ACTION_WIDTH or actions.fits(size)
    if not fits:
        source = "its statistics have" if options.norm_stats is None else "norm_stats has"
        raise CheckpointError(f"{outputs.where}: action has {size} columns, but {source} {actions.size}")


def _statistics(processors: Processors, options: Options) -> tuple[Statistics, Statistics]:
    """Of the state and the actions."""
    if options.norm_stats is None:
        return processors.state.statistics(), processors.actions.statistics()
    if processors.state.mode == processors.actions.mode == "IDENTITY":
        raise ArgumentError("norm_stats is given, but the checkpoint's modes are IDENTITY, which use no statistics")
    return description.read_statistics(options.norm_stats)


def _scaling(modes: Settings, kind: str, step: Normaliser, statistics: Statistics, size: int) -> Scaling:
    """The size in the config counts last: a fine-tuned model often keeps its base model's."""
    if (mode := modes.among(kind, step.mode, *LEROBOT_MODES)) != step.mode:
        raise CheckpointError(f"{modes.where}: {kind} is {mode}, but {step.where} has {step.mode}")
    return statistics.as_lerobot(mode, step.epsilon, size)

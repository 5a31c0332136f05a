"""lerobot's checkpoints: config.json, and the steps that come before and after the network."""

from pathlib import Path

from trilith._runtime.errors import ArgumentError
from trilith.pi05._checkpoint import description
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._checkpoint.processors import ACTION, STATE, Normaliser, Processors, read_processors
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError, warn
from trilith.pi05._files import tokenizer_file
from trilith.pi05._images import BLACK, Framing
from trilith.pi05._layout import ACTION_WIDTH, IMAGE_SIZE, MAX_CHUNK, MAX_STEPS, STEPS
from trilith.pi05._options import Options, chosen, is_whole
from trilith.pi05._prompt import Wording, read_tokenizer
from trilith.pi05._robots import Robot
from trilith.pi05._statistics import LEROBOT_MODES, Scaling, Statistics
from trilith.pi05._translator import Translator

_FIXED = {
    "type": "pi05",
    "n_obs_steps": 1,
    "max_action_dim": ACTION_WIDTH,
    "image_resolution": [IMAGE_SIZE, IMAGE_SIZE],
    "min_period": 4e-3,
    "max_period": 4.0,
    "use_peft": False,
}
_FOR_TRAINING = ("optimizer_", "scheduler_", "time_sampling_")
_HARMLESS = (
    *("paligemma_variant", "action_expert_variant"),  # the weights' shapes say the same
    *("tokenizer_max_length", "action_feature_names"),  # the processors' copies count
    *("n_action_steps", "empty_cameras", "device", "use_amp", "compile_model", "compile_mode"),
    *("gradient_checkpointing", "freeze_vision_encoder", "train_expert_only"),
    *("push_to_hub", "repo_id", "private", "tags", "license", "pretrained_path", "pretrained_revision"),
)
_MAX_STATE_SIZE = 1024


def describe(folder: Path, config: Settings, options: Options) -> Description:
    """As lerobot 0.6 runs it, where a model in BF16 also has RoPE's frequencies in BF16."""
    for name, value in _FIXED.items():
        config.among(name, value)
    if "rtc_config" in config and config.section("rtc_config").take("enabled", bool, True):
        raise CheckpointError(f"{config.where}: rtc_config is enabled, but real-time chunking is not supported")
    if options.convert_aloha:
        raise ArgumentError("convert_aloha is true, but lerobot trains on a robot's own angles")
    return Description(
        chunk=chosen(options.chunk, config.count("chunk_size", MAX_CHUNK, default=50)),
        steps=chosen(options.steps, config.count("num_inference_steps", MAX_STEPS, default=STEPS)),
        round_frequencies=chosen(options.round_frequencies, config.among("dtype", "float32", "bfloat16") == "bfloat16"),
        translator=_translator(folder, config, options),
    )


def _translator(folder: Path, config: Settings, options: Options) -> Translator:
    may_be_old = "use_relative_actions" not in config  # which came with lerobot 0.5.1
    is_relative = config.take("use_relative_actions", bool, False)
    padded_size = config.count("max_state_dim", _MAX_STATE_SIZE, default=ACTION_WIDTH)
    inputs, outputs, modes = map(config.section, ("input_features", "output_features", "normalization_mapping"))
    excluded = config.texts("relative_exclude_joints") if "relative_exclude_joints" in config else None
    config.finish([*_HARMLESS, *(name for name in config if name.startswith(_FOR_TRAINING))])
    processors = read_processors(folder, is_relative)
    if is_relative and options.relative_actions is None and excluded not in (None, processors.absolute_joints):
        raise CheckpointError(
            f"{config.where}: relative_exclude_joints is {excluded}, but the preprocessor's exclude_joints is "
            f"{processors.absolute_joints}: give relative_actions"
        )

    action_size = _size_of(outputs.section(ACTION))
    state, actions = _scalings(processors, modes, options, _size_of(inputs.section(STATE)), action_size)
    _check_action_size(outputs, action_size, actions, options)
    own = Robot(_cameras_of(inputs, processors), (STATE,), state.size, min(action_size, actions.size))
    robots = description.customised(_robots(own, processors, options, state, actions), options, actions)

    has_state = chosen(options.state_in_prompt, True)
    asks_state = options.pad_state is None and has_state and state.size < padded_size
    asks_images = options.image_padding is None and options.pad_state is not False
    if may_be_old and (asks_state or asks_images):
        warn(
            "this checkpoint is from lerobot 0.5.0 or before. If 0.4 trained it, give pad_state as true and "
            "image_padding as -3; if not, give pad_state as false"
        )
    relative = processors.relative_columns(min(robot.action_size for robot in robots))
    return Translator(
        robots=robots,
        framing=Framing(as_openpi=False, padding=float(chosen(options.image_padding, BLACK))),
        wording=Wording(has_state, padded_size if options.pad_state else 0, processors.max_tokens),
        state_scaling=state,
        action_scaling=actions,
        relative_actions=description.relative_columns(relative, options, robots),
        converts_aloha=False,
        tokenizer=read_tokenizer(tokenizer_file(options.tokenizer, folder, processors.tokenizer_name)),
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


def _scalings(
    processors: Processors, modes: Settings, options: Options, state_size: int, action_size: int
) -> tuple[Scaling, Scaling]:
    """The state's size in the config counts last: a fine-tuned model often keeps its base model's."""

    def scaling(kind: str, step: Normaliser, statistics: Statistics | None, size: int) -> Scaling:
        if (mode := modes.among(kind, step.mode, *LEROBOT_MODES)) != step.mode:
            raise CheckpointError(f"{modes.where}: {kind} is {mode}, but {step.where} has {step.mode}")
        return (statistics or step.statistics()).as_lerobot(mode, step.epsilon, size)

    modes.among("VISUAL", "IDENTITY")
    if options.norm_stats is not None and processors.state.mode == processors.actions.mode == "IDENTITY":
        raise ArgumentError("norm_stats is given, but the checkpoint's modes are IDENTITY, which use no statistics")
    state, actions = (None, None) if options.norm_stats is None else description.read_statistics(options.norm_stats)
    return (
        scaling("STATE", processors.state, state, state_size),
        scaling("ACTION", processors.actions, actions, action_size),
    )


def _cameras_of(inputs: Settings, processors: Processors) -> tuple[str, ...]:
    """An empty camera, or one that is renamed away, is masked, which is the same as leaving it out."""
    visual = [name for name in inputs if inputs.section(name).among("type", "VISUAL", "STATE", "ENV") == "VISUAL"]
    masked = {name for name in visual if ".empty_camera_" in name or name in processors.renames}
    return tuple(name for name in visual if name not in masked or name in processors.renames.values())


def _robots(own: Robot, processors: Processors, options: Options, state: Scaling, actions: Scaling) -> list[Robot]:
    """The checkpoint's own keys, before and after its renaming, and those of openpi's clients that fit it."""
    if options.cameras and own.cameras and len(options.cameras) > len(own.cameras):
        raise ArgumentError(f"cameras has {len(options.cameras)} keys, but the checkpoint has only {own.cameras}")
    if not options.cameras:
        _check_order(own.cameras, processors.state)
    source_of = {target: source for source, target in processors.renames.items()}
    if any(camera in source_of for camera in own.cameras):
        # Those that the data set did not have are left over from the base model.
        trained = source_of.keys() | (processors.state.recorded() - processors.renames.keys())
        own = own._replace(optional_cameras=tuple(camera for camera in own.cameras if camera not in trained))
    as_recorded = own._replace(
        cameras=tuple(source_of.get(camera, camera) for camera in own.cameras),
        state_keys=(source_of.get(STATE, STATE),),
    )
    clients = description.fitting_robots(options.robot, state, actions)
    if not options.cameras:
        clients = [matched for client in clients if (matched := _with_cameras_matched(client, as_recorded))]
    if options.robot and not clients:
        raise CheckpointError(
            f"the checkpoint's cameras are {as_recorded.cameras}, and their names do not say which of robot "
            f"{options.robot!r} each is: give cameras"
        )
    return clients if options.robot else [as_recorded, own, *clients]


def _check_order(cameras: tuple[str, ...], step: Normaliser) -> None:
    """The order is written twice, which gives away a file whose keys were sorted since."""
    repeated = [name for name in step.features if name in cameras]
    if repeated != [name for name in cameras if name in repeated]:
        raise CheckpointError(
            f"input_features has the cameras in the order {cameras}, but {step.where} has {tuple(repeated)}: "
            "give the order of training as cameras"
        )


def _with_cameras_matched(client: Robot, own: Robot) -> Robot | None:
    """The client's cameras in the checkpoint's order, if the names leave no doubt."""
    by_place = {_place_of(camera): camera for camera in client.cameras}
    places = [_place_of(camera) for camera in own.needed_cameras]
    if sorted(places) != sorted(by_place):
        return None
    return client._replace(cameras=tuple(by_place[place] for place in places), optional_cameras=())


def _place_of(camera: str) -> str:
    if "wrist" not in camera and not camera.endswith(".image2"):  # which is lerobot's name for LIBERO's wrist
        return "base"
    return "right wrist" if "right" in camera else "wrist"

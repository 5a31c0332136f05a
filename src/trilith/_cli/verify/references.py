"""What Trilith's actions are compared with. Those that share least of its code come first."""

import contextlib
import io
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trilith._bench.pi05_baseline import Baseline
from trilith._cli.console import CommandError, remark
from trilith._cli.observations import Arrays
from trilith._cli.policy import Load
from trilith._cli.verify.trials import Trial, Trials
from trilith.pi05._checkpoint import read_checkpoint
from trilith.pi05._checkpoint.adapter import ADAPTER_CONFIG
from trilith.pi05._checkpoint.processors import ACTION, PREPROCESSOR, STATE
from trilith.pi05._chunking import DELAY
from trilith.pi05._files import checkpoint_folder
from trilith.pi05._images import BLACK
from trilith.pi05._network.projection import Storage
from trilith.pi05._options import Options, chosen
from trilith.pi05._robots import prompt_in, sender_of
from trilith.pi05._translator import Translator
from trilith.pi05._weights import read_weights

_RECORDED_KEYS = {"noise", "actions"}


class Answer(NamedTuple):
    """A reference's, to one observation."""

    actions: Any
    """In the robot's units."""
    tokens: list[int] | None = None
    """If it has its own tokenizer, and shows what that made."""


class Reference(NamedTuple):
    """It starts from the same noise as Trilith did."""

    name: str
    answer: Callable[[Trial], Answer]
    is_exact: bool = True
    """Whether it is known to run in FP32."""
    untested: str = ""
    """What agreement with it does not show."""


class _UnavailableError(CommandError):
    """That reference cannot run this checkpoint, or cannot run here."""


def choose(name: str | None, load: Load, trials: Trials, device: torch.device) -> Reference:
    """Without a name, the first that can be had."""
    if name == "recorded" or (name is None and any(map(_is_recording, trials.each))):
        return Reference("the recorded actions", _recorded, is_exact=False)
    for number, trial in enumerate(trials.each):
        if trial.delay:
            raise CommandError(f"observation {number} has {DELAY}, but only recorded actions can check a prefix")
    if name is None and any("actions" in each.observation for each in trials.each):
        remark("the recorded actions are not compared, since the noise from which they were made is not there")
    if name == "lerobot":
        return _lerobot(load, trials, device)
    if name is None and _is_lerobot_s(load):
        try:
            return _lerobot(load, trials, device)
        except _UnavailableError as error:
            remark(f"{error}; plain PyTorch stands in")
    return _plain(load, trials, device)


def _is_recording(trial: Trial) -> bool:
    """One with lerobot's name for the actions is meant as one too, and must not be passed over."""
    return "noise" in trial.observation and not trial.observation.keys().isdisjoint(("actions", ACTION))


def _recorded(trial: Trial) -> Answer:
    if missing := sorted(_RECORDED_KEYS - trial.observation.keys()):
        raise CommandError(
            f"it lacks {' and '.join(missing)}. Record the noise that you give the reference, and its actions"
        )
    return Answer(trial.observation["actions"])


def _plain(load: Load, trials: Trials, device: torch.device) -> Reference:
    state_dict, description = read_checkpoint(load.checkpoint, Options.among(load.options))
    storage = Storage(device, torch.float32, has_fp8=False)
    model = Baseline(
        read_weights(state_dict), description.steps, storage, round_frequencies=description.round_frequencies
    )

    def answer(trial: Trial) -> Answer:
        images, tokens = trial.request.images, trial.request.tokens
        images = images if images.is_floating_point() else images / 127.5 - 1
        normalised = model(images.movedim(-1, 1).to(device), tokens.to(device), trial.noise.to(device))
        return Answer(trials.translator.actions_for(trial.request, normalised.cpu().numpy()))

    untested = (
        "the reading of the files, the options, the tokenizer, the images and the statistics, which this reference "
        "shares with Trilith. To compare those, record actions with the checkpoint's own runtime"
    )
    return Reference(f"plain PyTorch in FP32 on {device}", answer, untested=untested)


def _is_lerobot_s(load: Load) -> bool:
    return (checkpoint_folder(load.checkpoint) / PREPROCESSOR).exists()


def _lerobot(load: Load, trials: Trials, device: torch.device) -> Reference:
    """With its own loader, steps and tokenizer. Of the options it gets only the chunk and the steps."""
    _check_that_lerobot_fits(load, trials)
    with _lerobot_s_failure(_UnavailableError, "cannot be imported"):
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import make_pre_post_processors
        from lerobot.policies.pi05.modeling_pi05 import PI05Policy

    with _lerobot_s_failure(_UnavailableError, "cannot load this checkpoint"):
        folder = str(checkpoint_folder(load.checkpoint))
        config = PreTrainedConfig.from_pretrained(folder)
        config.device, config.compile_model, config.chunk_size = str(device), False, len(trials.each[0].noise)
        config.num_inference_steps = chosen(load.options["steps"], config.num_inference_steps)
        on_device = {"device_processor": {"device": str(device)}}
        before, after = make_pre_post_processors(config, folder, preprocessor_overrides=on_device)
        policy = PI05Policy.from_pretrained(folder, config=config).float()

    def answer(trial: Trial) -> Answer:
        batch = _lerobot_batch(trial.observation, trials.translator)
        with _lerobot_s_failure(CommandError, "does not take it"):
            batch = before(batch)
            actions = after(policy.predict_action_chunk(batch, noise=trial.noise[None].to(device)))
            tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"].bool()]
        return Answer(actions[..., : trial.request.action_size], tokens.tolist())

    return Reference(f"lerobot {metadata.version('lerobot')} in FP32 on {device}", answer)


def _check_that_lerobot_fits(load: Load, trials: Trials) -> None:
    if not _is_lerobot_s(load) or (checkpoint_folder(load.checkpoint) / ADAPTER_CONFIG).exists():
        raise _UnavailableError("lerobot is a reference only for its own checkpoints, without a PEFT adapter")
    if trials.translator.wording.padded_state_size or trials.translator.framing.padding != BLACK:
        raise _UnavailableError(
            "this policy pads as lerobot 0.4 did, and later versions do not. "
            "To compare all else with one of those, give --no-pad-state --image-padding -1"
        )
    for trial in trials.each:
        robot = sender_of(trial.observation, trials.translator.robots, needs_state=True)
        if not all(key.startswith("observation.") for key in robot.cameras + robot.state_keys):
            raise _UnavailableError(f"lerobot needs observations under its own keys, such as {STATE}")


def _lerobot_batch(observation: Arrays, translator: Translator) -> dict[str, Any]:
    """As its data sets give a frame. It chooses among the entries itself, since Trilith's choice may be wrong."""
    batch: dict[str, Any] = {"task": prompt_in(observation, translator.default_prompt)}
    for key, array in observation.items():
        if key.startswith("observation.") and array.dtype.kind in "buif":
            is_image = array.ndim >= 3 and array.size > array.shape[-1]
            batch[key] = _lerobot_image(array) if is_image else torch.from_numpy(array.astype(np.float32).ravel())
    return batch


def _lerobot_image(frame: NDArray[Any]) -> Tensor:
    image = torch.from_numpy(frame.astype(np.float32)).view(frame.shape[-3:]) / (255 if frame.dtype == np.uint8 else 1)
    return image if len(image) == 3 else image.permute(2, 0, 1)


@contextlib.contextmanager
def _lerobot_s_failure(kind: type[CommandError], problem: str) -> Iterator[None]:
    """It raises many kinds of error. If its weights do not load, it only prints that, among much else."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            yield
    except Exception as error:
        raise kind(f"lerobot {problem}: {type(error).__name__}: {_shortened(str(error))}") from error
    if (start := printed.getvalue().find("Could not load")) >= 0:
        raise kind(f"lerobot {problem}: {_shortened(printed.getvalue()[start:])}")


def _shortened(text: str) -> str:
    return " ".join(text.split())[:300]

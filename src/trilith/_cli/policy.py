"""`Policy.load`'s options on the command line, for every command that loads a checkpoint."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from trilith._cli.console import CommandError, DeviceOption, choose_device, remark_if_no_gpu

if TYPE_CHECKING:
    from trilith.pi05 import Policy

CalibrationOption = Annotated[str | None, Option(help="For fp8, a file from trilith calibrate.")]


class Load(NamedTuple):
    """A call takes those of `Policy.load`'s options that the command chooses itself."""

    checkpoint: str
    options: dict[str, Any]
    requested_device: str | None

    def __call__(self, **own: Any) -> "Policy":
        """Read the checkpoint."""
        from trilith.pi05 import Policy

        policy = Policy.load(self.checkpoint, **self.options, **own)
        remark_if_no_gpu(self.requested_device)
        return policy


def _loader(
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="A folder, or a name on the hub.")],
    device: DeviceOption = None,
    openpi_config: Annotated[str | None, Option(help="openpi's training config, such as pi05_droid.")] = None,
    tokenizer: Annotated[str | None, Option(help="PaliGemma's tokenizer.model or tokenizer.json.")] = None,
    norm_stats: Annotated[str | None, Option(help="A JSON file of statistics, in place of the checkpoint's.")] = None,
    base_model: Annotated[str | None, Option(help="The base of a PEFT adapter: a folder, or a hub name.")] = None,
    lora_merged: Annotated[bool | None, Option(help="openpi's LoRA adapters were merged before converting.")] = None,
    lora_scales: Annotated[str | None, Option(help="alpha / rank of JAX's attention adapters, as 1,1.")] = None,
    robot: Annotated[str | None, Option(help="libero, droid or aloha.")] = None,
    cameras: Annotated[str | None, Option(help="The images' keys, in order, with commas between.")] = None,
    state_keys: Annotated[str | None, Option(help="The state's keys, in order, with commas between.")] = None,
    action_size: Annotated[int | None, Option(help="How many columns of actions the robot takes.")] = None,
    relative_actions: Annotated[str | None, Option(help="Columns that add the state, as 0-5,7-12; or none.")] = None,
    state_in_prompt: Annotated[bool | None, Option(help="Spell out the state in the prompt.")] = None,
    convert_aloha: Annotated[bool | None, Option(help="Convert ALOHA's joint signs and grippers.")] = None,
    pad_state: Annotated[bool | None, Option(help="Fill up the state with zeros, as lerobot 0.4 did.")] = None,
    image_padding: Annotated[float | None, Option(help="The value around a frame; lerobot 0.4 had -3.")] = None,
    round_frequencies: Annotated[bool | None, Option(help="Round RoPE's frequencies to BF16.")] = None,
    chunk: Annotated[int | None, Option(help="The number of actions in one answer.")] = None,
    steps: Annotated[int | None, Option(help="The number of denoising steps.")] = None,
    max_delay: Annotated[int | None, Option(help="The longest prefix of actions in training.")] = None,
    default_prompt: Annotated[str | None, Option(help="For observations that have none.")] = None,
    reset_pose: Annotated[str | None, Option(help="Joint angles for the client, with commas between.")] = None,
    allow: Annotated[str | None, Option(help="Faults that are no errors, such as far_state,long_prompt.")] = None,
) -> Load:
    options = dict(locals())
    del options["checkpoint"]
    options |= {name: _keys_in(options[name]) for name in ("cameras", "state_keys", "allow")}
    options |= {name: _numbers_in(name, options[name]) for name in ("reset_pose", "lora_scales")}
    options["relative_actions"] = _columns_in(relative_actions)
    options["device"] = choose_device(device)
    return Load(checkpoint, options, device)


def loads_a_policy(command: Callable[..., None]) -> Callable[..., None]:
    """In place of its first parameter, a `Load`, the command gets the checkpoint and its options."""
    checkpoint, *shared = (loading := inspect.signature(_loader).parameters).values()
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def with_options(**given: Any) -> None:
        command(_loader(**{name: given.pop(name) for name in loading}), **given)

    parameters = [checkpoint, *own, *shared]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_options


def _keys_in(text: str | None) -> list[str] | None:
    return None if text is None else [key.strip() for key in text.split(",")]


def _columns_in(text: str | None) -> list[int] | None:
    if text is None:
        return None
    columns: list[int] = []
    for part in [] if text == "none" else text.split(","):
        span = re.fullmatch(r" *([0-9]{1,2})(?:-([0-9]{1,2}))? *", part)
        if not span or not (more := range(int(span[1]), int(span[2] or span[1]) + 1)):
            raise CommandError(f"--relative-actions is {text!r}, but columns such as 0-5,7-12, or none, are needed")
        columns += more
    return columns


def _numbers_in(name: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError as error:
        option = name.replace("_", "-")
        raise CommandError(f"--{option} is {text!r}, but numbers with commas between are needed") from error

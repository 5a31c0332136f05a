"""`trilith serve`."""

import ipaddress
import logging
import os
import re
import socket
import warnings
from typing import Annotated

import typer
from typer import Option

from trilith._cli.console import CommandError, DeviceOption, choose_device, remark, remark_if_no_gpu
from trilith._runtime.extras import require_extra

_LIBRARIES = ("aiohttp", "msgpack", "huggingface_hub", "safetensors", "sentencepiece")
_KEY_VARIABLE = "TRILITH_API_KEY"


def serve(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A folder, or a name on the hub.")],
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar=_KEY_VARIABLE, help="Refuse clients without it.")] = None,
    default_prompt: Annotated[str | None, Option(help="For observations that have none.")] = None,
    max_message_mib: Annotated[int, Option(min=1, max=1024, help="The largest message to take.")] = 32,
    dtype: Annotated[str, Option(help="bf16, fp16 or fp8.")] = "bf16",
    device: DeviceOption = None,
    calibration: Annotated[str | None, Option(help="For fp8, a file from save_calibration.")] = None,
    tokenizer: Annotated[str | None, Option(help="PaliGemma's tokenizer.model.")] = None,
    norm_stats: Annotated[str | None, Option(help="A JSON file of statistics, in place of the checkpoint's.")] = None,
    robot: Annotated[str | None, Option(help="libero, droid or aloha.")] = None,
    cameras: Annotated[str | None, Option(help="The images' keys, in order, with commas between.")] = None,
    state_keys: Annotated[str | None, Option(help="The state's keys, in order, with commas between.")] = None,
    action_size: Annotated[int | None, Option(help="How many columns of actions the robot takes.")] = None,
    relative_actions: Annotated[str | None, Option(help="Columns that add the state, as 0-5,7-12; or none.")] = None,
    state_in_prompt: Annotated[bool | None, Option(help="An openpi checkpoint needs one of these.")] = None,
    convert_aloha: Annotated[bool | None, Option(help="Convert ALOHA's joint signs and grippers.")] = None,
    pad_state: Annotated[bool | None, Option(help="Fill up the state with zeros, as lerobot 0.4 did.")] = None,
    image_padding: Annotated[float | None, Option(help="The value around a frame; lerobot 0.4 had -3.")] = None,
    round_frequencies: Annotated[bool | None, Option(help="Round RoPE's frequencies to BF16.")] = None,
    chunk: Annotated[int | None, Option(help="The number of actions in one answer.")] = None,
    steps: Annotated[int | None, Option(help="The number of denoising steps.")] = None,
) -> None:
    """Serve pi0.5 to openpi clients."""
    require_extra("serve", *_LIBRARIES)
    if api_key is None and _KEY_VARIABLE in os.environ:  # Typer takes an empty one for none
        raise CommandError(f"{_KEY_VARIABLE} is empty: give it a key, or unset it to serve without one")
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise CommandError("--api-key must be one or more printable ASCII characters, without spaces")
    from aiohttp import web

    from trilith.pi05 import Policy
    from trilith.pi05._server import Server

    target = choose_device(device)
    with _reserved(host, port) as listener, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: remark(f"warning: {message}")
        policy = Policy.load(
            checkpoint,
            dtype=dtype,
            device=target,
            calibration=calibration,
            tokenizer=tokenizer,
            norm_stats=norm_stats,
            robot=robot,
            cameras=_keys_in(cameras),
            state_keys=_keys_in(state_keys),
            action_size=action_size,
            relative_actions=_columns_in(relative_actions),
            state_in_prompt=state_in_prompt,
            convert_aloha=convert_aloha,
            pad_state=pad_state,
            image_padding=image_padding,
            round_frequencies=round_frequencies,
            chunk=chunk,
            steps=steps,
        )
        remark_if_no_gpu(device)
        policy.warm_up()
        server = Server(policy, api_key=api_key, default_prompt=default_prompt, max_bytes=max_message_mib << 20)
        logging.getLogger("trilith").addHandler(_Remarks())
        web.run_app(server.application(), sock=listener, access_log=None, print=lambda _: _announce(listener, api_key))


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        remark(self.format(record))


def _reserved(host: str, port: int) -> socket.socket:
    """Bound before the long load, so that a port in use is met at once. Until it listens, clients are refused."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host or "127.0.0.1", port))  # to a socket, no address means every address
    except (OSError, TypeError) as error:
        listener.close()
        raise CommandError(f"cannot listen on {host} at port {port}: {error}") from error
    return listener


def _announce(listener: socket.socket, api_key: str | None) -> None:
    address, port = listener.getsockname()[:2]
    if api_key is None and not ipaddress.ip_address(address).is_loopback:
        remark("there is no --api-key, so anyone who can reach this address can use the policy")
    remark(f"serving on ws://{f'[{address}]' if ':' in address else address}:{port}")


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

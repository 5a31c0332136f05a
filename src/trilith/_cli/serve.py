"""`trilith serve`."""

import ipaddress
import logging
import os
import re
import socket
from typing import Annotated

from typer import Option

from trilith._cli.console import CommandError, remark
from trilith._cli.policy import CalibrationOption, Load, loads_a_policy
from trilith._errors import require_extra

_LIBRARIES = ("aiohttp", "msgpack", "huggingface_hub", "safetensors", "sentencepiece")
_KEY_VARIABLE = "TRILITH_API_KEY"


@loads_a_policy
def serve(
    load: Load,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar=_KEY_VARIABLE, help="Refuse clients without it.")] = None,
    max_message_mib: Annotated[int, Option(min=1, max=1024, help="The largest message to take.")] = 32,
    dtype: Annotated[str, Option(help="bf16, fp16 or fp8.")] = "bf16",
    calibration: CalibrationOption = None,
    on_saturation: Annotated[str | None, Option(help="For fp8: answer such a call in bf16, or raise.")] = None,
) -> None:
    """Serve pi0.5 to openpi clients."""
    require_extra("serve", *_LIBRARIES)
    if api_key is None and _KEY_VARIABLE in os.environ:  # Typer takes an empty one for none
        raise CommandError(f"{_KEY_VARIABLE} is empty: give it a key, or unset it to serve without one")
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise CommandError("--api-key must be one or more printable ASCII characters, without spaces")
    from aiohttp import web

    from trilith.pi05._server import Server

    with _reserved(host, port) as listener:
        policy = load(dtype=dtype, calibration=calibration, on_saturation=on_saturation)
        policy.warm_up()
        server = Server(policy, api_key=api_key, max_bytes=max_message_mib << 20)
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

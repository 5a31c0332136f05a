"""What the commands share: their messages and their device."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress

from trilith._jit.device import gpu_index

DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if there is one]")]


class CommandError(Exception):
    """The command cannot go on. The message names the cause."""


def remark(message: str) -> None:
    """Print one line to standard error. Control characters, as a file's name or content may hold, are escaped."""
    printable = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in message)
    typer.echo(f"trilith: {printable}", err=True)


@contextmanager
def progress(first_step: str = "compiling") -> Iterator[Callable[[str, int], None]]:
    """A bar, on a terminal only. What is yielded advances it, given the step's name and how many there are."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as shown:
        bar = shown.add_task(first_step, total=None)
        yield lambda name, total: shown.update(bar, description=name, total=total, advance=1)


def choose_device(requested: str | None, option: str = "--device") -> torch.device:
    """The device that was asked for; else the current GPU; else the CPU."""
    if requested is not None and not re.fullmatch(r"cpu|cuda(:[0-9]+)?", requested):
        raise CommandError(f"{option} is {requested!r}, but cpu, cuda or cuda:N is needed")
    if requested == "cpu" or (requested is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    return torch.device("cuda", gpu_index(requested))


def remark_if_no_gpu(requested: str | None) -> None:
    """Say so if the CPU stands in for a GPU."""
    if requested is None and not torch.cuda.is_available():
        remark("no CUDA GPU found, so this runs on the CPU, with PyTorch's routines and not Trilith's kernels")

"""What the commands on matrices in files share: their options, checks and report."""

import enum
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
import torch
import typer
from torch import Tensor

from trilith._bench.machine import device_name, free_bytes, wait_for
from trilith._cli.console import CommandError

_WORKING_COPIES = 4  # the matrices as stored and as factored, the factors, and the checks' or kernels' workspace
_COPIES_BESIDE_A_GPU = 2

Results = TypeVar("Results")


class FloatType(enum.StrEnum):
    """The types that can be factored."""

    float32 = "float32"
    float64 = "float64"


FORMATS = "A .npy, .safetensors or .mtx[.gz|.bz2] file."
OutputOption = Annotated[Path, typer.Option("--output", "-o", help="Where to write, in any of those formats.")]
TypeOption = Annotated[FloatType | None, typer.Option(help="The type to work in. [default: as stored]")]


def working_type(stored_type: torch.dtype, requested: FloatType | None) -> torch.dtype:
    """At least float32."""
    working: torch.dtype = getattr(torch, requested) if requested else torch.promote_types(stored_type, torch.float32)
    return working


def check_square(file: Path, shape: tuple[int, ...]) -> None:
    """Before any data is read."""
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise CommandError(f"{file}: its shape is {shape}, but a square matrix or a batch of them is needed")


def check_memory(subject: str, shapes: Sequence[Sequence[int]], element_bytes: int, device: torch.device) -> None:
    """Require room for the work on arrays of these shapes."""
    copies = {torch.device("cpu"): _COPIES_BESIDE_A_GPU} | {device: _WORKING_COPIES}
    for place, count in copies.items():
        needed, free = count * sum(map(math.prod, shapes)) * element_bytes, free_bytes(place)
        if needed > free:
            raise CommandError(
                f"{subject} does not fit in the memory of the {device_name(place)}: "
                f"it needs {needed / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are free"
            )


def refuse_entries(bad: Tensor, stored: Tensor, source: str, problem: str) -> None:
    """Stop at the first bad entry, and quote it as it was stored."""
    if (at := first_index(bad)) is not None:
        which = name_matrix(at[:-2]) if len(at) > 1 else "the vector"
        raise CommandError(f"{source}: {which} {problem}: entry {list(at[-2:])} is {stored[at].item()}")


def first_index(flags: Tensor) -> tuple[int, ...] | None:
    """Where the first true flag is, if there is one."""
    if not flags.any():
        return None
    return tuple(map(int, np.unravel_index(int(flags.flatten().view(torch.uint8).argmax()), flags.shape)))


def name_matrix(index: Sequence[int]) -> str:
    """How messages call a member of the batch."""
    return f"matrix {list(index)}" if index else "the matrix"


def hint_for(dtype: torch.dtype) -> str:
    """Ends the message about a matrix that has failed."""
    return " in float32 (if it is only ill-conditioned, try --dtype float64)" if dtype == torch.float32 else ""


def timed(work: Callable[[], Results], device: torch.device) -> tuple[Results, float]:
    """Its results, and the seconds that they took."""
    if device.type == "cuda":
        work()  # so that the time leaves out compilation
    wait_for(device)
    start = time.perf_counter()
    results = work()
    wait_for(device)
    return results, time.perf_counter() - start


def report(result: Tensor, seconds: float, **errors: Tensor) -> None:
    """Of each kind of error it prints the worst."""
    typer.echo(f"size            {' x '.join(map(str, result.shape))}, {str(result.dtype).removeprefix('torch.')}")
    typer.echo(f"device          {device_name(result.device)}")
    typer.echo(f"time            {seconds * 1e3:.3f} ms")
    for kind, each in errors.items():
        typer.echo(f"{kind + ' error':16}{each.max().item() if each.numel() else 0:.1e}")

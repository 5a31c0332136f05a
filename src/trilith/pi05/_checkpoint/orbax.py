"""Orbax's folders. Orbax starts JAX, which would take the GPU's memory and keep it, so another process reads them."""

import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from trilith.pi05._checkpoint import orbax_reader
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._errors import CheckpointError

METADATA = "_METADATA"
UNFINISHED = ".orbax-checkpoint-tmp"
"""In a folder's name, until Orbax has written all of it."""

_TYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
_LONGEST_CAUSE = 400


def names_in(folder: Path) -> list[str]:
    """Of its arrays, with slashes between the keys. This needs only one small file, and no Orbax."""
    tree = Settings.read(folder / METADATA).section("tree_metadata")
    try:
        return [_name(key["key"] for key in leaf["key_metadata"]) for leaf in tree.left.values()]
    except (KeyError, TypeError) as error:
        raise CheckpointError(f"{tree.where} is not Orbax's list of arrays") from error


def read_arrays(folder: Path) -> dict[str, Tensor]:
    """By those names, and in the types that they were stored in."""
    command = [sys.executable, "-P", orbax_reader.__file__, str(folder.resolve())]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as reader:
            assert isinstance(reader.stdout, io.BufferedReader)
            try:
                arrays = dict(_received(reader.stdout, folder))
            except BaseException:
                reader.kill()
                raise
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    if reader.returncode:
        raise _failure(folder, reader.returncode, last_line)
    return arrays


def _name(keys: Iterable[str]) -> str:
    """The trainer's keys end in value, and those of the released checkpoints do not."""
    return "/".join(keys).removeprefix("params/").removesuffix("/value")


def _received(stream: io.BufferedReader, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """If it breaks off, the reader's status says so."""
    while (line := stream.readline()).endswith(b"\n"):
        keys, dtype, shape = json.loads(line)
        if dtype not in _TYPES:
            raise CheckpointError(f"{folder}: {_name(keys)} is {dtype}, but floats of 16 bits or more are needed")
        tensor = torch.empty(shape, dtype=_TYPES[dtype], device="cpu")
        stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        yield _name(keys), tensor


def _failure(folder: Path, status: int, last_line: str) -> CheckpointError:
    if status < 0 or "MemoryError" in last_line:
        return CheckpointError(f"Orbax was stopped while it read {folder}, with status {status}: has memory run out?")
    cause = last_line.partition(" [")[0][:_LONGEST_CAUSE]  # TensorStore goes on with its source's lines
    if cause.startswith(("ImportError", "ModuleNotFoundError")):
        return CheckpointError(f"Orbax does not start: in Trilith's folder, run pip install '.[jax]'. {cause}")
    return CheckpointError(
        f"Orbax cannot read {folder}. A file may be missing, cut short or a Git LFS pointer. {cause}"
    )

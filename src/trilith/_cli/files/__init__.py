"""Matrices in files. A file's name says its format. Nothing is ever unpickled."""

import errno
import zlib
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from trilith._cli.console import CommandError
from trilith._cli.files.format import Admit, Format, Key
from trilith._cli.files.matrix_market import MATRIX_MARKET
from trilith._cli.files.npy import NPY
from trilith._cli.files.safetensors import SAFETENSORS
from trilith._errors import require_extra
from trilith._files import check_writable, replacing

_FORMATS = (NPY, SAFETENSORS, MATRIX_MARKET)


def read(path: Path, key: Key, admit: Admit) -> Tensor:
    """A file's floating-point array, in its stored type; integers become float64."""
    file_format = _format_of(path)
    if not path.is_file():
        raise CommandError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    if key.name is not None and not file_format.has_keys:
        raise CommandError(f"{path}: {key.option} picks among several tensors, but a {file_format.name} file holds one")
    try:
        return file_format.read(path, key, admit)
    except (ValueError, OverflowError, EOFError, OSError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise MemoryError from error  # no fault of the file's
        raise CommandError(f"{path}: cannot be read as {file_format.name}: {error}") from error


def check_destination(path: Path, *inputs: Path) -> None:
    """Stop now if nothing could be written there, or an input would be lost."""
    if path.exists() and any(each.exists() and each.samefile(path) for each in inputs):
        raise CommandError(f"cannot write {path}: it is the input, which would be lost")
    _format_of(path)
    check_writable(path)


def check_room(path: Path, shape: Sequence[int]) -> None:
    """Stop now if the file's format has no room for an array of this shape."""
    file_format = _format_of(path)
    if len(shape) > 2 and not file_format.has_batches:
        raise CommandError(f"{path}: a {file_format.name} file holds one matrix, but the result is a batch")


def write(path: Path, key: str, tensor: Tensor) -> None:
    """Write a row-major CPU tensor, whole or not at all."""
    try:
        with replacing(path) as staged:
            _format_of(path).write(staged, key, tensor)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}") from error


def _format_of(path: Path) -> Format:
    for file_format in _FORMATS:
        if path.name.lower().endswith(file_format.suffixes):
            require_extra("files", file_format.library)
            return file_format
    known = ", ".join(suffix for file_format in _FORMATS for suffix in file_format.suffixes)
    raise CommandError(f"{path}: the name must end in one of {known}")

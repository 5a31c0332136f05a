"""What a file format provides."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

Admit = Callable[[tuple[int, ...], torch.dtype], None]
"""Sees an array's shape and type before its data is read, and raises to refuse it."""


class Key(NamedTuple):
    """Which of a file's tensors is wanted."""

    option: str
    """That by which the user says so."""
    name: str | None


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to store matrices. `read` raises ValueError for a damaged file, and `write` OSError if it fails."""

    name: str
    suffixes: tuple[str, ...]
    library: str
    has_keys: bool
    has_batches: bool
    read: Callable[[Path, Key, Admit], Tensor]
    write: Callable[[Path, str, Tensor], None]

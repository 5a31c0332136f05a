"""Compiled kernels on disk. The cache only saves time, so no fault in it is an error."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from trilith._runtime.files import replacing

_FORMAT = "kernels-v1"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under a key; or, if they are missing or damaged, what `build` returns."""
    entry = directory() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        # The driver trusts an image's own lengths, and may crash on a damaged one.
        if stored == _with_digest(stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    built = build()
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with replacing(entry) as staged:
            staged.write_bytes(_with_digest(built))
    return built


def directory() -> Path:
    """Where entries are kept."""
    return root() / _FORMAT


def root() -> Path:
    """Trilith's folder for all that can be made again."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    return Path(os.environ.get("TRILITH_CACHE_DIR") or user_cache / "trilith")


def _with_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest() + content

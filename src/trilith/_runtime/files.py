"""Files that appear whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file name to write to. If the block succeeds, that file takes the place of `path` in one step."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".trilith-") as folder:
        staged = Path(folder, path.name)
        yield staged
        staged.replace(target)

"""A program that writes an Orbax folder's arrays to its output: for each a line of JSON, and then its bytes.

It runs in a process of its own, and imports nothing of Trilith's.
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

Keys = tuple[str, ...]


def restored(folder: Path) -> dict[Keys, NDArray[Any]]:
    """On the host, however the devices of training shared them."""
    import jax
    from orbax import checkpoint

    with checkpoint.PyTreeCheckpointer() as reader:
        found = reader.metadata(folder)
        if (listed := getattr(found, "item_metadata", found)) is None:  # later versions wrap it, and hide its errors
            raise FileNotFoundError("the arrays cannot be listed: see manifest.ocdbt and the folder d")
        tree = listed.tree
        as_numpy = jax.tree.map(lambda _: checkpoint.RestoreArgs(restore_type=np.ndarray), tree)
        return dict(_leaves(reader.restore(folder, args=checkpoint.args.PyTreeRestore(tree, restore_args=as_numpy))))


def _leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, NDArray[Any]]]:
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from _leaves(branch, (*keys, str(key)))
    else:
        yield keys, np.asarray(tree)


def _send(arrays: dict[Keys, NDArray[Any]], output: BinaryIO) -> None:
    """Each is freed once it is sent, so the two processes together hold little more than one copy."""
    while arrays:
        keys, array = arrays.popitem()
        output.write(json.dumps([keys, array.dtype.name, array.shape]).encode() + b"\n")
        output.write(array.ravel().view(np.uint8).data)


def _main() -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print must not get between the arrays
    try:
        with output:
            _send(restored(Path(sys.argv[1])), output)
    except Exception as error:  # Orbax and TensorStore raise many kinds, and wrap the one that tells
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(f"\n{type(cause).__name__}: {' '.join(str(cause).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # reads that are still under way would print after that line


if __name__ == "__main__":
    _main()

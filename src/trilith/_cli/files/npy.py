"""NumPy's .npy files."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from torch import Tensor

from trilith._cli.files.format import Admit, Format, Key


def _read(path: Path, _key: Key, admit: Admit) -> Tensor:
    try:
        stored = np.lib.format.open_memmap(path, mode="r")
    except (SyntaxError, TokenError, TypeError) as error:
        raise ValueError("its header is damaged") from error
    except ValueError as error:
        if "mmap length" in str(error):
            raise ValueError("it is cut short") from error
        if "Python objects" in str(error):
            raise ValueError("it holds pickled Python objects, but real numbers are needed") from error
        raise
    if stored.dtype.kind not in "biuf":
        raise ValueError(f"it holds {stored.dtype}, but real numbers are needed")
    keeps_its_size = stored.dtype.kind == "f" and stored.itemsize < 8
    native = np.dtype(f"f{stored.itemsize if keeps_its_size else 8}")
    admit(stored.shape, getattr(torch, native.name))
    with np.errstate(over="ignore"):  # a long double out of range becomes inf, which is reported later
        return torch.from_numpy(np.array(stored, dtype=native, order="C"))


def _write(path: Path, _key: str, tensor: Tensor) -> None:
    with path.open("wb") as file:
        np.save(file, tensor.numpy())


NPY = Format(
    name="NumPy", suffixes=(".npy",), library="numpy", has_keys=False, has_batches=True, read=_read, write=_write
)

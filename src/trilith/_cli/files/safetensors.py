""".safetensors files."""

from pathlib import Path

import torch
from torch import Tensor

from trilith._cli.console import CommandError
from trilith._cli.files.format import Admit, Format, Key

_READ_AS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16} | dict.fromkeys(
    ("BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"), torch.float64
)
_KEYS_SHOWN = 8


def _read(path: Path, key: Key, admit: Admit) -> Tensor:
    from safetensors import SafetensorError, safe_open

    try:
        # PyTorch's reader would reserve memory for the whole file before a shape could be refused.
        with safe_open(path, "numpy") as file:
            name = _choose_key(path, key, file.keys())
            header = file.get_slice(name)
            shape, stored_type = tuple(header.get_shape()), header.get_dtype()
        if stored_type not in _READ_AS:
            raise ValueError(f"{name!r} is {stored_type}, but integers or floats of 16 bits or more are needed")
        admit(shape, _READ_AS[stored_type])
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(error) from error
    return tensor.to(_READ_AS[stored_type], copy=True)


def _choose_key(path: Path, wanted: Key, keys: list[str]) -> str:
    option, key = wanted
    if not keys:
        raise ValueError("it holds no tensor")
    if key is None and len(keys) == 1:
        return keys[0]
    if key is not None and key in keys:
        return key
    problem = f"it holds {len(keys)} tensors" if key is None else f"it has no tensor {key!r}"
    shown = ", ".join(map(repr, keys[:_KEYS_SHOWN])) + (", ..." if len(keys) > _KEYS_SHOWN else "")
    raise CommandError(f"{path}: {problem}; choose with {option} among {shown}")


def _write(path: Path, key: str, tensor: Tensor) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    path.touch()
    usual_mode = path.stat().st_mode  # save_file makes its files private
    try:
        save_file({key: tensor}, path)
    except SafetensorError as error:
        raise OSError(error) from error
    path.chmod(usual_mode)


SAFETENSORS = Format(
    name="safetensors",
    suffixes=(".safetensors",),
    library="safetensors",
    has_keys=True,
    has_batches=True,
    read=_read,
    write=_write,
)

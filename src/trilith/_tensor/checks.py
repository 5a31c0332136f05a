"""Checks of the caller's arguments. Each error gives the argument's name, what it was and what is needed."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeGuard

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from trilith._errors import ArgumentError, ArgumentTypeError, UnsupportedArgumentError
from trilith._tensor.dtypes import ALL_TYPES, FLOAT_TYPES, FP8_TYPES
from trilith._tensor.layouts import broadcast_batch, broadcast_shapes

Precision = Literal["full", "fast"]

Term = Tensor | float | None
"""A factor that has been checked. None stands for 1."""


class Array(Protocol):
    """A tensor, or an array of NumPy, CuPy, JAX or any other library that speaks DLPack."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


Scalar = float | Array
"""A Python number; or an array of one element, which is read when the kernel runs."""


def as_input(name: str, value: Array) -> Tensor:
    """A dense tensor over the caller's array."""
    if isinstance(value, Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise UnsupportedArgumentError(f"{name} is a sparse or nested tensor, but a dense one is needed")
        return value
    if axes := backward_axes(value):
        # PyTorch has no negative strides, and aborts the process on being given one.
        return _import(name, _flipped(value, axes)).flip(axes)
    return _import(name, value)


def as_writable(name: str, value: Array) -> Tensor:
    """A dense tensor through which the caller's array may be written."""
    if not isinstance(value, Tensor) and hasattr(value, "__dlpack__"):
        if not _is_writable(value):
            raise ArgumentError(f"{name} is an immutable {type(value).__name__}, but a writable array is needed")
        if backward_axes(value):
            raise ArgumentError(f"{name} has a negative stride, but an output needs positive ones")
    return as_input(name, value)


def as_square(name: str, value: Array) -> Tensor:
    """Require FP32 or FP64 of shape (..., n, n)."""
    tensor = as_input(name, value)
    shape = tensor.shape
    if len(shape) < 2:
        raise ArgumentError(f"{name} has shape {tuple(shape)}, but must have at least 2 dimensions")
    if shape[-1] != shape[-2]:
        raise ArgumentError(f"{name} has shape {tuple(shape)}, but must be batches of square matrices")
    if tensor.dtype is not torch.float32 and tensor.dtype is not torch.float64:
        raise UnsupportedArgumentError(f"{name} is {tensor.dtype}, but torch.float32 or torch.float64 is needed")
    return tensor


def is_integer(value: Any) -> TypeGuard[int]:
    """Whether a value is an integer, and not a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_count(name: str, value: Any, least: int = 1) -> int:
    """Require an integer from `least` up."""
    if not is_integer(value) or value < least:
        raise ArgumentError(f"{name} is {value!r}, but an integer from {least} up is needed")
    return int(value)


def check_flag(name: str, value: bool) -> None:
    """Require a bool: a string such as "L" would count as true."""
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}, but True or False is needed")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Require one of an option's values."""
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}, but one of {', '.join(map(repr, choices))} is needed")


def check_precision(precision: Precision) -> None:
    """Require one of the two precisions."""
    if precision not in ("full", "fast"):
        raise ArgumentError(f'precision is {precision!r}, but "full" or "fast" is needed')


def _import(name: str, value: Array) -> Tensor:
    if not hasattr(value, "__dlpack__"):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, but a tensor or a DLPack array is needed")
    try:
        tensor = from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
    if tensor.data_ptr() % tensor.itemsize:
        raise ArgumentError(f"{name} is at address {tensor.data_ptr():#x}, but must be aligned to its element size")
    return tensor


def backward_axes(value: Array) -> list[int]:
    """The axes with a negative stride."""
    return [axis for axis, stride in enumerate(getattr(value, "strides", None) or ()) if stride < 0]


def _flipped(value: Any, axes: list[int]) -> Any:
    return value[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(value.ndim))]


def _is_writable(value: Array) -> bool:
    """DLPack's read-only flag is lost on the way into PyTorch, so ask the array interfaces."""
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if interface := getattr(value, protocol, None):
            _, read_only = interface["data"]
            return not read_only
    return False


def as_operand(name: str, value: Array, dimensions: int, dtypes: Sequence[torch.dtype] = ALL_TYPES) -> Tensor:
    """Require one of the types, and at least so many dimensions."""
    tensor = as_input(name, value)
    if tensor.dtype not in dtypes:
        raise UnsupportedArgumentError(f"{name} is {tensor.dtype}, but one of {_listed(dtypes)} is needed")
    if tensor.ndim < dimensions:
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must have at least {dimensions} dimensions")
    return tensor


def check_alike(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    """Require the same device and type. The two FP8 types may be mixed."""
    if tensor.device != first.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    if tensor.dtype != first.dtype and not (tensor.dtype in FP8_TYPES and first.dtype in FP8_TYPES):
        raise ArgumentError(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")


def product_shape(a: Sequence[int], b: Sequence[int], described: str) -> tuple[int, ...]:
    """The shape of a product, in which vectors count as matrices. `described` names the operands in a message."""
    left, right = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    batch = broadcast_batch(left, right)
    if left[-1] != right[-2] or batch is None:
        raise ArgumentError(f"{described} has shapes {tuple(a)} and {tuple(b)}, which cannot be multiplied")
    return *batch, left[-2], right[-1]


def result_type(operand: torch.dtype, out_dtype: torch.dtype | None, name: str = "out_dtype") -> torch.dtype:
    """By default the operands' type, and bfloat16 for FP8. Float64 does not mix with the others."""
    if out_dtype is None:
        return torch.bfloat16 if operand in FP8_TYPES else operand
    if out_dtype not in ALL_TYPES or (out_dtype == torch.float64) != (operand == torch.float64):
        allowed = [each for each in ALL_TYPES if (each == torch.float64) == (operand == torch.float64)]
        raise UnsupportedArgumentError(f"{name} is {out_dtype!r}, but {operand} operands can give {_listed(allowed)}")
    return out_dtype


def as_scalar(name: str, value: Scalar, device: torch.device) -> Term:
    """A float, or a tensor of no dimensions on the device. A factor of 1 becomes None."""
    if isinstance(value, (float, int, numbers.Real)):  # the first two are quicker to ask
        return None if value == 1 else float(value)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentTypeError(f"{name} is {value!r}, but a real number or a tensor is needed")
    tensor = as_operand(name, value, 0, FLOAT_TYPES)
    if tensor.numel() != 1:
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must be one number")
    return as_term(name, tensor.reshape(()) if tensor.ndim else tensor, (), device)


def as_term(name: str, value: Array | None, shape: Sequence[int], device: torch.device) -> Tensor | None:
    """A tensor on the device that broadcasts to a shape."""
    if value is None:
        return None
    tensor = as_operand(name, value, 0, FLOAT_TYPES)
    if tensor.device != device:
        raise ArgumentError(f"{name} is on {tensor.device}, but the operands are on {device}")
    if broadcast_shapes(tensor.shape, shape) != tuple(shape):
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must broadcast to {tuple(shape)}")
    return tensor


def _listed(dtypes: Sequence[torch.dtype]) -> str:
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)

"""A Triton kernel and the shape of one launch.

Of an int among its arguments the compiler learns whether it is 1, or a whole number of vectors.
None, a str and a bool are constants of the compilation.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trilith._jit.arguments import (
    ALIGNMENT,
    Count,
    Fixed,
    Number,
    Pointer,
    TensorMap,
    Words,
    leaves,
    map_leaves,
    words_of,
)

TYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Typed:
    """What the compiler knows of a parameter, in Triton's notation."""

    name: str
    multiple_of: int = 1
    parameters: int = 1


@dataclass(frozen=True, eq=False)
class TritonKernel:
    """One compilation. Equal ones are the same object, so that a launch hashes only an address."""

    function: Any
    signature: tuple[Any, ...]
    """The arguments' tree, with `Typed` and `Fixed` leaves."""
    warps: int
    stages: int


class TritonLaunch(NamedTuple):
    """A kernel on a one-dimensional grid, and its parameters as the driver takes them."""

    kernel: TritonKernel
    programs: int
    arguments: tuple[Any, ...]
    words: Words

    def only_if(self, condition: Pointer) -> "TritonLaunch":
        """The same, with a kernel that does nothing if this int is zero. Its last parameter takes that, or None."""
        kernel, arguments = self.kernel, (*self.arguments[:-1], condition.unaligned())
        assert kernel.function.arg_names[-1] == "condition", f"{kernel.function.__name__} cannot be skipped"
        return triton_launch(kernel.function, self.programs, *arguments, warps=kernel.warps, stages=kernel.stages)


def triton_launch(function: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1) -> TritonLaunch:
    """Work out all that the launches of a `triton.jit` function with these arguments have in common."""
    element_sizes = {leaf.dtype.itemsize for _, leaf in leaves(arguments) if isinstance(leaf, Pointer)}
    known_of = functools.partial(_known_of, vectors=[ALIGNMENT // size for size in element_sizes])
    flat: list[Any] = []
    for _, leaf in leaves(arguments):
        if isinstance(leaf, TensorMap):
            flat += [leaf, *leaf.shape, *leaf.strides]
        elif isinstance(known_of(leaf), Typed):
            flat.append(leaf.value if isinstance(leaf, Count) else leaf)
    details = map_leaves(known_of, arguments), warps, stages
    # By the plain function: to hash Triton's would fix its key in the disk cache, which is the compiler's job.
    kernel = _KERNELS.setdefault((function.fn, *details), TritonKernel(function, *details))
    return TritonLaunch(kernel, programs, arguments, words_of(flat))


_KERNELS: dict[tuple[Any, ...], TritonKernel] = {}


def _known_of(leaf: Any, vectors: list[int]) -> Typed | Fixed:
    """`vectors` has the length of a vector in each of the kernel's types."""
    match leaf:
        case Pointer():
            return Typed(f"*{TYPE_NAMES[leaf.dtype]}", ALIGNMENT if leaf.is_aligned else 1)
        case Number():
            return Typed("fp64")
        case TensorMap():
            name = f"tensordesc<{TYPE_NAMES[leaf.data.dtype]}{list(leaf.tile)}>"
            return Typed(name, parameters=1 + 2 * len(leaf.tile))
        case Count():
            return _integer(leaf.value, [length for length in vectors if length <= leaf.longest_vector])
        case None | str() | bool() | 1:
            return Fixed(leaf)
        case int():
            return _integer(leaf, vectors)
        case Fixed():
            return leaf
    raise TypeError(f"{leaf!r} cannot be a kernel's argument")


def _integer(value: int, vectors: list[int]) -> Typed:
    """A 32-bit value has room to be rounded up or doubled."""
    multiple_of = max((length for length in vectors if value % length == 0), default=1)
    return Typed("i32" if value < 1 << 29 else "i64", multiple_of)

"""A Triton kernel and the shape of one launch.

A launch's arguments are a tree of named tuples, made once for each shape of problem. Its leaves are:

    Pointer, Number, TileMap    filled in at each launch, from values given by name
    Count                       an integer whose value the compiler never learns
    an int                      one of which it learns whether it is 1, or a whole number of vectors
    Fixed, None, a str, a bool  a constant of the compilation

So a call costs the host no more than writing a few addresses.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

ALIGNMENT = 16
"""The bytes in a vector: the most that one load can take."""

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
class Pointer:
    """An address, some bytes past the named value."""

    name: str
    dtype: torch.dtype
    offset: int = 0
    is_aligned: bool = True


@dataclass(frozen=True)
class Number:
    """A float64."""

    name: str


@dataclass(frozen=True, eq=False)
class TileMap:
    """What the copy engine (TMA) needs to read tiles of an array, with zeros beyond its edges. The last stride is 1."""

    data: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]


@dataclass(frozen=True)
class Count:
    """An integer whose changes should not cause compilations."""

    value: int
    counts_vectors: bool = False
    """Whether it pays to tell the compiler that this is a whole number of vectors, if it is."""


@dataclass(frozen=True)
class Fixed:
    """A constant of the compilation."""

    value: object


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
    parameters: tuple[int, ...]
    """With zeros at the places that the next three fields list."""
    pointers: tuple[tuple[int, str, int], ...]
    """Each with its name and offset."""
    numbers: tuple[tuple[int, str], ...]
    tile_maps: tuple[tuple[int, TileMap], ...]
    idle_buffers: list[Any]
    """For the driver's side to reuse."""


def triton_launch(function: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1) -> TritonLaunch:
    """Work out all that the launches of a `triton.jit` function with these arguments have in common."""
    element_sizes = {leaf.dtype.itemsize for _, leaf in leaves(arguments) if isinstance(leaf, Pointer)}
    known_of = functools.partial(_known_of, vectors=[ALIGNMENT // size for size in element_sizes])
    parameters: list[int] = []
    blanks = []
    for _, leaf in leaves(arguments):
        if isinstance(leaf, (Pointer, Number, TileMap)):
            blanks.append((len(parameters), leaf))
            parameters += [0, *leaf.shape, *leaf.strides] if isinstance(leaf, TileMap) else [0]
        elif isinstance(known_of(leaf), Typed):
            parameters.append(leaf.value if isinstance(leaf, Count) else leaf)
    kernel = _kernel(function, map_leaves(known_of, arguments), warps, stages)
    pointers = tuple((place, leaf.name, leaf.offset) for place, leaf in blanks if isinstance(leaf, Pointer))
    numbers = tuple((place, leaf.name) for place, leaf in blanks if isinstance(leaf, Number))
    tile_maps = tuple((place, leaf) for place, leaf in blanks if isinstance(leaf, TileMap))
    return TritonLaunch(kernel, programs, arguments, tuple(parameters), pointers, numbers, tile_maps, [])


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each leaf of nested tuples, after the indices that lead to it."""
    if isinstance(tree, tuple):
        for index, branch in enumerate(tree):
            yield from leaves(branch, (*path, index))
    else:
        yield path, tree


def map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    """The same nested tuples around other leaves."""
    if not isinstance(tree, tuple):
        return convert(tree)
    return getattr(tree, "_make", tuple)(map_leaves(convert, branch) for branch in tree)


_kernel = functools.cache(TritonKernel)


def _known_of(leaf: Any, vectors: list[int]) -> Typed | Fixed:
    """`vectors` has the length of a vector in each of the kernel's types."""
    match leaf:
        case Pointer():
            is_aligned = leaf.is_aligned and leaf.offset % ALIGNMENT == 0
            return Typed(f"*{TYPE_NAMES[leaf.dtype]}", ALIGNMENT if is_aligned else 1)
        case Number():
            return Typed("fp64")
        case TileMap():
            name = f"tensordesc<{TYPE_NAMES[leaf.data.dtype]}{list(leaf.tile)}>"
            return Typed(name, parameters=1 + 2 * len(leaf.tile))
        case Count():
            return _integer(leaf.value, vectors if leaf.counts_vectors else [])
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

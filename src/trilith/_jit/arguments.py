"""A launch's arguments: a tree of tuples, made once for each shape of problem.

Its `Pointer`, `Number` and `TensorMap` leaves are filled in for each call, from 64-bit values given by name.
"""

import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from trilith._rounding import round_up

ALIGNMENT = 16
"""The bytes in a vector: the most that one load can take."""

_LINE_BYTES = 128


class Workspace:
    """Memory that lasts for one run of a program, handed out in parts that start on cache lines."""

    def __init__(self, *, is_zeroed: bool = False) -> None:
        self.is_zeroed, self.nbytes = is_zeroed, 0

    def take(self, dtype: torch.dtype, count: int) -> "Pointer":
        """Room for so many elements."""
        start = Pointer(self, dtype, self.nbytes)
        self.nbytes += round_up(count * dtype.itemsize, _LINE_BYTES)
        return start


@dataclass(frozen=True)
class Pointer:
    """An address, some bytes into a named operand or a workspace."""

    name: str | Workspace
    dtype: torch.dtype
    offset: int = 0
    is_aligned: bool = True

    def __add__(self, elements: int) -> "Pointer":
        nbytes = elements * self.dtype.itemsize
        return replace(self, offset=self.offset + nbytes, is_aligned=self.is_aligned and nbytes % ALIGNMENT == 0)

    def unaligned(self) -> "Pointer":
        """The same, for a kernel that should not depend on its alignment."""
        return replace(self, is_aligned=False)


@dataclass(frozen=True)
class Number:
    """A float64."""

    name: str | float
    """A constant is its own name."""


@dataclass(frozen=True, eq=False)
class TensorMap:
    """What TMA needs to read tiles of an array, with zeros beyond its edges. The last stride is 1."""

    data: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]


@dataclass(frozen=True)
class Count:
    """An integer whose changes should not cause compilations."""

    value: int
    longest_vector: int = 1
    """In entries. It pays to tell the compiler if this is a whole number of vectors, up to that length."""


@dataclass(frozen=True)
class Fixed:
    """A constant of the compilation."""

    value: object


Name = str | float | Workspace

Values = Mapping[Name, int]
"""One run's addresses, and the bits of its numbers."""


class Words(NamedTuple):
    """Arguments as 64-bit words, with zeros at the places that the other two fields list."""

    known: "array[int]"
    named: tuple[tuple[int, Name, int], ...]
    """Pointers and numbers, each with its name and offset."""
    tensor_maps: tuple[tuple[int, TensorMap], ...]

    def names(self) -> set[Name]:
        """The names of the values that a launch needs."""
        return {name for _, name, _ in self.named} | {tiles.data.name for _, tiles in self.tensor_maps}

    def filled(self, values: Values) -> "array[int]":
        """A copy of `known` with the pointers and numbers."""
        words = self.known[:]
        for place, name, offset in self.named:
            words[place] = values[name] + offset
        return words


def words_of(flat: Iterable[Pointer | Number | TensorMap | int]) -> Words:
    """Give each leaf one word."""
    placed = list(enumerate(flat))
    assert not any(isinstance(leaf, float) for _, leaf in placed), "a float is passed as a Number"
    pointers = [(place, leaf.name, leaf.offset) for place, leaf in placed if isinstance(leaf, Pointer)]
    numbers = [(place, leaf.name, 0) for place, leaf in placed if isinstance(leaf, Number)]
    return Words(
        known=array("q", (leaf if isinstance(leaf, int) else 0 for _, leaf in placed)),
        named=(*pointers, *numbers),
        tensor_maps=tuple((place, leaf) for place, leaf in placed if isinstance(leaf, TensorMap)),
    )


def bits_of(number: float) -> int:
    """The value that fills in a `Number`. Unlike floats, two of these are equal just if they are the same."""
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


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

"""Operands as a build sees them, and their batches: broadcast, and folded into as few axes as will do."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import ALIGNMENT, Count, Number, Pointer, Workspace, map_leaves
from trilith._rounding import round_up

_SMALL_ELEMENTS = 80 * 80


class Operand(NamedTuple):
    """A strided view without values, or one number. Operands that start at one address have the same name."""

    data: Any
    """A `Pointer` or a `Number`."""
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()

    @classmethod
    def in_workspace(cls, workspace: Workspace, shape: Sequence[int], dtype: torch.dtype) -> "Operand":
        """A contiguous temporary."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(workspace.take(dtype, math.prod(shape)), shape, strides)

    @classmethod
    def with_aligned_rows(cls, workspace: Workspace, shape: Sequence[int], dtype: torch.dtype) -> "Operand":
        """The same, but for the padding that lets products move whole vectors."""
        padded = cls.in_workspace(workspace, (*shape[:-1], round_up(shape[-1], ALIGNMENT // dtype.itemsize)), dtype)
        return padded._replace(shape=shape)

    @property
    def dtype(self) -> torch.dtype:
        """A number is a float64."""
        return self.data.dtype if self.is_tensor else torch.float64

    @property
    def is_tensor(self) -> bool:
        """Whether it is in memory."""
        return isinstance(self.data, Pointer)

    @property
    def mT(self) -> "Operand":
        """Its transposes."""
        return self.viewed(lambda tensor: tensor.mT)

    def stride(self, axis: int) -> int:
        """Along an axis counted from the end; 0 where the operand is broadcast."""
        return self.strides[axis] if len(self.shape) >= -axis and self.shape[axis] != 1 else 0

    def starts_as(self, other: "Operand | None") -> bool:
        """Whether both start at the same address."""
        return other is not None and (self.data.name, self.data.offset) == (other.data.name, other.data.offset)

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Operand":
        """What one of PyTorch's views makes of it."""
        seen = view(torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta"))
        return Operand(self.data + seen.storage_offset(), seen.shape, seen.stride())

    def flat(self) -> "Operand":
        """Evenly spaced matrices, with one batch axis."""
        return self.viewed(lambda x: x.view(math.prod(x.shape[:-2]), *x.shape[-2:]))

    def split(self, parts: int, axis: int = -1) -> list["Operand"]:
        """Equal parts of one axis."""
        first = self.viewed(lambda tensor: tensor.tensor_split(parts, axis)[0])
        step = first.shape[axis] * self.strides[axis]
        return [first._replace(data=self.data + part * step) for part in range(parts)]


class Matrices(NamedTuple):
    """An operand as Triton's kernels take it. A row or column stride of None repeats one row or column."""

    data: Any
    """A pointer; or one number, which stands for every entry."""
    batch_strides: Any = ()
    """Innermost first, as are a batch's sizes."""
    row_stride: Any = None
    column_stride: Any = None
    offsets: Any = None
    """For matrices that lie anywhere: a pointer to each one's distance from `data`, in units of `offset_unit`."""
    offset_unit: Any = None
    by_rows: Any = None
    """A tensor map, if TMA can read the matrix as it is."""
    by_columns: Any = None
    """The same for its transpose."""
    by_pairs: Any = None
    """The same for rows that come in turn from its two halves."""


ABSENT = Matrices(None)
"""An operand that is left out. (Triton cannot compare a record with None.)"""


class Axis(NamedTuple):
    """One dimension, and each operand's stride along it."""

    size: int
    strides: Mapping[str, int]


class Operands:
    """A call's operands, broadcast against `out`. Those that are None are left out."""

    def __init__(self, out: Operand, **others: Operand | None) -> None:
        self.named = {"out": out} | {name: operand for name, operand in others.items() if operand is not None}
        self.shape = (1, 1, *out.shape)[-max(2, len(out.shape)) :]
        self.are_small = all(math.prod(operand.shape) <= _SMALL_ELEMENTS for operand in self.named.values())
        """Then the launch is the cost, so one compilation that knows nothing of layouts serves them all."""
        self.columns, self.rows, *self.unfolded = (
            Axis(self.shape[axis], {name: operand.stride(axis) for name, operand in self.named.items()})
            for axis in range(-1, -len(self.shape) - 1, -1)
        )
        self.batch = merged(self.unfolded)

    @property
    def members(self) -> int:
        """How many matrices the result has."""
        return math.prod(axis.size for axis in self.batch)

    def batch_sizes(self) -> tuple[Count, ...]:
        """The sizes of the batch's axes, innermost first."""
        return tuple(Count(axis.size) for axis in self.batch)

    def fold_batch_into_rows(self, shared: str) -> None:
        """Make one tall matrix of the members that have the same `shared` operand and follow each other in memory."""
        rows = Axis(self.rows.size, {**self.rows.strides, shared: 0})
        axes = merged([rows, *self.batch])
        if axes and axes[0].strides[shared] == 0:
            self.rows = Axis(axes[0].size, {**axes[0].strides, shared: self.rows.strides[shared]})
            self.batch = axes[1:]

    def as_one(self, axes: Iterable[Axis]) -> Axis | None:
        """Some axes as one; None unless they are evenly spaced in every operand."""
        folded = merged(axes) or [Axis(1, dict.fromkeys(self.named, 0))]
        return folded[0] if len(folded) == 1 else None

    def matrices(self, name: str) -> Matrices:
        """An operand that is read or written a whole tile at a time."""
        data = self.named[name].data
        if isinstance(data, Number):
            return Matrices(data)
        batch_strides = tuple(axis.strides[name] for axis in self.batch)
        strides = batch_strides if any(batch_strides) else (), self.rows.strides[name], self.columns.strides[name]
        return Matrices(data.unaligned(), *map_leaves(Count, strides)) if self.are_small else Matrices(data, *strides)

    def term(self, name: str) -> Matrices:
        """An operand that may be left out, and is read only once along what it repeats."""
        if name not in self.named:
            return ABSENT
        whole = self.matrices(name)
        return whole._replace(row_stride=whole.row_stride or None, column_stride=whole.column_stride or None)


def data_of(*operands: Operand | None) -> list[Any]:
    """Their pointers or numbers, with None for those that are left out."""
    return [None if operand is None else operand.data for operand in operands]


def size_along(size: int, *strides: int) -> Count:
    """A size. Its divisors are only worth a compilation if some operand is contiguous along it."""
    return Count(size, ALIGNMENT if 1 in strides else 1)


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Axes, innermost first, with neighbours joined where every operand allows it."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and all(axis.strides[name] == result[-1].size * s for name, s in result[-1].strides.items()):
            result[-1] = Axis(result[-1].size * axis.size, result[-1].strides)
        else:
            result.append(axis)
    return result

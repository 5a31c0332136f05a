"""Questions about strides, answered without touching the data."""

import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
from torch import Tensor

_MAX_OVERLAP_WORK = 100_000
_ANY_ADDRESS = 1 << 60

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def broadcast_shapes(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that both broadcast to, if there is one. PyTorch's own takes as long as a launch."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    result = list(longer)
    for axis, size in enumerate(shorter, len(longer) - len(shorter)):
        if result[axis] == 1:
            result[axis] = size
        elif size != 1 and size != result[axis]:
            return None
    return tuple(result)


def broadcast_batch(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The same for the dimensions before the last two."""
    return () if len(first) == len(second) == 2 else broadcast_shapes(first[:-2], second[:-2])


@functools.lru_cache(maxsize=4096)
def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from the first to the last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def bytes_spanned(tensor: Tensor) -> int:
    """How many bytes lie from a tensor's first to its last, both included."""
    return elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize


def distinct_members(matrices: Tensor) -> Tensor:
    """A view with size 1 along the batch axes that only repeat a matrix."""
    return matrices[tuple(slice(1 if stride == 0 else None) for stride in matrices.stride()[:-2])]


def same_view(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors have the same elements at the same addresses."""
    if first.data_ptr() != second.data_ptr() or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    axes = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or one == other for size, one, other in axes)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors on one device share a byte. Disjoint blocks of one matrix do not."""
    (start, end), (other_start, other_end) = _bounds(first), _bounds(second)
    if end <= other_start or other_end <= start:
        return False
    return _overlap(_layout_of(first), _layout_of(second), other_start - start)


def overlapping_pairs(tensors: Sequence[Tensor | None], written: int) -> Iterator[tuple[int, int]]:
    """The indices of each of the first `written` tensors and each other that it overlaps."""
    bounds = [(*_bounds(x), index, x) for index, x in enumerate(tensors) if x is not None and x.numel()]
    open_ranges: list[tuple[int, int, Tensor]] = []
    for start, end, index, tensor in sorted(bounds):
        open_ranges = [each for each in open_ranges if each[0] > start]
        for _, other, neighbour in open_ranges:
            if min(index, other) < written and overlap(tensor, neighbour):
                yield min(index, other), max(index, other)
        open_ranges.append((end, index, tensor))


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements of a tensor have the same address."""
    if tensor.is_contiguous() or (tensor.ndim > 1 and tensor.mT.is_contiguous()):
        return False
    # Two such elements first differ in some index, and can be shifted so that one has 0 there and before.
    rest = _addresses_of(_layout_of(tensor), 0)
    while rest.ndim:
        if _share_addresses(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def _bounds(tensor: Tensor) -> tuple[int, int]:
    """Its first byte's address, and the one after its last."""
    start = tensor.data_ptr()
    return start, start + bytes_spanned(tensor)


def _layout_of(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.itemsize


@functools.lru_cache(maxsize=4096)  # the blocks of one matrix are at few distances from each other
def _overlap(first: _Layout, second: _Layout, distance: int) -> bool:
    return _share_addresses(_addresses_of(first, 0), _addresses_of(second, distance))


def _addresses_of(layout: _Layout, start: int) -> np.ndarray:
    """An array with no memory behind it: never read it."""
    shape, strides, itemsize = layout
    interface = {
        "version": 3,
        "data": (_ANY_ADDRESS + start, True),
        "shape": tuple(shape),
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_addresses(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True

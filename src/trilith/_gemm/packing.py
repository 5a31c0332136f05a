"""The workspace and the launches that turn a product's FP32 operands into planes."""

import math
from typing import NamedTuple

import torch

from trilith._gemm.kernels.matrices import Matrices
from trilith._gemm.kernels.planes import SIDE, Packing, Planes, measure_kernel, pack_kernel
from trilith._gemm.kernels.product import Problem
from trilith._runtime.triton_kernel import Count, Pointer, TritonLaunch, triton_launch

_WORD_BYTES = 4
_LINE_WORDS = 32


class Packed(NamedTuple):
    """What the product kernel is told, the launches before it, and their workspaces in 32-bit words."""

    planes: Planes
    kernels: tuple[TritonLaunch, ...]
    zeroed: dict[str, int]
    uninitialised: dict[str, int]


NOT_PACKED = Packed(Planes(), (), {}, {})


class _Workspace:
    """Hands out consecutive parts of one allocation."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype, self.words = name, dtype, 0

    def take(self, batch: tuple[Count, ...], entries: int) -> tuple[Pointer, tuple[int, ...]]:
        """Room for so many entries a member; and its batch strides, which are 0 along a size of 1."""
        sizes = [size.value for size in batch]
        strides = tuple(entries * math.prod(sizes[:axis]) * (size > 1) for axis, size in enumerate(sizes))
        start = Pointer(self.name, self.dtype, self.words * _WORD_BYTES)
        self.words += _round_up(entries * math.prod(sizes) * self.dtype.itemsize // _WORD_BYTES, _LINE_WORDS)
        return start, strides


def pack(problem: Problem, plane_count: int, same_address: bool, starts_early: bool) -> Packed:
    """Pack each distinct matrix once: a broadcast operand's, and in a @ a.mT one for both sides."""
    peaks, planes = _Workspace("peaks", torch.int32), _Workspace("planes", torch.float16)
    depth = problem.depth.value
    padded_depth = _round_up(depth, SIDE.value)

    def packing_of(source: Matrices, rows: Count) -> Packing:
        strides = source.batch_strides or (0,) * len(problem.batch)
        batch = tuple(
            Count(1) if stride in (0, Count(0)) else size for size, stride in zip(problem.batch, strides, strict=True)
        )
        members, width = math.prod(size.value for size in batch), plane_count * padded_depth
        padded_rows = _round_up(rows.value, SIDE.value)
        return Packing(
            source=source,
            planes=Matrices(*planes.take(batch, rows.value * width), width, 1),
            row_peaks=Matrices(*peaks.take(batch, padded_rows), 1),
            depth_peaks=Matrices(*peaks.take(batch, padded_depth)),
            rows=rows,
            batch=batch,
            tiles=Count(members * padded_rows * padded_depth // SIDE.value**2),
        )

    a = packing_of(problem.a, problem.rows)
    if same_address and (problem.a[1:], problem.rows.value) == (problem.b[1:], problem.columns.value):
        b = a._replace(tiles=Count(0))
    else:
        b = packing_of(problem.b, problem.columns)
    verdicts, _ = peaks.take(problem.batch, 1)
    both = Planes(a, b, verdicts, problem.depth, padded_depth, has_low=plane_count == 2)

    tiles, members = a.tiles.value + b.tiles.value, math.prod(size.value for size in problem.batch)
    kernels = (
        triton_launch(measure_kernel, tiles, both, starts_early),
        triton_launch(pack_kernel, tiles + members, both, problem.batch, starts_early),
    )
    return Packed(both, kernels, {peaks.name: peaks.words}, {planes.name: planes.words})


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple

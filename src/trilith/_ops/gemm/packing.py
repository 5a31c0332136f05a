"""The workspace and the launches that turn a product's FP32 operands into planes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Count, Pointer, Workspace, map_leaves
from trilith._jit.triton_kernel import TritonLaunch, triton_launch
from trilith._ops.gemm.kernels.planes import pack_kernel
from trilith._ops.gemm.kernels.product import Problem
from trilith._ops.gemm.kernels.ranges import SIDE, Packing, Planes, Ranges, Summary, amax_kernel
from trilith._rounding import round_up
from trilith._tensor.folding import ABSENT, Matrices

EXACT_PLANES = 3

_FLOAT_VECTOR = ALIGNMENT // torch.float32.itemsize

_Batch = tuple[Count, ...]


class Packed(NamedTuple):
    """What the product kernel is told, the launches before it, and their workspaces."""

    planes: Planes
    kernels: tuple[TritonLaunch, ...]
    workspaces: tuple[Workspace, ...]


NOT_PACKED = Packed(Planes(), (), ())


def in_float_vectors(problem: Problem) -> Problem:
    """The same problem. Its sizes and strides then cost no further compilation if they suit FP16's longer vectors."""

    def limited(leaf: Any) -> Any:
        if isinstance(leaf, Count):
            return replace(leaf, longest_vector=min(leaf.longest_vector, _FLOAT_VECTOR))
        return Count(leaf, _FLOAT_VECTOR) if type(leaf) is int and leaf > 1 else leaf

    limited_problem: Problem = map_leaves(limited, problem)
    return limited_problem


def pack(problem: Problem, plane_count: int, uses_pdl: bool) -> Packed:
    """Pack each distinct matrix once: a broadcast operand's, and in a @ a.mT one for both sides."""
    zeroed, scratch = Workspace(is_zeroed=True), Workspace()
    padded_depth = round_up(problem.depth.value, SIDE.value)
    a_batch, b_batch = (_distinct_members(each, problem.batch) for each in (problem.a, problem.b))
    # All that meet one packed matrix must be split in its way.
    summarised = a_batch if a_batch == b_batch else (Count(1),) * len(problem.batch)

    def counters(batch: _Batch, each: int, row_stride: int | None = None) -> Matrices:
        return Matrices(*_take(zeroed, torch.int32, batch, each), row_stride)

    def packing_of(source: Matrices, rows: Count, batch: _Batch) -> Packing:
        width, padded_rows = EXACT_PLANES * padded_depth, round_up(rows.value, SIDE.value)
        planes = Matrices(*_take(scratch, torch.float16, batch, rows.value * width), width, 1)
        return Packing(
            source=source,
            planes=planes,
            short_planes=planes,
            exact_planes=planes._replace(data=replace(planes.data, dtype=torch.bfloat16)),
            ranges=Ranges(*(counters(batch, padded_rows, row_stride=1) for _ in Ranges._fields)),
            measured_tiles=counters(batch, padded_rows // SIDE.value),
            summary=Summary(*(counters(summarised, 1) for _ in Summary._fields)),
            summarised_rows=Count(rows.value * _size_of(batch) // _size_of(summarised)),
            rows=rows,
            batch=batch,
            tiles=Count(_size_of(batch) * padded_rows * padded_depth // SIDE.value**2),
        )

    a, is_square = packing_of(problem.a, problem.rows, a_batch), problem.rows.value == problem.columns.value
    if is_square and problem.a == problem.b:
        b = a._replace(tiles=Count(0))
    else:
        b = packing_of(problem.b, problem.columns, b_batch)
    is_whole = not (problem.a_triangle or problem.out_triangle or problem.epilogue.is_gated)
    differences = counters(a_batch, 1) if is_square and is_whole and a_batch == b_batch else ABSENT
    both = Planes(a, b, problem.depth, padded_depth, has_low=plane_count == 2, differences=differences)

    tiles = a.tiles.value + b.tiles.value
    kernels = tuple(triton_launch(kernel, tiles, both, uses_pdl) for kernel in (amax_kernel, pack_kernel))
    return Packed(both, kernels, (zeroed, scratch))


def _take(workspace: Workspace, dtype: torch.dtype, batch: _Batch, entries: int) -> tuple[Pointer, tuple[int, ...]]:
    """Room for so many entries a member; and its batch strides, which are 0 along a size of 1."""
    strides = tuple(entries * _size_of(batch[:axis]) * (size.value > 1) for axis, size in enumerate(batch))
    return workspace.take(dtype, entries * _size_of(batch)), strides


def _distinct_members(source: Matrices, batch: _Batch) -> _Batch:
    strides = source.batch_strides or (0,) * len(batch)
    return tuple(Count(1) if stride in (0, Count(0)) else size for size, stride in zip(batch, strides, strict=True))


def _size_of(batch: _Batch) -> int:
    return math.prod(size.value for size in batch)

"""The workspace and the launches that turn a product's FP32 operands into planes."""

import math
from typing import NamedTuple

import torch

from trilith._gemm.kernels.matrices import Matrices
from trilith._gemm.kernels.planes import SIDE, Packing, Planes, measure_kernel, pack_kernel
from trilith._gemm.kernels.product import Problem
from trilith._gemm.workspace import Workspace
from trilith._runtime.arguments import Count
from trilith._runtime.rounding import round_up
from trilith._runtime.triton_kernel import TritonLaunch, triton_launch


class Packed(NamedTuple):
    """What the product kernel is told, the launches before it, and their workspaces."""

    planes: Planes
    kernels: tuple[TritonLaunch, ...]
    workspaces: tuple[Workspace, ...]
    zeroed_words: int
    """At the start of the first workspace."""


NOT_PACKED = Packed(Planes(), (), (), 0)


def pack(problem: Problem, plane_count: int, same_address: bool, starts_early: bool) -> Packed:
    """Pack each distinct matrix once: a broadcast operand's, and in a @ a.mT one for both sides."""
    peaks, planes = Workspace("peaks", torch.int32), Workspace("planes", torch.float16)
    depth = problem.depth.value
    padded_depth = round_up(depth, SIDE.value)

    def packing_of(source: Matrices, rows: Count) -> Packing:
        strides = source.batch_strides or (0,) * len(problem.batch)
        batch = tuple(
            Count(1) if stride in (0, Count(0)) else size for size, stride in zip(problem.batch, strides, strict=True)
        )
        members, width = math.prod(size.value for size in batch), plane_count * padded_depth
        padded_rows = round_up(rows.value, SIDE.value)
        return Packing(
            source=source,
            planes=Matrices(*planes.take(batch, rows.value * width), width, 1),
            row_peaks=Matrices(*peaks.take(batch, padded_rows), 1),
            depth_peaks=Matrices(*peaks.take(batch, padded_depth)),
            common_peaks=Matrices(*peaks.take(batch, padded_depth)),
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
    return Packed(both, kernels, (peaks, planes), peaks.words)

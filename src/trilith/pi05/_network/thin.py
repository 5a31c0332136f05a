"""The expert's three kinds of product: their plan, their launches, and what they are defined to be."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from trilith import nn
from trilith._gemm.kernels.matrices import Matrices
from trilith._gemm.layouts import Described, Layout, describe, pointers
from trilith._gemm.tile_maps import map_of_ways
from trilith._runtime import launcher
from trilith._runtime.arguments import Count, Fixed
from trilith._runtime.device import DeviceInfo, starts_early
from trilith._runtime.sequence import Launches
from trilith._runtime.triton_kernel import triton_launch
from trilith.pi05._network.projection import Projection
from trilith.pi05._network.thin_kernels import Cut, Thin, gated_kernel, partial_sums_kernel, rotating_kernel

_SMALLEST_SIDE, _LARGEST_SIDE = 16, 64
_SHORTEST_STEP, _LONGEST_STEP_BYTES = 32, 1024
_MAX_PARTS = 8


class ThinPlan(NamedTuple):
    """The first four are as in the kernels' `Cut`."""

    rows: int
    columns: int
    step: int
    parts: int
    warps: int


def rotated_queries(x: Tensor, qkv: Projection, table: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Project, rotate, and put the keys and values in the first rows of their caches."""
    head_size = keys.shape[-1]
    width = qkv.columns - 2 * head_size
    if plan := _plan_for(x, qkv, head_size):
        q = keys.new_empty(len(x), width)
        _run(_rotating, plan, x, qkv, q=q, k=keys, v=values, table=table)
        return q
    return nn.rope_cache(qkv(x), table, keys, values, heads=width // head_size)


def gated(x: Tensor, gate_up: Projection, down: Projection) -> Tensor:
    """GeGLU, in the form that `down` takes."""
    if plan := _plan_for(x, gate_up, gate_up.columns):
        out = x.new_empty(len(x), gate_up.columns // 2, dtype=down.input_dtype)
        _run(_gated, plan, x, gate_up, out=out, out_scale=down.input_scale)
        return out
    return gate_up(x, activation="geglu", **down.takes)


def partial_sums(x: Tensor, projection: Projection) -> Tensor:
    """FP32 matrices that add up to the product."""
    if plan := _plan_for(x, projection, projection.columns, may_split=True):
        sums = x.new_empty(plan.parts, len(x), projection.columns, dtype=torch.float32)
        _run(_partial_sums, plan, x, projection, sums=sums)
        return sums
    return projection(x, out_dtype=torch.float32)[None]


def _plan_for(x: Tensor, projection: Projection, section: int, may_split: bool = False) -> ThinPlan | None:
    if not launcher.current.runs_kernels_on(x) or x.itemsize > 2 or projection.is_measuring:
        return None
    device = launcher.current.describe(x.get_device())
    return plan_thin(len(x), x.shape[1], projection.columns, section, x.itemsize, may_split, device)


def plan_thin(
    rows: int, depth: int, columns: int, section: int, itemsize: int, may_split: bool, device: DeviceInfo
) -> ThinPlan | None:
    """No tile crosses a multiple of `section` columns. None if the sizes have no tiles that divide them."""
    tile_rows = min(_LARGEST_SIDE // itemsize, max(_SMALLEST_SIDE, next_power_of_2(rows)))
    tile_columns = math.gcd(section, _LARGEST_SIDE)
    if tile_columns < _SMALLEST_SIDE or depth % _SHORTEST_STEP:
        return None
    tiles, parts = cdiv(rows, tile_rows) * columns // tile_columns, 1
    while may_split and parts < _MAX_PARTS and 2 * parts * tiles <= device.sm_count and depth % (4 * parts * 64) == 0:
        parts *= 2
    step = math.gcd(depth // parts, _LONGEST_STEP_BYTES // itemsize)
    while (tile_rows + tile_columns) * step * itemsize > device.shared_memory * 2 // 3:
        step //= 2
    return ThinPlan(tile_rows, tile_columns, step, parts, 8 if tile_rows == _LARGEST_SIDE else 4)


_Layouts = dict[str, Layout]
_Ending = Callable[[_Layouts], tuple[Any, ...]]


def _run(ending: _Ending, plan: ThinPlan, x: Tensor, projection: Projection, **others: Tensor | None) -> None:
    scales = {"x_scale": projection.input_scale, "weight_scale": projection.weight_scale}
    described, values = describe(({"x": x, "weight": projection.weight} | scales | others).items())
    device = x.get_device()
    launcher.current.run(_launches(ending, plan, described, launcher.current.describe(device)), device, values)


@functools.lru_cache(maxsize=256)
def _launches(ending: _Ending, plan: ThinPlan, described: Described, device: DeviceInfo) -> Launches:
    layouts = {name: Layout(*fields) for name, *fields in described}
    (rows, depth), (columns, _) = layouts["x"].shape, layouts["weight"].shape
    x, weight, x_scale, weight_scale = pointers(layouts, "x", "weight", "x_scale", "weight_scale")
    weight_map = None
    if device.has_wgmma:
        ways = 2 if ending is _gated else 1
        weight_map = map_of_ways(Matrices(weight, (), depth), (columns, depth), (plan.columns, plan.step), ways)
    problem = Thin._make([x, weight, weight_map, x_scale, weight_scale, Count(rows), Fixed(columns), Fixed(depth)])
    kernel, *outputs = ending(layouts)
    programs = cdiv(rows, plan.rows) * columns // plan.columns * plan.parts
    arguments = problem, Cut(*map(Fixed, plan[:4])), *outputs, starts_early(device)
    return Launches([triton_launch(kernel, programs, *arguments, warps=plan.warps)])


def _rotating(layouts: _Layouts) -> tuple[Any, ...]:
    *outs, table = pointers(layouts, "q", "k", "v", "table")
    return rotating_kernel, tuple(outs), table, Fixed(layouts["table"].shape[-1])


def _gated(layouts: _Layouts) -> tuple[Any, ...]:
    return gated_kernel, *pointers(layouts, "out", "out_scale")


def _partial_sums(layouts: _Layouts) -> tuple[Any, ...]:
    return partial_sums_kernel, *pointers(layouts, "sums")

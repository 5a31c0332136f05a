"""The expert's three kinds of product: their plan, their launches, and what they are defined to be."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from trilith import nn
from trilith._gemm.kernels.matrices import Matrices
from trilith._gemm.layouts import Operands, pointers
from trilith._gemm.single import launch_single
from trilith._gemm.tile_maps import map_of_ways
from trilith._runtime import launcher
from trilith._runtime.arguments import Count, Fixed
from trilith._runtime.device import DeviceInfo, starts_early
from trilith._runtime.triton_kernel import TritonLaunch, triton_launch
from trilith.pi05._network.projection import Projection
from trilith.pi05._network.thin_kernels import Cut, Thin, gated_kernel, partial_sums_kernel, rotating_kernel

_SMALLEST_SIDE, _LARGEST_SIDE = 16, 64
_SHORTEST_STEP, _LONGEST_STEP_BYTES = 32, 1024
_MAX_PARTS = 8
_PART_MULTIPLE = 128  # of the depth, where that is split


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
        _run(rotating_kernel, plan, x, qkv, head_size, out=q, k=keys, v=values, table=table)
        return q
    return nn.rope_cache(qkv(x), table, keys, values, heads=width // head_size)


def gated(x: Tensor, gate_up: Projection, down: Projection) -> Tensor:
    """GeGLU, in the form that `down` takes."""
    if plan := _plan_for(x, gate_up, gate_up.columns):
        out = x.new_empty(len(x), gate_up.columns // 2, dtype=down.input_dtype)
        _run(gated_kernel, plan, x, gate_up, out=out, out_scale=down.input_scale)
        return out
    return gate_up(x, activation="geglu", **down.takes)


def partial_sums(x: Tensor, projection: Projection) -> Tensor:
    """FP32 matrices that add up to the product."""
    if plan := _plan_for(x, projection, projection.columns, may_split=True):
        sums = x.new_empty(plan.parts, len(x), projection.columns, dtype=torch.float32)
        _run(partial_sums_kernel, plan, x, projection, out=sums)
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
    most_parts = min(_MAX_PARTS, device.sm_count // tiles) if may_split else 1
    while 2 * parts <= most_parts and depth % (2 * parts * _PART_MULTIPLE) == 0:
        parts *= 2
    step = math.gcd(depth // parts, _LONGEST_STEP_BYTES // itemsize)
    while (tile_rows + tile_columns) * step * itemsize > device.shared_memory * 2 // 3:
        step //= 2
    return ThinPlan(tile_rows, tile_columns, step, parts, 8 if tile_rows == _LARGEST_SIDE else 4)


def _run(
    kernel: Any, plan: ThinPlan, x: Tensor, projection: Projection, *constants: int, **others: Tensor | None
) -> None:
    """The kernel takes `others` in this order, and then the `constants`."""
    scales = {"x_scale": projection.input_scale, "weight_scale": projection.weight_scale}
    operands = {"x": x, "weight": projection.weight, **scales, **others}
    launch_single(_launch, operands, kernel, plan, tuple(others), constants)


def _launch(
    operands: Operands,
    device: DeviceInfo,
    kernel: Any,
    plan: ThinPlan,
    names: tuple[str, ...],
    constants: tuple[int, ...],
) -> TritonLaunch:
    layouts = operands.layouts
    (rows, depth), (columns, _) = layouts["x"].shape, layouts["weight"].shape
    x, weight, x_scale, weight_scale = pointers(layouts, "x", "weight", "x_scale", "weight_scale")
    weight_map = None
    if device.has_wgmma:
        ways = 2 if kernel is gated_kernel else 1
        weight_map = map_of_ways(Matrices(weight, (), depth), (columns, depth), (plan.columns, plan.step), ways)
    problem = Thin(x, weight, weight_map, x_scale, weight_scale, Count(rows), Fixed(columns), Fixed(depth))
    programs = cdiv(rows, plan.rows) * columns // plan.columns * plan.parts
    arguments = problem, Cut(*map(Fixed, plan[:4])), *pointers(layouts, *names), *map(Fixed, constants)
    return triton_launch(kernel, programs, *arguments, starts_early(device), warps=plan.warps)

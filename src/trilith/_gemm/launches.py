"""The launches of one product: worked out once for each layout of its operands, then only filled in."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._gemm.kernels.epilogue import Epilogue
from trilith._gemm.kernels.matrices import Matrices
from trilith._gemm.kernels.product import SLICE_ROWS, Problem, Schedule, gather_kernel, product_kernel
from trilith._gemm.layouts import Described, Operands, describe, size_along
from trilith._gemm.packing import NOT_PACKED, pack
from trilith._gemm.plan import GemmPlan, Sizes, choose_plan, way_of
from trilith._gemm.request import FIRST_TERM, GATED_ACTIVATIONS, TERMS, Product
from trilith._gemm.support import check_device_supports
from trilith._runtime import launcher
from trilith._runtime.device import DeviceInfo
from trilith._runtime.errors import ArgumentError
from trilith._runtime.triton_kernel import ALIGNMENT, Count, Fixed, Pointer, TileMap, TritonLaunch, triton_launch

_OPERANDS = ("out", "a", "b", *TERMS)
_MAX_PROGRAMS = 1 << 30
_MAX_COPY_ENGINE_SIZE = 1 << 28
_MAX_PARTIAL_SUMS = 1 << 23

LAB: dict = {}

Listed = tuple[tuple[str, int], ...]
"""The operands whose members lie anywhere, in the order of their tables of offsets; and each table's unit."""


class Launches(NamedTuple):
    """In order; and the workspaces that they name, in 32-bit words."""

    kernels: tuple[TritonLaunch, ...]
    zeroed: dict[str, int]
    uninitialised: dict[str, int]


def multiply_into(out: Tensor, product: Product, listed: Listed = (), offsets: Tensor | None = None) -> None:
    """Run the kernels. `out` is not empty, and is apart from the operands or exactly the addend."""
    described, values = describe(zip(_OPERANDS, (out, product.a, product.b, *product[FIRST_TERM:]), strict=True))
    if offsets is not None:
        values["offsets"] = offsets.data_ptr()
    device, through = out.get_device(), launcher.current
    launches = launches_for(described, product[3:FIRST_TERM], values["a"] == values["b"], listed, device, through)

    workspaces = []  # PyTorch may reuse them once they are dropped, but only for later work on this stream
    for name, words in launches.zeroed.items():
        workspaces.append(out.new_zeros(words, dtype=torch.int32))
        values[name] = workspaces[-1].data_ptr()
    for name, words in launches.uninitialised.items():
        workspaces.append(out.new_empty_strided((words,), (1,), dtype=torch.int32))
        values[name] = workspaces[-1].data_ptr()
    for launch in launches.kernels:
        through.launch(launch, device, values)


@functools.lru_cache(maxsize=4096)
def launches_for(
    described: Described,
    options: tuple[Any, ...],
    same_address: bool,
    listed: Listed,
    device_index: int,
    through: launcher.Launcher,
) -> Launches:
    """`options` are a `Product`'s fields from precision to out_triangle."""
    precision, given_plan, activation, a_triangle, out_triangle = options
    device, operands = through.describe(device_index), Operands(described)
    check_device_supports(device, {name: layout.dtype for name, layout in operands.layouts.items()})
    if not (a_triangle or out_triangle or listed):
        operands.fold_batch_into_rows(shared="b")
    problem = _problem(operands, listed, activation, a_triangle, out_triangle)

    sizes = Sizes(problem.rows.value, problem.columns.value, problem.depth.value, operands.members)
    dtype = problem.a.data.dtype
    if given_plan:
        plan = GemmPlan(given_plan[:3], *given_plan[3:6], dtype, precision, device.architecture, given_plan[6])
    else:
        plan = choose_plan(sizes, dtype, precision, device, None, may_pack=not listed)
    return _launches(problem, sizes, plan, same_address, device)


def _problem(
    operands: Operands, listed: Listed, activation: str | None, a_triangle: str | None, out_triangle: str | None
) -> Problem:
    named = {name: operands.matrices(name) for name in ("a", "b", "out")} | {name: operands.term(name) for name in TERMS}
    for table, (name, unit) in enumerate(listed):
        offsets = Pointer("offsets", torch.int64, table * operands.members * torch.int64.itemsize, is_aligned=False)
        named[name] = named[name]._replace(offsets=offsets, offset_unit=Fixed(unit))
    a, b, out = named["a"], named["b"], named["out"]
    b = b._replace(row_stride=b.column_stride, column_stride=b.row_stride)
    *_, depth, columns = operands.layouts["b"].shape
    terms = {name: named[name] for name in TERMS}
    return Problem(
        a=a,
        b=b,
        out=out,
        epilogue=Epilogue(
            **terms, activation=GATED_ACTIVATIONS.get(activation, activation), is_gated=activation in GATED_ACTIVATIONS
        ),
        batch=operands.batch_sizes(),
        rows=size_along(operands.rows.size, a.row_stride, out.row_stride),
        columns=size_along(columns, b.row_stride, out.column_stride),
        depth=size_along(depth, a.column_stride, b.column_stride),
        a_triangle=a_triangle,
        out_triangle=out_triangle,
    )


def _launches(problem: Problem, sizes: Sizes, plan: GemmPlan, same_address: bool, device: DeviceInfo) -> Launches:
    rows, columns, step = plan.tile
    tiles = sizes.tiles(rows, columns)
    tasks = tiles * plan.split_k
    if plan.split_k > 1 and tasks * rows * columns > _MAX_PARTIAL_SUMS:
        raise ArgumentError(f"plan has split_k {plan.split_k}, but a result of {tiles} tiles needs a plan without")

    packed = pack(problem, plan._planes, same_address) if plan._planes and sizes.k else NOT_PACKED
    planes, uninitialised = packed.planes, dict(packed.uninitialised)
    uses_copy_engine = device.has_wgmma and LAB.get("tma", True) and not problem.epilogue.is_gated and not problem.batch and rows >= 64
    if uses_copy_engine and packed.kernels:
        width = planes.a.planes.row_stride
        a = planes.a._replace(planes=_with_tile_map(planes.a.planes, (sizes.m, width), (rows, step)))
        b = planes.b._replace(planes=_with_tile_map(planes.b.planes, (sizes.n, width), (columns, step)))
        planes = planes._replace(a=a, b=b)
    elif uses_copy_engine and plan.dtype.itemsize <= 2:
        a = _with_tile_map(problem.a, (sizes.m, sizes.k), (rows, step))
        problem = problem._replace(a=a, b=_with_tile_map(problem.b, (sizes.n, sizes.k), (columns, step)))

    sum_type = torch.float64 if plan.dtype == torch.float64 else torch.float32
    if plan.split_k > 1:
        uninitialised["partial_sums"] = tasks * rows * columns * sum_type.itemsize // torch.int32.itemsize
    overlaps = LAB.get("persistent", False)
    schedule = Schedule(
        tile_rows=Fixed(rows),
        tile_columns=Fixed(columns),
        step=Fixed(step),
        way=way_of(plan.dtype, plan.precision, device),
        steps_are_whole=sizes.k % step == 0,
        tasks=Count(tasks),
        parts=Count(plan.split_k) if plan.split_k > 1 else 1,
        partial_sums=Pointer("partial_sums", sum_type) if plan.split_k > 1 else None,
        overlaps_tiles=overlaps,
    )
    programs = min(tasks, device.sm_count if overlaps else _MAX_PROGRAMS)
    kernels = [
        *packed.kernels,
        triton_launch(product_kernel, programs, problem, schedule, planes, warps=plan.warps, stages=plan.stages),
    ]
    if plan.split_k > 1:
        unread = problem._replace(a=None, b=None)
        kernels.append(triton_launch(gather_kernel, tiles * rows // SLICE_ROWS.value, unread, schedule))
    return Launches(tuple(kernels), packed.zeroed, uninitialised)


def _with_tile_map(operand: Matrices, shape: tuple[int, int], tile: tuple[int, int]) -> Matrices:
    """The copy engine reads matrices whose lines are contiguous and aligned."""
    data = operand.data

    def has_lines(along: int, across: int) -> bool:
        return along == 1 and 0 < across < _MAX_COPY_ENGINE_SIZE and across * data.dtype.itemsize % ALIGNMENT == 0

    if data.is_aligned and operand.offsets is None and min(shape) > 0 and max(shape) < _MAX_COPY_ENGINE_SIZE:
        if has_lines(operand.column_stride, operand.row_stride):
            return operand._replace(by_rows=TileMap(data, shape, operand.row_stride, tile))
        if has_lines(operand.row_stride, operand.column_stride) and data.dtype.itemsize == 2:
            return operand._replace(by_columns=TileMap(data, shape[::-1], operand.column_stride, tile[::-1]))
    return operand

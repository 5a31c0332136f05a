"""Which kernel runs a call's sweeps, by regime or by estimate. A pure function of sizes and the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels import tile_graph
from trilith._kernels.launches import BLOCK, WARP, check_supported, is_split, kernel_of, share_of, triangular
from trilith._kernels.tile_graph import COUNTER_WORDS, NARROW, WIDE, SharedBudget, TileSchedule, slab_bytes
from trilith._ops.trsm.bands import bands_microseconds, bands_program
from trilith._ops.trsm.lone import lone_program
from trilith._ops.trsm.strips import WARPS_PER_SM, choose_strips, strips_of
from trilith._ops.trsm.sweeps import Sweep
from trilith._rounding import divide_up

_LAUNCH_MICROSECONDS = 4
_START_MICROSECONDS = 4  # for a sweep's first loads and last stores
_MAX_TINY_ORDER, _MAX_ORDER_OF_NARROW_SQUARES, _MAX_SMALL_ORDER = 8, 24, 32
_LEAST_FILL = 0.6  # of the lanes of bands.cu, below which in_block.cu is as quick


class Costs(NamedTuple):
    """In microseconds, fitted to an H100's times for one sweep."""

    step: float  # for each step that must wait for the one before
    task: float  # for each of an SM's tasks
    product: float  # for each product in those tasks

    def total(self, *, steps: float, tasks: float, products: float, sweeps: int, launches: int) -> float:
        """A sweep takes as long as its chain of steps, or as one SM's share of the work."""
        sweep = max(self.step * steps, self.task * tasks + self.product * products)
        return sweeps * (_START_MICROSECONDS + sweep) + launches * _LAUNCH_MICROSECONDS


_THREADS = 128
_BLOCKS_PER_SM = {16: 8, 32: 6, 64: 4, 128: 3}  # by the bytes of a square's line, which set the registers
_IN_BLOCK_COSTS = {torch.float32: Costs(0.33, 14, 0.24), torch.float64: Costs(0.41, 13, 0.34)}


class InBlockSolve(NamedTuple):
    """The argument of in_block.cu."""

    first: Sweep
    last: Sweep  # it goes back over the first one's solution, which stays in shared memory
    sweeps: int  # 2, or 1 if those are the same
    matrices: int  # for each thread block
    vectors: int  # of each of those
    parts: int  # thread blocks for each matrix


def _in_block_microseconds(sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    """A task is a set of thread blocks that fills an SM."""
    launch, _ = _in_block_launch(sweeps, device)
    if launch.shared_bytes > device.shared_memory:
        return math.inf
    sweep, width = sweeps[0], _width_of(sweeps[0])
    together = min(_BLOCKS_PER_SM[width * sweep.dtype.itemsize], device.shared_memory // launch.shared_bytes)
    squares, tasks = divide_up(sweep.n, width) ** 2, launch.blocks / together / device.sm_count
    costs = _IN_BLOCK_COSTS[sweep.dtype]
    return costs.total(steps=squares, tasks=tasks, products=tasks * squares, sweeps=len(sweeps), launches=1)


def _in_block_program(sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    launch, solve = _in_block_launch(sweeps, device)
    return Program(launch.given(solve))


def _in_block_launch(sweeps: Sequence[Sweep], device: DeviceInfo) -> tuple[Launch, InBlockSolve]:
    """A thread block takes as many matrices as have a thread for each vector, fit, and leave no SM idle."""
    sweep, width = sweeps[0], _width_of(sweeps[0])
    side, parts = divide_up(sweep.n, width), divide_up(sweep.vectors, _THREADS)
    vectors, line_bytes = divide_up(sweep.vectors, parts), width * sweep.dtype.itemsize
    square_bytes, blocks_per_sm = width * (line_bytes + ALIGNMENT), _BLOCKS_PER_SM[line_bytes]
    factor_bytes, vector_bytes = triangular(side) * square_bytes + ALIGNMENT, side * line_bytes
    that_fit = share_of(device, blocks_per_sm) // (factor_bytes + vectors * vector_bytes)
    matrices = max(1, min(that_fit, _THREADS // vectors, divide_up(sweep.batch, device.sm_count)))
    shared_bytes = matrices * factor_bytes + (matrices * vectors | 1) * vector_bytes
    defines = {"WIDTH": width, "BLOCKS_PER_SM": blocks_per_sm, "SQUARE_BYTES": square_bytes}
    kernel = kernel_of("_ops/trsm/in_block.cu", "solve_in_block", InBlockSolve, sweep.dtype, device, **defines)
    launch = Launch(kernel, divide_up(sweep.batch, matrices) * parts, _THREADS, shared_bytes)
    return launch, InBlockSolve(sweep, sweeps[-1], len(sweeps), matrices, vectors, parts)


def _width_of(sweep: Sweep) -> int:
    """A lone vector's time goes into copying squares, padding included, so it takes narrow ones where they pad less."""
    if sweep.vectors == 1 and BLOCK < sweep.n <= _MAX_ORDER_OF_NARROW_SQUARES:
        return 8
    return 4 if sweep.n <= 4 else 8 if sweep.n <= _MAX_TINY_ORDER else BLOCK


def _bands_microseconds(sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    return bands_microseconds(sweeps, device) + _LAUNCH_MICROSECONDS


def _lone_microseconds(sweeps: Sequence[Sweep], _: DeviceInfo) -> float:
    """It has no rival, and so needs no estimate."""
    return 0 if sweeps[0].vectors == 1 and not sweeps[0].starts_from_identity else math.inf


class StreamedSolve(NamedTuple):
    """The argument of streamed.cu. `share` and `stages` are those of its `StripSchedule`."""

    sweep: Sweep
    share: int
    stages: int
    work_index: Annotated[Pointer | int, "int*"] = 0  # these start at zero, and only serve if matrices have parts
    handoffs: Annotated[Pointer | int, "Handoff*"] = 0  # for each strip of each group of vectors


def _streamed_microseconds(is_resident: bool, sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    """One more launch clears the workspace."""
    sweep = sweeps[0]
    if sweep.starts_from_identity:
        return math.inf
    schedule = choose_strips(is_resident, sweep, device)
    launches = len(sweeps) + (schedule.parts(sweep) > 1)
    return len(sweeps) * schedule.microseconds(sweep, device) + launches * _LAUNCH_MICROSECONDS


def _streamed_program(is_resident: bool, sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    """One launch for each sweep."""
    first, dtype = sweeps[0], sweeps[0].dtype
    schedule = choose_strips(is_resident, first, device)
    groups, parts = schedule.groups(first), schedule.parts(first)
    defines = {
        "VECTORS": schedule.vectors,
        "SM_THREADS": WARPS_PER_SM[dtype] * WARP,
        "SQUARE_BYTES": schedule.square_bytes(dtype),
        "ENTRIES_BYTES": schedule.entries_bytes(dtype),
    }
    kernel = kernel_of("_ops/trsm/streamed.cu", "solve_streamed", StreamedSolve, dtype, device, **defines)
    launch = Launch(kernel, groups * parts, schedule.warps * WARP, schedule.shared_bytes(dtype))
    if parts == 1:
        return Program(*(launch.given(StreamedSolve(sweep, schedule.share, schedule.stages)) for sweep in sweeps))

    kernels, zeroed = [], Workspace(is_zeroed=True)
    for sweep in sweeps:
        work_index = zeroed.take(torch.int32, COUNTER_WORDS)
        handoffs = zeroed.take(dtype, groups * strips_of(first) * schedule.vectors * WARP)
        kernels.append(launch.given(StreamedSolve(sweep, schedule.share, schedule.stages, work_index, handoffs)))
    return Program(*kernels, workspaces=[zeroed])


_MAX_ORDER_WITHOUT_RASTERS = 2048  # the steps of a raster wait for each other, which short ones feel
_PACKED_TILES_FOR_A_TASK = 4
_GRAPH_COSTS = {
    (torch.float32, NARROW): Costs(5.7, 6.1, 0.4),
    (torch.float32, WIDE): Costs(13, 18, 2.0),
    (torch.float64, NARROW): Costs(5.1, 5.2, 1.4),
    (torch.float64, WIDE): Costs(17, 13, 8.4),
}


class SolveGraph(NamedTuple):
    """The argument of tile_graph.cu. `group` and `raster` are those of its `TileSchedule`."""

    sweep: Sweep
    packed: Annotated[Pointer, "Slab*"]  # each factor's lower tiles, row by row
    solved: Annotated[Pointer, "LeftSlabs*"]  # those of x
    work_index: Annotated[Pointer, "Counter*"]  # each matrix's counters of finished slabs follow: bands, then steps
    group: int
    raster: int


def _graph_microseconds(tile: int, sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    """An inverse has half of the tasks, and a third of the products."""
    if tile == WIDE and not device.has_wgmma:
        return math.inf
    sweep = sweeps[0]
    steps, bands = divide_up(sweep.n, tile), divide_up(sweep.vectors, tile)
    tiles, length = (triangular(steps), steps * 2 / 3) if sweep.starts_from_identity else (bands * steps, steps)
    share = sweep.batch / device.sm_count
    return _GRAPH_COSTS[sweep.dtype, tile].total(
        steps=steps,
        tasks=share * (tiles + steps**2 / 2 / _PACKED_TILES_FOR_A_TASK),
        products=share * tiles * length,
        sweeps=len(sweeps),
        launches=1 + len(sweeps),
    )


def _graph_program(tile: int, sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    """All sweeps' launches. They run in turn, so they share their slabs' memory, but not their counters."""
    first, dtype = sweeps[0], sweeps[0].dtype
    batch, steps, bands = first.batch, divide_up(first.n, tile), divide_up(first.vectors, tile)
    schedule, counters_each = choose_schedule(tile, first, device), 1 + batch * (bands + steps)
    row_units, tasks = int(is_split(dtype)), batch * (1 + bands) * steps
    kernel = kernel_of("_ops/trsm/tile_graph.cu", "solve_tile_graph", SolveGraph, dtype, device, ROW_UNITS=row_units)
    launch = tile_graph.graph_launch(kernel, dtype, schedule, _budget_for(tile, dtype), tasks, device)
    slabs, zeroed, scratch = batch * tile // BLOCK, Workspace(is_zeroed=True), Workspace()
    packed = scratch.take(torch.uint8, slabs * triangular(steps) * slab_bytes(tile, dtype))
    solved = scratch.take(torch.uint8, slabs * bands * steps * _solved_slab_bytes(tile, dtype))
    kernels = []
    for sweep in sweeps:
        counters = zeroed.take(torch.int32, counters_each * COUNTER_WORDS)
        kernels.append(launch.given(SolveGraph(sweep, packed, solved, counters, schedule.group, schedule.raster)))
    return Program(*kernels, workspaces=[zeroed, scratch])


def choose_schedule(tile: int, sweep: Sweep, device: DeviceInfo) -> TileSchedule:
    """The order of the tasks. The raster suits the halfway point, where a step reads half of each band of its group."""
    group = tile_graph.group_of(sweep.batch * divide_up(sweep.vectors, tile), tile)
    raster = tile_graph.raster_width(group * tile * sweep.n / 2 * sweep.dtype.itemsize, device)
    two_fit = tile == NARROW and _budget_for(tile, sweep.dtype).can_share_an_sm(device)
    return TileSchedule(tile, 2 if two_fit else 1, group, raster if sweep.n > _MAX_ORDER_WITHOUT_RASTERS else 1)


def _solved_slab_bytes(tile: int, dtype: torch.dtype) -> int:
    """In FP32 each vector has a unit."""
    return slab_bytes(tile, dtype) + (tile * dtype.itemsize if is_split(dtype) else 0)


def _budget_for(tile: int, dtype: torch.dtype) -> SharedBudget:
    """Beside the pipeline are the tile, its staging buffers and its units."""
    stage_bytes = _solved_slab_bytes(tile, dtype) + slab_bytes(tile, dtype)
    rows = tile + 2 * BLOCK + (tile // BLOCK if is_split(dtype) else 1)
    return SharedBudget(stage_bytes, other_bytes=rows * tile * dtype.itemsize)


class Algorithm(NamedTuple):
    """A kernel, or a form of one."""

    microseconds: Callable[[Sequence[Sweep], DeviceInfo], float]
    """Infinite if it cannot do the work."""
    program: Callable[[Sequence[Sweep], DeviceInfo], Program]


ALGORITHMS = {
    "in_block": Algorithm(_in_block_microseconds, _in_block_program),
    "bands": Algorithm(_bands_microseconds, bands_program),
    "lone": Algorithm(_lone_microseconds, lone_program),
    "resident": Algorithm(partial(_streamed_microseconds, True), partial(_streamed_program, True)),
    "streamed": Algorithm(partial(_streamed_microseconds, False), partial(_streamed_program, False)),
    "narrow": Algorithm(partial(_graph_microseconds, NARROW), partial(_graph_program, NARROW)),
    "wide": Algorithm(partial(_graph_microseconds, WIDE), partial(_graph_program, WIDE)),
}


def plan_sweeps(sweeps: Sequence[Sweep], device: DeviceInfo) -> Program:
    """The launches of one call, and their workspace."""
    check_supported("a solve", sweeps[0].dtype, device)
    return ALGORITHMS[choose_algorithm(sweeps, device)].program(sweeps, device)


def choose_algorithm(sweeps: Sequence[Sweep], device: DeviceInfo) -> str:
    """The smallest systems are bound by the host, and take a kernel that needs only one launch.

    Past the tiniest, a number of vectors gets only one of bands.cu and in_block.cu, since each is a compilation.
    """
    n, vectors = sweeps[0].n, sweeps[0].vectors
    if vectors == 1:
        return "in_block" if n <= _MAX_ORDER_OF_NARROW_SQUARES else "lone"
    fills_warps = vectors > _LEAST_FILL * divide_up(vectors, WARP) * WARP
    on_chip = "bands" if n > _MAX_TINY_ORDER and fills_warps else "in_block"
    if n <= _MAX_SMALL_ORDER:
        return on_chip
    candidates = on_chip, "resident", "streamed", "narrow", "wide"
    return min(candidates, key=lambda name: ALGORITHMS[name].microseconds(sweeps, device))

"""The launches of the CUDA kernels that take any strides, and learn them only when they run."""

import math
from typing import Annotated, Any, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Workspace
from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.kernel import Kernel, Launch
from trilith._jit.program import Program
from trilith._kernels.launches import C_TYPES, WARP, wgmma_defines
from trilith._ops.gemm import strided_plan
from trilith._ops.gemm.cuda_arguments import CudaEpilogue, epilogue_of, fields_of, value_of
from trilith._ops.gemm.kernels.epilogue import Epilogue
from trilith._ops.gemm.kernels.product import Problem
from trilith._ops.gemm.plan import GemmPlan
from trilith._ops.gemm.product import TERMS, GemmKernel, Sizes
from trilith._ops.gemm.strided_plan import GROUP_ROWS, THREADS
from trilith._rounding import divide_up, round_up
from trilith._tensor.dtypes import sum_type
from trilith._tensor.folding import Matrices

_TRIANGLES = {None: 0, "lower": 1, "upper": -1}
_USUAL_AXES = 2  # batches with fewer share their compilation
_BAND_TILES = 8
_TINY_PASSES = 8

_Defines = dict[str, int | str]


class Divisor(NamedTuple):
    """x // value is x * multiplier >> shift, for x below 2^31."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        """The multiplier is below 2^32."""
        shift = 31 + (value - 1).bit_length()
        return cls(value, divide_up(1 << shift, value), shift)


class SplitK(NamedTuple):
    """How the depth is cut."""

    part_depth: int
    part_stride: int  # from one part's `out` to the next


class CudaProblem(NamedTuple):
    """A `Problem`."""

    a: Annotated[Any, "Factor"]
    b: Annotated[Any, "Factor"]
    epilogue: CudaEpilogue
    rows: int
    columns: int
    depth: int
    a_triangle: int
    out_triangle: int
    axes: Annotated[Any, "Axes"]
    members: Divisor
    split_k: SplitK


class Walk(NamedTuple):
    """The order of a matrix's entries in memory."""

    goes_down: int
    inner: Divisor
    outer: Divisor

    @classmethod
    def over(cls, operand: Matrices, rows: int, columns: int) -> "Walk":
        """For an operand of this shape."""
        goes_down = is_transposed(operand)
        return cls(int(goes_down), *map(Divisor.of, (rows, columns) if goes_down else (columns, rows)))


class TinyGemm(NamedTuple):
    """The argument of tiny.cu."""

    problem: CudaProblem
    over_a: Walk
    over_b: Walk
    over_out: Walk
    pass_members: int  # so many have a thread for each entry


class SimtGemm(NamedTuple):
    """The argument of simt.cu. Tasks go along a row, then down, through the batch, and through the parts."""

    problem: CudaProblem
    across: Divisor
    down: Divisor
    tasks: int
    log2_lanes: int
    is_reduction: int  # then b is all ones, and each column has its own entries of a, which are neighbours


class TiledGemm(NamedTuple):
    """The argument of dmma.cu and bf16x3_sm90.cu."""

    problem: CudaProblem
    has_vectors: int  # all lines of both factors are made of aligned vectors
    tiles: Divisor  # of one member
    band_tiles: Divisor
    last_band: Divisor  # its height
    tasks: int


def is_transposed(operand: Matrices) -> bool:
    """Whether its neighbours in memory lie down a column, and not along a row."""
    return bool(0 < value_of(operand.row_stride) < (value_of(operand.column_stride) or math.inf))


def strided_kernels(problem: Problem) -> set[GemmKernel]:
    """Those that can take a problem's layout and epilogue."""
    if problem.epilogue.is_gated or problem.a.data.dtype.itemsize == 1:
        return set()
    suits = {
        GemmKernel.TINY: True,
        GemmKernel.SIMT: not problem.a_triangle,
        GemmKernel.DMMA: True,
        GemmKernel.BF16X3: all(_strides_of(factor)[1] == 1 for factor in (problem.a, problem.b)),
    }
    return {kernel for kernel, is_suited in suits.items() if is_suited}


def strided_program(problem: Problem, sizes: Sizes, plan: GemmPlan, device: DeviceInfo) -> Program:
    """The product, and split-K's reduction."""
    if plan._kernel is GemmKernel.SIMT and sizes.m < sizes.n:  # its tasks share an entry of b among their rows
        problem, sizes = _transposed(problem), sizes._replace(m=sizes.n, n=sizes.m)
    launch = {GemmKernel.TINY: _tiny_launch, GemmKernel.SIMT: _simt_launch}.get(plan._kernel, _tiled_launch)
    if plan.split_k == 1:
        return Program(launch(problem, sizes, plan, device))

    workspace, entries, axes = Workspace(), sizes.m * sizes.n, [size.value for size in problem.batch]
    data = workspace.take(sum_type(plan.dtype), plan.split_k * sizes.batch * entries)
    parts = Matrices(data, tuple(entries * math.prod(axes[:axis]) for axis in range(len(axes))), sizes.n, 1)
    product = launch(problem._replace(out=parts, epilogue=Epilogue()), sizes, plan, device)

    terms, summed = parts._replace(column_stride=sizes.batch * entries), sizes._replace(k=plan.split_k)
    lanes = strided_plan.reduction_lanes(summed, data.dtype, device)
    reduction = _simt(problem._replace(a=terms, b=terms, a_triangle=None), summed, lanes, 1, device, is_reduction=True)
    return Program(product, reduction, workspaces=[workspace])


def _transposed(problem: Problem) -> Problem:
    def flipped(term: Matrices) -> Matrices:
        return term._replace(row_stride=term.column_stride, column_stride=term.row_stride)

    return problem._replace(
        a=problem.b,
        b=problem.a,
        out=flipped(problem.out),
        epilogue=problem.epilogue._replace(**{name: flipped(getattr(problem.epilogue, name)) for name in TERMS}),
        out_triangle={"lower": "upper", "upper": "lower"}.get(problem.out_triangle),
    )


def _tiny_launch(problem: Problem, sizes: Sizes, plan: GemmPlan, device: DeviceInfo) -> Launch:
    (record, defines), (m, n, k, batch) = _record_of(problem, sizes, 1, 1, least_axes=1), sizes
    members = THREADS // max(m * k, n * k, m * n)
    shared_bytes = 3 * THREADS * _TINY_PASSES * sum_type(plan.dtype).itemsize
    defines |= {"THREADS": THREADS, "PASSES": _TINY_PASSES, "SHARED_BYTES": shared_bytes}
    kernel = _kernel("tiny.cu", "gemm_tiny", TinyGemm, defines, device)
    walks = Walk.over(problem.a, m, k), Walk.over(problem.b, n, k), Walk.over(problem.out, m, n)
    launch = Launch(kernel, divide_up(batch, members * _TINY_PASSES), THREADS, shared_bytes)
    return launch.given(TinyGemm(record, *walks, members))


def _simt_launch(problem: Problem, sizes: Sizes, plan: GemmPlan, device: DeviceInfo) -> Launch:
    return _simt(problem, sizes, plan.tile[2] // strided_plan.run_terms(plan.dtype), plan.split_k, device)


def _simt(
    problem: Problem, sizes: Sizes, lanes: int, parts: int, device: DeviceInfo, is_reduction: bool = False
) -> Launch:
    run = strided_plan.run_terms(problem.a.data.dtype)
    record, defines = _record_of(problem, sizes, parts, lanes * run)
    defines |= {"THREADS": THREADS, "RUN_TERMS": run, "GROUP_ROWS": GROUP_ROWS}
    tasks, shared_bytes = sizes.tiles(GROUP_ROWS, 1) * parts, THREADS // WARP * GROUP_ROWS * torch.float64.itemsize
    order = Divisor.of(sizes.n), Divisor.of(divide_up(sizes.m, GROUP_ROWS))
    kernel = _kernel("simt.cu", "gemm_simt", SimtGemm, defines, device)
    launch = Launch(kernel, divide_up(tasks * lanes, THREADS), THREADS, shared_bytes)
    return launch.given(SimtGemm(record, *order, tasks, lanes.bit_length() - 1, int(is_reduction)))


def _tiled_launch(problem: Problem, sizes: Sizes, plan: GemmPlan, device: DeviceInfo) -> Launch:
    (variant,) = (x for x in strided_plan.variants(plan.dtype, device) if x[:2] == (plan._kernel, plan.tile))
    (rows, columns, step), transposed = plan.tile, (int(is_transposed(problem.a)), int(is_transposed(problem.b)))
    shared_bytes = strided_plan.shared_bytes(variant, plan.dtype, transposed)
    blocks_per_sm = strided_plan.blocks_per_sm(variant, plan.dtype, device)
    record, defines = _record_of(problem, sizes, plan.split_k, step)
    defines |= {"TILE_ROWS": rows, "TILE_COLUMNS": columns, "TILE_DEPTH": step, "COPY_STAGES": plan.stages}
    defines |= {"A_IS_TRANSPOSED": transposed[0], "B_IS_TRANSPOSED": transposed[1], "SHARED_BYTES": shared_bytes}
    defines |= {"BAND_TILES": _BAND_TILES}
    if plan._kernel is GemmKernel.DMMA:
        defines |= {"REAL": "double", "WARPS": plan.warps, "BLOCKS_PER_SM": blocks_per_sm}
        kernel = _kernel("dmma.cu", "gemm_dmma", TiledGemm, defines, device)
    else:
        defines |= {"REAL": "float", "STAGES": strided_plan.PLANE_STAGES}
        defines |= wgmma_defines(columns, torch.bfloat16, torch.bfloat16)
        kernel = _kernel("bf16x3_sm90.cu", "gemm_bf16x3", TiledGemm, defines, device)

    down, across = divide_up(sizes.m, rows), divide_up(sizes.n, columns)
    order = (Divisor.of(count) for count in (down * across, _BAND_TILES * across, down % _BAND_TILES or _BAND_TILES))
    has_vectors = _has_vectors(problem.a, sizes.m, sizes.k) and _has_vectors(problem.b, sizes.n, sizes.k)
    tasks = sizes.tiles(rows, columns) * plan.split_k
    # A triangle's tasks are uneven, so the GPU hands them out.
    blocks = tasks if problem.a_triangle or problem.out_triangle else min(tasks, blocks_per_sm * device.sm_count)
    argument = TiledGemm._make((record, int(has_vectors), *order, tasks))
    return Launch(kernel, blocks, WARP * plan.warps, shared_bytes).given(argument)


def _strides_of(factor: Matrices) -> tuple[int, int]:
    """From line to line, and along one."""
    row_stride, column_stride = value_of(factor.row_stride), value_of(factor.column_stride)
    return (column_stride, row_stride) if is_transposed(factor) else (row_stride, column_stride)


def _has_vectors(factor: Matrices, rows: int, depth: int) -> bool:
    (line_stride, entry_stride), vector = _strides_of(factor), ALIGNMENT // factor.data.dtype.itemsize
    spacings = rows if is_transposed(factor) else depth, line_stride, factor.offset_unit, *factor.batch_strides
    return factor.data.is_aligned and entry_stride == 1 and all(value_of(each) % vector == 0 for each in spacings)


def _kernel(source: str, entry: str, argument: type, defines: _Defines, device: DeviceInfo) -> Kernel:
    return Kernel(f"_ops/gemm/kernels/{source}", entry, tuple(defines.items()), uses_pdl(device), (argument,))


def _record_of(
    problem: Problem, sizes: Sizes, parts: int, step: int, least_axes: int = _USUAL_AXES
) -> tuple[CudaProblem, _Defines]:
    """With the defines that problem.cuh needs. A part has whole steps."""
    axes = [size.value for size in problem.batch] + [1] * (least_axes - len(problem.batch))
    epilogue, defines = epilogue_of(problem, len(axes))
    record = CudaProblem(
        a=fields_of(problem.a, len(axes)),
        b=fields_of(problem.b, len(axes)),
        epilogue=epilogue,
        rows=sizes.m,
        columns=sizes.n,
        depth=sizes.k,
        a_triangle=_TRIANGLES[problem.a_triangle],
        out_triangle=_TRIANGLES[problem.out_triangle],
        axes=tuple(map(Divisor.of, axes)),
        members=Divisor.of(sizes.batch),
        split_k=SplitK(round_up(divide_up(sizes.k, parts), step), sizes.tiles(1, 1)),
    )
    return record, defines | {"ENTRY": C_TYPES[problem.a.data.dtype]}

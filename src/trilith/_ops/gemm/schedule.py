"""From a product's operands to its plan, and to the launches that compute it."""

from dataclasses import replace

import torch

from trilith._errors import ArgumentError
from trilith._jit.arguments import ALIGNMENT, Count, Fixed, Workspace
from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._jit.triton_kernel import TritonLaunch, triton_launch
from trilith._kernels.views import with_tensor_map
from trilith._ops.gemm.compute_types import compute_type_of, has_fast_fp64
from trilith._ops.gemm.kernels.epilogue import Epilogue
from trilith._ops.gemm.kernels.product import Problem, Schedule, product_kernel
from trilith._ops.gemm.kernels.ranges import Packing, Planes
from trilith._ops.gemm.kernels.split_k import REDUCED_COLUMNS, REDUCED_ROWS, split_k_reduce_kernel
from trilith._ops.gemm.packing import EXACT_PLANES, NOT_PACKED, in_float_vectors, pack
from trilith._ops.gemm.plan import GemmPlan, Layout, choose_plan, plan_from
from trilith._ops.gemm.product import GATED_ACTIVATIONS, TERMS, USUAL_SUMMING, GemmKernel, Product, Sizes, Summing
from trilith._ops.gemm.sm90_launch import sm90_launch, suits_sm90
from trilith._ops.gemm.sm90_plan import adds_in_cluster
from trilith._ops.gemm.strided_launch import is_transposed, strided_kernels, strided_program
from trilith._ops.gemm.strided_plan import can_take, least_parts
from trilith._ops.gemm.tiling import RESERVED_SHARED_BYTES
from trilith._rounding import round_up
from trilith._tensor.dtypes import sum_type
from trilith._tensor.folding import ABSENT, Matrices, Operand, Operands, size_along

Listed = tuple[tuple[str, int], ...]

_SMALL_DEPTH = 128  # small calls are planned as at least this deep, so that they share a compilation
_SHORT_STEP = 32
_MAX_PROGRAMS = 1 << 30
_MAX_PARTIAL_SUMS = 1 << 24
_FEW_PARTIAL_SUMS = 1 << 16
_MAX_ENTRIES_TO_REREAD = 64  # tiny.cu reads a shared `b` once for each member, and up to here is quicker than tiles
_THIN_ROWS = 64  # up to here a product's time is that of reading its other operand


def multiply(
    device: DeviceInfo,
    out: Operand,
    product: Product,
    listed: Listed = (),
    offsets: Operand | None = None,
    summing: Summing = USUAL_SUMMING,
) -> Program:
    """The product of `a` and `b` as they are, and its epilogue."""
    operands = Operands(out, a=product.a, b=product.b, **{name: getattr(product, name) for name in TERMS})
    (m, n), k = out.shape[-2:], product.b.shape[-2]
    stays_tiny = n * k <= _MAX_ENTRIES_TO_REREAD and can_take(GemmKernel.TINY, Sizes(m, n, k, operands.members))
    if not (product.a_triangle or product.out_triangle or listed or stays_tiny):
        operands.fold_batch_into_rows(shared="b")
    problem = _problem(operands, product, listed, offsets)

    sizes = Sizes(problem.rows.value, problem.columns.value, problem.depth.value, operands.members)
    plan = _plan_for(problem, sizes, product, operands.are_small, not listed, summing, device)
    width = round_up(sizes.n, ALIGNMENT) if product.plan and not plan._kernel.is_strided else sizes.n
    if plan.split_k > 1 and plan.split_k * sizes.batch * sizes.m * width > _MAX_PARTIAL_SUMS:
        raise ArgumentError(f"plan has split_k {plan.split_k}, but a result this large needs a plan without")
    if plan._kernel is not GemmKernel.TINY:
        plan = replace(plan, split_k=max(plan.split_k, summing.least_split))
    if plan._kernel.is_strided:
        return strided_program(problem, sizes, plan, device)
    return _program_of(problem, sizes, plan, device)


def _plan_for(
    problem: Problem,
    sizes: Sizes,
    product: Product,
    is_small: bool,
    may_pack: bool,
    summing: Summing,
    device: DeviceInfo,
) -> GemmPlan:
    """The caller's, unless its kernel cannot take the problem."""
    dtype, precision = product.a.dtype, product.precision
    kernels = {GemmKernel.TRITON, *(kernel for kernel in strided_kernels(problem) if can_take(kernel, sizes))}
    kernels |= {GemmKernel.SM90} if suits_sm90(problem) else set()
    if summing.is_unbiased and has_fast_fp64(device):
        kernels, may_pack = kernels - {GemmKernel.BF16X3}, False
    if product.plan:
        plan = plan_from(tuple(product.plan), dtype, precision, device)
        if plan._kernel in kernels and (plan._kernel is not GemmKernel.SIMT or plan.split_k >= least_parts(sizes)):
            return plan
        if plan._kernel is GemmKernel.SM90:
            return plan._for_triton()
    is_along_depth = not is_transposed(problem.a if sizes.m >= sizes.n else problem.b)
    has_addend = problem.epilogue.addend.row_stride is not None
    layout = Layout(frozenset(kernels), may_pack, is_along_depth, has_addend, bool(product.out_triangle))
    plan = choose_plan(sizes, dtype, precision, device, layout=layout)
    if is_small and plan._kernel is GemmKernel.TRITON:
        return choose_plan(sizes._replace(k=max(sizes.k, _SMALL_DEPTH)), dtype, precision, device, layout=layout)
    return plan


def _problem(operands: Operands, product: Product, listed: Listed, offsets: Operand | None) -> Problem:
    named = {
        name: operands.term(name) if name in TERMS else operands.matrices(name) for name in ("out", "a", "b", *TERMS)
    }
    for table, (name, unit) in enumerate(listed):
        assert offsets is not None
        start = offsets.data.unaligned() + table * operands.members
        named[name] = named[name]._replace(offsets=start, offset_unit=Fixed(unit))
    out, a, b = named.pop("out"), named.pop("a"), named.pop("b")
    b = b._replace(row_stride=b.column_stride, column_stride=b.row_stride)
    (*_, depth, columns), activation = product.b.shape, product.activation
    is_gated = activation in GATED_ACTIVATIONS
    return Problem(
        a=a,
        b=b,
        out=out,
        epilogue=Epilogue(**named, activation=GATED_ACTIVATIONS.get(activation or "", activation), is_gated=is_gated),
        batch=operands.batch_sizes(),
        rows=size_along(operands.rows.size, a.row_stride, out.row_stride),
        columns=size_along(columns, b.row_stride, out.column_stride),
        depth=size_along(depth, a.column_stride, b.column_stride),
        a_triangle=product.a_triangle,
        out_triangle=product.out_triangle,
    )


def _program_of(problem: Problem, sizes: Sizes, plan: GemmPlan, device: DeviceInfo) -> Program:
    """Packing if the plan has it, the product, and split-K's reduction."""
    packed = NOT_PACKED
    if plan._planes and sizes.k:
        problem = in_float_vectors(problem)
        packed = pack(problem, plan._planes, uses_pdl(device))
    sums = Workspace()
    in_cluster = plan._kernel is GemmKernel.SM90 and adds_in_cluster(
        plan.tile, plan.split_k, plan.stages, sizes, device
    )
    leaves_parts = plan.split_k > 1 and not in_cluster
    partial_sums = _partial_sums(sums, sizes, plan) if leaves_parts else ABSENT

    kernels: list[Launch | TritonLaunch] = [*packed.kernels]
    if plan._kernel is GemmKernel.SM90:
        interleave = 2 if problem.epilogue.is_gated else 1
        stored = problem._replace(out=partial_sums, epilogue=Epilogue()) if leaves_parts else problem
        kernels.append(sm90_launch(stored, interleave, sizes, plan, in_cluster, device))
    else:
        kernels.append(_product_launch(problem, packed.planes, partial_sums, sizes, plan, device))
    if leaves_parts:
        programs = sizes.tiles(REDUCED_ROWS.value, REDUCED_COLUMNS.value)
        arguments = problem._replace(a=None, b=None), partial_sums, Count(plan.split_k), _is_small(plan)
        kernels.append(triton_launch(split_k_reduce_kernel, programs, *arguments, uses_pdl(device), None))

    return Program(*kernels, workspaces=[*packed.workspaces, sums])


def _partial_sums(workspace: Workspace, sizes: Sizes, plan: GemmPlan) -> Matrices:
    """One matrix, with the rows of each part of each member in turn."""
    width = round_up(sizes.n, ALIGNMENT)
    entries = sizes.batch * plan.split_k * sizes.m * width
    return Matrices(workspace.take(sum_type(plan.dtype), entries), (), width, 1)


def _product_launch(
    problem: Problem, planes: Planes, partial_sums: Matrices, sizes: Sizes, plan: GemmPlan, device: DeviceInfo
) -> TritonLaunch:
    if device.has_wgmma and plan.tile[0] >= 64 and not problem.batch:
        problem, planes = _through_tma(problem, planes, sizes, plan)
    schedule = _schedule(problem, planes, partial_sums, sizes, plan, device)
    programs = min(schedule.tasks.value, device.sm_count if schedule.overlaps_tiles else _MAX_PROGRAMS)
    arguments = problem, schedule, planes, uses_pdl(device)
    return triton_launch(product_kernel, programs, *arguments, None, warps=plan.warps, stages=plan.stages)


def _is_small(plan: GemmPlan) -> bool:
    return plan.tile[0] * plan.tile[1] <= 64 * 64


def _through_tma(problem: Problem, planes: Planes, sizes: Sizes, plan: GemmPlan) -> tuple[Problem, Planes]:
    (rows, columns, step), is_gated = plan.tile, problem.epilogue.is_gated
    if planes.depth is not None:
        return problem, planes._replace(a=_mapped(planes.a, rows, step), b=_mapped(planes.b, columns, step, is_gated))
    if plan.dtype == torch.float32:
        return problem, planes
    a = with_tensor_map(problem.a, (sizes.m, sizes.k), (rows, step))
    return problem._replace(a=a, b=with_tensor_map(problem.b, (sizes.n, sizes.k), (columns, step), is_gated)), planes


def _mapped(packing: Packing, rows: int, step: int, in_pairs: bool = False) -> Packing:
    shape = packing.rows.value, packing.planes.row_stride
    return packing._replace(
        planes=with_tensor_map(packing.planes, shape, (rows, step), in_pairs),
        short_planes=with_tensor_map(packing.planes, shape, (rows, _SHORT_STEP), in_pairs),
        exact_planes=with_tensor_map(packing.exact_planes, shape, (rows, _SHORT_STEP), in_pairs),
    )


def _schedule(
    problem: Problem, planes: Planes, partial_sums: Matrices, sizes: Sizes, plan: GemmPlan, device: DeviceInfo
) -> Schedule:
    rows, columns, step = plan.tile
    tasks = sizes.tiles(rows, columns) * plan.split_k
    is_split, is_packed = plan.split_k > 1, planes.depth is not None
    is_whole = not (problem.a_triangle or problem.out_triangle)
    has_row_map = (planes.a.planes if is_packed else problem.a).by_rows is not None

    # Tiles this large have an SM to themselves, so nothing else hides their stores.
    pipeline_bytes = plan.stages * (rows + columns) * step * plan.dtype.itemsize
    has_room = pipeline_bytes + _epilogue_bytes(problem, rows * columns) <= device.shared_memory
    overlaps_tiles = rows * columns > 128 * 128 and has_room and has_row_map and is_whole and tasks > device.sm_count
    # Not with a table of offsets, which earlier work may still be writing.
    is_thin = sizes.m <= _THIN_ROWS and tasks <= device.sm_count and problem.b.offsets is None and not is_packed
    b_stays_in_l2 = sizes.batch * sizes.n * sizes.k * plan.dtype.itemsize <= device.l2_cache // 4
    # Started early, the reduction's blocks would all crowd onto the few idle SMs.
    has_much_to_reduce = is_split and sizes.batch * sizes.m * sizes.n * plan.split_k > _FEW_PARTIAL_SUMS

    return Schedule(
        tile_rows=Fixed(rows),
        tile_columns=Fixed(columns),
        step=Fixed(step),
        short_step=Fixed(_SHORT_STEP),
        short_stages=Fixed(plan.stages * step // _SHORT_STEP),
        exact_stages=Fixed(max(1, plan.stages * step * plan._planes // (_SHORT_STEP * EXACT_PLANES))),
        compute_type=compute_type_of(plan.dtype, plan.precision, device),
        steps_are_whole=problem.depth.longest_vector > 1 and sizes.k % step == 0 and not is_packed,
        tasks=Count(tasks),
        parts=Count(plan.split_k) if is_split else 1,
        partial_sums=partial_sums,
        overlaps_tiles=overlaps_tiles and not is_split and not is_packed,
        shifts_last_rows=has_row_map and is_whole,
        launches_dependents=_is_small(plan) and not has_much_to_reduce,
        prefetches_b=uses_pdl(device) and is_thin and b_stays_in_l2 and problem.b.column_stride == 1,
    )


def _epilogue_bytes(problem: Problem, entries: int) -> int:
    """Whole tiles pass through shared memory between the tensor core's layout and memory's."""
    whole = (problem.out, problem.epilogue.addend, problem.epilogue.gate)
    widest = max(each.data.dtype.itemsize for each in whole if each.row_stride is not None)
    return entries * max(2, widest) + RESERVED_SHARED_BYTES

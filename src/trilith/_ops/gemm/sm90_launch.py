"""Which problems the sm_90 kernel takes, and its launch for one."""

from typing import NamedTuple

from trilith._jit.arguments import TensorMap
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Kernel, Launch
from trilith._kernels.launches import C_TYPES, WARP, wgmma_defines
from trilith._kernels.views import has_mappable_rows, interleaved_map
from trilith._ops.gemm.cuda_arguments import CudaEpilogue, epilogue_of
from trilith._ops.gemm.kernels.product import Problem
from trilith._ops.gemm.plan import GemmPlan
from trilith._ops.gemm.product import TERMS, Sizes
from trilith._ops.gemm.sm90_plan import shared_bytes, sums_in_registers
from trilith._tensor.folding import Matrices

_SOURCE = "_ops/gemm/kernels/sm90.cu"
_TERMS_BY_ROW = ("row_scale", "addend")
_RUN_SUMS = 4


class Sm90Gemm(NamedTuple):
    """The kernel's argument."""

    a: TensorMap
    b: TensorMap
    rows: int
    columns: int
    depth: int
    split_k: int
    tasks: int
    epilogue: CudaEpilogue  # if split-K leaves its parts, `out` has the rows of each part in turn


def suits_sm90(problem: Problem) -> bool:
    """One whole product, of operands that are contiguous along the depth, as in `x @ weight.mT`."""
    rows, columns, depth = problem.rows.value, problem.columns.value, problem.depth.value
    return (
        not (problem.batch or problem.a_triangle or problem.out_triangle)
        and has_mappable_rows(problem.a, (rows, depth))
        and has_mappable_rows(problem.b, (columns, depth))
        and not any(getattr(problem.epilogue, name).row_stride for name in TERMS if name not in _TERMS_BY_ROW)
        and not problem.epilogue.row_scale.column_stride
    )


def sm90_launch(
    problem: Problem, interleave: int, sizes: Sizes, plan: GemmPlan, in_cluster: bool, device: DeviceInfo
) -> Launch:
    """With an `interleave` of two, b's rows come in turn from its two halves."""
    (rows, columns, step), epilogue = plan.tile, problem.epilogue
    a_type, b_type = problem.a.data.dtype, problem.b.data.dtype
    run = _RUN_SUMS // 2 if epilogue.is_gated else _RUN_SUMS
    is_in_runs = sizes.n % _RUN_SUMS == 0
    fields, of_epilogue = epilogue_of(problem, 1, lambda term: is_in_runs and _has_dense_rows(term, run))
    shared = shared_bytes(rows, columns, plan.stages)
    parts = plan.split_k if in_cluster else 1
    defines = {
        "CLUSTER_PARTS": parts,
        "THREADS": WARP * plan.warps,
        "TILE_ROWS": rows,
        "TILE_COLUMNS": columns,
        "STAGES": plan.stages,
        "SHARED_BYTES": shared,
        "INTERLEAVE": interleave,
        "A_ENTRY": C_TYPES[a_type],
        "B_ENTRY": C_TYPES[b_type],
        "SUMS_IN_REGISTERS": int(sums_in_registers(plan.dtype, plan.precision, device)),
        "IS_GATED": int(epilogue.is_gated),
        **of_epilogue,
        **wgmma_defines(rows, b_type, a_type),
    }
    a = interleaved_map(problem.a, (sizes.m, sizes.k), (rows, step), 1)
    b = interleaved_map(problem.b, (sizes.n, sizes.k), (columns, step), interleave)
    tasks = sizes.tiles(rows, columns) * plan.split_k
    kernel = Kernel(_SOURCE, "gemm_sm90", tuple(defines.items()), uses_pdl=True, records=(Sm90Gemm,))
    launch = Launch(kernel, min(tasks, device.sm_count), WARP * plan.warps, shared, cluster=parts)
    return launch.given(Sm90Gemm(a, b, sizes.m, sizes.n, sizes.k, plan.split_k, tasks, fields))


def _has_dense_rows(term: Matrices, run: int) -> bool:
    return term.column_stride == 1 and term.data.is_aligned and (term.row_stride or 0) % run == 0

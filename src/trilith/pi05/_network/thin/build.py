"""The programs of the thin products."""

from typing import Any

from trilith._jit.arguments import Count, Fixed, TensorMap
from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.program import Program
from trilith._jit.triton_kernel import triton_launch
from trilith._kernels.views import interleaved_map
from trilith._ops.gemm.compute_types import compute_type_of
from trilith._rounding import divide_up
from trilith._tensor.folding import Matrices, Operand, data_of
from trilith.pi05._network.projection import precision_for
from trilith.pi05._network.thin.plan import ThinPlan


def rotating(device: DeviceInfo, out: Operand, k: Operand, v: Operand, table: Operand, **product: Any) -> Program:
    """It ends in RoPE."""
    from trilith.pi05._network.thin.kernels import rotating_kernel

    return _program(device, rotating_kernel, [*data_of(out, k, v, table), Fixed(k.shape[-1])], **product)


def gated(device: DeviceInfo, out: Operand, out_scale: Operand | None, **product: Any) -> Program:
    """It ends in GeGLU."""
    from trilith.pi05._network.thin.kernels import gated_kernel

    return _program(device, gated_kernel, data_of(out, out_scale), **product)


def partial_sums(device: DeviceInfo, out: Operand, **product: Any) -> Program:
    """It leaves split-K's parts."""
    from trilith.pi05._network.thin.kernels import partial_sums_kernel

    return _program(device, partial_sums_kernel, [out.data], **product)


def _program(
    device: DeviceInfo,
    kernel: Any,
    others: list[Any],
    plan: ThinPlan,
    x: Operand,
    weight: Operand,
    **scales: Any,
) -> Program:
    from trilith.pi05._network.thin.kernels import Cut, Thin

    (rows, depth), (columns, _) = x.shape, weight.shape
    shape, tile, maps = (columns, depth), (plan.columns, plan.step), None
    if device.has_wgmma:
        maps = (
            TensorMap(weight.data, shape, (depth, 1), tile),
            interleaved_map(Matrices(weight.data, (), depth), shape, tile, 1),
        )
    sizes = Count(rows), Fixed(columns), Fixed(depth)
    problem = Thin._make((x.data, weight.data, maps, *data_of(scales["x_scale"], scales["weight_scale"]), *sizes))
    programs = divide_up(rows, plan.rows) * columns // plan.columns * plan.parts
    cut = Cut._make(map(Fixed, (*plan[:-1], compute_type_of(x.dtype, precision_for(device), device))))
    return Program(triton_launch(kernel, programs, problem, cut, *others, uses_pdl(device), warps=plan.warps))

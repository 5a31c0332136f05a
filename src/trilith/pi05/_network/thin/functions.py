"""Each is one kernel where a plan suits it, and else the general operators that define it."""

import torch
from torch import Tensor

from trilith import nn
from trilith._jit import launcher
from trilith._torch.operation import Build, launch
from trilith.pi05._network.gemma import in_halves
from trilith.pi05._network.projection import Projection
from trilith.pi05._network.thin import build
from trilith.pi05._network.thin.plan import ThinPlan, plan_thin


def rotated_queries(x: Tensor, qkv: Projection, table: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Project, rotate, and put the keys and values in the first rows of their caches."""
    head_size = keys.shape[-1]
    width = qkv.columns - 2 * head_size
    if plan := _plan_for(x, qkv, head_size):
        q = keys.new_empty(len(x), width)
        _run(build.rotating, plan, x, qkv, out=q, k=keys, v=values, table=table)
        return q
    return nn.rope_cache(qkv(x), table, keys, values, heads=width // head_size)


def gated(x: Tensor, gate_up: Projection, down: Projection) -> Tensor:
    """GeGLU, in the form that `down` takes. The weight's rows are gates and ups in turn."""
    if plan := _plan_for(x, gate_up, gate_up.columns):
        out = down.room((len(x), down.depth))
        _run(build.gated, plan, x, gate_up, out=out, out_scale=down.input_scale)
        return out
    return nn.geglu(in_halves(gate_up(x, out_dtype=torch.float32)), **down.takes(len(x)))


def partial_sums(x: Tensor, projection: Projection) -> Tensor:
    """FP32 matrices that add up to the product."""
    if plan := _plan_for(x, projection, projection.columns, may_split=True):
        sums = x.new_empty(plan.parts, len(x), projection.columns, dtype=torch.float32)
        _run(build.partial_sums, plan, x, projection, out=sums)
        return sums
    return projection(x, out_dtype=torch.float32)[None]


def _plan_for(x: Tensor, projection: Projection, section: int, may_split: bool = False) -> ThinPlan | None:
    if not launcher.current.runs_kernels_on(x) or x.itemsize > 2 or projection.is_measuring:
        return None
    device = launcher.current.describe(x.get_device())
    return plan_thin(len(x), x.shape[1], projection.columns, section, x.itemsize, may_split, device)


def _run(program: Build, plan: ThinPlan, x: Tensor, projection: Projection, **others: Tensor | None) -> None:
    scales = {"x_scale": projection.input_scale, "weight_scale": projection.weight_scale}
    launch(program, x=x, weight=projection.weight, plan=plan, **scales, **others)

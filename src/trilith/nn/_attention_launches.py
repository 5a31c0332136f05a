"""From attention's tensors to its launches."""

import functools

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from trilith._gemm.layouts import Described, Layout, describe, pointers
from trilith._gemm.support import check_device_supports
from trilith._runtime import launcher
from trilith._runtime.arguments import Count, Fixed, Number, Pointer
from trilith._runtime.device import DeviceInfo, starts_early
from trilith._runtime.sequence import Launches
from trilith._runtime.triton_kernel import triton_launch
from trilith.nn._attention_kernels import Attention, Heads, Parts, Tiling, attention_kernel, join_kernel
from trilith.nn._attention_plan import plan_attention

_NO_HEADS = Heads(None, None, None, None, None)


def attend(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None, scale: float, out_scale: Tensor | None
) -> None:
    """Each is (batch, tokens, heads, head size); `out` may be exactly `q`. `valid` has one length, or one a member."""
    if out.numel():
        operands = {"out": out, "q": q, "k": k, "v": v, "valid": valid, "scale": scale, "out_scale": out_scale}
        described, values = describe(operands.items())
        device = out.get_device()
        launcher.current.run(launches_for(described, launcher.current.describe(device)), device, values)


@functools.lru_cache(maxsize=4096)
def launches_for(described: Described, device: DeviceInfo) -> Launches:
    """One kernel, or two if the keys are split."""
    layouts = {name: Layout(*fields) for name, *fields in described}
    check_device_supports(device, [layout.dtype for layout in layouts.values() if layout.dtype])
    (members, queries, heads, channels), (_, keys, key_heads, _) = layouts["q"].shape, layouts["k"].shape
    problem, rows = _problem(layouts), queries * heads // key_heads
    plan = plan_attention(members * key_heads, rows, keys, channels, problem.q.data.dtype.itemsize, device)

    steps = max(1, cdiv(keys, plan.step * plan.parts))
    tiling = Tiling._make([*map(Fixed, plan[:4]), Count(steps * plan.step), steps == 1])
    programs = members * key_heads * plan.parts * cdiv(rows, plan.rows)
    parts = _parts(plan.parts, queries, heads, channels)
    arguments = problem, tiling, parts, starts_early(device)
    attending = triton_launch(attention_kernel, programs, *arguments, warps=plan.warps, stages=plan.stages)
    if plan.parts == 1:
        return Launches([attending])

    results = members * queries * heads
    sides = (Fixed(next_power_of_2(side)) for side in (plan.parts, channels))
    joining = triton_launch(join_kernel, results, problem, parts, *sides, starts_early(device), warps=plan.join_warps)
    totals = results * plan.parts
    return Launches([attending, joining], {"results": totals * channels, "log_totals": totals})


def _problem(layouts: dict[str, Layout]) -> Attention:
    (_, queries, heads, channels), (_, keys, key_heads, _) = layouts["q"].shape, layouts["k"].shape
    arrays = {
        name: Heads(*pointers(layouts, name), *map(layouts[name].stride, range(-4, 0)))
        for name in ("q", "k", "v", "out")
    }
    valid, out_scale = pointers(layouts, "valid", "out_scale")
    return Attention(
        **arrays,
        valid=valid,
        valid_stride=Count(layouts.get("valid", Layout()).stride(-1)),
        scale=Number("scale"),
        out_scale=out_scale,
        queries=Count(queries),
        keys=Count(keys),
        key_heads=Fixed(key_heads),
        group=Fixed(heads // key_heads),
        channels=Fixed(channels),
    )


def _parts(count: int, queries: int, heads: int, channels: int) -> Parts:
    def dense(name: str, width: int) -> Heads:
        return Heads(Pointer(name, torch.float32), queries * heads * width, heads * width, width, 1)

    if count == 1:
        return Parts(1, _NO_HEADS, _NO_HEADS)
    return Parts(Count(count), dense("results", channels), dense("log_totals", 1))

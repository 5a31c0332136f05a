"""The programs of the kernels over rows. Arguments mean what they do in `_reference`, and a result may be one of them.

A `dtype` is taken only because the reference needs it: here the result has it already.
"""

from typing import Any

import torch

from trilith._jit.arguments import ALIGNMENT, Count, Fixed, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Program
from trilith._jit.triton_kernel import TritonLaunch, triton_launch
from trilith._tensor.folding import Operand, Operands
from trilith.nn._reference import squares_of
from trilith.nn._tiling import WIDEST_ROW, folded, tiles_of_elements, tiles_of_rows

_AMAX_VECTORS = 8  # few programs search, so each thread needs many loads on their way

Optional = Operand | None


def norm(
    device: DeviceInfo,
    out: Operand,
    x: Operand,
    style: Optional,
    bias: Optional,
    is_centred: bool | None,
    is_in_parts: bool | None,
    dtype: torch.dtype,
    copies_gate: bool | None,
    **others: Optional,
) -> Program:
    """`others` are eps, residual, gate, weight and out_scale; and the results `updated` and `next_gate`."""
    from trilith.nn._norm_kernels import Norm, norm_kernel, wide_norm_kernel

    others |= {"x": x.viewed(lambda parts: parts[0]) if is_in_parts else x, "shift": bias}
    if style is not None:
        others["scale"], others["shift"], style_gate = style.split(3)
        others["style_gate"] = style_gate if "next_gate" in others else None
    rows = folded(out, others, keeps_rows=True)
    named = {name: rows.term(name) for name in Norm._fields[: Norm._fields.index("parts")]}
    named |= {name: rows.matrices(name) for name in ("x", "residual", "out", "updated") if name in rows.named}
    parts, part_stride = (x.shape[0], x.strides[0]) if is_in_parts else (1, 0)
    arguments = Norm(**named, parts=Fixed(parts), part_stride=part_stride, is_centred=bool(is_centred))
    kernel = norm_kernel if rows.columns.size <= WIDEST_ROW else wide_norm_kernel
    return Program(tiles_of_rows(rows, device, ("out", "updated", "next_gate")).launch(kernel, arguments))


def activate(
    device: DeviceInfo,
    out: Operand,
    x: Operand,
    out_scale: Optional = None,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
) -> Program:
    """Without an activation it only scales and converts."""
    from trilith.nn._pointwise_kernels import activate_kernel

    # Threads that are neighbours must store neighbours.
    order = sorted(range(len(out.shape)), key=out.strides.__getitem__, reverse=True)
    out, x = (each.viewed(lambda tensor: tensor.permute(order)) for each in (out, x))
    return Program(
        _each_element(device, activate_kernel, out, {"x": x, "ups": None, "out_scale": out_scale}, activation)
    )


def geglu(device: DeviceInfo, out: Operand, joined: Operand, out_scale: Optional, dtype: torch.dtype) -> Program:
    """The halves are two operands."""
    from trilith.nn._pointwise_kernels import activate_kernel

    inputs = dict(zip(("x", "ups", "out_scale"), (*joined.split(2), out_scale), strict=True))
    return Program(_each_element(device, activate_kernel, out, inputs, "gelu_tanh"))


def add(
    device: DeviceInfo, updated: Operand, residual: Operand, x: Optional, bias: Optional, gate: Optional
) -> Program:
    """Residual + gate * (x + bias)."""
    from trilith.nn._pointwise_kernels import add_kernel

    x, bias = (bias, None) if x is None else (x, bias)
    return Program(
        _each_element(device, add_kernel, updated, {"residual": residual, "x": x, "bias": bias, "gate": gate})
    )


def add_positions(device: DeviceInfo, updated: Operand, x: Operand, positions: Operand, bias: Optional) -> Program:
    """Whole periods are a batch that shares the positions. Rows after the last one take a second launch."""
    from trilith.nn._pointwise_kernels import add_positions_kernel

    def launch(first: int, count: int, period: int) -> TritonLaunch:
        out, rows = (
            each.viewed(lambda tensor: tensor.narrow(-2, first, count * period).unflatten(-2, (count, period)))
            for each in (updated, x)
        )
        inputs = {"x": rows, "positions": positions.viewed(lambda tensor: tensor[:period]), "bias": bias}
        return _each_element(device, add_positions_kernel, out, inputs)

    periods, rest = divmod(x.shape[-2], positions.shape[0])
    runs = (0, periods, positions.shape[0]), (x.shape[-2] - rest, 1, rest)
    return Program(*(launch(*run) for run in runs if all(run[1:])))


def euler_step(
    device: DeviceInfo, updated: Operand, x: Operand, velocity: Operand, dt: Optional, bias: Optional
) -> Program:
    """X + (velocity + bias) * dt."""
    from trilith.nn._pointwise_kernels import euler_step_kernel

    inputs = {"x": x, "velocity": velocity, "bias": bias, "dt": dt}
    return Program(_each_element(device, euler_step_kernel, updated, inputs))


def patchify(device: DeviceInfo, out: Operand, images: Operand, patch: int, dtype: torch.dtype) -> Program:
    """It is a copy between two views."""
    squares = images.viewed(lambda tensor: squares_of(tensor, patch))
    return activate(device, out.viewed(lambda tensor: tensor.view(squares.shape)), squares)


def _each_element(
    device: DeviceInfo, kernel: Any, out: Operand, inputs: dict[str, Optional], *options: object
) -> TritonLaunch:
    """`inputs` are in the kernel's order. The first is read whole, and the others only once along what they repeat."""
    elements, (first, *others) = folded(out, inputs, keeps_rows=False), inputs
    arguments = elements.matrices(first), *map(elements.term, others), elements.matrices("out")
    return tiles_of_elements(elements, device, ("out",)).launch(kernel, *arguments, *options)


def quantize(device: DeviceInfo, out: Operand, scale: Operand, x: Operand) -> Program:
    """Two launches, and no counter to clear."""
    from trilith.nn._pointwise_kernels import SEARCHERS, amax_kernel, quantize_kernel

    elements, workspace = folded(out, {"x": x}, keeps_rows=False), Workspace()
    tiles, source = tiles_of_elements(elements, device, (), _AMAX_VECTORS), elements.matrices("x")
    searchers, found = min(tiles.programs, SEARCHERS.value), workspace.take(torch.int32, SEARCHERS.value)
    arguments = source, elements.matrices("out"), found, scale.data.unaligned(), Count(searchers)
    return Program(
        triton_launch(amax_kernel, searchers, source, found, Count(tiles.programs), tiles.tiling, warps=tiles.warps),
        tiles_of_elements(elements, device, ("out",)).launch(quantize_kernel, *arguments),
        workspaces=[workspace],
    )


def rope_cache(
    device: DeviceInfo,
    out: Operand,
    qkv: Operand,
    table: Operand,
    k_cache: Operand,
    v_cache: Operand,
    position: Optional,
    heads: int,
    interleaved: bool,
) -> Program:
    """`out` and the caches have an axis for heads."""
    from trilith.nn._rope_kernels import Rope, rope_kernel

    written, (capacity, key_heads, size) = {"q": out, "k_cache": k_cache, "v_cache": v_cache}, k_cache.shape[-3:]
    operands = Operands(
        qkv.viewed(lambda tensor: tensor.unflatten(-1, (-1, size))),  # only read, but the tiles cover its shape
        table=table.viewed(lambda tensor: tensor.unsqueeze(-2)),
        position=position and position.viewed(lambda tensor: tensor[..., None, None, None]),
        **written,
    )
    operands.are_small = False
    rope = Rope(
        qkv=operands.matrices("out"),
        table=operands.matrices("table")._replace(row_stride=None),
        position=operands.term("position"),
        **{name: operands.matrices(name) for name in written},
        k_stride=k_cache.stride(-3),
        v_stride=v_cache.stride(-3),
        heads=Count(heads),
        key_heads=Count(key_heads),
        half_head=Count(size // 2, ALIGNMENT),
        tokens=Count(qkv.shape[-2]),
        capacity=Count(capacity),
        interleaved=interleaved,
    )
    return Program(tiles_of_elements(operands, device, written, most_vectors=1).launch(rope_kernel, rope))

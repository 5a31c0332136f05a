"""From tensors to launches of level 3's own kernels. No result is empty."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from trilith._gemm.kernels.epilogue import Epilogue
from trilith._gemm.layouts import Described, Operands, describe, size_along
from trilith._gemm.operators import multiply_into
from trilith._gemm.request import Product, Term
from trilith._gemm.support import check_device_supports
from trilith._runtime import launcher
from trilith._runtime.triton_kernel import Count, Fixed, TritonLaunch, triton_launch
from trilith.blas._kernels import SIDE, fill_out_kernel, geam_kernel, substitute_kernel

_SHORTEST_SUBSTITUTION = 16


def geam_into(out: Tensor, a: Tensor, b: Tensor | None, alpha: Term, beta: Term) -> None:
    """`out` may be exactly `a` or `b`."""
    _run(_geam, {"out": out, "a": a, "b": b, "alpha": alpha, "beta": beta})


def fill_out_into(out: Tensor, a: Tensor, triangle: str, kind: str) -> None:
    """`out` is apart from `a`."""
    _run(_fill_out, {"out": out, "a": a}, triangle, kind)


def solve_in_place(x: Tensor, a: Tensor, triangle: str, has_unit_diagonal: bool) -> None:
    """Halve the system until substitution can take it, so that nearly all the work is in products."""
    n = a.shape[-1]
    if n <= SIDE.value:
        _run(_substitute, {"out": x, "a": a}, triangle, has_unit_diagonal)
        return
    middle = math.ceil(n / (2 * SIDE.value)) * SIDE.value
    first, second = slice(middle), slice(middle, n)
    if triangle == "upper":
        first, second = second, first
    solved, rest = x[..., first, :], x[..., second, :]
    solve_in_place(solved, a[..., first, first], triangle, has_unit_diagonal)
    multiply_into(rest, Product(a[..., second, first], solved, x.dtype, alpha=-1.0, addend=rest))
    solve_in_place(rest, a[..., second, second], triangle, has_unit_diagonal)


def _run(build: Callable[..., TritonLaunch], operands: dict[str, Any], *options: object) -> None:
    described, values = describe(operands.items())
    device, through = operands["out"].get_device(), launcher.current
    through.launch(_launch_for(build, described, options, device, through), device, values)


@functools.lru_cache(maxsize=4096)
def _launch_for(
    build: Callable[..., TritonLaunch],
    described: Described,
    options: tuple[object, ...],
    device: int,
    through: launcher.Launcher,
) -> TritonLaunch:
    operands = Operands(described)
    check_device_supports(through.describe(device), [layout.dtype for layout in operands.layouts.values()])
    return build(operands, *options)


def _geam(operands: Operands) -> TritonLaunch:
    a, out = operands.matrices("a"), operands.matrices("out")
    terms = Epilogue(alpha=operands.term("alpha"), beta=operands.term("beta"), addend=operands.term("b"))
    rows, columns = operands.layouts["out"].shape[-2:]
    sizes = (
        size_along(rows, a.row_stride, out.row_stride, terms.addend.row_stride),
        size_along(columns, a.column_stride, out.column_stride, terms.addend.column_stride),
    )
    return triton_launch(
        geam_kernel, _tiles(operands, rows, columns), a, out, terms, operands.batch_sizes(), *sizes, warps=8
    )


def _fill_out(operands: Operands, triangle: str, kind: str) -> TritonLaunch:
    a, out, n = operands.matrices("a"), operands.matrices("out"), operands.rows.size
    arguments = a, out, operands.batch_sizes(), size_along(n, out.column_stride), triangle, kind
    return triton_launch(fill_out_kernel, _tiles(operands, n, n), *arguments, warps=8)


def _substitute(operands: Operands, triangle: str, has_unit_diagonal: bool) -> TritonLaunch:
    n, columns = operands.layouts["out"].shape[-2:]
    height = max(_SHORTEST_SUBSTITUTION, 1 << (n - 1).bit_length())
    matrices = operands.matrices("a"), operands.matrices("out")
    arguments = operands.batch_sizes(), Count(n), Count(columns), Fixed(height), triangle, has_unit_diagonal
    return triton_launch(substitute_kernel, _tiles(operands, n, columns), *matrices, *arguments)


def _tiles(operands: Operands, rows: int, columns: int) -> int:
    return operands.members * math.prod(math.ceil(size / int(SIDE.value)) for size in (rows, columns))

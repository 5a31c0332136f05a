"""The program of a product: what its operands need first, and then the product itself."""

import math
from typing import Any

from trilith._jit.arguments import Number, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.program import Memset, Program, Step
from trilith._ops.gemm.geam import build_fill_out, build_geam
from trilith._ops.gemm.product import USUAL_SUMMING, Product, Summing
from trilith._tensor.dtypes import sum_type
from trilith._tensor.folding import Operand
from trilith._tensor.layouts import distinct_members


def build(device: DeviceInfo, out: Operand, summing: Summing = USUAL_SUMMING, **fields: Any) -> Program:
    """For a `Product`'s fields. `out` is apart from them, or exactly the addend or `b`."""
    from trilith._ops.gemm.schedule import multiply

    product, temporaries = Product(**fields), Workspace()
    a, b, addend = product.a, product.b, product.addend
    parts: list[Step | Program] = []

    def copy_of(operand: Operand, structure: str | None) -> Operand:
        distinct = operand.viewed(distinct_members)
        copy = Operand.in_workspace(temporaries, distinct.shape, distinct.dtype)
        parts.append(
            build_fill_out(device, copy, distinct, structure) if structure else build_geam(device, copy, distinct)
        )
        return copy.viewed(lambda x: x.expand(operand.shape))

    if product.a_structure:
        a = copy_of(a, product.a_structure)
    if product.b_structure:
        b = copy_of(b, product.b_structure).mT  # it is symmetric, and the kernels read columns best
    elif out.starts_as(b):  # every tile of the result needs rows that another overwrites
        b = copy_of(b, None)
    if product.out_triangle and not out.starts_as(addend):  # then it is new
        zeroing = Memset(out.data, math.prod(out.shape) * out.dtype.itemsize)
        parts.append(zeroing if addend is None else build_geam(device, out, addend))

    product = product._replace(a=a, b=b)
    if product.adds_transpose:  # the first half is kept in the sums' type, so that a 16-bit result is rounded once
        half = Operand.in_workspace(temporaries, out.shape, sum_type(out.dtype))
        parts.append(build(device, half, **product._replace(adds_transpose=False)._asdict()))
        product = product._replace(a=b.mT, b=a.mT, beta=None, addend=half)
    return Program(*parts, multiply(device, out, product, summing=summing), workspaces=[temporaries])


def build_minus_product(
    device: DeviceInfo, out: Operand, a: Operand, b: Operand, b_is_upper: bool = False, **terms: Any
) -> Program:
    """A factorisation's update. A column-major one is transposed, since products write rows best."""
    if out.stride(-2) == 1:
        out, a, b, terms = out.mT, b.mT, a.mT, {name: term.mT for name, term in terms.items()}
        terms["a_triangle"] = "lower" if b_is_upper else None
    return build(device, out, a=a, b=b, dtype=out.dtype, alpha=Operand(Number(-1.0)), **terms)


def build_listed(device: DeviceInfo, out: Operand, offsets: Operand, listed: Any, **fields: Any) -> Program:
    """For matrices that lie anywhere. `listed` names those operands, each with the unit of its table of offsets."""
    from trilith._ops.gemm.schedule import multiply

    return multiply(device, out, Product(**fields), listed, offsets)

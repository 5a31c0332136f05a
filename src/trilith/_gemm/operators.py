"""The two operators of the engine: `matmul`, which has derivatives, and `product`, which has everything else."""

from typing import Any

from torch import Tensor

from trilith._gemm import definition
from trilith._gemm.derivatives import MatmulDerivatives
from trilith._gemm.request import TERMS, Product
from trilith._runtime import launcher
from trilith._runtime.operators import Operator, broadcasting_rule, declare


def _compute(*fields: Any) -> Tensor:
    product = Product(*fields)
    out = product.a.new_empty(product.result_shape(), dtype=product.dtype)
    if product.out_triangle:
        out.copy_(out.new_zeros(()) if product.addend is None else product.addend)
    multiply_into(out, product)
    return out


def _allocate(*fields: Any) -> Tensor:
    product = Product(*fields)
    return product.a.new_empty(product.result_shape(), dtype=product.dtype)


def _fill(out: Tensor, *fields: Any) -> None:
    multiply_into(out, Product(*fields))


def multiply_into(out: Tensor, product: Product) -> None:
    """Fill a plain tensor that is apart from the operands, or is exactly the addend."""
    if out.numel() == 0:
        return
    if launcher.current.runs_kernels_on(out):
        import trilith._gemm.launches as launches  # it imports Triton

        launches.multiply_into(out, product)
    else:
        definition.multiply_into(out, product)


def _declare(name: str, schema: str, derivatives: Any) -> Operator:
    return declare(Operator(name, schema, _compute, _allocate, broadcasting_rule(name), derivatives, _fill))


_PLAIN = "Tensor a, Tensor b, ScalarType dtype, str precision, int[]? plan"
_FUSED = ", ".join(["str? activation, str? a_triangle, str? out_triangle", *(f"Tensor? {name}" for name in TERMS)])

MATMUL = _declare("matmul", f"({_PLAIN}) -> Tensor", MatmulDerivatives)
PRODUCT = _declare("product", f"({_PLAIN}, {_FUSED}) -> Tensor", None)

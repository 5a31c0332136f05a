"""Determinants from LU's diagonal, pivots and row scales, all columns: the program, and the same in plain PyTorch."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from trilith._jit.arguments import Pointer
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import kernel_of
from trilith._kernels.views import Views
from trilith._ops.getrf.lift import lanes_for
from trilith._rounding import divide_up
from trilith._tensor.dtypes import exponents_of, ldexp
from trilith._tensor.folding import Operand, Operands
from trilith._torch.operation import launch

_THREADS = 128
_MANTISSAS_AT_ONCE = 512  # their product cannot underflow


class Determinants(NamedTuple):
    """The argument of determinant.cu. The results are contiguous."""

    diagonal: Views
    scales: Views
    pivots: Annotated[Pointer, "const int*"]
    pivots_batch_stride: int
    pivots_row_stride: int
    det: Annotated[Pointer, "Real*"]
    sign: Annotated[Pointer, "Real*"]
    logabsdet: Annotated[Pointer, "Real*"]
    batch: int
    lanes: int


def build(
    device: DeviceInfo,
    det: Operand,
    sign: Operand,
    logabsdet: Operand,
    diagonal: Operand,
    pivots: Operand,
    scales: Operand,
) -> Program | None:
    """For an evenly spaced batch."""
    operands, n = Operands(diagonal, pivots=pivots, scales=scales), diagonal.shape[-2]
    if (batch := operands.as_one(operands.batch)) is None:
        return None
    lanes = lanes_for(n)
    kernel = kernel_of("_ops/getrf/determinant.cu", "lu_determinant", Determinants, det.dtype, device)
    entries, divisors = Views.of(diagonal, batch.strides["out"]), Views.of(scales, batch.strides["scales"])
    swaps = pivots.data, batch.strides["pivots"], pivots.stride(-2)
    problem = Determinants(entries, divisors, *swaps, det.data, sign.data, logabsdet.data, batch.size, lanes)
    return Program(Launch(kernel, divide_up(batch.size * lanes, _THREADS), _THREADS, 0).given(problem))


def restage(**operands: Tensor) -> None:
    """From copies. `contiguous` would leave an empty tensor's strides as they are."""
    even = {
        name: operands[name].clone(memory_format=torch.contiguous_format) for name in ("diagonal", "pivots", "scales")
    }
    launch(build, **operands | even)


def reference(diagonal: Tensor, pivots: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The determinant, its sign, and the logarithm of its magnitude."""
    mantissa, exponent = signed_product(diagonal[..., 0].double(), pivots, scales)
    is_doubled = (mantissa.abs() < 0.75).double()
    logarithm = (mantissa.abs() * (1 + is_doubled)).log() + (exponent - is_doubled) * math.log(2)
    return ldexp(mantissa, exponent), mantissa.sign().where(~mantissa.isnan(), mantissa), logarithm


def signed_product(entries: Tensor, pivots: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The mantissa and exponent of the product along the last axis, over the scales. Each swap changes its sign."""
    stays = pivots[..., 0] == torch.arange(1, pivots.shape[-2] + 1, device=pivots.device)
    mantissas, exponents = entries.where(stays, -entries).frexp()
    exponents = exponents - exponents_of(scales[..., 0])
    mantissa, exponent = entries.new_ones(entries.shape[:-1]), exponents.sum(-1)
    for part in mantissas.split(_MANTISSAS_AT_ONCE, -1):
        mantissa, of_part = (mantissa * part.prod(-1)).frexp()
        exponent += of_part
    return mantissa, exponent

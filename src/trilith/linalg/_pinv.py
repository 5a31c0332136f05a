"""The Moore-Penrose pseudoinverse, from the SVD or from the eigendecomposition."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith._tensor.checks import Array, as_operand, as_square, check_flag
from trilith._tensor.dtypes import FLOAT_TYPES, WIDE_TYPES
from trilith._tensor.layouts import broadcast_shapes, distinct_members
from trilith._torch.autograd import Changes, Derivatives, Wanted
from trilith._torch.call_cache import note, writes
from trilith._torch.operation import Operation, Result
from trilith.linalg._eigh import EIGH
from trilith.linalg._failures import NO_SPECTRUM, UNCHECKED
from trilith.linalg._formulas import product
from trilith.linalg._outputs import checked_outputs, delivered
from trilith.linalg._svd import SVD

_TOLERANCE_TYPES = (*FLOAT_TYPES, torch.int32, torch.int64)
_LEAST = torch.finfo(torch.float64).tiny


@writes("out")
def pinv(
    A: Array,
    rcond: float | Array | None = None,
    hermitian: bool = False,
    *,
    atol: float | Array | None = None,
    rtol: float | Array | None = None,
    check_errors: bool = True,
    out: Array | None = None,
) -> Tensor:
    """Return the pseudoinverses of matrices, as `torch.linalg.pinv` does.

    Args:
        A: float32 or float64, of shape (..., m, n), with any strides.
        rcond: Another name for `rtol`, which takes no `atol`.
        hermitian: `A` is symmetric, and only its lower triangle is read. That is quicker.
        atol: Singular values up to this count as zero. Tensors broadcast with the batch, and NaN gives NaN.
        rtol: So do those up to this share of the largest. By default max(m, n) eps; or 0 if `atol` is positive.
        check_errors: Wait for the GPU, to learn whether to raise. If not, a matrix that fails gives NaN.
        out: Where to write the result.

    Raises:
        ConvergenceError: A matrix holds Inf or NaN, or an iteration did not converge.
    """
    check_flag("hermitian", hermitian)
    check_flag("check_errors", check_errors)
    if rcond is not None and (atol is not None or rtol is not None):
        raise ArgumentTypeError("rcond is given beside atol or rtol, but is another name for rtol; give those alone")
    a = as_square("A", A) if hermitian else as_operand("A", A, 2, WIDE_TYPES)
    absolute = _as_tolerance("atol", 0.0 if atol is None else atol, a, ())
    name, given = ("rtol", rtol) if rcond is None else ("rcond", rcond)
    relative = _usual_share(a, absolute) if given is None else _as_tolerance(name, given, a, _batch_of(a, absolute))
    tensors: dict[str, Any] = {"A": a, "atol": absolute, name: relative}
    outputs = checked_outputs(out, {"out": _results(a, absolute, relative)["out"]}, **tensors)
    x, info = _PINV(a, absolute, relative, hermitian)
    if check_errors:
        NO_SPECTRUM.raise_first(info, "pinv", UNCHECKED)
    return delivered(outputs, x)[0]


def _as_tolerance(name: str, value: float | Array, a: Tensor, batch: Sequence[int]) -> float | Tensor:
    """A tensor becomes a batch of 1 x 1 matrices."""
    if isinstance(value, (float, int, Real)):
        if isinstance(value, bool) or math.isnan(value):
            raise ArgumentError(f"{name} is {value!r}, but a number or a tensor is needed")
        return float(value)
    tensor = as_operand(name, value, 0, _TOLERANCE_TYPES)
    if tensor.device != a.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but A is on {a.device}")
    if broadcast_shapes(tensor.shape, batch or a.shape[:-2]) is None:
        needed = tuple(batch or a.shape[:-2])
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}, but must broadcast with the batch {needed}")
    return tensor[..., None, None]


def _usual_share(a: Tensor, atol: float | Tensor) -> float | Tensor:
    share = torch.finfo(a.dtype).eps * max(a.shape[-2], a.shape[-1])
    return (atol <= 0).double() * share if isinstance(atol, Tensor) else 0.0 if atol > 0 else share


def _batch_of(*operands: float | Tensor) -> tuple[int, ...]:
    batch: Any = ()
    for each in operands:
        batch = broadcast_shapes(batch, each.shape[:-2]) if isinstance(each, Tensor) else batch
    return tuple(batch)


def _results(A: Tensor, atol: float | Tensor, rtol: float | Tensor, **_: bool) -> dict[str, Result]:
    batch = _batch_of(A, atol, rtol)
    return {"out": Result((*batch, A.shape[-1], A.shape[-2]), A.dtype), "info": Result(batch, torch.int32)}


def largest_entries(matrices: Tensor, axes: tuple[int, ...] = (-2, -1)) -> Tensor:
    """Their magnitudes, with the axes kept."""
    largest: Tensor = torch.linalg.vector_norm(matrices, torch.inf, axes, keepdim=True)
    return largest


def _into_range(a: Tensor) -> Tensor:
    """A power of two for each matrix, after which neither its norm nor a kept value's reciprocal overflows."""
    limits, largest = torch.finfo(a.dtype), largest_entries(a)
    scales = torch.ones_like(largest).masked_fill_(largest > limits.max * limits.eps, limits.eps)
    return scales.masked_fill_(largest < 1, limits.eps**-2)


def _inverted(A: Tensor, atol: float | Tensor, rtol: float | Tensor, hermitian: bool) -> tuple[Tensor, Tensor]:
    note(None)
    layouts = _results(A, atol, rtol)
    info = layouts["info"].allocate(A)
    if not A.numel():
        return layouts["out"].allocate(A), info.zero_()
    read = distinct_members(A).tril() if hermitian else distinct_members(A)
    scales = _into_range(read)
    if hermitian:
        values, u, own_info = EIGH(read.mul_(scales), False, True)
        v = u
    else:
        values, u, v, own_info = SVD(read * scales, "reduced")
    sizes = values[..., None, :].abs().double()
    largest = sizes.amax(-1, keepdim=True).clamp_(min=_LEAST)  # zero would make NaN of an infinite rtol
    cutoff = torch.maximum(scales.double() * atol, largest * rtol).clamp_(min=0)
    divisors = values[..., None, :].masked_fill(sizes <= cutoff, torch.inf).masked_fill_(cutoff.isnan(), torch.nan)
    x = product(v / divisors, u.mT).mul_(scales)
    return x if x.shape == layouts["out"].shape else layouts["out"].allocate(A).copy_(x), info.copy_(own_info)


def _change(change: Tensor, a: Tensor, x: Tensor) -> Tensor:
    """Golub and Pereyra's formula, which holds where the rank is constant. Its adjoint is itself at the transpose."""
    if a.shape[-2] < a.shape[-1]:  # so that no square has the longer side
        return _change(change.mT, a.mT, x.mT).mT
    if not x.numel():
        return change.mT * x
    unit = largest_entries(x.detach())  # or X X^T would leave the range long before the result does
    unit = unit.masked_fill(unit == 0, 1)
    a, x, change = a * unit, x / unit, change * unit
    inner = product(x, change)
    within = product(inner.mT - inner - product(product(x, a), inner.mT), x)
    return (within + product(product(x, x.mT), (change - product(a, inner)).mT)) * unit


def _whole(a: Tensor, hermitian: bool) -> Tensor:
    return a.tril() + a.tril(-1).mT if hermitian else a


def _gradient(_: Wanted, gradient: Tensor, a: Tensor, x: Tensor, hermitian: bool) -> Changes:
    return (_change(gradient, _whole(a, hermitian).mT, x.mT),)


def _tangent(tangents: Changes, a: Tensor, x: Tensor, hermitian: bool) -> tuple[Tensor, None]:
    """The result is constant in the tolerances wherever it has a derivative."""
    return torch.zeros_like(x) if tangents[0] is None else _change(tangents[0], _whole(a, hermitian), x), None


_PINV: Operation = Operation(
    name="pinv",
    schema="(Tensor A, Tensor atol, Tensor rtol, bool hermitian) -> (Tensor out, Tensor info)",
    results=_results,
    reference=_inverted,
    build=None,
    derivatives=Derivatives(lambda results, a, *others: (a, results[0], others[2]), _gradient, _tangent),
)

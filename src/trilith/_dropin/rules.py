"""Which calls are worth rerouting. The others pay for each question here, so the likeliest no comes first.

A rule gets the call's own arguments, which may be ones that PyTorch will refuse. It gives its objection, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trilith._jit import launcher
from trilith._jit.device import FAST_FP64
from trilith._kernels.launches import OLDEST_CAPABILITY
from trilith._torch.internals import precision_of_products

_TYPES = (torch.float32, torch.float64)

# Amid a program's other work, the way through Python costs the host tens of microseconds. A product must save the GPU
# several times that, and be of a kind that wins throughout: fat, or a large batch of tiny matrices.
_MIN_PRODUCT_SIDE = 128
_MIN_PRODUCT_TERMS = 1 << 32
_TINY_SIDES = range(2, 17)
_MIN_TINY_BATCH = 1 << 15

# A product of reflectors is several launches, which PyTorch needs too only for several matrices or blocks.
_MAX_TINY_RECTANGLE, _MIN_TINY_RECTANGLES = 16, 256
_MIN_REFLECTED_BATCH, _MIN_REFLECTORS = 4, 256

# Any other GPU gets only what its data sheet leaves in no doubt.
_MEASURED_GPU = (9, 0)
# A100, B200 and B300. Elsewhere three FP16 products need not be quicker than one in FP32.
_GPUS_WITH_FAST_FP16 = ((8, 0), (10, 0), (10, 3))
# Up to these terms for each matrix, PyTorch's factorisations and solves wait for latency, and not for arithmetic.
_MAX_LATENCY_BOUND_TERMS = 1024**3
_MAX_LATENCY_BOUND_TERMS_IN_SLOW_FP64 = 128**3
_MIN_UNMEASURED_PRODUCT_SIDE = 1024
_MIN_UNMEASURED_PRODUCT_TERMS = 2048**3


def objection_to_matrices(a: Tensor, *_upper: Any) -> str | None:
    """For `linalg.cholesky_ex` and `cholesky_inverse`."""
    return objection_to_triangular_solve(a, a)


def objection_to_triangular_solve(a: Tensor, b: Tensor) -> str | None:
    """For `linalg.solve_triangular`, on either side."""
    if a.dtype not in _TYPES:
        return "type"
    if a.numel() == 0 or b.numel() == 0:
        return "size"
    return _objection_to_gpu(a, b, _solve_wins_unmeasured)


def objection_to_cholesky_solve(b: Tensor, factor: Tensor, *_upper: Any) -> str | None:
    """For `cholesky_solve`."""
    return objection_to_triangular_solve(factor, b)


def objection_to_lu(a: Tensor) -> str | None:
    """For `linalg.lu_factor_ex` and `linalg.inv_ex`."""
    return "size" if a.dtype in _TYPES and a.shape[-1:] != a.shape[-2:-1] else objection_to_qr(a)


def objection_to_qr(a: Tensor, *_mode: Any) -> str | None:
    """For `linalg.qr` and `geqrf`."""
    if a.dtype not in _TYPES:
        return "type"
    if a.ndim < 2 or a.numel() == 0:
        return "size"
    return _objection_to_gpu(a, a, lambda *_: False)


def objection_to_reflectors(packed: Tensor, tau: Tensor, *_others: Any) -> str | None:
    """For `linalg.householder_product` and `ormqr`. PyTorch takes a batch's matrices one at a time."""
    is_small = (
        packed.ndim >= 2 and math.prod(packed.shape[:-2]) < _MIN_REFLECTED_BATCH and tau.numel() < _MIN_REFLECTORS
    )
    return "size" if packed.dtype in _TYPES and is_small else objection_to_qr(packed)


def objection_to_spectrum(a: Tensor, *_options: Any) -> str | None:
    """For `linalg.eigh` and `linalg.svd`, with vectors or without. A tiny rectangle takes ours several launches."""
    sides = a.shape[-2:]
    is_tiny = len(set(sides)) == 2 and max(sides) <= _MAX_TINY_RECTANGLE
    is_slower = is_tiny and math.prod(a.shape[:-2]) < _MIN_TINY_RECTANGLES
    return "size" if a.dtype in _TYPES and is_slower else objection_to_qr(a)


def objection_to_product(a: Tensor, b: Tensor) -> str | None:
    """For `mm` and `bmm`."""
    if a.dtype is not torch.float32:
        return "type"
    if (entries := a.numel()) < _MIN_PRODUCT_SIDE * _MIN_PRODUCT_SIDE or len(right := b.shape) < 2:
        return "size"
    is_fat = entries * right[-1] >= _MIN_PRODUCT_TERMS and min(*a.shape[-2:], right[-1]) >= _MIN_PRODUCT_SIDE
    if not (is_fat or (right[0] >= _MIN_TINY_BATCH and _are_tiny(a, b))):
        return "size"
    if precision_of_products() not in ("none", "ieee"):
        return "TF32"
    return _objection_to_gpu(a, b, _product_wins_unmeasured)


def objection_to_addmm(_addend: Tensor, a: Tensor, b: Tensor) -> str | None:
    """For `addmm` and `baddbmm`."""
    return objection_to_product(a, b)


def _objection_to_gpu(a: Tensor, b: Tensor, wins_unmeasured: Callable[..., bool]) -> str | None:
    if (capability := _capability(a)) == _MEASURED_GPU:
        return None
    if capability < OLDEST_CAPABILITY:
        return "GPU"
    return None if wins_unmeasured(a, b, capability) else "unmeasured GPU"


def _are_tiny(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim == 3 and all(side in _TINY_SIDES for side in (*a.shape[1:], b.shape[2]))


def _solve_wins_unmeasured(a: Tensor, b: Tensor, capability: tuple[int, int]) -> bool:
    """Large FP64 ones never do: even on the measured GPU they gain little."""
    terms = math.prod(a.shape[-1:]) * max(math.prod(a.shape[-2:]), math.prod(b.shape[-2:]))
    if a.dtype is torch.float32:
        return capability in _GPUS_WITH_FAST_FP16 or terms <= _MAX_LATENCY_BOUND_TERMS
    is_fast = capability in FAST_FP64
    return terms <= (_MAX_LATENCY_BOUND_TERMS if is_fast else _MAX_LATENCY_BOUND_TERMS_IN_SLOW_FP64)


def _product_wins_unmeasured(a: Tensor, b: Tensor, capability: tuple[int, int]) -> bool:
    return (
        capability in _GPUS_WITH_FAST_FP16
        and min(*a.shape[-2:], b.shape[-1]) >= _MIN_UNMEASURED_PRODUCT_SIDE
        and a.numel() * b.shape[-1] >= _MIN_UNMEASURED_PRODUCT_TERMS
    )


def _capability(tensor: Tensor) -> tuple[int, int]:
    current = launcher.current
    return current.describe(tensor.get_device()).capability if current.runs_kernels_on(tensor) else (0, 0)

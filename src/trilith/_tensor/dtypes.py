"""Element types, and the GPUs that have them."""

from collections.abc import Iterable
from typing import Any

import torch

from trilith._errors import UnsupportedDeviceError
from trilith._jit.device import DeviceInfo

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HALF_TYPES = (torch.float16, torch.bfloat16)
WIDE_TYPES = (torch.float32, torch.float64)
FLOAT_TYPES = (*WIDE_TYPES, *HALF_TYPES)
ALL_TYPES = (*FLOAT_TYPES, *FP8_TYPES)

_BIAS, _FRACTION_BITS = 1023, 52  # of float64
_OLDEST = (7, 5)
_OLDEST_FOR = {torch.bfloat16: (8, 0)} | dict.fromkeys(FP8_TYPES, (8, 9))


def check_device_supports(device: DeviceInfo, dtypes: Iterable[torch.dtype]) -> None:
    """Require an architecture that has instructions for each operand's type."""
    for dtype in dtypes:
        major, minor = _OLDEST_FOR.get(dtype, _OLDEST)
        if device.capability < (major, minor):
            raise UnsupportedDeviceError(
                f"{dtype} needs sm_{major}{minor} or later, but {device.name} is {device.architecture}"
            )


def sum_type(dtype: torch.dtype) -> torch.dtype:
    """What sums of this type are made in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def unrounded_type(factor: torch.Tensor) -> torch.dtype:
    """What PyTorch should multiply it in. `set_float32_matmul_precision` lets a CPU round float32 to BF16 or TF32."""
    settings: Any = torch.backends.mkldnn
    has_more_digits = factor.dtype in (torch.float32, torch.float16)
    if factor.is_cpu and has_more_digits and settings.matmul.fp32_precision in ("bf16", "tf32"):
        return torch.float64  # the setting is global, and so not ours to unset
    return sum_type(factor.dtype)


def power_of_two_below(x: torch.Tensor) -> torch.Tensor:
    """At most each entry, so that scaling by it rounds nothing. NaN for zero and what is not finite."""
    return x / x.frexp().mantissa.mul_(2)


def exponents_of(x: torch.Tensor) -> torch.Tensor:
    """Those of the powers of two at or below the magnitudes, as int64."""
    return x.frexp().exponent.long() - 1


def ldexp(mantissa: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """In float64. PyTorch's makes the power of two first, which overflows sooner than the result."""
    exponent = exponent.clamp(2 - 2 * _BIAS, 2 * _BIAS)
    for half in (exponent // 2, exponent - exponent // 2):
        mantissa = mantissa * ((half + _BIAS) << _FRACTION_BITS).view(torch.float64)
    return mantissa

"""What the plans of all kernels that are built on these headers need."""

import torch

from trilith._errors import UnsupportedArgumentError, UnsupportedDeviceError
from trilith._jit.device import DeviceInfo, uses_pdl
from trilith._jit.kernel import Kernel
from trilith._kernels.views import Squares, Views
from trilith._tensor.dtypes import WIDE_TYPES

OLDEST_CAPABILITY = (8, 0)
"""The kernels copy asynchronously, and use FP64 tensor-core instructions."""

WARP, BLOCK = 32, 16
"""Threads in a warp, and the side of the square that it holds in registers."""

C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e5m2: "E5M2",
}
_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_RESERVED_BYTES = 1024  # the shared memory that the driver takes for each thread block


def check_supported(operation: str, dtype: torch.dtype, device: DeviceInfo) -> None:
    """Refuse a type that the kernels lack, or a GPU that is too old for them."""
    if dtype not in WIDE_TYPES:
        raise UnsupportedArgumentError(f"{operation} has no kernel for {dtype}")
    if device.capability < OLDEST_CAPABILITY:
        raise UnsupportedDeviceError(f"{operation} needs sm_80 or later, but {device.name} is {device.architecture}")


def is_split(dtype: torch.dtype) -> bool:
    """Whether tensor cores lack the type, so that its products take the hi/lo split."""
    return dtype == torch.float32


def kernel_of(
    path: str, entry: str, argument: type, dtype: torch.dtype, device: DeviceInfo, **defines: int | str
) -> Kernel:
    """A kernel that computes in this type, and uses PDL where the GPU has it."""
    usual: dict[str, int | str] = {
        "REAL": C_TYPES[dtype],
        "IS_SPLIT": int(is_split(dtype)),
        "FAST": 0,
        "FEW_REGISTERS": 0,
    }
    return Kernel(path, entry, tuple((usual | defines).items()), uses_pdl(device), (argument, Views, Squares))


def share_of(device: DeviceInfo, blocks_per_sm: int) -> int:
    """The shared memory that each of so many thread blocks on an SM can have."""
    return (device.shared_memory + _RESERVED_BYTES) // blocks_per_sm - _RESERVED_BYTES


def triangular(side: int) -> int:
    """The entries in a triangle, with its diagonal."""
    return side * (side + 1) // 2


def wgmma_defines(width: int, left: torch.dtype, right: torch.dtype) -> dict[str, str]:
    """The parts of a wgmma's text that depend on its width and types. Three operands precede its sums, three follow."""
    sums = range(width // 2)
    return {
        "WGMMA_FORM": f'"m64n{width}k{32 // left.itemsize}.f32.{_PTX_TYPES[left]}.{_PTX_TYPES[right]}"',
        "WGMMA_FLAGS": '"1, 1"' if left.itemsize == 1 else '"1, 1, 0, 0"',
        "WGMMA_NAMES": '"' + ", ".join(f"%{3 + index}" for index in sums) + '"',
        "WGMMA_LATER_NAMES": '"' + ", ".join(f"%{3 + len(sums) + index}" for index in range(3)) + '"',
        "WGMMA_SUMS": ", ".join(f'"+f"(sums[{index}])' for index in sums),
    }

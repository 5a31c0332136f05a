"""Dense linear algebra on NVIDIA tensor cores, called from PyTorch."""

from trilith._runtime.device import DeviceInfo, device_info
from trilith._runtime.errors import (
    ArgumentError,
    CompileError,
    LaunchError,
    NotPositiveDefiniteError,
    TrilithError,
    UncheckedDeviceError,
    UnsupportedDeviceError,
)
from trilith._runtime.launcher import shutdown
from trilith._runtime.pointers import from_pointer
from trilith.linalg import CholeskyResult, cholesky, cholesky_ex

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "CholeskyResult",
    "CompileError",
    "DeviceInfo",
    "LaunchError",
    "NotPositiveDefiniteError",
    "TrilithError",
    "UncheckedDeviceError",
    "UnsupportedDeviceError",
    "cholesky",
    "cholesky_ex",
    "device_info",
    "from_pointer",
    "shutdown",
]

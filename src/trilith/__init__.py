"""Dense linear algebra on NVIDIA tensor cores, called from PyTorch."""

from trilith import blas
from trilith._gemm.functions import linear, matmul, plan_gemm
from trilith._gemm.plan import GemmPlan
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
    "GemmPlan",
    "LaunchError",
    "NotPositiveDefiniteError",
    "TrilithError",
    "UncheckedDeviceError",
    "UnsupportedDeviceError",
    "blas",
    "cholesky",
    "cholesky_ex",
    "device_info",
    "from_pointer",
    "linear",
    "matmul",
    "plan_gemm",
    "shutdown",
]

"""Dense linear algebra on NVIDIA tensor cores, called from PyTorch."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from trilith import blas, graph, linalg, nn
from trilith._check.case import CheckResult
from trilith._check.functions import CheckReport, check
from trilith._dropin.switch import Acceleration, CallCounts, accelerate
from trilith._errors import (
    ArgumentError,
    CompileError,
    GraphError,
    LaunchError,
    NotPositiveDefiniteError,
    SingularMatrixError,
    TrilithError,
    UncheckedDeviceError,
    UnsupportedDeviceError,
)
from trilith._jit.device import DeviceInfo, device_info
from trilith._jit.gate import require_check
from trilith._jit.launcher import shutdown
from trilith._jit.toolchain import VERSION as _VERSION
from trilith._ops.gemm.plan import GemmPlan
from trilith._tensor.pointers import from_pointer
from trilith.blas._matmul import linear, matmul, plan_gemm
from trilith.graph import Graph, Task
from trilith.linalg import (
    CholeskyResult,
    InverseWithInfo,
    LstsqResult,
    LuFactors,
    LuMatrices,
    LuResult,
    PackedQr,
    QrFactors,
    ResultWithInfo,
    SignedLogarithm,
    cholesky,
    cholesky_ex,
    cholesky_inverse,
    cholesky_solve,
    det,
    gaussian_log_prob,
    gaussian_log_prob_ex,
    geqrf,
    householder_product,
    inv,
    inv_ex,
    inverse_cholesky,
    inverse_cholesky_ex,
    inverse_spd,
    inverse_spd_ex,
    logdet_spd,
    logdet_spd_ex,
    lstsq,
    lu,
    lu_factor,
    lu_factor_ex,
    lu_solve,
    ormqr,
    qr,
    slogdet,
    solve,
    solve_ex,
    solve_spd,
    solve_spd_ex,
    solve_triangular,
    triangular_inverse,
)

__version__ = _VERSION

__all__ = [
    "Acceleration",
    "ArgumentError",
    "CallCounts",
    "CheckReport",
    "CheckResult",
    "CholeskyResult",
    "CompileError",
    "DeviceInfo",
    "GemmPlan",
    "Graph",
    "GraphError",
    "InverseWithInfo",
    "LaunchError",
    "LstsqResult",
    "LuFactors",
    "LuMatrices",
    "LuResult",
    "NotPositiveDefiniteError",
    "PackedQr",
    "QrFactors",
    "ResultWithInfo",
    "SignedLogarithm",
    "SingularMatrixError",
    "Task",
    "TrilithError",
    "UncheckedDeviceError",
    "UnsupportedDeviceError",
    "accelerate",
    "blas",
    "check",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "det",
    "device_info",
    "from_pointer",
    "gaussian_log_prob",
    "gaussian_log_prob_ex",
    "geqrf",
    "graph",
    "householder_product",
    "inv",
    "inv_ex",
    "inverse_cholesky",
    "inverse_cholesky_ex",
    "inverse_spd",
    "inverse_spd_ex",
    "linalg",
    "linear",
    "logdet_spd",
    "logdet_spd_ex",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "nn",
    "ormqr",
    "plan_gemm",
    "qr",
    "require_check",
    "shutdown",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_spd",
    "solve_spd_ex",
    "solve_triangular",
    "triangular_inverse",
]


def __getattr__(name: str) -> _ModuleType:
    """Most programs have no use for the robot policy, so it is imported on first use."""
    if name != "pi05":
        raise AttributeError(f"module 'trilith' has no attribute {name!r}")
    return _import_module("trilith.pi05")

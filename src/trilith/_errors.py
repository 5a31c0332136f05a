"""Trilith's exceptions. Each also derives from the type that PyTorch raises in its place."""

import importlib.util

import torch


class TrilithError(RuntimeError):
    """The base of every exception that Trilith raises."""


class ArgumentError(TrilithError, ValueError):
    """An argument is not what the function needs. Nothing was launched or written."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong Python type."""


class UnsupportedArgumentError(ArgumentError, NotImplementedError):
    """The request makes sense, but Trilith has no code for it."""


class MissingExtraError(TrilithError, ImportError):
    """An optional dependency is not installed."""


class CompileError(TrilithError):
    """A kernel could not be compiled."""


class LaunchError(TrilithError):
    """The CUDA driver refused to load or launch a kernel."""


class UnsupportedDeviceError(TrilithError):
    """There is no GPU, or it is too old for this operation."""


class UncheckedDeviceError(TrilithError):
    """This GPU has failed the self-check, or has not passed one that is required."""


class GraphError(TrilithError):
    """A task graph cannot run as it is. The message names the tasks at fault."""


class NotPositiveDefiniteError(TrilithError, torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """A matrix has no Cholesky factor."""


class SingularMatrixError(TrilithError, torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """A matrix's LU factorisation has a pivot that is zero."""


class ConvergenceError(TrilithError, torch.linalg.LinAlgError):  # type: ignore[name-defined, misc]
    """A matrix's eigenvalues or singular values were not found: it holds Inf or NaN, or an iteration did not end."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise if any of these modules, which that extra installs, is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f"this needs {module}: in Trilith's folder, run pip install '.[{extra}]'")

"""CUDA C++ to a loadable image, by NVRTC. It needs no GPU and no CUDA toolkit."""

import threading

from cuda.bindings import nvrtc

from trilith._runtime.cache import cached
from trilith._runtime.errors import CompileError
from trilith._runtime.kernel import Kernel

_OPTIONS = {"std": "c++17", "device_as_default_execution_space": True, "lineinfo": True}

_importing = threading.Lock()


def nvrtc_version() -> str:
    """Load the compiler, or say why that cannot be done."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise CompileError(f"NVRTC, which comes with PyTorch's CUDA build, could not be loaded: {error}") from error
    return f"{major}.{minor}"


def target_for(capability: tuple[int, int], *, portable: bool = False) -> str:
    """Machine code ("sm_80") where NVRTC knows the GPU; else PTX ("compute_80"), which the driver finishes."""
    wanted = 10 * capability[0] + capability[1]
    nvrtc_version()
    _, known = nvrtc.nvrtcGetSupportedArchs()
    if portable or wanted not in known:
        return f"compute_{max(number for number in known if number <= wanted)}"
    return "sm_90a" if wanted == 90 else f"sm_{wanted}"


def image_of(kernel: Kernel, target: str) -> bytes:
    """The kernel's cubin or PTX, from the disk cache if it is there."""
    source = kernel.source()
    key = repr((nvrtc_version(), target, _OPTIONS, source))
    return cached(key, lambda: _compile(source, kernel.entry, target))


def _compile(source: str, name: str, target: str) -> bytes:
    with _importing:  # cuda.core replaces its own __spec__ halfway, so Python would not make a second thread wait
        from cuda.core import Program, ProgramOptions  # late: it takes longer than the rest of a warm start

    program = Program(source, "c++", ProgramOptions(name=name, arch=target, **_OPTIONS))
    try:
        return bytes(program.compile("cubin" if target.startswith("sm_") else "ptx").code)
    except Exception as error:  # cuda.core's own error types are private
        raise CompileError(f"{name} does not compile for {target}: {error}") from error

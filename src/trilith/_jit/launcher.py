"""The one way to a kernel. The driver of operations asks `current` whether a tensor gets kernels, and queues there."""

import functools
import threading
from types import ModuleType
from typing import Any

from torch import Tensor

from trilith._jit.device import DeviceInfo, describe_gpu
from trilith._jit.kernel import Kernel
from trilith._jit.program import Mark, Memset, Program
from trilith._jit.toolchain import bindings_version
from trilith._jit.triton_kernel import TritonKernel


class Launcher:
    """Compiles and loads each kernel at its first launch on a device."""

    needs_check = True
    """Whether `require_check` applies."""

    def __init__(self, acting_as: DeviceInfo | None = None) -> None:
        """With `acting_as`, every GPU gets that older architecture's plans and instructions."""
        self._acting_as = acting_as
        self.unloads = 0
        """A CUDA graph that was captured at a lower count must not be replayed."""
        self._loaded: dict[tuple[Kernel | TritonKernel, int], Any] = {}
        self._loading: dict[Kernel | TritonKernel, threading.Lock] = {}  # one each, so that they compile side by side
        self._bound = functools.lru_cache(maxsize=4096)(self._bind)  # PyTorch's allocator keeps to the same addresses

    def runs_kernels_on(self, tensor: Tensor) -> bool:
        """Whether a tensor gets kernels, and not the plain PyTorch reference."""
        return tensor.is_cuda

    def describe(self, device: int) -> DeviceInfo:
        """The description to plan for."""
        return self._acting_as or describe_gpu(device)

    def queue(self, program: Program, device: int, values: tuple[int, ...], workspace: int, stream: int) -> None:
        """Queue a program, with its values as `Program.picker` gives them, and its workspace's address."""
        _driver().queue(self._bound(program, device, values, workspace, stream), device)

    def forget_addresses(self) -> None:
        """Have each call prepare its launches again."""
        self._bound.cache_clear()

    def unload(self) -> None:
        """Free every loaded kernel."""
        self.unloads += 1
        self.forget_addresses()
        while self._loaded:
            self._loaded.popitem()[1].unload()

    def _bind(self, program: Program, device: int, values: tuple[int, ...], workspace: int, stream: int) -> list[Any]:
        named, driver, target = program.by_name(values, workspace), _driver(), stream
        calls = []
        for step in program.steps:
            if isinstance(step, Mark):
                branch = driver.branch_of(device, stream)
                calls += {Mark.FORK: branch.fork, Mark.JOIN: branch.join}.get(step, ())
                target = branch.stream if step is Mark.URGENT else stream
            elif isinstance(step, Memset):
                calls.append(driver.memset(named[step.start.name] + step.start.offset, step.nbytes, target))
            else:
                calls.append(self._load(step.kernel, device).bind(step, named, target))
        return calls

    def _load(self, kernel: Kernel | TritonKernel, device: int) -> Any:
        if loaded := self._loaded.get((kernel, device)):  # without the lock, which a compilation holds for long
            return loaded
        with self._loading.setdefault(kernel, threading.Lock()):
            if (kernel, device) not in self._loaded:
                load = _load_triton if isinstance(kernel, TritonKernel) else _load_cuda
                self._loaded[kernel, device] = load(kernel, device, self.describe(device), self._acting_as is not None)
            return self._loaded[kernel, device]


@functools.cache
def _driver() -> ModuleType:
    bindings_version()  # which explains it, if they are missing
    from trilith._jit import driver

    return driver


def _load_cuda(kernel: Any, device: int, description: DeviceInfo, portable: bool) -> Any:
    from trilith._jit.nvrtc import image_of, target_for

    image = image_of(kernel, target_for(description.capability, portable=portable))
    return _driver().LoadedKernel(image, kernel.entry, device, description.shared_memory, kernel.uses_pdl)


def _load_triton(kernel: Any, device: int, description: DeviceInfo, portable: bool) -> Any:
    from trilith._jit.triton_compiler import compile_for
    from trilith._jit.triton_driver import LoadedTritonKernel

    return LoadedTritonKernel(compile_for(kernel, description), device, portable=portable)


current = Launcher()
"""The tests replace this, to run kernels on the CPU or as an older architecture."""


def shutdown() -> None:
    """Wait for the GPUs and free Trilith's kernels. The next call loads them again.

    No other thread may be inside Trilith, and CUDA graphs that hold its kernels must not be replayed afterwards.
    """
    current.unload()


class Recorder(Launcher):
    """Collects the kernels that calls would launch on a GPU. Tensors stand in from anywhere, and results are junk."""

    needs_check = False

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(device)
        self.kernels: set[Kernel | TritonKernel] = set()

    def runs_kernels_on(self, tensor: Tensor) -> bool:
        """All do."""
        return True

    def queue(self, program: Program, device: int, values: tuple[int, ...], workspace: int, stream: int) -> None:
        """Note its kernels."""
        self.kernels.update(launch.kernel for launch in program.launches)

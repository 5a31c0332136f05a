"""The one way to a kernel. Operations ask `current` whether a tensor gets kernels, and launch through it."""

import functools
import importlib
import threading
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from trilith._runtime.device import DeviceInfo, describe_gpu
from trilith._runtime.kernel import Kernel, Launch
from trilith._runtime.triton_kernel import TritonKernel, TritonLaunch


class Launcher:
    """Compiles and loads each kernel at its first launch on a device."""

    def __init__(self, acting_as: DeviceInfo | None = None) -> None:
        """With `acting_as`, every GPU gets that older architecture's plans and instructions."""
        self._acting_as = acting_as
        self._loaded: dict[tuple[Kernel | TritonKernel, int], Any] = {}
        self._loading = threading.Lock()

    def runs_kernels_on(self, tensor: Tensor) -> bool:
        """Whether a tensor gets kernels, and not the plain PyTorch definition."""
        return tensor.is_cuda

    def describe(self, device: int) -> DeviceInfo:
        """The description to plan for."""
        return self._acting_as or describe_gpu(device)

    def launch(self, launch: Launch | TritonLaunch, device: int, values: Sequence[int] | Mapping[str, Any]) -> None:
        """Queue a kernel on the device's current stream.

        `values` fill in the launch's arguments by name, or are themselves the fields of a CUDA C++ kernel's struct.
        """
        loaded = self._loaded.get((launch.kernel, device)) or self._load(launch.kernel, device)
        loaded.launch(launch, values)

    def zero(self, address: int, words: int, device: int) -> None:
        """Queue the clearing of 32-bit words. It costs the host less than `torch.zeros`."""
        _driver().zero(address, words, device)

    def unload(self) -> None:
        """Free every loaded kernel."""
        with self._loading:
            while self._loaded:
                self._loaded.popitem()[1].unload()

    def _load(self, kernel: Kernel | TritonKernel, device: int) -> Any:
        with self._loading:
            if (kernel, device) not in self._loaded:
                load = _load_triton if isinstance(kernel, TritonKernel) else _load_cuda
                self._loaded[kernel, device] = load(kernel, device, self.describe(device), self._acting_as is not None)
            return self._loaded[kernel, device]


@functools.cache
def _driver() -> ModuleType:
    return importlib.import_module("trilith._runtime.driver")


def _load_cuda(kernel: Any, device: int, description: DeviceInfo, portable: bool) -> Any:
    from trilith._runtime.compiler import image_of, target_for

    image = image_of(kernel, target_for(description.capability, portable=portable))
    return _driver().LoadedKernel(image, kernel.entry, device, description.shared_memory, kernel.waits_for_earlier_work)


def _load_triton(kernel: Any, device: int, description: DeviceInfo, portable: bool) -> Any:
    from trilith._runtime.triton_compiler import compile_for
    from trilith._runtime.triton_driver import LoadedTritonKernel

    return LoadedTritonKernel(compile_for(kernel, description), device, portable=portable)


current = Launcher()
"""The tests replace this, to run kernels on the CPU or as an older architecture."""


def shutdown() -> None:
    """Wait for the GPUs and free Trilith's kernels. The next call loads them again.

    No other thread may be inside Trilith, and CUDA graphs that hold its kernels must not be replayed afterwards.
    """
    current.unload()

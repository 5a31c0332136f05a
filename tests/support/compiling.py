"""The kernels compile for every architecture that they are planned for."""

import trilith
from trilith._runtime import launcher
from trilith._runtime.compiler import image_of, target_for

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"]


class Recorder(launcher.Launcher):
    """Collects the kernels that calls would launch on an architecture, and runs none."""

    def __init__(self, architecture):
        super().__init__(trilith.device_info(architecture))
        self.kernels = set()

    def runs_kernels_on(self, tensor):
        return True

    def _queue(self, launches, *_):
        self.kernels.update(launch.kernel for launch in launches.kernels)


def assert_compile_for(architecture, kernels):
    target = target_for(trilith.device_info(architecture).capability)
    assert target.startswith(architecture)
    for kernel in kernels:
        image = image_of(kernel, target)
        assert image.startswith(b"\x7fELF")
        assert kernel.entry.encode() in image
        assert b"__cuda_syscall" not in image

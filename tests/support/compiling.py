"""The kernels compile for every architecture that they are planned for."""

import re
import subprocess
import tempfile

from triton import knobs

import trilith
from trilith._jit import launcher
from trilith._jit.nvrtc import image_of, target_for

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"]


class Recorder(launcher.Recorder):
    def __init__(self, architecture):
        super().__init__(trilith.device_info(architecture))


def adds_in_float32(ptx):
    """For kernels whose epilogues add nothing."""
    return bool(re.search(r"\b(add|fma)\.(rn\.)?f32", ptx))


def machine_code(cubin, option="-sass"):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def assert_compile_for(architecture, kernels):
    target = target_for(trilith.device_info(architecture).capability)
    assert target.startswith(architecture)
    for kernel in kernels:
        image = image_of(kernel, target)
        assert image.startswith(b"\x7fELF")
        assert kernel.entry.encode() in image
        assert b"__cuda_syscall" not in image

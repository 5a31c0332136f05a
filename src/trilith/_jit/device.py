"""What a plan may know about a GPU."""

import functools
from dataclasses import dataclass

import torch

from trilith._errors import ArgumentError, UnsupportedDeviceError

KIB = 1 << 10
MIB = 1 << 20

FAST_FP64 = (8, 0), (9, 0), (10, 0)
"""The architectures that do not run FP64 at a small fraction of FP32's rate."""

Device = torch.device | str | int | None


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """A GPU's description, as `device_info` returns it. Sizes are in bytes."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_memory: int
    """The most that one thread block can have."""
    l2_cache: int

    @property
    def architecture(self) -> str:
        """A name such as "sm_90"."""
        return "sm_{}{}".format(*self.capability)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether the architecture has matrix instructions."""
        return self.capability >= (7, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether its tensor cores take FP8."""
        return self.capability >= (8, 9)

    @property
    def has_tma(self) -> bool:
        """Whether it has the Tensor Memory Accelerator."""
        return self.capability >= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        """Whether it has warpgroup products, which only Hopper does."""
        return self.capability == (9, 0)


_TYPICAL_CARDS = (
    DeviceInfo(name="T4", capability=(7, 5), sm_count=40, shared_memory=64 * KIB, l2_cache=4 * MIB),
    DeviceInfo(name="A100", capability=(8, 0), sm_count=108, shared_memory=163 * KIB, l2_cache=40 * MIB),
    DeviceInfo(name="RTX 3090", capability=(8, 6), sm_count=82, shared_memory=99 * KIB, l2_cache=6 * MIB),
    DeviceInfo(name="AGX Orin", capability=(8, 7), sm_count=16, shared_memory=163 * KIB, l2_cache=4 * MIB),
    DeviceInfo(name="RTX 4090", capability=(8, 9), sm_count=128, shared_memory=99 * KIB, l2_cache=72 * MIB),
    DeviceInfo(name="H100", capability=(9, 0), sm_count=132, shared_memory=227 * KIB, l2_cache=50 * MIB),
    DeviceInfo(name="B200", capability=(10, 0), sm_count=148, shared_memory=227 * KIB, l2_cache=126 * MIB),
    DeviceInfo(name="B300", capability=(10, 3), sm_count=148, shared_memory=227 * KIB, l2_cache=126 * MIB),
    DeviceInfo(name="AGX Thor", capability=(11, 0), sm_count=20, shared_memory=227 * KIB, l2_cache=32 * MIB),
    DeviceInfo(name="RTX 5090", capability=(12, 0), sm_count=170, shared_memory=99 * KIB, l2_cache=96 * MIB),
    DeviceInfo(name="DGX Spark", capability=(12, 1), sm_count=48, shared_memory=99 * KIB, l2_cache=24 * MIB),
)
ARCHITECTURES = {card.architecture: card for card in _TYPICAL_CARDS}


def uses_pdl(device: DeviceInfo) -> bool:
    """Whether a kernel can be launched while the one before it still runs."""
    return device.capability >= (9, 0)


def device_info(device: Device = None) -> DeviceInfo:
    """Describe a GPU: the current one, a torch device or index, or an architecture such as "sm_80".

    An architecture's name needs no GPU, and gives a typical card of that kind.
    """
    if isinstance(device, str) and device.startswith("sm_"):
        if card := ARCHITECTURES.get(device.removesuffix("a")):
            return card
        raise ArgumentError(f"device is {device!r}, but the known architectures are {', '.join(ARCHITECTURES)}")
    return describe_gpu(gpu_index(device))


def gpu_index(device: Device) -> int:
    """The index of a GPU that this process can use. None is the current one."""
    try:
        parsed = torch.device("cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device is {device!r}, but a CUDA device is needed") from error
    if parsed.type != "cuda":
        raise ArgumentError(f"device is {device!r}, but a CUDA device is needed")
    if not torch.cuda.is_available():
        raise UnsupportedDeviceError("PyTorch finds no CUDA GPU")
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if not 0 <= index < torch.cuda.device_count():
        raise ArgumentError(f"device is {device!r}, but the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return index


@functools.cache
def describe_gpu(index: int) -> DeviceInfo:
    """Read a GPU's description from the driver."""
    properties = torch.cuda.get_device_properties(index)
    return DeviceInfo(
        name=properties.name,
        capability=(properties.major, properties.minor),
        sm_count=properties.multi_processor_count,
        shared_memory=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        l2_cache=properties.L2_cache_size,
    )

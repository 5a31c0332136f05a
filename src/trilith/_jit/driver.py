"""The calls into the CUDA driver. Only a process that uses a GPU imports this."""

import contextlib
import ctypes
import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from trilith._errors import LaunchError
from trilith._jit.arguments import TensorMap, Values
from trilith._jit.kernel import PORTABLE_CLUSTER, TENSOR_MAP_WORDS, Launch

_PDL_IN_GRAPHS_SINCE = 12030  # an older driver could not capture a launch with PDL
_HIGHEST_PRIORITY = -100  # the driver takes the nearest that it has
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_ATTRIBUTES = driver.CUfunction_attribute
_NO_CONTEXT = driver.CUresult.CUDA_ERROR_INVALID_CONTEXT
_HAS_ONE_GPU = torch.cuda.device_count() == 1  # then a thread has its context or none, and need not ask
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SWIZZLED_LINES = int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B)


class Allocation(NamedTuple):
    """A range of addresses that belongs to a GPU."""

    device: int
    end: int


class DriverCall(NamedTuple):
    """Work for a stream, with all its arguments. Nothing in it changes, so any thread may queue it again."""

    function: Callable[..., tuple[Any]]
    arguments: tuple[Any, ...]
    name: str
    pointed_at: Any = None
    """Keeps alive the host's memory that the arguments point at."""
    is_a_join: bool = False


class LaunchShape(NamedTuple):
    """As in `Launch`."""

    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1
    is_cooperative: bool = False


class LoadedImage:
    """A kernel in one device's memory. The driver loads it into each context that launches it."""

    def __init__(self, image: bytes, entry: str, device: int, shared_bytes: int, uses_pdl: bool = False) -> None:
        """PDL hides the latency of a launch. A kernel that uses it must itself wait for earlier work."""
        self._entry, self._device = entry, device
        self._uses_pdl = uses_pdl and cuda_version() >= _PDL_IN_GRAPHS_SINCE
        self._image = image  # the driver may read it again for a later context
        with context_of(device):
            self._library = self._checked(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0))
            self._kernel = self._checked(driver.cuLibraryGetKernel(self._library, entry.encode()))
        self._set(_ATTRIBUTES.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
        self._function = driver.CUfunction(int(self._kernel))

    def unload(self) -> None:
        """Wait for the device, then free the kernel."""
        torch.cuda.synchronize(self._device)
        self._checked(driver.cuLibraryUnload(self._library))

    def _call(self, shape: LaunchShape, stream: int, addresses: "array[int]", *pointed_at: Any) -> DriverCall:
        """`addresses` starts with those of the kernel's parameters."""
        config = _launch_config(shape, stream, self._uses_pdl and not shape.is_cooperative)
        arguments = config, self._function, addresses.buffer_info()[0], 0
        return DriverCall(driver.cuLaunchKernelEx, arguments, self._entry, (addresses, pointed_at))

    def _set(self, attribute: Any, value: int) -> None:
        with context_of(self._device):
            self._checked(driver.cuKernelSetAttribute(attribute, value, self._kernel, self._device))

    def _checked(self, result: tuple[Any, ...]) -> Any:
        if result[0] != _SUCCESS:
            raise _refusal(self._entry, self._device, result[0])
        return result[-1]


class LoadedKernel(LoadedImage):
    """A CUDA C++ kernel in one device's memory."""

    _allows_large_clusters = False

    def bind(self, launch: Launch, values: Values, stream: int) -> DriverCall:
        """One buffer holds the driver's list of parameters, whose only entry points at the struct after it."""
        buffer = array("q", (0, *launch.fields(values, self._map_words)))
        buffer[0] = buffer.buffer_info()[0] + buffer.itemsize
        if launch.cluster > PORTABLE_CLUSTER and not self._allows_large_clusters:
            self._set(_ATTRIBUTES.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            self._allows_large_clusters = True
        shape = LaunchShape(launch.blocks, launch.threads, launch.shared_bytes, launch.cluster, launch.is_cooperative)
        return self._call(shape, stream, buffer)

    def _map_words(self, tiles: TensorMap, base: int) -> bytes:
        encoded = encoded_tensor_map(tiles, base, self._device, tiles.tile, _SWIZZLED_LINES)
        return ctypes.string_at(encoded.getPtr(), 8 * TENSOR_MAP_WORDS)


def cuda_version() -> int:
    """The newest that the driver supports: 12030 for CUDA 12.3."""
    return int(driver.cuDriverGetVersion()[1])


def memset(address: int, nbytes: int, stream: int) -> DriverCall:
    """Zeroes bytes. It costs the host less than `torch.zeros`."""
    arguments = driver.CUdeviceptr(address), 0, nbytes, driver.CUstream(stream)
    return DriverCall(driver.cuMemsetD8Async, arguments, "to clear memory")


class Branch(NamedTuple):
    """A second stream, and the calls by which it waits for the first, and the first for it."""

    stream: int
    fork: tuple[DriverCall, ...]
    join: tuple[DriverCall, ...]


@functools.cache
def branch_of(device: int, stream: int) -> Branch:
    """Each stream has its own, which a capture of that stream takes in. So does each direction's event."""

    def ordering(earlier: int, later: int) -> tuple[DriverCall, ...]:
        with context_of(device):
            status, event = driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        if status != _SUCCESS:
            raise _refusal("an event", device, status)
        return (
            DriverCall(driver.cuEventRecord, (event, driver.CUstream(earlier)), "to record an event"),
            DriverCall(driver.cuStreamWaitEvent, (driver.CUstream(later), event, 0), "to wait for an event"),
        )

    urgent = new_stream(device, _HIGHEST_PRIORITY)
    join = tuple(call._replace(is_a_join=True) for call in ordering(urgent, stream))
    return Branch(urgent, ordering(stream, urgent), join)


def new_stream(device: int, priority: int = 0) -> int:
    """One that does not wait for the default stream."""
    with context_of(device):
        status, stream = driver.cuStreamCreateWithPriority(driver.CUstream_flags.CU_STREAM_NON_BLOCKING, priority)
    if status != _SUCCESS:
        raise _refusal("a stream", device, status)
    return int(stream)


def queue(calls: Sequence[DriverCall], device: int, is_in_context: bool = False) -> None:
    """Make the calls in order, in the device's context."""
    if not (_HAS_ONE_GPU or is_in_context or _is_current(device)):
        return _queue_in_context(calls, device)
    try:
        for call in calls:
            (status,) = call.function(*call.arguments)
            if status != _SUCCESS:
                if status != _NO_CONTEXT or is_in_context:
                    raise _refusal(call.name, device, status)
                _queue_in_context([call], device)
    except BaseException:  # or a branch would go on writing memory that PyTorch then reuses
        for call in calls:
            if call.is_a_join:
                call.function(*call.arguments)
        raise
    return None


def _is_current(device: int) -> bool:
    status, current = driver.cuCtxGetDevice()
    return bool(status == _SUCCESS and int(current) == device)


def _queue_in_context(calls: Sequence[DriverCall], device: int) -> None:
    with context_of(device):
        queue(calls, device, is_in_context=True)


def _refusal(name: str, device: int, status: Any) -> LaunchError:
    return LaunchError(f"the CUDA driver refused {name} on cuda:{device}: {status.name}")


@functools.lru_cache(maxsize=4096)  # PyTorch's allocator keeps returning the same addresses
def encoded_tensor_map(tiles: TensorMap, base: int, device: int, box: tuple[int, ...], swizzle: int) -> Any:
    """The driver's form of a map whose pointer has this value. One copy moves a `box`.

    Only Hopper's plans have maps. On Blackwell, some drivers set a bit in those of small arrays that must be cleared.
    """
    element_bytes = tiles.data.dtype.itemsize
    with context_of(device):
        status, encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES[element_bytes]}"),
            len(box),
            base + tiles.data.offset,
            [driver.cuuint64_t(size) for size in reversed(tiles.shape)],
            [driver.cuuint64_t(stride * element_bytes) for stride in reversed(tiles.strides[:-1])],
            [driver.cuuint32_t(side) for side in reversed(box)],
            [driver.cuuint32_t(1)] * len(box),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle(swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    if status != _SUCCESS:
        raise LaunchError(f"the CUDA driver refused {tiles}: {status.name}")
    return encoded


def allocation_at(address: int) -> Allocation | None:
    """The GPU allocation that holds an address, if there is one."""
    kind = driver.CUpointer_attribute
    wanted = (
        kind.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        kind.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        kind.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        kind.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    )
    status, values = driver.cuPointerGetAttributes(len(wanted), wanted, address)
    if status != _SUCCESS or values[0] != driver.CUmemorytype.CU_MEMORYTYPE_DEVICE:
        return None
    _, device, start, size = map(int, values)
    return Allocation(device, start + size)


@functools.lru_cache(maxsize=4096)
def _launch_config(shape: LaunchShape, stream: int, uses_pdl: bool) -> Any:
    config, kinds, attributes = driver.CUlaunchConfig(), driver.CUlaunchAttributeID, []
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes, config.hStream = shape.shared_bytes, driver.CUstream(stream)

    def value_of(kind: Any) -> Any:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = kind
        return attribute.value

    if uses_pdl:
        value_of(kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1
    if shape.is_cooperative:
        value_of(kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1
    if shape.cluster > 1:
        sides = value_of(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim
        sides.x, sides.y, sides.z = shape.cluster, 1, 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@contextlib.contextmanager
def context_of(device: int) -> Iterator[None]:
    """Lend this thread PyTorch's context for a device. A new thread has none, and another device's will not do."""
    status, context = driver.cuDevicePrimaryCtxRetain(device)
    if status != _SUCCESS:
        raise LaunchError(f"the CUDA driver gave no context for cuda:{device}: {status.name}")
    driver.cuCtxPushCurrent(context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()
        driver.cuDevicePrimaryCtxRelease(device)

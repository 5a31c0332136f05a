"""Launches of Triton's images through the CUDA driver."""

import functools
import struct
from array import array
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver

from trilith._runtime.driver import LoadedImage, context_of
from trilith._runtime.errors import LaunchError
from trilith._runtime.triton_compiler import SCRATCH_POINTERS, TritonImage
from trilith._runtime.triton_kernel import TileMap, TritonLaunch

_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}


class LoadedTritonKernel(LoadedImage):
    """A Triton kernel in one device's memory."""

    def __init__(self, image: TritonImage, device: int, *, portable: bool) -> None:
        """With `portable` the driver finishes the PTX, so that it also runs on a newer GPU."""
        code = image.ptx.encode() + b"\0" if portable else image.cubin
        super().__init__(code, image.entry, device, image.shared_bytes, image.waits_for_earlier_work)
        self._threads, self._shared_bytes = image.threads, image.shared_bytes
        self._boxes = [(tuple(about["block_size"]), about["swizzle"]) for about in image.tile_maps]

    def launch(self, launch: TritonLaunch, values: Mapping[str, Any]) -> None:
        """Queue the kernel. A thread holds its buffers alone, until the driver has copied them."""
        try:
            buffers = launch.idle_buffers.pop()
        except IndexError:
            buffers = _buffers_for(launch)
        parameters, addresses = buffers
        for place, name, offset in launch.pointers:
            parameters[place] = values[name] + offset
        for place, name in launch.numbers:
            struct.pack_into("d", parameters, 8 * place, values[name])
        in_use: list[Any] = []
        for place, tiles in launch.tile_maps:
            in_use.append(_encoded(tiles, values[tiles.data.name], self._device, *self._boxes[len(in_use)]))
            addresses[place] = in_use[-1].getPtr()
        self.start(launch.programs, self._threads, self._shared_bytes, addresses.buffer_info()[0])
        launch.idle_buffers.append(buffers)


def _buffers_for(launch: TritonLaunch) -> tuple["array[int]", "array[int]"]:
    """The parameters, and their addresses. Each gets 64 bits, of which the driver reads as many as it needs."""
    parameters = array("q", launch.parameters + (0,) * SCRATCH_POINTERS)
    first, count = parameters.buffer_info()
    return parameters, array("q", range(first, first + 8 * count, 8))


@functools.lru_cache(maxsize=4096)  # PyTorch's allocator keeps returning the same addresses
def _encoded(tiles: TileMap, base: int, device: int, box: tuple[int, ...], swizzle: int) -> Any:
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
    if status != driver.CUresult.CUDA_SUCCESS:
        raise LaunchError(f"the CUDA driver refused {tiles}: {status.name}")
    return encoded

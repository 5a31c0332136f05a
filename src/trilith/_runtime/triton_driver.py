"""Launches of Triton's images through the CUDA driver."""

from array import array
from collections.abc import Mapping
from typing import Any

from trilith._runtime.driver import LoadedImage, encoded_tile_map
from trilith._runtime.triton_compiler import SCRATCH_POINTERS, TritonImage
from trilith._runtime.triton_kernel import TritonLaunch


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
        launch.words.fill(parameters, values)
        in_use: list[Any] = []
        for place, tiles in launch.words.tile_maps:
            in_use.append(encoded_tile_map(tiles, values[tiles.data.name], self._device, *self._boxes[len(in_use)]))
            addresses[place] = in_use[-1].getPtr()
        self.start(launch.programs, self._threads, self._shared_bytes, addresses.buffer_info()[0])
        launch.idle_buffers.append(buffers)


def _buffers_for(launch: TritonLaunch) -> tuple["array[int]", "array[int]"]:
    """The parameters, and their addresses. Each gets 64 bits, of which the driver reads as many as it needs."""
    parameters = array("q", launch.words.known + (0,) * SCRATCH_POINTERS)
    first, count = parameters.buffer_info()
    return parameters, array("q", range(first, first + 8 * count, 8))

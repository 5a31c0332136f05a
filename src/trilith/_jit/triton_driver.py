"""Launches of Triton's images through the CUDA driver."""

from array import array

from trilith._jit.arguments import Values
from trilith._jit.driver import DriverCall, LaunchShape, LoadedImage, encoded_tensor_map
from trilith._jit.triton_compiler import SCRATCH_POINTERS, TritonImage
from trilith._jit.triton_kernel import TritonLaunch


class LoadedTritonKernel(LoadedImage):
    """A Triton kernel in one device's memory."""

    def __init__(self, image: TritonImage, device: int, *, portable: bool) -> None:
        """With `portable` the driver finishes the PTX, so that it also runs on a newer GPU."""
        code = image.ptx.encode() + b"\0" if portable else image.cubin
        super().__init__(code, image.entry, device, image.shared_bytes, image.uses_pdl)
        self._threads, self._shared_bytes, self._boxes = image.threads, image.shared_bytes, image.boxes

    def bind(self, launch: TritonLaunch, values: Values, stream: int) -> DriverCall:
        """Each parameter gets 64 bits, of which the driver reads as many as it needs."""
        parameters = launch.words.filled(values)
        parameters.extend([0] * SCRATCH_POINTERS)
        first, count = parameters.buffer_info()
        addresses = array("q", range(first, first + 8 * count, 8))
        tensor_maps = []
        for (place, tiles), box in zip(launch.words.tensor_maps, self._boxes, strict=True):
            tensor_maps.append(encoded_tensor_map(tiles, values[tiles.data.name], self._device, *box))
            addresses[place] = tensor_maps[-1].getPtr()
        shape = LaunchShape(launch.programs, self._threads, self._shared_bytes)
        return self._call(shape, stream, addresses, parameters, tensor_maps)

"""From a camera's frames to the network's square images, as openpi or lerobot makes them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

from trilith._errors import ArgumentError
from trilith.pi05._faults import Faults
from trilith.pi05._layout import IMAGE_SIZE

BLACK = -1.0
OVERSHOOT = 1e-3
"""How far past its range rounding may have taken a pixel."""

_SQUARE = (IMAGE_SIZE, IMAGE_SIZE, 3)
_SAME_SHAPE = 2
"""Fitted frames may differ by so many pixels, as 848 x 480 and 1280 x 720 might."""


class Framing(NamedTuple):
    """A frame is scaled to fit the square, and centred."""

    as_openpi: bool
    """openpi resizes with antialiasing and keeps whole numbers to 255 throughout. lerobot does neither."""
    padding: float
    """The value around the frame, where black is -1 and white 1."""
    trained_shapes: Mapping[str, tuple[int, int]] = {}
    """The height and width of each camera's frames in training, where they are known."""

    def images_of(self, frames: Mapping[str, NDArray[Any]], device: torch.device, faults: Faults) -> Tensor:
        """(views, 224, 224, 3): bytes on the host if nothing had to change, and else floats on the device."""
        checked = [self._as_trained(key, self._checked(key, frame), faults) for key, frame in frames.items()]
        if all(frame.shape == _SQUARE and frame.dtype == np.uint8 for frame in checked):
            return torch.from_numpy(np.stack(checked))
        images = torch.full((len(checked), *_SQUARE), self.padding, dtype=torch.float32, device=device)
        done = 0
        for _, group in groupby(checked, _kind_of):  # the GPU waits for each call, so like frames share theirs
            alike = list(group)
            self._draw(_uploaded(alike, device), _fitted_size(alike[0].shape), images[done : done + len(alike)])
            done += len(alike)
        return images

    def _checked(self, key: str, frame: NDArray[Any]) -> NDArray[Any]:
        """With channels last, as bytes or float32."""
        pixels = frame[0] if frame.ndim == 4 and len(frame) == 1 else frame
        if pixels.ndim == 3 and len(pixels) == 3:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.shape[2:] != (3,) or not pixels.size or 0 in _fitted_size(pixels.shape):
            raise ArgumentError(f"{key} has shape {frame.shape}, but an RGB image, (H, W, 3) or (3, H, W), is needed")
        if min(pixels.strides) < 0:  # turned, or from BGR; NumPy copies that far quicker plane by plane
            pixels = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        if pixels.dtype == np.uint8:
            return pixels
        if pixels.dtype.kind != "f":
            raise ArgumentError(f"{key} is {pixels.dtype}, but uint8, or floats from 0 to 1, are needed")
        least, most = pixels.min(), pixels.max()
        if not -OVERSHOOT <= least <= most <= 1 + OVERSHOOT:
            raise ArgumentError(f"{key} holds floats from {least:g} to {most:g}, but they must be from 0 to 1")
        return (255 * pixels).astype(np.uint8) if self.as_openpi else pixels.astype(np.float32, copy=False)

    def _as_trained(self, key: str, pixels: NDArray[Any], faults: Faults) -> NDArray[Any]:
        """Another aspect ratio is another view, or a stretched one. openpi's clients hide it between black bars."""
        trained, whole = self.trained_shapes.get(key), pixels.shape[:2]
        if trained is None and self.padding == BLACK:
            return pixels
        size, edges = _inside_bars(pixels)
        if trained is None:
            if edges < 2 or len(pixels) not in size:
                doubt = f"black sides, which may be a dark scene or padding that was {self.padding:g} in training"
                faults.report("aspect_ratio", f"{key} has {doubt}. Send the frame at the camera's own size")
                return pixels
        else:
            usual = whole if _are_alike(whole, trained) else _fitted_size(trained, max(whole))
            is_inside = whole[0] == whole[1] and size[0] <= usual[0] and size[1] <= usual[1]
            if is_inside and (not edges or _are_alike(size, trained)):  # the rest of the black is the scene's
                size = usual
            elif not _are_alike(size, trained):
                found = f"{size[0]} high and {size[1]} wide{'' if size == whole else ' inside its black bars'}"
                shapes = f"{found}, but in training it was {trained[0]} by {trained[1]}"
                faults.report("aspect_ratio", f"{key} is {shapes}, which is another aspect ratio")
                if usual == whole or not edges:  # a square data set may have had the bars too
                    return pixels
        return pixels if self.padding == BLACK or size == whole else pixels[_centred(size, len(pixels))]

    def _draw(self, frames: Tensor, size: tuple[int, int], images: Tensor) -> None:
        rows, columns = _centred(size)
        white = 255 if frames.dtype == torch.uint8 else 1
        pixels = self._resized(frames.float(), size)
        torch.sub(pixels.mul_(2 / white), 1, out=images[:, rows, columns])

    def _resized(self, frames: Tensor, size: tuple[int, int]) -> Tensor:
        if frames.shape[1:3] == size:
            return frames
        planes = interpolate(frames.permute(0, 3, 1, 2), size, mode="bilinear", antialias=self.as_openpi)
        resized: Tensor = (planes.round_() if self.as_openpi else planes).permute(0, 2, 3, 1)
        return resized


def _inside_bars(pixels: NDArray[Any]) -> tuple[tuple[int, int], int]:
    """The least centred frame that holds all of a square's light, and how many of its two edges are straight.

    A bar ends at a line that is mostly lit, and a dark scene does not.
    """
    side, size, edges = len(pixels), list(pixels.shape[:2]), 2
    for axis, lines in enumerate((pixels, pixels.swapaxes(0, 1))):
        if side != pixels.shape[1] or lines[0].any():
            continue
        if not (lit := np.asarray(lines.any(axis=(1, 2)))).any():
            return (1, 1), 0
        bars = min(2 * int(lit.argmax()) + 1, 2 * int(lit[::-1].argmax()))  # an odd line goes to the second
        if bars > _SAME_SHAPE:
            if side - bars < min(size):
                edges = int((lines[[bars // 2, bars // 2 - bars - 1]].any(axis=2).mean(axis=1) > 0.5).sum())
            size[axis] -= bars
    return (size[0], size[1]), edges


def _are_alike(one: Sequence[int], other: Sequence[int]) -> bool:
    return all(abs(a - b) <= _SAME_SHAPE for a, b in zip(_fitted_size(one), _fitted_size(other), strict=True))


def _centred(size: tuple[int, int], square: int = IMAGE_SIZE) -> tuple[slice, slice]:
    rows, columns = (slice((square - side) // 2, (square - side) // 2 + side) for side in size)
    return rows, columns


def _kind_of(frame: NDArray[Any]) -> tuple[object, ...]:
    return frame.shape, frame.dtype, _is_planar(frame)


def _is_planar(frame: NDArray[Any]) -> bool:
    return frame.strides[2] > frame.strides[0]


def _uploaded(frames: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Through pinned memory, so that the host need not wait; and in the frames' own order, which copies fastest."""
    shape, axes = (len(frames), *frames[0].shape), (0, 3, 1, 2) if _is_planar(frames[0]) else (0, 1, 2, 3)
    dtype = torch.uint8 if frames[0].dtype == np.uint8 else torch.float32
    staged = torch.empty_permuted(shape, axes, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    np.stack(frames, out=staged.numpy())
    return staged.to(device, non_blocking=True)


def _fitted_size(shape: Sequence[int], square: int = IMAGE_SIZE) -> tuple[int, int]:
    """By the references' own floating-point steps, which for some sizes leave the longer side at 223."""
    height, width = shape[:2]
    ratio = max(height, width) / square
    return int(height / ratio), int(width / ratio)

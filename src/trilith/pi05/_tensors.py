"""Checks of the network's inputs, where the caller gives them as tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith.pi05._chunking import check_trained
from trilith.pi05._images import OVERSHOOT
from trilith.pi05._layout import ACTION_WIDTH, IMAGE_SIZE, MAX_VIEWS
from trilith.pi05._robots import as_array

Inputs = tuple[Tensor, Tensor, Tensor] | tuple[Tensor, Tensor, Tensor, Tensor]
"""Images with channels last, token ids, noise and, if there are any, the first actions, which are held fixed."""


class Limits(NamedTuple):
    """What one policy takes."""

    chunk: int
    vocabulary: int
    max_tokens: int
    max_delay: int

    def checked(self, images: Any, tokens: Any, noise: Any, action_prefix: Any = None) -> Inputs:
        """From the arguments of `Policy.sample`."""
        inputs = _checked_images(images), self._checked_tokens(tokens), self._checked_noise(noise)
        if action_prefix is None:
            return inputs
        held = self.checked_prefix("action_prefix", action_prefix)
        return (*inputs, held) if len(held) else inputs

    def checked_prefix(self, name: str, value: Any) -> Tensor:
        """Normalised actions, filled up to the network's width with zeros, as in training."""
        check_trained(f"{name} is given", self.max_delay)
        held = _as_tensor(name, value)
        fits = held.ndim == 2 and len(held) <= self.max_delay and 1 <= held.shape[1] <= ACTION_WIDTH
        if not fits or not held.is_floating_point():
            needed = f"floats of shape (0 to max_delay, which is {self.max_delay}, 1 to {ACTION_WIDTH})"
            raise ArgumentError(f"{name} is {_described(held)}, but {needed} are needed")
        if not (held := held.float()).isfinite().all():
            raise ArgumentError(f"{name} holds Inf or NaN as normalised float32, but finite numbers are needed")
        return torch.nn.functional.pad(held, (0, ACTION_WIDTH - held.shape[1]))

    def noise_from(self, argument: Any, observed: Any) -> Tensor:
        """`infer`'s argument, or the observation's entry, or new noise."""
        if argument is not None and observed is not None:
            raise ArgumentError("noise is given twice: as an argument, and in the observation")
        given = observed if argument is None else argument
        return self.drawn_noise() if given is None else self._checked_noise(given)

    def drawn_noise(self, generator: torch.Generator | None = None) -> Tensor:
        """On the host."""
        return torch.randn(self.chunk, ACTION_WIDTH, generator=generator, dtype=torch.float32, device="cpu")

    def _checked_noise(self, value: Any) -> Tensor:
        noise, shape = _as_tensor("noise", value), (self.chunk, ACTION_WIDTH)
        if noise.shape not in (shape, (1, *shape)) or not noise.is_floating_point():
            raise ArgumentError(f"noise is {_described(noise)}, but floats of shape {shape} are needed")
        noise = noise.reshape(shape).float()
        if not np.isfinite(noise.numpy(force=True)).all():
            raise ArgumentError("noise holds Inf or NaN, but finite numbers are needed")
        return noise

    def _checked_tokens(self, value: Any) -> Tensor:
        tokens = _as_tensor("tokens", value)
        is_whole = not (tokens.is_floating_point() or tokens.is_complex() or tokens.dtype == torch.bool)
        if tokens.ndim != 1 or not 1 <= len(tokens) <= self.max_tokens or not is_whole:
            raise ArgumentError(f"tokens is {_described(tokens)}, but 1 to {self.max_tokens} whole numbers are needed")
        least, most = _range_of(tokens := tokens.long())
        if least < 0 or most >= self.vocabulary:
            raise ArgumentError(
                f"tokens has ids from {least} to {most}, but they must be from 0 to {self.vocabulary - 1}"
            )
        return tokens


def _checked_images(value: Any) -> Tensor:
    images = _as_tensor("images", value)
    is_square = images.shape[1:] == (3, IMAGE_SIZE, IMAGE_SIZE)
    if not is_square or not 1 <= len(images) <= MAX_VIEWS or not images.is_floating_point():
        needed = f"floats of shape (1 to {MAX_VIEWS}, 3, {IMAGE_SIZE}, {IMAGE_SIZE})"
        raise ArgumentError(f"images is {_described(images)}, but {needed} are needed")
    least, most = _range_of(images)
    if not -1 - OVERSHOOT <= least <= most <= 1 + OVERSHOOT:
        raise ArgumentError(f"images holds values from {least:g} to {most:g}, but they must be from -1 to 1")
    return images.permute(0, 2, 3, 1)


def _as_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        array = as_array(name, value)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    if value.requires_grad and torch.is_grad_enabled():
        raise ArgumentTypeError(f"{name} requires a gradient, but the policy has none: detach it")
    return value


def _range_of(tensor: Tensor) -> list[float]:
    """NaN if there is one."""
    return torch.stack(tensor.aminmax()).tolist()


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"

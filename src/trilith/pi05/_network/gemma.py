"""What the prefix and the expert share: a layer's joined weights, the rotation of positions, and the cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trilith._jit import launcher
from trilith._torch.operation import launch
from trilith.nn._attention import build as attention
from trilith.pi05._network import decoding
from trilith.pi05._network.projection import Projection, Storage, attention_for
from trilith.pi05._weights import GemmaLayer

_ROPE_BASE = 10_000


class Products(NamedTuple):
    """One layer's. Within a head of q or k, the two channels that rotate together are neighbours."""

    qkv: Projection
    o: Projection
    gate_up: Projection
    down: Projection


class Cache(NamedTuple):
    """One layer's keys and values, (rows, head size), of which the first `valid` count."""

    keys: Tensor
    values: Tensor
    valid: Tensor
    fresh_rows: int | None = None
    """If only so many first rows change from step to step, attention reads the others ahead of time."""

    def attended(self, q: Tensor, o: Projection) -> Tensor:
        """Attention from all heads of q, in the form that `o` takes."""
        heads = q.view(1, len(q), -1, self.keys.shape[1])
        keys, values = self.keys[None, :, None], self.values[None, :, None]
        if not launcher.current.runs_kernels_on(q):
            return attention_for(o, heads, keys, values, self.valid).view(len(q), -1)
        out = o.room(heads.shape)
        arrays = {"out": out, "q": heads, "k": keys, "v": values, "valid": self.valid, "out_scale": o.input_scale}
        if not (self.fresh_rows and launch(decoding.build, **arrays, fresh_keys=self.fresh_rows)):
            launch(attention.build, **arrays, fresh_keys=self.fresh_rows, scale=keys.shape[-1] ** -0.5)
        return out.view(len(q), -1)


def joined(
    layer: GemmaLayer[Any],
    storage: Storage,
    gains: tuple[Tensor | float, Tensor | float] = (1, 1),
    is_thin: bool = False,
) -> Products:
    """The two norms' `gains` go into the weights after them, before those are rounded."""
    head_size = len(layer.k)
    qkv = torch.cat([halves_in_turn(layer.q, head_size), halves_in_turn(layer.k, head_size), layer.v])
    gate_up = torch.cat([layer.gate, layer.up])
    if is_thin:  # as `thin.gated` takes them
        gate_up = halves_in_turn(gate_up, len(gate_up))
    weights = storage.exact(qkv) * gains[0], layer.o, storage.exact(gate_up) * gains[1], layer.down
    return Products(*(Projection(weight, None, storage) for weight in weights))


def in_halves(pairs: Tensor) -> Tensor:
    """The even columns and then the odd ones. That puts cached keys' channels in the checkpoint's order."""
    return torch.unflatten(pairs, -1, (-1, 2)).mT.flatten(-2)


def rotation_table(positions: int, head_size: int, round_frequencies: bool) -> Tensor:
    """For each position, the cosine and the sine of each pair's angle in turn."""
    frequencies = _ROPE_BASE ** -(torch.arange(0, head_size, 2, dtype=torch.float64, device="cpu") / head_size)
    if round_frequencies:
        frequencies = frequencies.bfloat16().double()
    angles = torch.arange(positions, device="cpu")[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(1)


def halves_in_turn(weight: Tensor, group: int) -> Tensor:
    """Each group of so many rows takes them from its two halves in turn."""
    return torch.unflatten(weight, 0, (-1, 2, group // 2)).transpose(1, 2).flatten(0, 2)

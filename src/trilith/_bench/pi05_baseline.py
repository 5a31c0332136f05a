"""pi0.5 in lean PyTorch: joined weights, folded norms, precomputed styles, no padding, and no dead work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trilith.pi05._layout import PATCH_SIZE, VISION_HEAD_SIZE
from trilith.pi05._network.expert import styles_of
from trilith.pi05._network.gemma import rotation_table
from trilith.pi05._network.projection import Storage
from trilith.pi05._weights import GemmaLayer, VisionLayer, Weights

_EPS = 1e-6
_MOST_POSITIONS = 2048

_Pair = tuple[Tensor, Tensor]


class _Vision(NamedTuple):
    attention_norm: _Pair
    qkv: _Pair
    o: _Pair
    mlp_norm: _Pair
    up: _Pair
    down: _Pair


class _Gemma(NamedTuple):
    qkv: Tensor
    o: Tensor
    gate_up: Tensor
    down: Tensor


class Baseline:
    """Each kind of layer goes through `wrap`, which may compile it."""

    def __init__(
        self,
        weights: Weights,
        steps: int,
        storage: Storage,
        wrap: Callable[[Any], Any] = lambda f: f,
        *,
        round_frequencies: bool = False,
    ) -> None:
        (vision, prefix, expert), rounded = weights, storage.rounded

        def pair(weight: Tensor, bias: Any) -> _Pair:
            return rounded(weight), rounded(bias)

        def vision_layer(layer: VisionLayer) -> _Vision:
            qkv = [torch.cat(each) for each in zip(layer.q, layer.k, layer.v, strict=True)]
            return _Vision(*(pair(*each) for each in (layer.attention_norm, qkv, *layer[4:])))

        def gemma_layer(layer: GemmaLayer[Any], first_gain: Any = 1, second_gain: Any = 1) -> _Gemma:
            qkv, gate_up = torch.cat([layer.q, layer.k, layer.v]), torch.cat([layer.gate, layer.up])
            return _Gemma(*map(rounded, (qkv * first_gain, layer.o, gate_up * second_gain, layer.down)))

        self._patches, self._positions = (
            pair(vision.patches.weight.flatten(1), vision.patches.bias),
            rounded(vision.positions),
        )
        self._vision = [vision_layer(layer) for layer in vision.layers]
        self._vision_norm, self._projector = pair(*vision.final_norm), pair(*vision.projector)
        self._embedding = rounded(prefix.embedding)
        self._prefix = [
            gemma_layer(each, 1 + each.attention_norm.float(), 1 + each.mlp_norm.float()) for each in prefix.layers
        ]
        self._expert = [gemma_layer(layer) for layer in expert.layers]
        self._action_in, self._action_out = pair(*expert.action_in), pair(*expert.action_out)
        self._styles = rounded(styles_of(expert, steps, storage)).unflatten(-1, (3, -1))
        table = rotation_table(_MOST_POSITIONS, len(prefix.layers[0].k), round_frequencies)
        self._turns = rounded(table.unflatten(1, (1, -1, 2)).movedim(-1, 0))
        self._layers = wrap(_vision_layer), wrap(_prefix_layer), wrap(_expert_layer)

    def __call__(self, images: Tensor, tokens: Tensor, noise: Tensor) -> Tensor:
        """As `Policy.sample`."""
        return self._actions(self._caches(self._image_tokens(images), tokens), noise)

    def stage(self, stack: str, images: Tensor, tokens: Tensor, noise: Tensor) -> Callable[[], Tensor]:
        """As `Network.stage`."""
        image_tokens = self._image_tokens(images)
        caches = self._caches(image_tokens, tokens)
        return {
            "vision": lambda: self._image_tokens(images),
            "prefix": lambda: self._caches(image_tokens, tokens)[-1][1],
            "expert": lambda: self._actions(caches, noise),
        }[stack]

    def _caches(self, image_tokens: Tensor, tokens: Tensor) -> list[list[Tensor]]:
        _, prefix_layer, _ = self._layers
        x = torch.cat([image_tokens, self._embedding[tokens] * self._embedding.shape[1] ** 0.5])
        turns, caches = self._turns[:, : len(x)], []
        for layer in self._prefix[:-1]:
            x, *cache = prefix_layer(x, layer, turns)
            caches.append(cache)
        return [*caches, [each.contiguous() for each in _qkv(_rms(x), self._prefix[-1].qkv, turns)[1:]]]

    def _actions(self, caches: list[list[Tensor]], noise: Tensor) -> Tensor:
        actions, turns = noise, self._turns.narrow(1, len(caches[0][0]), len(noise))
        for styles in self._styles:
            actions = actions.add(self._velocity(actions, styles, turns, caches), alpha=-1 / len(self._styles))
        return actions

    def _image_tokens(self, images: Tensor) -> Tensor:
        vision_layer, _, _ = self._layers
        squares = images.to(self._positions.dtype).unfold(2, PATCH_SIZE, PATCH_SIZE).unfold(3, PATCH_SIZE, PATCH_SIZE)
        x = functional.linear(squares.movedim(1, 3).flatten(3).flatten(1, 2), *self._patches) + self._positions
        for layer in self._vision:
            x = vision_layer(x, layer)
        return functional.linear(_layer_norm(x, self._vision_norm), *self._projector).flatten(0, 1)

    def _velocity(self, actions: Tensor, styles: Tensor, turns: Tensor, caches: list[list[Tensor]]) -> Tensor:
        _, _, expert_layer = self._layers
        x = functional.linear(actions.to(styles.dtype), *self._action_in)
        for layer, two_styles, cache in zip(self._expert, styles[:-1].split(2), caches, strict=True):
            x = expert_layer(x, layer, two_styles, turns, *cache)
        return functional.linear(_styled(x, styles[-1]), *self._action_out)


def _vision_layer(x: Tensor, layer: _Vision) -> Tensor:
    qkv = functional.linear(_layer_norm(x, layer.attention_norm), *layer.qkv)
    q, k, v = qkv.unflatten(-1, (3, -1, VISION_HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    x = x + functional.linear(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), *layer.o)
    hidden = functional.gelu(functional.linear(_layer_norm(x, layer.mlp_norm), *layer.up), approximate="tanh")
    return x + functional.linear(hidden, *layer.down)


def _prefix_layer(x: Tensor, layer: _Gemma, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _qkv(_rms(x), layer.qkv, turns)
    x = x + _attended(q, k, v, layer)
    return x + _mlp(_rms(x), layer), k.contiguous(), v.contiguous()


def _expert_layer(x: Tensor, layer: _Gemma, styles: Tensor, turns: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, k, v = _qkv(_styled(x, styles[0]), layer.qkv, turns)
    x = x + styles[0, 2] * _attended(q, torch.cat([keys, k]), torch.cat([values, v]), layer)
    return x + styles[1, 2] * _mlp(_styled(x, styles[1]), layer)


def _qkv(y: Tensor, weight: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    heads = functional.linear(y, weight).unflatten(1, (-1, 2 * turns.shape[-1]))
    (a, b), (cos, sin) = heads[:, :-1].chunk(2, -1), turns
    rotated = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
    return rotated[:, :-1].flatten(0, 1), rotated[:, -1], heads[:, -1]


def _attended(q: Tensor, k: Tensor, v: Tensor, layer: _Gemma) -> Tensor:
    weights = (q @ k.T * k.shape[1] ** -0.5).softmax(-1)
    return functional.linear((weights @ v).view(-1, layer.o.shape[1]), layer.o)


def _mlp(y: Tensor, layer: _Gemma) -> Tensor:
    gate, up = functional.linear(y, layer.gate_up).chunk(2, -1)
    return functional.linear(functional.gelu(gate, approximate="tanh") * up, layer.down)


def _layer_norm(x: Tensor, gain_and_bias: _Pair) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *gain_and_bias, eps=_EPS)


def _rms(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=_EPS)


def _styled(x: Tensor, style: Tensor) -> Tensor:
    return _rms(x) * (1 + style[0]) + style[1]

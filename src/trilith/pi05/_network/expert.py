"""The Gemma that turns noise into actions, in Euler steps from time 1 to time 0."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trilith import nn
from trilith.blas._matmul import linear
from trilith.nn._norms import add_parts_rms_norm_
from trilith.pi05._network import thin
from trilith.pi05._network.gemma import Cache, joined
from trilith.pi05._network.projection import Projection, Storage
from trilith.pi05._weights import Expert, Linear

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.004, 4.0
_EXACT: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}


class ExpertStack:
    """The actions and the residual stream are FP32: they are small, and many terms are added to them."""

    def __init__(self, expert: Expert, steps: int, storage: Storage, holds_actions: bool = False) -> None:
        self.layers = [joined(layer, storage, is_thin=True) for layer in expert.layers]
        self.products = [layer._asdict() for layer in self.layers]
        self._action_in = Projection(*expert.action_in, storage._replace(dtype=torch.float32), may_be_fp8=False)
        self._action_out = Projection(*expert.action_out, storage, may_be_fp8=False)
        self._styles = styles_of(expert, steps, storage)
        self._held_styles = _styles_at(expert, torch.zeros(1, **_EXACT), storage)[0] if holds_actions else None

    def __call__(self, actions: Tensor, table: Tensor, caches: Sequence[Cache], is_held: Tensor | None) -> list[Tensor]:
        """Turn noise into actions in place, and return each step's velocity. The caches' first rows are theirs.

        Rows for which `is_held`, of (rows, 1), is true are actions already: their time is 0, and they do not move.
        """
        velocities = []
        for styles in self._styles:
            if is_held is None:
                velocities.append(self._velocity(actions, styles, table, caches))
            else:
                assert self._held_styles is not None
                by_row = torch.where(is_held, self._held_styles[:, None], styles[:, None])
                velocities.append(self._velocity(actions, by_row, table, caches).masked_fill_(is_held, 0))
            nn.euler_step_(actions, velocities[-1], -1 / len(self._styles))
        return velocities

    def _velocity(self, actions: Tensor, styles: Tensor, table: Tensor, caches: Sequence[Cache]) -> Tensor:
        x = self._action_in(actions)
        gates, later_styles = iter(styles.chunk(3, -1)[2]), iter(styles[1:])

        def add_then_norm(sums: Tensor, reader: Projection) -> Tensor:
            """Each gate belongs to the norm that opened its branch."""
            return add_parts_rms_norm_(x, sums, gate=next(gates), style=next(later_styles), **reader.takes(len(x)))

        readers = [layer.qkv for layer in self.layers] + [self._action_out]
        y, _ = nn.rms_norm(x, style=styles[0], **readers[0].takes(len(x)))
        for (qkv, o, gate_up, down), cache, next_reader in zip(self.layers, caches, readers[1:], strict=True):
            q = thin.rotated_queries(y, qkv, table, cache.keys, cache.values)
            y = add_then_norm(thin.partial_sums(cache.attended(q, o), o), gate_up)
            y = add_then_norm(thin.partial_sums(thin.gated(y, gate_up, down), down), next_reader)
        return self._action_out(y, out_dtype=torch.float32)


def styles_of(expert: Expert, steps: int, storage: Storage) -> Tensor:
    """(steps, norms, [scale | shift | gate]). They depend on the time alone, so their weights need not be kept."""
    return _styles_at(expert, 1 - torch.arange(steps, **_EXACT) / steps, storage)


def _styles_at(expert: Expert, times: Tensor, storage: Storage) -> Tensor:
    def apply(layer: Linear, x: Tensor, activation: str | None = None) -> Tensor:
        return linear(x, storage.exact(layer.weight), storage.exact(layer.bias), activation=activation)

    waves = storage.exact(_time_waves(times, expert.time_in.weight.shape[1]))
    condition = apply(expert.time_out, apply(expert.time_in, waves, "silu"), "silu")
    norms = [norm for layer in expert.layers for norm in (layer.attention_norm, layer.mlp_norm)] + [expert.final_norm]
    return torch.stack([apply(norm, condition) for norm in norms], 1)


def _time_waves(times: Tensor, width: int) -> Tensor:
    """In FP64, since phases reach 1571."""
    periods = _SHORTEST_PERIOD * (_LONGEST_PERIOD / _SHORTEST_PERIOD) ** torch.linspace(0, 1, width // 2, **_EXACT)
    phases = 2 * math.pi * times[:, None] / periods
    return torch.cat([phases.sin(), phases.cos()], 1)

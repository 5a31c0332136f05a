"""Cases for the transformer operators, and for the kernels that only pi0.5's expert uses."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, bfloat16, float16, float32
from torch import float8_e4m3fn as float8
from torch.nn import functional

from trilith import nn
from trilith._check.case import Case, Draw, name_of, normal
from trilith.pi05._network import thin
from trilith.pi05._network.gemma import Cache, halves_in_turn
from trilith.pi05._network.projection import Projection, Storage
from trilith.pi05._network.saturation import Ledger

_ROWS, _WIDTH, _HEAD = 10, 1000, 256
_EPS = 1e-6

_half = partial(normal, dtype=float16)
_X, _VECTOR, _TABLE = _half(_ROWS, _WIDTH), _half(_WIDTH), normal(_ROWS, _HEAD, dtype=float32)


def _rms_norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=_EPS)


def _geglu(joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, -1)
    return functional.gelu(gate, approximate="tanh") * up


def _dequantized(x: Tensor) -> Tensor:
    stored, scale = nn.quantize_fp8(x)
    return stored.cpu().float() * scale.cpu()


def _rotated(qkv: Tensor, table: Tensor) -> list[Tensor]:
    """Queries, keys and values, for one key head. A rotation is a product of complex numbers."""
    pairs, turns = (torch.view_as_complex(each.reshape(_ROWS, -1, _HEAD // 2, 2)) for each in (qkv, table))
    turned = torch.view_as_real(pairs * turns).flatten(1)
    return [turned[:, : -2 * _HEAD], turned[:, -2 * _HEAD : -_HEAD], qkv[:, -_HEAD:]]


def _rope_cache(qkv: Tensor, table: Tensor) -> list[Tensor]:
    keys, values = qkv.new_zeros(2, _ROWS, _HEAD)
    return [nn.rope_cache(qkv, table, keys, values, heads=2).flatten(1), keys, values]


ROWS = (
    Case(
        "layer_norm",
        ours=nn.layer_norm,
        exact=lambda x, weight, bias: functional.layer_norm(x, [_WIDTH], weight, bias, _EPS),
        inputs=[_X, _VECTOR, _VECTOR],
    ),
    Case("rms_norm of long rows", nn.rms_norm, _rms_norm, [normal(3, 9001, dtype=bfloat16)]),
    Case(
        "add_rms_norm_",
        ours=lambda residual, x: (nn.add_rms_norm_(residual, x), residual),
        exact=lambda residual, x: (_rms_norm(residual + x), residual + x),
        inputs=[_X, _X],
    ),
    Case("add_", nn.add_, torch.add, [_X, _X]),
    Case("add_positions_", nn.add_positions_, lambda x, rows: x + rows.repeat(2, 1), [_X, _half(_ROWS // 2, _WIDTH)]),
    Case("euler_step_", partial(nn.euler_step_, dt=-0.125), lambda x, velocity: x - velocity / 8, [_X, _X]),
    Case("silu", nn.silu, functional.silu, [normal(_ROWS, _WIDTH, dtype=float32)]),
    Case("geglu", nn.geglu, _geglu, [_X]),
    Case("quantize_fp8", _dequantized, torch.clone, [_X], rounds_as=float8),
    Case("rope_cache", _rope_cache, _rotated, [_half(_ROWS, 4 * _HEAD), _TABLE]),
    Case(
        "patchify",
        ours=nn.patchify,
        exact=lambda images: images.unfold(1, 14, 14).unfold(2, 14, 14).movedim(3, -1).reshape(-1, 14 * 14 * 3),
        inputs=[_half(2, 28, 42, 3)],
    ),
)


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (each.transpose(-2, -3) for each in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(-2, -3)


def _attention(tokens: int, heads: int, keys: int, key_heads: int, size: int, dtype: torch.dtype) -> Case:
    inputs = [normal(tokens, heads, size, dtype=dtype), *[normal(keys, key_heads, size, dtype=dtype)] * 2]
    return Case(name_of("attention", dtype, tokens, heads, keys, size), nn.attention, _attended, inputs)


ATTENTION = (
    _attention(261, 16, 261, 16, 72, float16),
    _attention(_ROWS, 8, 531, 1, _HEAD, bfloat16),
    _attention(37, 4, 101, 2, 64, float32),
)


def _projection(weight: Tensor) -> Projection:
    return Projection(weight, None, Storage(weight.device, weight.dtype, has_fp8=False))


def _rotated_queries(x: Tensor, weight: Tensor, table: Tensor) -> list[Tensor]:
    keys, values = x.new_zeros(2, _ROWS, _HEAD)
    return [thin.rotated_queries(x, _projection(weight), table, keys, values).view(_ROWS, -1), keys, values]


def _gated(x: Tensor, weight: Tensor) -> Tensor:
    return thin.gated(x, _projection(halves_in_turn(weight, len(weight))), _projection(weight[::2].mT))


def _attended_with_fresh_keys(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    cache = Cache(k[:, 0], v[:, 0], torch.tensor(len(k), device=k.device), fresh_rows=len(q))
    return cache.attended(q.flatten(1), _projection(q[0])).view_as(q)


def _thin(name: str, ours: Callable[..., object], after: Callable[..., object], *more: Draw) -> Case:
    """A product with few rows, and what comes `after` it."""
    inputs = _half(_ROWS, 1024), _half(4 * _HEAD, 1024, deviation=1 / 32), *more
    return Case(name, ours, lambda x, weight, *rest: after(x @ weight.mT, *rest), inputs)


def _saturations(x: Tensor) -> Tensor:
    """Whether it finds FP8's largest magnitude in bytes that lack it, and then in the same with one."""
    ledger, actions = Ledger(x.numel() // 1024, x.device), x.new_zeros(2, 1, 1)
    for marked, last in zip(actions, (0xFD, 0xFE), strict=True):
        with ledger.watching(marked):
            stored = ledger.room([x.numel()]).view(torch.uint8).copy_(x.flatten().abs().mul(99).clamp(max=0x7D))
            stored[-1] = last
    return actions.flatten().isnan().int()


EXPERT = (
    _thin("rotated queries", _rotated_queries, _rotated, _TABLE),
    _thin("GeGLU", _gated, _geglu),
    _thin("partial sums", lambda x, weight: thin.partial_sums(x, _projection(weight)).sum(0), torch.clone),
    *(
        _attention(rows, 8, 531, 1, _HEAD, float16)._replace(name=name, ours=_attended_with_fresh_keys)
        for name, rows in {"attention to a cache": _ROWS, "a long chunk's attention": 50}.items()
    ),
    Case("FP8 saturation", _saturations, lambda _: torch.tensor([0, 1]), [_half(_ROWS, 1024)]),
)

"""The kernels against their definitions: any size, leading axes, strides and mix of types."""

import random

import pytest
import torch
import triton.language as tl
from support.products import scattered
from support.transformer import E4M3, FORMS, TYPES, a_call_of_each, assert_as_defined, call, gates, normal

from trilith import nn
from trilith.nn import _pointwise_kernels
from trilith.nn._norms import add_parts_rms_norm_
from trilith.nn._tiling import WIDEST_ROW


class Draw(random.Random):
    """Operands of random types, which lie anyhow among NaN."""

    def leading(self):
        return [self.choice([1, 2, 3]) for _ in range(self.choice([0, 1, 1, 2, 3]))]

    def width(self):
        return self.choice([1, 2, 7, 24, 64, 129])

    def whole(self, *shape, dtype=None, make=normal):
        x = make(*shape, dtype=dtype or self.choice(TYPES))
        return scattered(x, self) if x.ndim and self.random() < 0.6 else x

    def broadcast(self, shape, make=normal, keeps_columns=False):
        kept = shape[self.randrange(len(shape)) :] if shape else ()
        sizes = [size if self.random() < 0.7 else 1 for size in kept]
        return self.whole(*(sizes[:-1] + list(kept[-1:]) if keeps_columns else sizes), make=make)

    def perhaps(self, value):
        return value if self.random() < 0.6 else None

    def stored(self, shape):
        dtype = self.choice(TYPES)
        scale = self.choice([None, 2.0, torch.tensor([1.5])])
        return {"out_dtype": dtype, "out_scale": scale, "out": self.perhaps(self.whole(*shape, dtype=dtype))}

    def style(self, shape):
        return self.perhaps(self.broadcast([*shape[:-1], 3 * shape[-1]], keeps_columns=True))


def layer_norm(draw, shape):
    weight, bias = (draw.perhaps(draw.broadcast(shape)) for _ in range(2))
    return call(nn.layer_norm, draw.whole(*shape), weight, bias, eps=0.01, **draw.stored(shape))


def rms_norm(draw, shape):
    weight = draw.perhaps(draw.broadcast(shape))
    return call(nn.rms_norm, draw.whole(*shape), weight, style=draw.style(shape), **draw.stored(shape))


def add_rms_norm_(draw, shape):
    terms = {"gate": draw.perhaps(draw.broadcast(shape, gates)), "style": draw.style(shape)}
    weight = draw.perhaps(draw.broadcast(shape))
    return call(nn.add_rms_norm_, draw.whole(*shape), draw.broadcast(shape), weight, **terms, **draw.stored(shape))


def add_parts(draw, shape):
    parts = draw.whole(draw.choice([1, 2, 5, 16]), *shape, dtype=torch.float32)
    terms = {"gate": draw.perhaps(draw.broadcast(shape, gates)), "style": draw.style(shape)}
    return call(add_parts_rms_norm_, draw.whole(*shape), parts, **terms, **draw.stored(shape))


def add_(draw, shape):
    x = draw.perhaps(draw.broadcast(shape))
    bias = draw.broadcast(shape) if x is None else draw.perhaps(draw.broadcast(shape))
    return call(nn.add_, draw.whole(*shape), x, bias=bias, gate=draw.perhaps(draw.broadcast(shape, gates)))


def activation(draw, shape):
    return call(draw.choice([nn.gelu, nn.silu]), draw.whole(*shape), **draw.stored(shape))


def geglu(draw, shape):
    return call(nn.geglu, draw.whole(*shape[:-1], 2 * shape[-1]), **draw.stored(shape))


def quantize_fp8(draw, shape):
    out = draw.perhaps(draw.whole(*shape, dtype=E4M3))
    return call(nn.quantize_fp8, draw.whole(*shape), draw.choice([None, None, 0.5]), out=out)


def add_positions_(draw, shape):
    x = draw.whole(*shape[:-1], draw.randint(1, 7), shape[-1])
    return call(nn.add_positions_, x, draw.whole(draw.randint(1, 4), shape[-1]), draw.perhaps(draw.whole(shape[-1])))


def euler_step_(draw, shape):
    dt = draw.choice([-0.1, 1, torch.tensor(0.3)])
    return call(nn.euler_step_, draw.whole(*shape), draw.broadcast(shape), dt, draw.perhaps(draw.broadcast(shape)))


def patchify(draw, shape):
    patch, channels = draw.choice([1, 2, 5]), draw.choice([1, 3])
    images = draw.whole(*shape[:-1][:2], patch * draw.randint(1, 2), patch * draw.randint(1, 2), channels)
    columns, dtype = patch * patch * channels, draw.choice(TYPES)
    out = draw.perhaps(draw.whole(images.numel() // columns, columns, dtype=dtype))
    return call(nn.patchify, images, patch, out_dtype=dtype, out=out)


def rope_cache(draw, shape):
    batch, tokens, size = shape[:-1][:2], draw.randint(1, 3), draw.choice([2, 6, 16, 72])
    heads, key_heads, capacity = draw.randint(1, 3), draw.randint(1, 2), tokens + draw.randint(0, 3)
    qkv = draw.whole(*batch, tokens, (heads + 2 * key_heads) * size)
    table = draw.whole(*draw.choice([[], batch]), tokens, size)
    forms = [draw.choice([(key_heads, size), (key_heads * size,)]) for _ in range(2)]
    caches = [draw.whole(*batch, capacity, *form) for form in forms]
    position = draw.choice([capacity - tokens, torch.randint(-2, 5, (1,)).int(), torch.randint(-2, 5, batch)])
    out = draw.perhaps(draw.whole(*batch, tokens, *draw.choice([(heads, size), (heads * size,)]), dtype=qkv.dtype))
    options = {"heads": heads, "position": position, "interleaved": draw.random() < 0.5, "out": out}
    return call(nn.rope_cache, qkv, table, *caches, **options)


def attention(draw, shape):
    batch, size, dtype = shape[:-1][:2], draw.choice([1, 8, 20, 72]), draw.choice(TYPES)
    key_heads, keys = draw.randint(1, 2), draw.choice([1, 5, 70])
    q = draw.whole(*batch, draw.randint(1, 5), key_heads * draw.randint(1, 3), size, dtype=dtype)
    shared = [draw.choice([1, each, each]) for each in batch]
    k, v = (draw.whole(*shared, keys, key_heads, size, dtype=dtype) for _ in range(2))
    valid = draw.choice([None, keys // 2, torch.randint(-1, keys + 2, (1,)).int(), torch.randint(-1, keys + 2, batch)])
    return call(nn.attention, q, k, v, valid=valid, **draw.stored(q.shape))


MAKERS = [layer_norm, rms_norm, add_rms_norm_, add_parts, add_, activation, geglu, quantize_fp8]
MAKERS += [add_positions_, euler_step_, patchify, rope_cache, attention]


@pytest.mark.parametrize("make", MAKERS)
def test_random_layouts(device, require_type, seed, make):
    require_type(E4M3 if make is quantize_fp8 else torch.half)
    draw = Draw(seed)
    for _ in range(4 if device.type == "cuda" else 6):  # on a GPU, each is compiled
        assert_as_defined(make(draw, [*draw.leading(), draw.width()]), device)


@pytest.mark.parametrize("make", MAKERS[:4])
def test_rows_that_are_too_wide_for_registers(device, seed, make):
    assert_as_defined(make(Draw(seed), [2, WIDEST_ROW + 40]), device)


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_several_tiles_with_fp8_results(device, require_type, form):
    require_type(E4M3)
    assert_as_defined(a_call_of_each(2, 1160, torch.bfloat16, E4M3)[form], device)


def test_the_search_for_the_largest_goes_round_again(emulator, monkeypatch):
    monkeypatch.setattr(_pointwise_kernels, "SEARCHERS", tl.constexpr(4))
    x = normal(9, 3, 3)[:, :2, :2]
    x[-1, -1, -1] = -896
    assert nn.quantize_fp8(x)[1] == 2
    assert emulator.launches[0].programs < emulator.launches[1].programs


def test_no_columns_and_no_axes(any_device):
    empty, one = torch.empty(3, 0, device=any_device), torch.ones((), device=any_device)
    assert nn.layer_norm(empty).shape == nn.geglu(empty).shape == (3, 0)
    assert [each.shape for each in nn.add_rms_norm_(empty, empty, style=empty)] == [(3, 0), (3, 0)]
    assert nn.quantize_fp8(empty)[1].item() == pytest.approx(1e-12, rel=1e-6, abs=0)
    assert nn.attention(empty[None], empty[None], empty[None]).shape == (1, 3, 0)
    assert nn.silu(one).item() == pytest.approx(0.731, abs=1e-3)
    assert nn.add_(one, one).item() == 2


def test_an_activation_keeps_its_input_s_order_in_memory_as_pytorch_s_does(any_device):
    channels_last = normal(2, 3, 4, 5).to(any_device).permute(0, 3, 1, 2)
    for x in (channels_last, channels_last[:, :4]):
        result = nn.silu(x)
        assert result.stride() == nn.gelu(x).stride() == torch.nn.functional.silu(x).stride()
        assert torch.equal(result, nn.silu(x.contiguous()))

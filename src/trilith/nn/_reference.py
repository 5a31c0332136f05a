"""The transformer operators in plain PyTorch. Tensors that are not on a GPU run these, and kernels are held to them.

Each takes checked arguments, and returns its operation's results in order.
"""

import torch
from torch import Tensor

from trilith._ops.gemm.reference import ACTIVATION_FORMULAS, rounded_to, times
from trilith._tensor.checks import Term
from trilith._tensor.dtypes import unrounded_type

QUANTIZED_TYPE = torch.float8_e4m3fn
LARGEST_QUANTIZED = torch.finfo(QUANTIZED_TYPE).max
SCALE_FOR_ZERO = 1e-12
TINY = torch.finfo(torch.float32).tiny
SHRINKING = 2.0**-82
"""Times this, 2**32 squares of any float32 numbers have a finite sum."""


def norm(
    x: Tensor,
    *,
    eps: float,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    style: Tensor | None = None,
    out_scale: Term = None,
    is_centred: bool | None = None,
    is_in_parts: bool | None = None,
    copies_gate: bool | None = None,
) -> list[Tensor]:
    """The normalised rows; then the new residual, if there is one; then the style's gate, if it is wanted."""
    values = sum(x[1:].float(), x[0].float()) if is_in_parts else x.float()
    others = []
    if residual is not None:
        values = residual.float() + times(values, gate)
        others.append(values.to(residual.dtype))
    values, inverse_rms = _normalising(values, eps, bool(is_centred))
    if residual is not None and style is not None:
        values = _rounded_like(values, residual)
    values = _plus(times(values * inverse_rms, weight), bias)
    if style is not None:
        scale, shift, next_gate = style.tensor_split(3, -1)
        values = values * (1 + scale.float()) + shift.float()
        others += [next_gate.clone()] if copies_gate else []
    return [_stored(values, out_scale, dtype), *others]


def activate(x: Tensor, *, dtype: torch.dtype, out_scale: Term = None, activation: str | None = None) -> list[Tensor]:
    """Without an activation it only scales and converts."""
    return [_stored(ACTIVATION_FORMULAS[activation](x.float()), out_scale, dtype)]


def geglu(joined: Tensor, *, dtype: torch.dtype, out_scale: Term = None) -> list[Tensor]:
    """GELU of the first half of the columns, times the second half."""
    gates, ups = joined.float().tensor_split(2, -1)
    return [_stored(ACTIVATION_FORMULAS["gelu_tanh"](gates) * ups, out_scale, dtype)]


def quantize(x: Tensor) -> list[Tensor]:
    """FP8 values that use the type's whole range, and their scale."""
    largest = x.abs().amax() if x.numel() else x.new_zeros(())
    scale = _usable_scale(largest.float() / LARGEST_QUANTIZED)
    return [_stored(x.float(), scale, QUANTIZED_TYPE), scale]


def add(residual: Tensor, x: Tensor | None, bias: Tensor | None = None, gate: Tensor | None = None) -> list[Tensor]:
    """Residual + gate * (x + bias)."""
    first, *second = (term.float() for term in (x, bias) if term is not None)
    addend = _rounded_like(first + second[0], residual) if second else first
    return [(residual.float() + times(addend, gate)).to(residual.dtype)]


def add_positions(x: Tensor, positions: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    """The positions repeat down the rows."""
    rows = torch.arange(x.shape[-2], device=x.device)
    return [(_plus(x.float(), bias) + positions[rows % len(positions)].float()).to(x.dtype)]


def euler_step(x: Tensor, velocity: Tensor, dt: Term, bias: Tensor | None = None) -> list[Tensor]:
    """X + (velocity + bias) * dt."""
    step = _rounded_like(_plus(velocity.float(), bias), x)
    if dt is not None:
        step = _rounded_like(step * _rounded_like(_as_float32(dt, x), x), x)
    return [(x.float() + step).to(x.dtype)]


def patchify(images: Tensor, patch: int, dtype: torch.dtype) -> list[Tensor]:
    """A row for each square."""
    return [rounded_to(squares_of(images, patch).flatten(-3).flatten(0, -2), dtype)]


def squares_of(images: Tensor, patch: int) -> Tensor:
    """A view of shape (..., squares down, squares across, patch, patch, channels)."""
    down, across = images.shape[-3] // patch, images.shape[-2] // patch
    return images.unflatten(-2, (across, patch)).unflatten(-4, (down, patch)).transpose(-3, -4)


def rope_cache(
    qkv: Tensor, table: Tensor, k_cache: Tensor, v_cache: Tensor, position: Tensor | None, heads: int, interleaved: bool
) -> list[Tensor]:
    """The queries. The caches are written in place; without a position they have just these tokens' rows."""
    key_heads, size = k_cache.shape[-2:]
    q, k, v = qkv.unflatten(-1, (heads + 2 * key_heads, size)).split([heads, key_heads, key_heads], -2)
    write_rows(k_cache, _rotated(k, table, interleaved), position)
    write_rows(v_cache, v, position)
    return [_rotated(q, table, interleaved).to(qkv.dtype)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    dtype: torch.dtype,
    valid: Tensor | None = None,
    out_scale: Term = None,
) -> list[Tensor]:
    """Logits and probabilities are at least float32."""
    key_heads, wide = k.shape[-2], unrounded_type(q)
    groups = q.to(wide).unflatten(-2, (key_heads, q.shape[-2] // max(key_heads, 1)))
    k, v = k.to(wide), v.to(wide)
    with torch.autocast(q.device.type, enabled=False):
        logits = torch.einsum("...qhgd,...khd->...hgqk", groups, k) * scale
        if valid is None:
            weights = logits.softmax(-1)
        else:
            counts = torch.arange(k.shape[-3], device=q.device) < valid[..., None]
            seen = counts[..., None, None, None, :]
            weights = logits.where(seen, -torch.inf).softmax(-1).where(seen, 0)
            v = v.where(counts[..., None, None], 0)
        mixed = torch.einsum("...hgqk,...khd->...qhgd", weights, v)
    return [_stored(mixed.flatten(-3, -2).float(), out_scale, dtype)]


def _normalising(rows: Tensor, eps: float, is_centred: bool) -> tuple[Tensor, Tensor]:
    """Two factors whose product is the normalised rows. Rows whose sums overflow are shrunk and summed again."""

    def deviations(values: Tensor) -> tuple[Tensor, Tensor]:
        values = values - values.mean(-1, keepdim=True) if is_centred else values
        return values, values.square().mean(-1, keepdim=True)

    values, mean_square = deviations(rows)
    if rows.is_cuda:  # only as the benchmarks' baseline, which a second pass would slow
        return values, torch.rsqrt(mean_square + eps)
    shrinking = torch.ones_like(mean_square).where((mean_square + eps).isfinite(), SHRINKING)
    shrunk, mean_square = deviations(deviations(rows * shrinking)[0])  # the second takes out the mean's rounding
    inverse_rms = torch.rsqrt(mean_square + (eps * shrinking * shrinking).clamp(min=TINY))
    return (shrunk, inverse_rms) if is_centred else (rows, inverse_rms * shrinking)


def _usable_scale(scale: Tensor) -> Tensor:
    return scale.masked_fill(scale.abs() < TINY, TINY).masked_fill(scale == 0, SCALE_FOR_ZERO)


def _rotated(heads: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    pairs = table.shape[-1] // 2
    cos, sin = table.float()[..., None, :].unflatten(-1, (pairs, 2)).unbind(-1)
    axis, sizes = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = heads.float().unflatten(-1, sizes).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)


def write_rows(cache: Tensor, rows: Tensor, position: Tensor | None) -> None:
    """It rewrites a window that is inside the cache, so that no shape depends on the position."""
    if position is None:
        cache.copy_(rows)
        return
    tokens, capacity = rows.shape[-3], cache.shape[-3]
    length = min(tokens, capacity)
    first = position.long().clamp(-tokens, capacity)[..., None, None, None]
    window = first.clamp(0, capacity - length) + torch.arange(length, device=cache.device)[:, None, None]
    window = window.expand(*cache.shape[:-3], length, *cache.shape[-2:])
    token = window - first
    new = rows.gather(-3, token.clamp(0, max(tokens - 1, 0))).to(cache.dtype)
    cache.scatter_(-3, window, new.where((token >= 0) & (token < tokens), cache.gather(-3, window)))


def _stored(values: Tensor, scale: Term, dtype: torch.dtype) -> Tensor:
    if scale is not None:
        values = values * _usable_scale(_as_float32(scale, values)).reciprocal()
    return rounded_to(values, dtype)


def _plus(values: Tensor, term: Tensor | None) -> Tensor:
    return values if term is None else values + term.float()


def _rounded_like(values: Tensor, other: Tensor) -> Tensor:
    return values.to(other.dtype).float()


def _as_float32(number: Tensor | float, beside: Tensor) -> Tensor:
    return number.float() if isinstance(number, Tensor) else beside.new_full((), number, dtype=torch.float32)

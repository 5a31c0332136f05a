"""openpi's JAX weights, put into the names and layouts of its PyTorch model, with LoRA's adapters merged.

JAX's kernels have their inputs first and an axis for the heads, and one array holds a weight of all layers.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith.pi05._errors import CheckpointError, MissingOptionError
from trilith.pi05._layout import EMBEDDING, EXPERT, PREFIX, PROJECTOR, VISION, VISION_HEAD_SIZE
from trilith.pi05._weights import first_of

_IMAGE = "PaliGemma/img"
_BLOCKS = f"{_IMAGE}/Transformer/encoderblock"
_LANGUAGE = "PaliGemma/llm"
_LAYERS = f"{_LANGUAGE}/layers"


class _Weight(NamedTuple):
    """One array of JAX's, and where it goes."""

    axes: str
    """As in einops, from the stored axes to ours. A number is a size, and `layers` is split off."""
    targets: tuple[str, ...]
    """Two, for an array with an axis of 2. The layer's number goes between the braces."""
    stack: str = ""
    """If it may have an adapter: PREFIX or EXPERT."""


def _dense(source: str, target: str, layers: str = "") -> dict[str, _Weight]:
    return {
        f"{source}/kernel": _Weight(f"{layers} in out -> out, in", (f"{target}.weight",)),
        f"{source}/bias": _Weight(f"{layers} out -> out", (f"{target}.bias",)),
    }


def _layer_norm(source: str, target: str, layers: str = "") -> dict[str, _Weight]:
    parts = {"scale": "weight", "bias": "bias"}
    return {f"{source}/{own}": _Weight(f"{layers} width -> width", (f"{target}.{parts[own]}",)) for own in parts}


def _vision() -> dict[str, _Weight]:
    layer, attention = f"{VISION}.encoder.layers.{{}}", f"{_BLOCKS}/MultiHeadDotProductAttention_0"
    patches, positions = f"{VISION}.embeddings.patch_embedding", f"{VISION}.embeddings.position_embedding.weight"
    heads = f"heads {VISION_HEAD_SIZE}"
    table = _dense(f"{_IMAGE}/embedding", patches) | _dense(f"{_IMAGE}/head", PROJECTOR)
    table[f"{_IMAGE}/embedding/kernel"] = _Weight("y x colours out -> out, colours, y, x", (f"{patches}.weight",))
    table[f"{_IMAGE}/pos_embedding"] = _Weight("1 patches width -> patches, width", (positions,))
    table |= _layer_norm(f"{_IMAGE}/Transformer/encoder_norm", f"{VISION}.post_layernorm")
    for index in range(2):
        table |= _layer_norm(f"{_BLOCKS}/LayerNorm_{index}", f"{layer}.layer_norm{index + 1}", "layers")
        table |= _dense(f"{_BLOCKS}/MlpBlock_0/Dense_{index}", f"{layer}.mlp.fc{index + 1}", "layers")
    for part in ("query", "key", "value"):
        target = f"{layer}.self_attn.{part[0]}_proj"
        table[f"{attention}/{part}/kernel"] = _Weight(f"layers in {heads} -> {heads}, in", (f"{target}.weight",))
        table[f"{attention}/{part}/bias"] = _Weight(f"layers {heads} -> {heads}", (f"{target}.bias",))
    out = f"{layer}.self_attn.out_proj"
    table |= _dense(f"{attention}/out", out, "layers")
    return table | {f"{attention}/out/kernel": _Weight(f"layers {heads} out -> out, {heads}", (f"{out}.weight",))}


def _gemma(stack: str, suffix: str) -> dict[str, _Weight]:
    layer = f"{stack}.layers.{{}}"
    products = {
        f"attn/q_einsum{suffix}/w": ("heads in size -> heads size, in", "self_attn.q"),
        f"attn/kv_einsum{suffix}/w": ("2 1 in size -> size, in", "self_attn.k", "self_attn.v"),
        f"attn/attn_vec_einsum{suffix}/w": ("heads size out -> out, heads size", "self_attn.o"),
        f"mlp{suffix}/gating_einsum": ("2 in out -> out, in", "mlp.gate", "mlp.up"),
        f"mlp{suffix}/linear": ("in out -> out, in", "mlp.down"),
    }
    table = {}
    for name, (axes, *parts) in products.items():
        targets = tuple(f"{layer}.{part}_proj.weight" for part in parts)
        table[f"{_LAYERS}/{name}"] = _Weight(f"layers {axes}", targets, stack)
    norms = (
        (f"{_LAYERS}/pre_attention_norm{suffix}", f"{layer}.input_layernorm", "layers"),
        (f"{_LAYERS}/pre_ffw_norm{suffix}", f"{layer}.post_attention_layernorm", "layers"),
        (f"{_LANGUAGE}/final_norm{suffix}", f"{stack}.norm", ""),
    )
    for source, target, layers in norms:
        if stack == EXPERT:
            table |= _dense(f"{source}/Dense_0", f"{target}.dense", layers)
        else:
            table[f"{source}/scale"] = _Weight(f"{layers} width -> width", (f"{target}.weight",))
    return table


def _table() -> dict[str, _Weight]:
    table = _vision() | _gemma(PREFIX, "") | _gemma(EXPERT, "_1")
    for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        table |= _dense(name, name)
    return table | {f"{_LANGUAGE}/embedder/input_embedding": _Weight("ids width -> ids, width", (EMBEDDING,))}


def _adapter_of(name: str) -> tuple[str, str]:
    stem = name.removesuffix("w") if name.endswith("/w") else f"{name}_"
    return f"{stem}lora_a", f"{stem}lora_b"


_WEIGHTS = _table()
_ADAPTERS = {name: _adapter_of(name) for name, weight in _WEIGHTS.items() if weight.stack}
_USUAL_RANKS = {PREFIX: 16, EXPERT: 32}
"""Of gemma_2b_lora and gemma_300m_lora, whose alpha is their rank."""


def check_names(names: Collection[str], lora_scales: Sequence[float] | None) -> None:
    """Refuse any weights but pi0.5's, all of them, and whole adapters."""
    if "state_proj/kernel" in names or f"{_LANGUAGE}/final_norm_1/scale" in names:
        raise CheckpointError("these weights have a state_proj or plain norms in the expert: they are pi0, not pi0.5")
    if f"{_LANGUAGE}/final_norm/scale" in names and not any(name.startswith("action_") for name in names):
        raise CheckpointError("these weights have no action expert: they are pi0-FAST or PaliGemma, not pi0.5")
    adapters = {part for pair in _ADAPTERS.values() if any(part in names for part in pair) for part in pair}
    expected = _WEIGHTS.keys() | adapters
    if missing := expected.difference(names):
        raise CheckpointError(f"the weights lack {first_of(missing)}")
    if unknown := set(names) - expected:
        raise CheckpointError(f"the weights hold {first_of(unknown)}, which pi0.5 has no place for")
    if lora_scales is not None and not adapters:
        raise ArgumentError("lora_scales is given, but the checkpoint has no adapters")


def converted(arrays: dict[str, Tensor], lora_scales: Sequence[float] | None) -> dict[str, Tensor]:
    """It empties `arrays` as it goes. Merged weights are float32, so that they are rounded only once."""
    check_names(arrays, lora_scales)
    tensors: dict[str, Tensor] = {}
    for name, weight in _WEIGHTS.items():
        array = arrays.pop(name)
        _check_axes(name, array, weight)
        if name in _ADAPTERS and _ADAPTERS[name][0] in arrays:
            a, b = map(arrays.pop, _ADAPTERS[name])
            array = _merged(name, array, a, b, lora_scales)
        tensors.update(_rearranged(array, weight))
    return tensors


def _check_axes(name: str, array: Tensor, weight: _Weight) -> None:
    axes = weight.axes.partition("->")[0].split()
    fits = (int(axis) == size if axis.isdigit() else size > 0 for axis, size in zip(axes, array.shape, strict=True))
    if array.ndim != len(axes) or not all(fits):
        raise CheckpointError(f"{name} has shape {tuple(array.shape)}, but ({', '.join(axes)}) is needed")


def _rearranged(array: Tensor, weight: _Weight) -> Iterator[tuple[str, Tensor]]:
    stored, wanted = weight.axes.split("->")
    axes, groups = stored.split(), [group.split() for group in wanted.split(",")]
    sizes, inner = dict(zip(axes, array.shape, strict=True)), [axis for group in groups for axis in group]
    order = [axes.index(axis) for axis in (*(axis for axis in axes if axis not in inner), *inner)]
    shape = [torch.Size(sizes[axis] for axis in group).numel() for group in groups]
    for index, layer in enumerate(array.permute(order).reshape(-1, len(weight.targets), *shape)):
        for target, tensor in zip(weight.targets, layer, strict=True):
            yield target.format(index), tensor.contiguous()


def _merged(name: str, array: Tensor, a: Tensor, b: Tensor, lora_scales: Sequence[float] | None) -> Tensor:
    """An adapter factors the last two axes. Only attention's are scaled: openpi's feed-forward ignores alpha."""
    *outer, rows, columns = array.shape
    rank = a.shape[-1] if a.ndim else 0
    if (a.shape, b.shape) != ((*outer, rows, rank), (*outer, rank, columns)):
        raise CheckpointError(
            f"the adapter of {name} has shapes {tuple(a.shape)} and {tuple(b.shape)}, "
            f"which do not fit {tuple(array.shape)}"
        )
    a, b = a.double(), b.double()  # which no setting of PyTorch's multiplies in fewer bits
    if "/attn/" in name:
        a = a * _attention_scale(_WEIGHTS[name].stack, rank, lora_scales)
    if "attn_vec_einsum" in name:  # openpi sums over the heads between the two factors, so each A meets every B
        b = b.sum(1, keepdim=True)
    merged = array.float()
    for layer, first, second in zip(merged, a, b, strict=True):
        layer += first @ second
    return merged


def _attention_scale(stack: str, rank: int, lora_scales: Sequence[float] | None) -> float:
    if lora_scales is not None:
        return float(lora_scales[stack == EXPERT])
    if rank != _USUAL_RANKS[stack]:
        raise MissingOptionError(
            "lora_scales",
            "alpha / rank, or alpha / sqrt(rank) with rslora, of the attn entry of lora_configs in openpi's gemma.py: "
            f"PaliGemma's and then the action expert's. An adapter has rank {rank}, where openpi's own has "
            f"{_USUAL_RANKS[stack]}, and no file records alpha",
        )
    return 1.0

"""The names and shapes of a checkpoint's tensors, as lerobot and openpi store them."""

from typing import NamedTuple

IMAGE_SIZE = 224
PATCH_SIZE = 14
TOKENS_PER_VIEW = (IMAGE_SIZE // PATCH_SIZE) ** 2
VISION_HEAD_SIZE = 72
ACTION_WIDTH = 32
STEPS = 10
MAX_VIEWS = 3

# Far beyond any model's. A slip of the finger should not fill the GPU.
MAX_CHUNK = 1024
MAX_STEPS = 100

VISION = "paligemma_with_expert.paligemma.model.vision_tower"
PROJECTOR = "paligemma_with_expert.paligemma.model.multi_modal_projector.linear"
PREFIX = "paligemma_with_expert.paligemma.model.language_model"
EXPERT = "paligemma_with_expert.gemma_expert.model"
EMBEDDING = f"{PREFIX}.embed_tokens.weight"

Shapes = dict[str, tuple[int, ...]]


class Sizes(NamedTuple):
    """The defaults are those of the released models. The prefix and the expert share their depth and heads."""

    vision_layers: int = 27
    vision_width: int = 1152
    vision_hidden: int = 4304
    vocabulary: int = 257152
    layers: int = 18
    heads: int = 8
    head_size: int = 256
    prefix_width: int = 2048
    prefix_hidden: int = 16384
    expert_width: int = 1024
    expert_hidden: int = 4096


def shapes_of(sizes: Sizes) -> Shapes:
    """Every tensor that inference reads."""
    return _vision(sizes) | _prefix(sizes) | _expert(sizes)


def _vision(sizes: Sizes) -> Shapes:
    width, hidden = sizes.vision_width, sizes.vision_hidden
    shapes = _with_bias(f"{VISION}.embeddings.patch_embedding", width, 3, PATCH_SIZE, PATCH_SIZE)
    shapes[f"{VISION}.embeddings.position_embedding.weight"] = (TOKENS_PER_VIEW, width)
    for index in range(sizes.vision_layers):
        layer = f"{VISION}.encoder.layers.{index}"
        for part in ("q", "k", "v", "out"):
            shapes |= _with_bias(f"{layer}.self_attn.{part}_proj", width, width)
        shapes |= _with_bias(f"{layer}.mlp.fc1", hidden, width) | _with_bias(f"{layer}.mlp.fc2", width, hidden)
        shapes |= _with_bias(f"{layer}.layer_norm1", width) | _with_bias(f"{layer}.layer_norm2", width)
    return shapes | _with_bias(f"{VISION}.post_layernorm", width) | _with_bias(PROJECTOR, sizes.prefix_width, width)


def _prefix(sizes: Sizes) -> Shapes:
    width = sizes.prefix_width
    shapes: Shapes = {EMBEDDING: (sizes.vocabulary, width)}
    for index in range(sizes.layers):
        layer = f"{PREFIX}.layers.{index}"
        shapes |= _gemma_products(layer, width, sizes.prefix_hidden, sizes)
        shapes |= {f"{layer}.{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
    return shapes


def _expert(sizes: Sizes) -> Shapes:
    width = sizes.expert_width
    shapes = _with_bias("action_in_proj", width, ACTION_WIDTH) | _with_bias("action_out_proj", ACTION_WIDTH, width)
    shapes |= _with_bias("time_mlp_in", width, width) | _with_bias("time_mlp_out", width, width)
    for index in range(sizes.layers):
        layer = f"{EXPERT}.layers.{index}"
        shapes |= _gemma_products(layer, width, sizes.expert_hidden, sizes)
        for norm in ("input", "post_attention"):
            shapes |= _with_bias(f"{layer}.{norm}_layernorm.dense", 3 * width, width)
    return shapes | _with_bias(f"{EXPERT}.norm.dense", 3 * width, width)


def _gemma_products(layer: str, width: int, hidden: int, sizes: Sizes) -> Shapes:
    return {
        f"{layer}.self_attn.q_proj.weight": (sizes.heads * sizes.head_size, width),
        f"{layer}.self_attn.k_proj.weight": (sizes.head_size, width),
        f"{layer}.self_attn.v_proj.weight": (sizes.head_size, width),
        f"{layer}.self_attn.o_proj.weight": (width, sizes.heads * sizes.head_size),
        f"{layer}.mlp.gate_proj.weight": (hidden, width),
        f"{layer}.mlp.up_proj.weight": (hidden, width),
        f"{layer}.mlp.down_proj.weight": (width, hidden),
    }


def _with_bias(module: str, *shape: int) -> Shapes:
    return {f"{module}.weight": shape, f"{module}.bias": shape[:1]}

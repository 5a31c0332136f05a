"""A tiny pi0.5 as openpi's JAX model names and shapes it. As a program, this saves it with Orbax."""

import math
import sys
import zlib
from pathlib import Path

import numpy as np

LAYERS = "PaliGemma/llm/layers"
BLOCKS = "PaliGemma/img/Transformer/encoderblock"
USUAL_RANKS = (16, 32)
_DEPTH = 2


def _dense(name, inputs, outputs, *layers):
    return {f"{name}/kernel": (*layers, *inputs, *outputs), f"{name}/bias": (*layers, *outputs)}


def _vision():
    shapes = _dense("PaliGemma/img/embedding", (14, 14, 3), (144,)) | _dense("PaliGemma/img/head", (144,), (64,))
    shapes["PaliGemma/img/pos_embedding"] = (1, 256, 144)
    for part in ("scale", "bias"):
        shapes[f"PaliGemma/img/Transformer/encoder_norm/{part}"] = (144,)
        shapes |= {f"{BLOCKS}/LayerNorm_{index}/{part}": (_DEPTH, 144) for index in range(2)}
    for part in ("query", "key", "value"):
        shapes |= _dense(f"{BLOCKS}/MultiHeadDotProductAttention_0/{part}", (144,), (2, 72), _DEPTH)
    shapes |= _dense(f"{BLOCKS}/MultiHeadDotProductAttention_0/out", (2, 72), (144,), _DEPTH)
    shapes |= _dense(f"{BLOCKS}/MlpBlock_0/Dense_0", (144,), (80,), _DEPTH)
    return shapes | _dense(f"{BLOCKS}/MlpBlock_0/Dense_1", (80,), (144,), _DEPTH)


def _products(suffix, width, rank):
    shapes = {}
    for name, shape in {
        f"attn/q_einsum{suffix}/w": (8, width, 16),
        f"attn/kv_einsum{suffix}/w": (2, 1, width, 16),
        f"attn/attn_vec_einsum{suffix}/w": (8, 16, width),
        f"mlp{suffix}/gating_einsum": (2, width, 2 * width),
        f"mlp{suffix}/linear": (2 * width, width),
    }.items():
        shapes[name] = shape
        if rank:
            stem = name[:-1] if name.startswith("attn") else f"{name}_"
            shapes |= {f"{stem}lora_a": (*shape[:-1], rank), f"{stem}lora_b": (*shape[:-2], rank, shape[-1])}
    return {f"{LAYERS}/{name}": (_DEPTH, *shape) for name, shape in shapes.items()}


def arrays(ranks=(0, 0)):
    """Their numbers come from a hash, so they are the same with any version of NumPy."""
    shapes = _vision() | _products("", 64, ranks[0]) | _products("_1", 32, ranks[1])
    shapes |= {"PaliGemma/llm/embedder/input_embedding": (512, 64), "PaliGemma/llm/final_norm/scale": (64,)}
    shapes |= _dense("PaliGemma/llm/final_norm_1/Dense_0", (32,), (96,))
    for norm in ("pre_attention_norm", "pre_ffw_norm"):
        shapes |= {f"{LAYERS}/{norm}/scale": (_DEPTH, 64)} | _dense(f"{LAYERS}/{norm}_1/Dense_0", (32,), (96,), _DEPTH)
    for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        shapes |= _dense(name, (32,), (32,))
    is_gain = {name: "img" in name and name.endswith("scale") for name in shapes}
    return {name: numbers(name, shape) / (8 if "lora" in name else 4) + is_gain[name] for name, shape in shapes.items()}


def numbers(name, shape):
    """From -1 to 1."""
    mixed = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(zlib.crc32(name.encode()))
    for _ in range(3):
        mixed = (mixed ^ mixed >> 15) * np.uint32(2654435761)
    return ((mixed >> 24).astype(np.float32) / 128 - 1).reshape(shape)


def inputs():
    """Arguments for `Policy.sample`."""
    return numbers("images", (1, 3, 224, 224)), np.arange(2, 500, 71), 2 * numbers("noise", (2, 32))


def _save(root):
    """As training leaves a LoRA fine-tune on two devices; as a release has it; and with a file for each piece."""
    import jax
    from orbax import checkpoint

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))

    def save(name, ranks, last_keys, **options):
        tree = {}
        for path, array in arrays(ranks).items():
            is_frozen = any(ranks) and "llm" in path and "lora" not in path
            split = jax.sharding.PartitionSpec(*[None] * (array.ndim - 1), "devices")
            *keys, last = "params", *path.split("/"), *last_keys
            branch = tree
            for key in keys:
                branch = branch.setdefault(key, {})
            stored = array.astype(jax.numpy.bfloat16) if is_frozen else array
            branch[last] = jax.device_put(stored, jax.sharding.NamedSharding(mesh, split))
        with checkpoint.Checkpointer(checkpoint.PyTreeCheckpointHandler(**options)) as writer:
            writer.save(root / name / "params", tree)

    save("trained", USUAL_RANKS, ["value"])
    save("released", (0, 0), [])
    save("in_pieces", (0, 0), [], use_ocdbt=False)


if __name__ == "__main__":
    _save(Path(sys.argv[1]))

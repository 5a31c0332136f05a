"""A state dict, checked and sorted into the network's parts. Tensors stay as they were stored."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from trilith.pi05._errors import CheckpointError
from trilith.pi05._layout import EMBEDDING, EXPERT, PREFIX, PROJECTOR, VISION, VISION_HEAD_SIZE, Sizes, shapes_of

_TIED_EMBEDDING = "paligemma_with_expert.paligemma.lm_head.weight"
UNUSED = (_TIED_EMBEDDING, "paligemma_with_expert.gemma_expert.lm_head.weight", f"{PREFIX}.norm.weight")


class Linear(NamedTuple):
    """A weight, (out, in), and its bias. Also a LayerNorm's gain and bias."""

    weight: Tensor
    bias: Tensor


class VisionLayer(NamedTuple):
    """One layer of SigLIP."""

    attention_norm: Linear
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    mlp_norm: Linear
    up: Linear
    down: Linear


class Vision(NamedTuple):
    """SigLIP, and the projector into the prefix's width."""

    patches: Linear
    positions: Tensor
    layers: tuple[VisionLayer, ...]
    final_norm: Linear
    projector: Linear
    heads: int


Norm = TypeVar("Norm", Tensor, Linear)


class GemmaLayer(NamedTuple, Generic[Norm]):
    """The prefix's norms are vectors w, with gain 1 + w. The expert's map the time to [scale | shift | gate]."""

    attention_norm: Norm
    q: Tensor
    k: Tensor
    v: Tensor
    o: Tensor
    mlp_norm: Norm
    gate: Tensor
    up: Tensor
    down: Tensor


class Prefix(NamedTuple):
    """The Gemma that reads the images and the prompt."""

    embedding: Tensor
    layers: tuple[GemmaLayer[Tensor], ...]


class Expert(NamedTuple):
    """The Gemma that turns noise into actions."""

    layers: tuple[GemmaLayer[Linear], ...]
    final_norm: Linear
    action_in: Linear
    action_out: Linear
    time_in: Linear
    time_out: Linear


class Weights(NamedTuple):
    """All that inference reads."""

    vision: Vision
    prefix: Prefix
    expert: Expert


def read_weights(state_dict: Mapping[str, Tensor]) -> Weights:
    """Sizes come from the shapes. A tensor that is missing, unknown or of the wrong shape is named."""
    tensors = under_usual_names(state_dict)
    if "state_proj.weight" in tensors or f"{EXPERT}.norm.weight" in tensors:
        raise CheckpointError("these weights have a state_proj or plain norms in the expert: they are pi0, not pi0.5")
    sizes = _sizes_of(tensors)
    _check_against(sizes, tensors)
    return Weights(_vision(tensors, sizes), _prefix(tensors, sizes), _expert(tensors, sizes))


def usual_name(stored_name: str) -> str:
    """Of a tensor or a module, whichever program and version saved it."""
    name = stored_name.removeprefix("model.").replace("action_time_mlp_", "time_mlp_")
    return name.replace(f"{VISION}.vision_model.", f"{VISION}.")


def under_usual_names(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without those that inference does not read."""
    tensors = {}
    for stored_name, tensor in state_dict.items():
        name = usual_name(stored_name)
        if name in tensors:
            raise CheckpointError(f"the weights hold {name} twice, once as {stored_name}")
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.element_size() < 2:
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise CheckpointError(f"{stored_name} is {kind}, but a floating-point tensor of 16 bits or more is needed")
        tensors[name] = tensor.detach()
    if _TIED_EMBEDDING in tensors:
        tensors.setdefault(EMBEDDING, tensors[_TIED_EMBEDDING])
    return {name: tensor for name, tensor in tensors.items() if name not in UNUSED}


def _sizes_of(tensors: Mapping[str, Tensor]) -> Sizes:
    def matrix(name: str) -> tuple[int, int]:
        if name not in tensors:
            raise CheckpointError(f"the weights lack {name}")
        if tensors[name].ndim != 2 or not tensors[name].numel():
            raise CheckpointError(f"{name} has shape {tuple(tensors[name].shape)}, but a matrix is needed")
        return tensors[name].shape[0], tensors[name].shape[1]

    def depth(stack: str) -> int:
        return len({match[1] for name in tensors if (match := re.match(rf"{stack}\.layers\.([0-9]+)\.", name))})

    vision_hidden, vision_width = matrix(f"{VISION}.encoder.layers.0.mlp.fc1.weight")
    prefix_hidden, prefix_width = matrix(f"{PREFIX}.layers.0.mlp.gate_proj.weight")
    expert_hidden, expert_width = matrix(f"{EXPERT}.layers.0.mlp.gate_proj.weight")
    head_size, _ = matrix(f"{PREFIX}.layers.0.self_attn.k_proj.weight")
    queries, _ = matrix(f"{PREFIX}.layers.0.self_attn.q_proj.weight")
    if vision_width % VISION_HEAD_SIZE:
        raise CheckpointError(
            f"the vision tower is {vision_width} wide, but whole heads of {VISION_HEAD_SIZE} are needed"
        )
    if head_size % 2 or expert_width % 2:
        raise CheckpointError(f"a head is {head_size} wide and the expert {expert_width}, but both must be even")
    return Sizes(
        vision_layers=depth(f"{VISION}.encoder"),
        vision_width=vision_width,
        vision_hidden=vision_hidden,
        vocabulary=matrix(EMBEDDING)[0],
        layers=max(depth(PREFIX), depth(EXPERT)),
        heads=max(queries // head_size, 1),
        head_size=head_size,
        prefix_width=prefix_width,
        prefix_hidden=prefix_hidden,
        expert_width=expert_width,
        expert_hidden=expert_hidden,
    )


def _check_against(sizes: Sizes, tensors: Mapping[str, Tensor]) -> None:
    shapes = shapes_of(sizes)
    if missing := shapes.keys() - tensors.keys():
        raise CheckpointError(f"the weights lack {first_of(missing)}")
    if unknown := tensors.keys() - shapes.keys():
        raise CheckpointError(f"the weights hold {first_of(unknown)}, which pi0.5 has no place for")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise CheckpointError(f"{name} has shape {tuple(tensors[name].shape)}, but {shape} is needed")


def first_of(names: Iterable[str]) -> str:
    """For a message."""
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _vision(tensors: Mapping[str, Tensor], sizes: Sizes) -> Vision:
    attention = ("layer_norm1", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj")
    parts = (*attention, "layer_norm2", "mlp.fc1", "mlp.fc2")
    return Vision(
        patches=_linear(tensors, f"{VISION}.embeddings.patch_embedding"),
        positions=tensors[f"{VISION}.embeddings.position_embedding.weight"],
        layers=tuple(
            VisionLayer(*(_linear(tensors, f"{VISION}.encoder.layers.{index}.{part}") for part in parts))
            for index in range(sizes.vision_layers)
        ),
        final_norm=_linear(tensors, f"{VISION}.post_layernorm"),
        projector=_linear(tensors, PROJECTOR),
        heads=sizes.vision_width // VISION_HEAD_SIZE,
    )


def _prefix(tensors: Mapping[str, Tensor], sizes: Sizes) -> Prefix:
    def gain(norm: str) -> Tensor:
        return tensors[f"{norm}.weight"]

    layers = (_gemma_layer(tensors, f"{PREFIX}.layers.{index}", gain) for index in range(sizes.layers))
    return Prefix(tensors[EMBEDDING], tuple(layers))


def _expert(tensors: Mapping[str, Tensor], sizes: Sizes) -> Expert:
    def modulation(norm: str) -> Linear:
        return _linear(tensors, f"{norm}.dense")

    return Expert(
        layers=tuple(_gemma_layer(tensors, f"{EXPERT}.layers.{index}", modulation) for index in range(sizes.layers)),
        final_norm=modulation(f"{EXPERT}.norm"),
        action_in=_linear(tensors, "action_in_proj"),
        action_out=_linear(tensors, "action_out_proj"),
        time_in=_linear(tensors, "time_mlp_in"),
        time_out=_linear(tensors, "time_mlp_out"),
    )


def _gemma_layer(tensors: Mapping[str, Tensor], layer: str, norm: Callable[[str], Norm]) -> GemmaLayer[Norm]:
    q, k, v, o = (tensors[f"{layer}.self_attn.{part}_proj.weight"] for part in "qkvo")
    gate, up, down = (tensors[f"{layer}.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
    attention_norm, mlp_norm = norm(f"{layer}.input_layernorm"), norm(f"{layer}.post_attention_layernorm")
    return GemmaLayer(attention_norm, q, k, v, o, mlp_norm, gate, up, down)


def _linear(tensors: Mapping[str, Tensor], module: str) -> Linear:
    return Linear(tensors[f"{module}.weight"], tensors[f"{module}.bias"])

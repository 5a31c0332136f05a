"""lerobot's pi0.5 with random weights: in FP32 the truth, and in fewer bits what plain PyTorch makes of it."""

import copy
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from support.lerobot_parts import import_model
from trilith.pi05._random import FULL

FP8 = torch.float8_e4m3fn
FP8_MAX = 448


class Stages(NamedTuple):
    image_tokens: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    velocities: torch.Tensor
    actions: torch.Tensor


@torch.no_grad()
def build(sizes, chunk, device="cpu", dtype="float32"):
    """Every parameter is drawn again: the modulation's weights start at zero, which would hide faults."""
    module = import_model()
    config = SimpleNamespace(
        paligemma_variant="gemma_2b",
        action_expert_variant="gemma_300m",
        image_resolution=(224, 224),
        dtype=dtype,
        chunk_size=chunk,
        max_action_dim=32,
        num_inference_steps=10,
        min_period=4e-3,
        max_period=4.0,
        rtc_config=None,
        compile_model=False,
        freeze_vision_encoder=False,
        train_expert_only=False,
    )
    with torch.device(device), mock.patch.dict(vars(module), {} if sizes == FULL else smaller(module, sizes)):
        model = module.PI05Pytorch(config).eval().requires_grad_(False)
    return with_random_weights(model, device)


@torch.no_grad()
def with_random_weights(model, device="cpu"):
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = "vision" in name and "norm" in name and name.endswith("weight")
        deviation = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.normal_(float(is_gain), deviation, generator=generator)
    return model


def smaller(module, sizes):
    """Replacements for the three names through which lerobot fixes the sizes."""
    whole, expert = module.PaliGemmaForConditionalGenerationWithPiGemma, module.PiGemmaForCausalLM

    def gemma(variant):
        is_prefix = variant == "gemma_2b"
        width = sizes.prefix_width if is_prefix else sizes.expert_width
        hidden = sizes.prefix_hidden if is_prefix else sizes.expert_hidden
        return module.GemmaConfig(width, sizes.layers, hidden, sizes.heads, 1, sizes.head_size)

    def small_whole(config):
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size = sizes.vision_width, sizes.vision_hidden
        vision.num_hidden_layers, vision.num_attention_heads = sizes.vision_layers, sizes.vision_width // 72
        vision.projection_dim, config.text_config.vocab_size = sizes.prefix_width, sizes.vocabulary
        return whole(config=config)

    def small_expert(config):
        config.vocab_size = sizes.vocabulary
        return expert(config=config)

    return {
        "get_gemma_config": gemma,
        "PaliGemmaForConditionalGenerationWithPiGemma": small_whole,
        "PiGemmaForCausalLM": small_expert,
    }


def random_inputs(sizes, views, tokens, chunk, device="cpu"):
    """Arguments for `Policy.sample`."""
    images = torch.rand(views, 3, 224, 224, device=device) * 2 - 1
    return images, torch.randint(sizes.vocabulary, (tokens,), device=device), torch.randn(chunk, 32, device=device)


@torch.no_grad()
def stages_of(model, images, tokens, noise, *, delay=0.0):
    """`delay` is added to the time of every step."""
    stacks, image_tokens, velocities, caches = model.paligemma_with_expert, [], [], []
    embed_image, denoise_step = stacks.embed_image, model.denoise_step

    def embed_and_keep(image):
        image_tokens.append(embed_image(image))
        return image_tokens[-1]

    def step_and_keep(past_key_values, timestep, **rest):
        caches.append(past_key_values)
        velocities.append(denoise_step(past_key_values=past_key_values, timestep=timestep + delay, **rest).float())
        return velocities[-1]

    views = list(images[:, None].to(model.action_in_proj.weight.dtype))
    present = [tokens.new_ones(1, dtype=torch.bool)] * len(views)
    with (
        mock.patch.object(stacks, "embed_image", embed_and_keep),
        mock.patch.object(model, "denoise_step", step_and_keep),
    ):
        actions = model.sample_actions(views, present, tokens[None], (tokens >= 0)[None], noise=noise[None])
    keys, values = (torch.stack([layer[part][0, 0] for layer in caches[0]]) for part in (0, 1))
    return Stages(torch.cat(image_tokens, 1)[0], keys, values, torch.cat(velocities), actions[0])


def errors_of(stages, exact):
    """Relative, in the Frobenius norm, for each layer and step on its own."""
    pairs = {"image tokens": (stages.image_tokens, exact.image_tokens), "actions": (stages.actions, exact.actions)}
    for name in ("keys", "values", "velocities"):
        parts = zip(getattr(stages, name), getattr(exact, name), strict=True)
        pairs |= {f"{name} {index}": pair for index, pair in enumerate(parts)}
    assert all(ours.shape == truth.shape for ours, truth in pairs.values())
    errors = {name: (ours.double() - truth).norm() / truth.double().norm() for name, (ours, truth) in pairs.items()}
    return {name: error.nan_to_num(torch.inf).item() for name, error in errors.items()}


def in_16_bits(model, dtype):
    """A copy with all weights and activations in that type. RoPE's frequencies and the actions stay in FP32."""
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.to(dtype)
    for part in narrow.modules():
        if isinstance(part, nn.Linear | nn.Conv2d):
            part.register_forward_pre_hook(lambda _, inputs: (inputs[0].to(dtype),))
    return narrow


def in_fp8(model, samples):
    """A BF16 copy whose layers' products take e4m3 operands, with static scales measured on the samples."""
    narrow = in_16_bits(model, torch.bfloat16)
    originals, joined = dict(model.named_modules()), defaultdict(list)
    for name, part in originals.items():
        parent, _, own = name.rpartition(".")
        if isinstance(part, nn.Linear) and parent.endswith(("self_attn", "mlp")):
            joined[parent, own in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")].append(name)
    products = []
    for names in joined.values():
        scale = max(originals[name].weight.abs().max() for name in names) / FP8_MAX
        for name in names:
            sites = model.config.num_inference_steps if "gemma_expert" in name else 1
            products.append(_Fp8Linear(originals[name], scale, sites))
            narrow.set_submodule(name, products[-1])
    for sample in samples:
        stages_of(narrow, *sample)
    for product in products:
        product.is_calibrating = False
    return narrow


class _Fp8Linear(nn.Module):
    """In the expert each step has its own scale. Sums are in FP32."""

    def __init__(self, linear, weight_scale, sites):
        super().__init__()
        self.weight = _stored(linear.weight, weight_scale).bfloat16()  # which holds e4m3's values exactly
        self.bias = 0 if linear.bias is None else linear.bias.bfloat16()
        self.weight_scale, self.scales = weight_scale, weight_scale.new_zeros(sites)
        self.calls, self.is_calibrating = 0, True

    def forward(self, x):
        scale = self.scales[self.calls % len(self.scales)]
        self.calls += 1
        if self.is_calibrating:
            scale.clamp_(min=x.abs().max().float() / FP8_MAX)
        return (_stored(x, scale) @ self.weight.float().T * (scale * self.weight_scale) + self.bias).bfloat16()


def _stored(values, scale):
    return (values.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).float()

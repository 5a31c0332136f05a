"""Random weights, for benchmarks and tests."""

import math

import torch

from trilith.pi05._layout import VISION, Sizes, shapes_of

FULL = Sizes()
TINY = Sizes(
    vision_layers=2,
    vision_width=144,
    vision_hidden=80,
    vocabulary=512,
    layers=2,
    head_size=16,
    prefix_width=64,
    prefix_hidden=128,
    expert_width=32,
    expert_hidden=64,
)


def random_state_dict(
    sizes: Sizes = FULL, *, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32, seed: int = 0
) -> dict[str, torch.Tensor]:
    """Matrices keep the variance of their inputs, and no vector is zero: a fresh model's zeros would hide faults."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        is_gain = name.startswith(VISION) and "norm" in name and name.endswith("weight")
        deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        return torch.empty(shape, device=device).normal_(float(is_gain), deviation, generator=generator).to(dtype)

    return {name: draw(name, shape) for name, shape in shapes_of(sizes).items()}

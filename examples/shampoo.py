"""A step of Shampoo for a residual network on handwritten digits. It is plain PyTorch, as it is and accelerated.

The layers' statistics are stacked, so that one call of `eigh` takes them all.
"""

from functools import partial

import torch
from _data import handwritten_digits
from _measuring import announce_device, print_heading, print_row, relative_error, timed
from torch import Tensor
from torch.nn import functional

import trilith

DAMPING = 1e-3


def gradients_of_layers(layers: int, width: int, device: torch.device) -> Tensor:
    """At random weights, as one tensor of square blocks."""
    images, labels = (each.to(device) for each in handwritten_digits())
    weights = (torch.randn(layers, width, width, device=device) / (layers * width) ** 0.5).requires_grad_()
    stream = images.float() @ torch.randn(images.shape[1], width, device=device) / 8
    for weight in weights:
        stream = stream + torch.tanh(stream @ weight)
    return torch.autograd.grad(functional.cross_entropy(stream[:, :10], labels), weights)[0]


def direction(gradients: Tensor) -> Tensor:
    """The first step's: each block between the inverse fourth roots of its left and right statistics."""
    values, vectors = torch.linalg.eigh(torch.cat([gradients @ gradients.mT, gradients.mT @ gradients]))
    roots = (values + DAMPING * values[:, -1:]) ** -0.25
    left, right = (vectors * roots[:, None] @ vectors.mT).chunk(2)
    return left @ gradients @ right


def main() -> None:
    """Time it in float32 both ways, and judge each by float64."""
    torch.manual_seed(0)
    device = announce_device()
    layers, width = (8, 512) if device.type == "cuda" else (4, 64)
    gradients = gradients_of_layers(layers, width, device)
    exact = direction(gradients.double())

    rows = {"torch": timed(partial(direction, gradients))}
    with trilith.accelerate():
        rows["torch, accelerated"] = timed(partial(direction, gradients))

    print(f"{layers} layers of width {width}\n")
    print_heading("error")
    for name, (milliseconds, result) in rows.items():
        print_row(name, milliseconds, relative_error(result, exact))


if __name__ == "__main__":
    main()

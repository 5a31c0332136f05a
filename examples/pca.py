"""Principal components of handwritten digits, from the SVD of the centred images."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from _data import handwritten_digits
from _measuring import announce_device, print_heading, print_row, relative_error, timed
from torch import Tensor

import trilith

COMPONENTS = 10


def pca(svd: Callable[..., Sequence[Tensor]], images: Tensor) -> tuple[Tensor, Tensor]:
    """The variance along each axis, and the centred images as the first few axes give them back."""
    u, s, vh = svd(images - images.mean(0), full_matrices=False)
    return s.square() / (len(images) - 1), u[:, :COMPONENTS] * s[:COMPONENTS] @ vh[:COMPONENTS]


def main() -> None:
    """Compute them in float32 both ways, and judge each by float64."""
    images = handwritten_digits()[0].to(announce_device())
    exact = pca(torch.linalg.svd, images)
    share = exact[0][:COMPONENTS].sum() / exact[0].sum()

    print(f"{len(images)} images, in which {COMPONENTS} components hold {share:.1%} of the variance\n")
    print_heading("in variances", "in images")
    for name, svd in {"torch.linalg.svd": torch.linalg.svd, "trilith.svd": trilith.svd}.items():
        milliseconds, results = timed(partial(pca, svd, images.float()))
        print_row(name, milliseconds, *map(relative_error, results, exact))


if __name__ == "__main__":
    main()

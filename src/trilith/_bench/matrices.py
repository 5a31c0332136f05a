"""Matrices that are hard to factor, in float64 or their inputs' type. Those from public data need the `apps` extra."""

from collections.abc import Callable

import torch
from torch import Tensor


def rbf(points: Tensor, length: float, noise: float) -> Tensor:
    """The covariance of a Gaussian process."""
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    covariance = torch.exp(-0.5 * (distances / length) ** 2)
    covariance.diagonal(dim1=-2, dim2=-1).add_(noise)
    return covariance


def sorted_rbf(n: int, noise: float) -> Tensor:
    """On random points of [0, 1] in order, so that neighbouring rows are almost equal."""
    return rbf(torch.rand(n, 1, dtype=torch.float64).sort(0).values, 0.1, noise)


def with_spectrum(eigenvalues: Tensor) -> Tensor:
    """In a random basis."""
    basis: Tensor = torch.linalg.qr(eigenvalues.new_empty(len(eigenvalues), len(eigenvalues)).normal_()).Q
    return basis * eigenvalues @ basis.mT


def glued_wilkinson(n: int, device: torch.device, glue: float = 1e-6) -> Tensor:
    """Wilkinson's tridiagonal matrices of order 21, weakly joined, so that their close pairs come in tight clusters."""
    places = torch.arange(n, dtype=torch.float64, device=device) % 21
    beside = torch.ones_like(places).masked_fill(places == 20, glue)[:-1]
    return (places - 10).abs().diag() + beside.diag(1) + beside.diag(-1)


def _planted(values_of: Callable[[Tensor], Tensor]) -> Callable[[int, torch.device], Tensor]:
    """The eigenvalues are a function of n even steps from 0 to 1."""
    return lambda n, device: with_spectrum(values_of(torch.linspace(0, 1, n, dtype=torch.float64, device=device)))


HARD_SPECTRA: dict[str, Callable[[int, torch.device], Tensor]] = {
    "clustered": _planted(lambda steps: (2 * steps.round() - 1) + 1e-5 * steps),
    "repeated": _planted(lambda steps: (16 * steps).round() - 8),
    "deficient": _planted(lambda steps: steps * (steps > 0.75)),
    "graded": _planted(lambda steps: 1e-12**steps),
    "diagonal": lambda n, device: torch.randn(n, dtype=torch.float64, device=device).diag(),
    "wilkinson": glued_wilkinson,
}
"""Symmetric matrices on which an eigensolver may slow down."""


def co2_kernel(noise: float) -> Tensor:
    """Weekly CO2 at Mauna Loa (Keeling and Whorf), with a length scale of one year."""
    from statsmodels.datasets import co2

    weeks = co2.load().data["co2"].dropna().index
    return rbf(torch.tensor((weeks - weeks[0]).days.to_numpy() / 365.25)[:, None], 1.0, noise)


def digits_kernel(noise: float = 1e-4) -> Tensor:
    """UCI's optical digits (Alpaydin and Kaynak)."""
    from sklearn.datasets import load_digits

    return rbf(torch.tensor(load_digits().data) / 16, 3.0, noise)


def breast_cancer_covariance() -> Tensor:
    """The Wisconsin data (Wolberg, Street and Mangasarian). Its diagonal spans eleven decades."""
    from sklearn.datasets import load_breast_cancer

    return torch.tensor(load_breast_cancer().data).T.cov()

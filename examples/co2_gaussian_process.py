"""Fit a Gaussian process to the Mauna Loa CO2 record: one Cholesky factorisation of 2225 x 2225.

The weekly measurements are Keeling and Whorf's (Scripps Institution of Oceanography), as statsmodels ships them.
"""

import math
from functools import partial

import torch
from _data import co2_record
from _measuring import announce_device, timed
from torch import Tensor

import trilith

LENGTH_SCALE_YEARS = 1.0
NOISE = 1e-2


def main() -> None:
    """Factor the covariance in float32 with Trilith and with PyTorch, and judge both by float64."""
    device = announce_device()
    years, levels = (column.to(device) for column in co2_record())
    covariance = torch.exp(-0.5 * ((years[:, None] - years) / LENGTH_SCALE_YEARS) ** 2).float()
    covariance.diagonal().add_(NOISE)
    print(f"{len(years)} weeks from 1958 to 2001; RBF kernel, noise {NOISE}\n")

    print(f"{'':16}{'time':>10}{'backward error':>17}{'log-likelihood':>17}")
    for name, cholesky, matrix in (
        ("trilith float32", trilith.cholesky, covariance),
        ("torch float32", torch.linalg.cholesky, covariance),
        ("torch float64", torch.linalg.cholesky, covariance.double()),
    ):
        milliseconds, factor = timed(partial(cholesky, matrix), repeats=7)
        factor = factor.double()
        error = (factor @ factor.mT - matrix).norm() / matrix.norm()
        print(f"{name:16}{milliseconds:7.2f} ms{error:17.1e}{log_likelihood(factor, levels):17.3f}")


def log_likelihood(factor: Tensor, observed: Tensor) -> float:
    """Log N(observed; 0, factor @ factor.mT)."""
    whitened = torch.linalg.solve_triangular(factor, observed[:, None], upper=False)
    log_determinant = 2 * factor.diagonal().log().sum()
    return -0.5 * float(whitened.square().sum() + log_determinant + len(observed) * math.log(math.tau))


if __name__ == "__main__":
    main()

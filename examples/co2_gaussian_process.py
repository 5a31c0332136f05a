"""Fit a Gaussian process to the Mauna Loa CO2 record: one Cholesky factorisation of 2225 x 2225.

The weekly measurements are Keeling and Whorf's (Scripps Institution of Oceanography), as statsmodels ships them.
"""

import math
import statistics
import time
from collections.abc import Callable

import torch
from statsmodels.datasets import co2
from torch import Tensor

import trilith

LENGTH_SCALE_YEARS = 1.0
NOISE = 1e-2


def main() -> None:
    """Factor the covariance in float32 with Trilith and with PyTorch, and judge both by float64."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        print(f"Running on the GPU: {trilith.device_info().name}")
    else:
        print("Running on the CPU, as there is no CUDA GPU. Here Trilith calls PyTorch, so expect no speed-up.")

    record = co2.load().data["co2"].dropna()
    years = torch.tensor((record.index - record.index[0]).days.to_numpy() / 365.25, device="cuda" if on_gpu else "cpu")
    levels = torch.tensor(((record - record.mean()) / record.std()).to_numpy(), device=years.device)
    covariance = torch.exp(-0.5 * ((years[:, None] - years) / LENGTH_SCALE_YEARS) ** 2).float()
    covariance.diagonal().add_(NOISE)
    print(f"{len(years)} weeks from {record.index[0].year} to {record.index[-1].year}; RBF kernel, noise {NOISE}\n")

    print(f"{'':16}{'time':>10}{'backward error':>17}{'log-likelihood':>17}")
    for name, cholesky, matrix in (
        ("trilith float32", trilith.cholesky, covariance),
        ("torch float32", torch.linalg.cholesky, covariance),
        ("torch float64", torch.linalg.cholesky, covariance.double()),
    ):
        factor = cholesky(matrix).double()
        error = (factor @ factor.mT - matrix).norm() / matrix.norm()
        print(f"{name:16}{milliseconds(cholesky, matrix):7.2f} ms{error:17.1e}{log_likelihood(factor, levels):17.3f}")


def log_likelihood(factor: Tensor, observed: Tensor) -> float:
    """Log N(observed; 0, factor @ factor.mT)."""
    whitened = torch.linalg.solve_triangular(factor, observed[:, None], upper=False)
    return float(-0.5 * whitened.square().sum() - factor.diagonal().log().sum()) - len(observed) / 2 * math.log(
        math.tau
    )


def milliseconds(cholesky: Callable[[Tensor], Tensor], matrix: Tensor) -> float:
    """The median of a few calls. Each waits for the GPU, to learn whether it must raise."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        cholesky(matrix)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


if __name__ == "__main__":
    main()

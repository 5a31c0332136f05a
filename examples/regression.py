"""A regression of visits to a doctor, on nine features and their products, by least squares.

The normal equations square the condition number, and so lose twice as many digits as QR does.
"""

import torch
from _data import doctor_visits
from _measuring import announce_device, print_heading, print_row, relative_error, timed
from torch import Tensor

import trilith


def design_matrix(features: Tensor) -> Tensor:
    """An intercept, the features, and the products of up to three of those that take many values."""
    varied = features[:, [len(column.unique()) > 50 for column in features.T]]
    choices = (torch.combinations(torch.arange(varied.shape[1]), degree, with_replacement=True) for degree in (2, 3))
    return torch.cat([torch.ones_like(features[:, :1]), features, *(varied[:, each].prod(-1) for each in choices)], 1)


def main() -> None:
    """Fit it in float32 three ways, and judge each by float64."""
    features, visits = doctor_visits()
    device = announce_device()
    a, b = design_matrix(features).float().to(device), visits[:, None].float().to(device)
    exact = torch.linalg.lstsq(a.double(), b.double(), driver="gels").solution

    print(f"{a.shape[0]} rows, {a.shape[1]} columns\n")
    print_heading("error")
    for name, fit in {
        "normal equations": lambda: torch.linalg.solve(a.T @ a, a.T @ b),
        "torch.linalg.lstsq": lambda: torch.linalg.lstsq(a, b, driver="gels").solution,
        "trilith.lstsq": lambda: trilith.lstsq(a, b).solution,
    }.items():
        milliseconds, coefficients = timed(fit)
        print_row(name, milliseconds, relative_error(coefficients, exact))


if __name__ == "__main__":
    main()

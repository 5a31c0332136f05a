"""Matrices from public data, in float64 on the CPU."""

import torch
from sklearn import datasets

from trilith._bench.matrices import breast_cancer_covariance, co2_kernel, digits_kernel

__all__ = ["breast_cancer_covariance", "co2_kernel", "digits_kernel", "digits_pixel_covariance"]


def digits_pixel_covariance():
    """Of UCI's optical digits (Alpaydin and Kaynak). Singular: the first pixel is always blank."""
    return torch.tensor(datasets.load_digits().data).T.cov()

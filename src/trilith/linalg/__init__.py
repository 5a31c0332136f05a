"""Factorisations of symmetric positive definite matrices."""

from trilith.linalg._cholesky.functions import CholeskyResult, cholesky, cholesky_ex

__all__ = ["CholeskyResult", "cholesky", "cholesky_ex"]

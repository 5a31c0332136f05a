"""Trilith beside its rivals, in speed and accuracy."""

from trilith._bench.blas import BLAS_SUITES
from trilith._bench.cholesky import CHOLESKY
from trilith._bench.gemm import GEMM_SUITES

SUITES = (CHOLESKY, *GEMM_SUITES, *BLAS_SUITES)
"""A name's first word is its family's."""

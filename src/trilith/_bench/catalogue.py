"""Every suite. It imports all of Trilith, so only `trilith bench` imports it."""

from trilith._bench.apps import APPS_SUITES
from trilith._bench.blas import BLAS_SUITES
from trilith._bench.cholesky import CHOLESKY_SUITES
from trilith._bench.distributed import DISTRIBUTED_SUITE
from trilith._bench.first_call import FIRST_CALL_SUITE
from trilith._bench.gemm import GEMM_SUITES
from trilith._bench.graph import GRAPH_SUITES
from trilith._bench.hard import HARD_SUITES
from trilith._bench.host import HOST_SUITES
from trilith._bench.lu import LU_SUITES
from trilith._bench.nn import NN_SUITES
from trilith._bench.pi05 import PI05_SUITES
from trilith._bench.qr import QR_SUITES
from trilith._bench.solve import SOLVE_SUITES
from trilith._bench.spectra import SPECTRA_SUITES
from trilith._bench.sweep import SWEEP_SUITES

SUITES = (
    *CHOLESKY_SUITES,
    *SOLVE_SUITES,
    *LU_SUITES,
    *QR_SUITES,
    *SPECTRA_SUITES,
    *GEMM_SUITES,
    *BLAS_SUITES,
    *NN_SUITES,
    *APPS_SUITES,
    *SWEEP_SUITES,
    DISTRIBUTED_SUITE,
    *GRAPH_SUITES,
    *PI05_SUITES,
    *HARD_SUITES,
    *HOST_SUITES,
    FIRST_CALL_SUITE,
)
"""A name's first word is its family's, unless a suite has that word for its whole name."""

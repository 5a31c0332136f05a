"""Factorisations, and what is solved with them."""

from trilith.linalg._cholesky import CholeskyResult, cholesky, cholesky_ex
from trilith.linalg._cholesky_update import cholesky_update, cholesky_update_ex
from trilith.linalg._determinants import SignedLogarithm, det, slogdet
from trilith.linalg._eigh import Eigenpairs, EighResult, eigh, eigh_ex, eigvalsh
from trilith.linalg._failures import ResultWithInfo
from trilith.linalg._gaussian import gaussian_log_prob, gaussian_log_prob_ex
from trilith.linalg._general import InverseWithInfo, inv, inv_ex, solve, solve_ex
from trilith.linalg._inverse_cholesky import inverse_cholesky, inverse_cholesky_ex
from trilith.linalg._lstsq import LstsqResult, lstsq
from trilith.linalg._lu import LuFactors, LuMatrices, LuResult, lu, lu_factor, lu_factor_ex, lu_solve
from trilith.linalg._pinv import pinv
from trilith.linalg._polar import PolarFactors, polar
from trilith.linalg._qr import QrFactors, qr
from trilith.linalg._reflectors import PackedQr, geqrf, householder_product, ormqr
from trilith.linalg._solves import cholesky_inverse, cholesky_solve, solve_triangular, triangular_inverse
from trilith.linalg._spd import inverse_spd, inverse_spd_ex, logdet_spd, logdet_spd_ex, solve_spd, solve_spd_ex
from trilith.linalg._svd import SvdFactors, SvdResult, svd, svd_ex, svdvals

__all__ = [
    "CholeskyResult",
    "Eigenpairs",
    "EighResult",
    "InverseWithInfo",
    "LstsqResult",
    "LuFactors",
    "LuMatrices",
    "LuResult",
    "PackedQr",
    "PolarFactors",
    "QrFactors",
    "ResultWithInfo",
    "SignedLogarithm",
    "SvdFactors",
    "SvdResult",
    "cholesky",
    "cholesky_ex",
    "cholesky_inverse",
    "cholesky_solve",
    "cholesky_update",
    "cholesky_update_ex",
    "det",
    "eigh",
    "eigh_ex",
    "eigvalsh",
    "gaussian_log_prob",
    "gaussian_log_prob_ex",
    "geqrf",
    "householder_product",
    "inv",
    "inv_ex",
    "inverse_cholesky",
    "inverse_cholesky_ex",
    "inverse_spd",
    "inverse_spd_ex",
    "logdet_spd",
    "logdet_spd_ex",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "ormqr",
    "pinv",
    "polar",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_spd",
    "solve_spd_ex",
    "solve_triangular",
    "svd",
    "svd_ex",
    "svdvals",
    "triangular_inverse",
]

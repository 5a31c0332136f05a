"""The Cholesky factor of a matrix's inverse, without that inverse.

Factoring A from its last row up gives A = M^T M with a lower triangular M. So A^-1 = M^-1 M^-T, and M^-1 is the factor.
"""

from typing import Any

from torch import Tensor

from trilith._errors import ArgumentTypeError
from trilith._tensor.checks import Array, as_square, check_flag
from trilith._torch.call_cache import writes
from trilith._torch.library import on_own_shards
from trilith.linalg._cholesky import CHOLESKY
from trilith.linalg._failures import ResultWithInfo, not_positive_definite
from trilith.linalg._outputs import checked_outputs, delivered, result_layouts
from trilith.linalg._solves import TRIANGULAR_INVERSE

_FAILURE = not_positive_definite(minor="trailing minor from column")


@writes("out")
def inverse_cholesky(A: Array, *, upper: bool = False, out: Array | None = None) -> Tensor:
    """Return the Cholesky factor of the inverse of `A`, by one factorisation and one triangular inverse.

    This waits for the GPU, to learn whether to raise; `inverse_cholesky_ex` does not.

    Args:
        A: float32 or float64, of shape (..., n, n). Only the lower triangle is read, whatever `upper` is.
        upper: Return `U` with `inverse(A) = U.mT @ U`, as GPTQ needs, in place of `L` with `inverse(A) = L @ L.mT`.
        out: Where to write the result. It may be `A` itself.

    Raises:
        NotPositiveDefiniteError: A matrix is not positive definite, or not finite.
    """
    return _FAILURE.result_or_raise("inverse_cholesky", _inverse_factor(A, upper, out, has_info=False))


@writes("out")
def inverse_cholesky_ex(
    A: Array, *, upper: bool = False, out: Array | tuple[Array, Array] | None = None
) -> ResultWithInfo:
    """As `inverse_cholesky`, but report failures in `info`, without waiting for the GPU.

    `info` holds 0, or the last column `j` of `A`, counted from 1, for which `A[j - 1:, j - 1:]` is not positive
    definite. `out` takes the result, or is a pair `(result, info)`.
    """
    if isinstance(out, (tuple, list)) and len(out) != 2:
        raise ArgumentTypeError(f"out has {len(out)} items, but a tensor or a pair (result, info) is needed")
    return _inverse_factor(A, upper, out, has_info=isinstance(out, (tuple, list)))


def _inverse_factor(A: Array, upper: bool, out: Any, *, has_info: bool) -> ResultWithInfo:
    a = as_square("A", A)
    check_flag("upper", upper)
    outputs = checked_outputs(out, result_layouts(a, "result", a.shape, has_info), A=a)
    m, info = on_own_shards(_factor_from_the_end, a)
    arguments = m.mT if upper else m, upper, False
    if not outputs:
        return ResultWithInfo(TRIANGULAR_INVERSE(*arguments), info)
    TRIANGULAR_INVERSE.write({"out": outputs[0]}, *arguments)
    return ResultWithInfo(outputs[0].tensor, *delivered(outputs[1:], info))


def _factor_from_the_end(a: Tensor) -> tuple[Tensor, Tensor]:
    """M, and info in the columns of `a`. Mirroring across the other diagonal keeps a lower triangle lower."""
    factor, info = CHOLESKY(a.flip(-2, -1).mT, False, "full")
    return factor.flip(-2, -1).mT, -info % (a.shape[-1] + 1)

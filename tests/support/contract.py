"""The accuracy contract of docs/accuracy.md. The vendor is what PyTorch calls on the same device."""

import torch

from support.matrices import mirrored
from trilith._bench.accuracy import backward_errors

FLOAT32_FLOOR = 2.5e-7
LAPACK_THRESHOLD = 30


def vendor_results(a):
    """(L, info) of a batch, by the vendor's route for one matrix and by its route for several."""
    singles = [torch.linalg.cholesky_ex(matrix) for matrix in a]
    batched = torch.linalg.cholesky_ex(a if len(a) > 1 else a.repeat(2, 1, 1))
    return [tuple(map(torch.stack, zip(*singles, strict=True))), (batched.L[: len(a)], batched.info[: len(a)])]


def measures(a, factor):
    """For each matrix: the backward error, the same at a unit diagonal, and the log-determinant's error."""
    # Powers of two, since a float64 factor would not survive being rounded again.
    scales = torch.exp2(-(a.diagonal(dim1=1, dim2=2).double().log2() / 2).round())[..., None].to(a.dtype)
    exact = torch.linalg.cholesky(mirrored(a).double())
    logdet_error = 2 * (factor.diagonal(dim1=1, dim2=2).double() / exact.diagonal(dim1=1, dim2=2)).log().sum(1).abs()
    return torch.stack(
        [backward_errors(a, factor), backward_errors(a * scales * scales.mT, factor * scales), logdet_error]
    )


def assert_meets_contract(a, factor):
    """The matrices are draws of one kind. Bounds that are a multiple of the vendor's error compare the means,
    since one draw can leave the vendor with hardly any error by chance."""
    n = a.shape[-1]
    a, factor = a.reshape(-1, n, n), factor.reshape(-1, n, n)
    assert (factor.triu(1) == 0).all()
    assert (factor.diagonal(dim1=1, dim2=2) > 0).all()

    ours = measures(a, factor)
    by_route = [measures(a, result).where(info == 0, 0) for result, info in vendor_results(a)]
    vendors = torch.maximum(*by_route)
    if a.dtype == torch.float32:
        assert (ours[:2] <= vendors[:2].clamp(min=FLOAT32_FLOOR)).all()
        assert ours[2].mean() <= 5 * vendors[2].mean() + 2e-6 * n
    else:
        # Below one rounding, a ratio of two errors is chance.
        assert (ours[:2].mean(1) <= 2 * vendors[:2].mean(1).clamp(min=2.0**-53)).all()
        residual = torch.linalg.matrix_norm(factor @ factor.mT - mirrored(a), 1)
        assert (residual / torch.linalg.matrix_norm(mirrored(a), 1) < LAPACK_THRESHOLD * n * 2.0**-53).all()

"""From the numbers in a file to symmetric matrices, or to the reason why they are none."""

import torch
from torch import Tensor

from trilith._cli.console import CommandError
from trilith._cli.matrices import first_index, name_matrix, refuse_entries

# How far A[i, j] and A[j, i] may differ, relative to sqrt(A[i, i] A[j, j]). A float64 file
# often holds numbers that were computed in float32, or printed with six digits.
_ROUNDING = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def symmetric_matrices(stored: Tensor, source: str, upper: bool) -> tuple[Tensor, str | None]:
    """`stored` or its transpose, whichever has the matrices in the triangle that `upper` names; and any remark."""
    refuse_entries(~stored.isfinite(), stored, source, "is not finite")
    has_lower, has_upper = bool(stored.tril(-1).any()), bool(stored.triu(1).any())
    if has_lower != has_upper:
        remark = f"{source} holds only the {'upper' if has_upper else 'lower'} triangle; the other is its mirror image"
        return stored if has_upper == upper else stored.mT, remark

    asymmetry = _asymmetry(stored)
    if (at := first_index(asymmetry > _ROUNDING[stored.dtype])) is not None:
        *matrix, row, column = at
        mirror = (*matrix, column, row)
        raise CommandError(
            f"{source}: {name_matrix(matrix)} is not symmetric: entry [{row}, {column}] is "
            f"{stored[at].item()}, but [{column}, {row}] is {stored[mirror].item()}. "
            "If that is only rounding, save (A + A.T) / 2, or one triangle"
        )
    if not asymmetry.any():
        return stored, None
    worst, triangle = asymmetry.max().item(), "upper" if upper else "lower"
    return stored, f"{source} is symmetric only to rounding ({worst:.1e}); using the {triangle} triangle"


def _asymmetry(stored: Tensor) -> Tensor:
    wide = stored.to(torch.promote_types(stored.dtype, torch.float32))
    roots = wide.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    # 0 / 0 stands where equal entries meet a zero on the diagonal.
    return (wide - wide.mT).abs_().div_(roots[..., :, None]).div_(roots[..., None, :]).nan_to_num_(0.0)

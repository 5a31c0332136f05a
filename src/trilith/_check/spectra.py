"""Cases for eigh and the SVD. Their orders lead the plans to each kernel. Signs are free, so products are compared."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, float32, float64

from trilith import linalg
from trilith._check.case import Case, name_of, normal

_EIGH = {float32: ((67, 3), (9, 32), (3, 71), (2, 151)), float64: ((9, 29), (2, 151))}
_SVD = {float32: ((67, 3, 3), (9, 32, 32), (3, 71, 71), (2, 403, 151)), float64: ((9, 29, 13), (2, 151, 151))}


def _without_signs(u: Tensor, values: Tensor, v: Tensor, info: Sequence[Tensor]) -> list[Tensor]:
    u, values, v = (each.cpu().double() for each in (u, values, v))
    return [values, u * values[..., None, :] @ v.mT, u.mT @ u, v.mT @ v, *(info or [torch.zeros(len(values))])]


def _by_eigh(eigh: Callable[..., Sequence[Tensor]], a: Tensor) -> list[Tensor]:
    values, vectors, *info = eigh(a)
    return _without_signs(vectors, values, vectors, info)


def _by_svd(svd: Callable[..., Sequence[Tensor]], a: Tensor) -> list[Tensor]:
    u, values, vh, *info = svd(a, False)
    return _without_signs(u, values, vh.mT, info)


def _case(
    name: str, ours: Callable[..., object], exact: Callable[..., object], dtype: torch.dtype, *shape: int
) -> Case:
    return Case(name_of(name, dtype, *shape), ours, exact, [normal(*shape, dtype=dtype)])


CASES = (
    *(
        _case("eigh", partial(_by_eigh, linalg.eigh_ex), partial(_by_eigh, torch.linalg.eigh), dtype, batch, n, n)
        for dtype, shapes in _EIGH.items()
        for batch, n in shapes
    ),
    *(
        _case("svd", partial(_by_svd, linalg.svd_ex), partial(_by_svd, torch.linalg.svd), dtype, *shape)
        for dtype, shapes in _SVD.items()
        for shape in shapes
    ),
    _case("eigvalsh", partial(linalg.eigvalsh, check_errors=False), torch.linalg.eigvalsh, float32, 2, 151, 151),
    _case("svdvals", partial(linalg.svdvals, check_errors=False), torch.linalg.svdvals, float32, 2, 403, 151),
)

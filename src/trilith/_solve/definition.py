"""The solves in plain PyTorch, for tensors that are not on a GPU."""

import torch
from torch import Tensor

from trilith._solve.request import Request


def solve_into(x: Tensor, a: Tensor, b: Tensor | None, request: Request) -> None:
    """Fill `x` with the solution, or without `b` the inverse."""
    upper, identity = request.upper, b is None
    rest = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device) if b is None else b
    if request.is_cholesky:
        a, upper = a.mT if upper else a, False
    rest = torch.linalg.solve_triangular(a, rest.expand_as(x), upper=upper, unitriangular=request.unitriangular)
    if request.is_cholesky:
        rest = torch.linalg.solve_triangular(a.mT, rest, upper=True)
        x.copy_(rest.tril() + rest.tril(-1).mT if identity else rest)
    else:
        x.copy_((rest.triu() if upper else rest.tril()) if identity else rest)

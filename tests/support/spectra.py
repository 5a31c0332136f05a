"""The contract of eigh and the SVD, on a batch of named matrices."""

import torch

import trilith
from support import bounds

# Equal entries round alike. The contract then gives c = 16 + n, but these do far better.
TOEPLITZ = ("second differences", "zero diagonal")


def assert_contract(matrices, is_symmetric, device):
    a = torch.stack(list(matrices.values())).to(device)
    *results, info = trilith.eigh_ex(a) if is_symmetric else trilith.svd_ex(a, full_matrices=False)
    values = results[0] if is_symmetric else results[1].flip(-1)
    assert not info.any()
    assert (values[:, 1:] >= values[:, :-1]).all()
    assert is_symmetric or (values >= 0).all()
    for name, *each in zip(matrices, *results, a, strict=True):
        measure = (bounds.eigh if is_symmetric else bounds.svd)(*each)
        c = bounds.c_for(max(a.shape[1:]), is_random="ones" not in str(name))
        assert measure <= (min(2 * c, bounds.c_for(max(a.shape[1:]))) if name in TOEPLITZ else c), name

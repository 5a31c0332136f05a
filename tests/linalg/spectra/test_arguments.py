"""What the functions on spectra take and return, beside PyTorch's. `tests/rules` has what all functions share."""

import math
from functools import partial

import pytest
import torch
from support.matrices import mirrored, normal
from torch.testing import assert_close

import trilith


@pytest.mark.parametrize("shape", [(5, 5), (2, 7, 3), (2, 1, 3, 7), (0, 3, 2), (2, 3, 0), (2, 0, 3)], ids=str)
@pytest.mark.parametrize("full_matrices", [False, True])
def test_the_svd_has_pytorch_s_shapes_and_strides(any_device, shape, full_matrices):
    a = normal(*shape, device=any_device)
    ours, theirs = trilith.svd(a, full_matrices), torch.linalg.svd(a, full_matrices)
    assert ours._fields == ("U", "S", "Vh")
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    assert not a.numel() or [x.stride()[-2:] for x in ours] == [x.stride()[-2:] for x in theirs]
    (u, s, vh), count = ours, min(shape[-2:])
    assert_close(u[..., :count] * s[..., None, :] @ vh[..., :count, :], a)
    for gram in (u.mT @ u, vh @ vh.mT):
        assert_close(gram, torch.eye(gram.shape[-1]).to(a).expand_as(gram))
    assert torch.equal(trilith.svdvals(a), s)


@pytest.mark.parametrize("triangle", ["L", "U", "l", "u"])
def test_eigh_reads_the_triangle_that_is_named(any_device, triangle):
    a = mirrored(normal(2, 6, 6, device=any_device))
    half = a + torch.full_like(a, math.nan).triu(1)
    given = half if triangle in "Ll" else half.mT
    result = trilith.eigh(given, triangle)
    assert result._fields == ("eigenvalues", "eigenvectors")
    assert [x.stride() for x in result] == [x.stride() for x in torch.linalg.eigh(a)]
    assert_close(result.eigenvectors * result.eigenvalues[:, None] @ result.eigenvectors.mT, a)
    assert torch.equal(trilith.eigvalsh(given, UPLO=triangle), result.eigenvalues)


@pytest.mark.parametrize("driver", ["gesvd", "gesvdj", "gesvda"])
def test_a_driver_changes_nothing(driver):
    a = torch.randn(5, 3)
    assert_close(trilith.svd(a, driver=driver), trilith.svd(a), rtol=0, atol=0)
    assert torch.equal(trilith.svdvals(a, driver=driver), trilith.svdvals(a))


def test_an_output_may_be_the_input(any_device):
    a = mirrored(normal(2, 5, 5, device=any_device))
    for function, place in ((trilith.eigh, 1), (trilith.svd, 0), (trilith.svd, 2), (trilith.polar, 0)):
        expected, given = function(a), a.clone()
        out = [given if index == place else a.new_empty(0) for index in range(len(expected))]
        function(given, out=out)
        assert_close(out, list(expected))


REFUSED = {
    "UPLO is 'lower'": partial(trilith.eigh, UPLO="lower"),
    "UPLO is True": partial(trilith.eigvalsh, UPLO=True),
    "full_matrices is 'reduced'": partial(trilith.svd, full_matrices="reduced"),
    "driver is 'gesdd'": partial(trilith.svdvals, driver="gesdd"),
    r"out is a list, but a tuple \(U, S, Vh, info\)": partial(trilith.svd_ex, out=[]),
    r"A has shape \(2, 2, 3\), but must be batches of square": lambda a: trilith.eigh(a[:, 1:]),
    r"A has shape \(2, 3, 2\), but must be batches of square": lambda a: trilith.pinv(a[..., 1:], hermitian=True),
    r"A has shape \(3,\)": lambda a: trilith.polar(a[0, 0]),
    "A is torch.float16": lambda a: trilith.svd(a.half()),
    "hermitian is 1": partial(trilith.pinv, hermitian=1),
    "rcond is given beside": partial(trilith.pinv, rcond=0.1, atol=0.1),
    "rcond is True": lambda a: trilith.pinv(a, True),
    "rtol is nan": partial(trilith.pinv, rtol=math.nan),
    "atol is a str": partial(trilith.pinv, atol="small"),
    "atol is torch.complex64": partial(trilith.pinv, atol=torch.tensor(1j)),
    "atol is on meta": partial(trilith.pinv, atol=torch.ones(2, device="meta")),
    r"atol has shape \(3,\), but must broadcast": partial(trilith.pinv, atol=torch.ones(3)),
    r"rtol has shape \(3, 1\), but must broadcast": partial(trilith.pinv, atol=torch.ones(4, 1), rtol=torch.ones(3, 1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_argument_is_named(message):
    with pytest.raises(trilith.ArgumentError, match=f"^{message}"):
        REFUSED[message](torch.randn(2, 3, 3))

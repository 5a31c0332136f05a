import pytest
import torch

import trilith
from trilith import blas


def ones(*shape, **options):
    return torch.ones(shape, **options)


A, B = ones(3, 3), ones(3, 2)

REFUSALS = [
    (lambda: blas.gemm(A, B, beta=1), "beta is 1, but without c it"),
    (lambda: blas.gemm_batched([A], [B], beta=1), "beta is 1, but without c_list it"),
    (lambda: blas.gemm(A, B, beta=ones()), "without c it must be the number 0"),
    (lambda: blas.gemm(A, B, ones(3, 3)), r"c has shape \(3, 3\), but the result has shape \(3, 2\)"),
    (lambda: blas.gemm(A, B, ones(0)), r"c has shape \(0,\)"),
    (lambda: blas.gemm(A, B, ones(3, 2).half()), "c is torch.float16"),
    (lambda: blas.gemm(A, b := ones(3, 2), b), "c overlaps b"),
    (lambda: blas.gemm(A, B, c := ones(3, 2), alpha=c[0, 0]), "c overlaps alpha"),
    (lambda: blas.gemm(A, B, alpha=1j), "alpha is 1j"),
    (lambda: blas.gemm(A, B, ones(3, 2), beta=None), "beta is None"),
    (lambda: blas.gemm_batched([A[None]], [B]), r"a_list\[0\] has shape \(1, 3, 3\), but must be one matrix"),
    (lambda: blas.gemm(A, ones(3)), "b has shape .* at least 2"),
    (lambda: blas.gemm(ones(3, 3, requires_grad=True), B), "this function has none"),
    (lambda: blas.geam(A, B), r"b has shape \(3, 2\), but must match a"),
    (lambda: blas.geam(a := ones(3, 3), a.mT, out=a), "out overlaps b"),
    (lambda: blas.symm(B, B, upper=True), "must be square"),
    (lambda: blas.symm(A, B, upper=True, left=False), "b @ a has shapes"),
    (lambda: blas.symm(a := ones(3, 3), A, a, upper=True), "c overlaps a"),
    (lambda: blas.syrk(B, upper="U"), "upper is 'U'"),
    (lambda: blas.syr2k(A, B, upper=True), "must match a"),
    (lambda: blas.trmm(a := ones(3, 3), A, upper=True, out=a), "out overlaps a"),
    (lambda: blas.trsm(A.half(), B.half(), upper=True), "one of float32, float64"),
    (lambda: blas.trsm(A, b := ones(3, 3), upper=True, out=b.mT), "out overlaps b"),
    (lambda: blas.gemm_batched(A, B), "a_list is a Tensor"),
    (lambda: blas.gemm_batched([A], [B, B]), "b_list has 2 matrices, but a_list has 1"),
    (lambda: blas.gemm_batched([A, A], [B, A]), r"b_list\[1\] is .* one type, shape and device"),
    (lambda: blas.gemm_batched([A, A], [B, B], [ones(3, 2)] * 2), r"c_list\[0\] overlaps c_list\[1\]"),
    (lambda: blas.gemm_batched([A, a := ones(3, 3)], [A, A], [a, ones(3, 3)]), r"c_list\[0\] overlaps a_list\[1\]"),
    (lambda: blas.gemm_batched([a := ones(3, 3)], [A], [a]), r"c_list\[0\] overlaps a_list\[0\]"),
    (lambda: blas.gemm_batched([A], [B], [ones(3, 3)]), r"c_list\[0\] has shape \(3, 3\), but the result"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_bad_argument_is_refused_before_any_launch(emulator, call, message):
    with pytest.raises(trilith.ArgumentError, match=message):
        call()
    assert emulator.launches == []

"""What each function computes, in plain PyTorch for float64. Each takes, returns and updates what its namesake does."""

import math

import torch
from support.matrices import mirrored
from torch.nn import functional


def _triangular(a, upper, unit=False):
    if unit:
        return (a.triu(1) if upper else a.tril(-1)) + torch.eye(a.shape[-1])
    return a.triu() if upper else a.tril()


def _symmetric(a, upper=False):
    return mirrored(a.mT if upper else a)


def _with_info(function, matrix="A"):
    return lambda **given: (function(**given), torch.zeros(given[matrix].shape[:-2], dtype=torch.int32))


def cholesky(A, upper=False):
    return torch.linalg.cholesky(_symmetric(A, upper), upper=upper)


def cholesky_update(L, V, downdate=False, upper=False):
    lower = _triangular(L.mT if upper else L, upper=False)
    return torch.linalg.cholesky(lower @ lower.mT + (-1 if downdate else 1) * V @ V.mT, upper=upper)


def cholesky_solve(B, L, upper=False):
    return cholesky_inverse(L, upper) @ B


def cholesky_inverse(L, upper=False):
    inverse = triangular_inverse(L.mT if upper else L, upper=False)
    return inverse.mT @ inverse


def solve_triangular(A, B, upper, left=True, unitriangular=False):
    inverse = triangular_inverse(A, upper, unitriangular)
    return inverse @ B if left else B @ inverse


def triangular_inverse(A, upper, unitriangular=False):
    return _triangular(A, upper, unitriangular).inverse()


def solve_spd(A, B):
    return _symmetric(A).inverse() @ B


def logdet_spd(A):
    return _symmetric(A).logdet()


def inverse_spd(A):
    return _symmetric(A).inverse()


lu, lu_factor, lu_factor_ex, lu_solve, solve, solve_ex, inv, inv_ex = (
    getattr(torch.linalg, name)
    for name in ("lu", "lu_factor", "lu_factor_ex", "lu_solve", "solve", "solve_ex", "inv", "inv_ex")
)
det, slogdet = torch.linalg.det, torch.linalg.slogdet
qr, geqrf, householder_product = torch.linalg.qr, torch.geqrf, torch.linalg.householder_product


def ormqr(input, tau, other, left=True, transpose=False):
    """For square matrices. PyTorch's has no forward derivative."""
    q = householder_product(input, tau)
    q = q.mT if transpose else q
    return q @ other if left else other @ q


def lstsq(A, B, rcond=None):
    """For square matrices."""
    rank = torch.full(A.shape[:-2], A.shape[-1], device=A.device)
    return torch.linalg.solve(A, B), A.new_empty(0), rank, A.new_empty(0)


def eigh(A, UPLO="L"):
    return torch.linalg.eigh(_symmetric(A, UPLO == "U"))


def eigvalsh(A, UPLO="L", check_errors=True):
    return eigh(A, UPLO).eigenvalues


def svd(A, full_matrices=True):
    return torch.linalg.svd(A, full_matrices)


def svdvals(A, check_errors=True):
    return svd(A).S


def pinv(A, rtol, check_errors=True):
    """For matrices that have an inverse."""
    return A.inverse()


def polar(A, check_errors=True):
    """For the same, by Newton's iteration, whose derivatives do not suffer from close singular values."""
    u = A
    for _ in range(12):
        u = (u + u.inverse().mT) / 2
    return u, u.mT @ A


def inverse_cholesky(A, upper=False):
    return torch.linalg.cholesky(_symmetric(A).inverse(), upper=upper)


def gaussian_log_prob(y, covariance=None, factor=None, mean=0):
    covariance = covariance if factor is None else factor.tril() @ factor.tril().mT
    distance = ((y - mean) * solve_spd(covariance, (y - mean)[..., None])[..., 0]).sum(-1)
    return -(distance + logdet_spd(covariance) + y.shape[-1] * math.log(2 * math.pi)) / 2


cholesky_ex = _with_info(cholesky)
cholesky_update_ex = _with_info(cholesky_update, "V")
eigh_ex = _with_info(eigh)
svd_ex = _with_info(svd)
solve_spd_ex = _with_info(solve_spd)
inverse_spd_ex = _with_info(inverse_spd)
logdet_spd_ex = _with_info(logdet_spd)
inverse_cholesky_ex = _with_info(inverse_cholesky)
gaussian_log_prob_ex = _with_info(gaussian_log_prob, "covariance")


def matmul(a, b):
    return a @ b


def linear(x, weight, bias, activation, residual, beta, residual_gate, x_scale, weight_scale, out_scale):
    y = getattr(functional, activation)(x_scale * weight_scale * (x @ weight.T) + bias)
    return (beta * residual + residual_gate * y) / out_scale


def geam(a, b, alpha, beta):
    return alpha * a + beta * b


def gemm(a, b, c, alpha, beta):
    return c.copy_(alpha * a @ b + (beta * c if beta else 0))


def gemm_batched(a_list, b_list, c_list, alpha, beta):
    return [gemm(*triple, alpha, beta) for triple in zip(a_list, b_list, c_list, strict=True)]


def symm(a, b, c, upper, alpha, beta):
    return gemm(_symmetric(a, upper), b, c, alpha, beta)


def syrk(a, upper, alpha):
    return _triangular(alpha * a @ a.mT, upper)


def syrkx(a, b, c, upper, alpha, beta):
    is_written = _triangular(torch.ones_like(c, dtype=torch.bool), upper)
    return c.copy_((alpha * a @ b.mT + beta * c).where(is_written, c))


def syr2k(a, b, c, upper, alpha, beta):
    return syrkx(torch.cat([a, b], -1), torch.cat([b, a], -1), c, upper, alpha, beta)


def trmm(a, b, upper, unitriangular, alpha):
    return alpha * _triangular(a, upper, unitriangular) @ b


def trsm(a, b, upper, left, alpha):
    return alpha * solve_triangular(a, b, upper, left)


def layer_norm(x, weight, bias, out_scale):
    return (rms_norm(x - x.mean(-1, keepdim=True), weight) + bias) / out_scale


def rms_norm(x, weight=1, style=None, out_scale=1):
    y = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
    if style is None:
        return y / out_scale
    scale, shift, gate = style.tensor_split(3, -1)
    return (y * (1 + scale) + shift) / out_scale, gate


def add_rms_norm_(residual, x, gate, **norm):
    return rms_norm(residual.add_(gate * x), **norm)


def add_(residual, x, bias, gate):
    return residual.add_(gate * (x + bias))


def add_positions_(x, positions, bias):
    return x.add_(bias + positions[torch.arange(x.shape[-2]) % len(positions)])


def euler_step_(x, velocity, dt, bias):
    return x.add_((velocity + bias) * dt)


def quantize_fp8(x, scale=None):
    if scale is None:
        scale = torch.cat([x.abs().flatten() / 448, x.new_full((1,), 1e-12)]).max()
    return x / scale, scale


def gelu(x, out_scale=1):
    return functional.gelu(x, approximate="tanh") / out_scale


def silu(x, out_scale):
    return functional.silu(x) / out_scale


def geglu(joined, out_scale):
    gate, up = joined.tensor_split(2, -1)
    return gelu(gate, out_scale) * up


def rope_cache(qkv, table, k_cache, v_cache, heads, position):
    q, k, v = qkv.unflatten(-1, (heads + 2, table.shape[-1])).split([heads, 1, 1], -2)
    cos, sin = table[:, None, 0::2], table[:, None, 1::2]

    def rotated(x):
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)

    k_cache.narrow(-3, int(position), len(table)).copy_(rotated(k))
    v_cache.narrow(-3, int(position), len(table)).copy_(v)
    return rotated(q)


def attention(q, k, v, valid, scale, out_scale):
    q, k, v = (x.transpose(-3, -2) for x in (q, k.narrow(-3, 0, int(valid)), v.narrow(-3, 0, int(valid))))
    return ((scale * q @ k.mT).softmax(-1) @ v).transpose(-3, -2) / out_scale


def patchify(images, patch):
    *_, height, width, _ = images.shape
    squares = images.unflatten(-2, (width // patch, patch)).unflatten(-4, (height // patch, patch))
    return squares.transpose(-3, -4).flatten(-3).flatten(0, -2)

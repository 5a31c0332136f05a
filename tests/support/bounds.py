"""FP32's entrywise bounds, computed in float64 on the tensors' device.

Each measure is the worst entry's error, less the allowance for underflow, in units of what c multiplies in its bound.
So a result meets the contract if its measure is at most c. One that is not finite for no reason measures infinity.
"""

import math

import torch

from trilith._bench.accuracy import _exact_residual

EPS, TINY, LARGEST = (getattr(torch.finfo(torch.float32), name) for name in ("eps", "tiny", "max"))
SUBNORMAL = TINY * EPS
WELL_INSIDE = 2.0**124


def c_for(n, is_random=False):
    return 16 + (math.sqrt(n) if is_random else n)


def product(result, a, b, alpha=1, beta=0, addend=None):
    """Of `alpha * a @ b + beta * addend`. Multiplying by alpha, and the addend, each count as one more term."""
    a, b = a.double(), b.double()
    sums, added = a.abs() @ b.abs(), beta * addend.double() if beta else a.new_zeros(())
    terms, n = abs(alpha) * sums + added.abs(), a.shape[-1] + (alpha != 1) + (beta != 0)
    units = _units(result - (alpha * (a @ b) + added), terms, n)
    return _worst(units, may_overflow=~result.isfinite() & (sums.maximum(terms) > WELL_INSIDE))


def triangular_solve(x, t, b, upper=False):
    """Of `t @ x = b`, where `t` has zeros in its other triangle."""
    t = t.double()
    units = _units(t @ x.double() - b, t.abs() @ _at_least_normal(x), t.shape[-1])
    return _worst(units, _overflowed(x, b, (t, upper)))


def triangular_inverse(x, t, upper=False):
    return triangular_solve(x, t, _identity_like(t), upper)


def cholesky(factor, a):
    """Of a lower factor of the symmetric `a`."""
    size = _at_least_normal(factor).tril()
    return _worst(_units(factor.double() @ factor.double().mT - a, size @ size.mT, a.shape[-1]))


def cholesky_update(new, old, v, sign):
    """Of lower factors. Float64 is measured in its own eps. Rows are scaled first, so that squares stay in range."""
    info, (new, old, v) = torch.finfo(new.dtype), (x.double() for x in (new, old, v))
    sizes = torch.cat([new, old], -1).abs().amax(-1, keepdim=True).clamp(min=info.tiny)
    new, old, v = (x / (sizes / sizes.frexp().mantissa) for x in (new, old, v))
    norms = new.norm(dim=-1, keepdim=True).maximum(old.norm(dim=-1, keepdim=True)).clamp(min=0.5)
    residual = _exact_residual(0, torch.cat([new, old, v], -1), torch.cat([new, -old, -sign * v], -1))
    return _worst((residual.abs() / (info.eps * norms * norms.mT)).nan_to_num(math.inf))


def lu(factors, pivots, a):
    """Float64 is measured in its own eps, and by a product that rounds as much again."""
    exact, sizes = (torch.matmul(*triangles_of(x)) for x in (factors.double(), _at_least_normal(factors)))
    terms, steps = sizes * (torch.finfo(a.dtype).eps / EPS), pivots.shape[-1]
    return _worst(_units(exact - swapped(a, pivots), terms, steps if a.dtype == torch.float32 else 0))


def qr(q, r, a):
    """The worse of a column's residual and of Q's orthogonality. Float64 is measured in its own eps."""
    info, q, r, a = torch.finfo(a.dtype), q.double(), r.double(), a.double()
    sizes = a.abs().amax(-2, keepdim=True).clamp(min=info.tiny)
    a, r = a / sizes, r / sizes
    residuals = _exact_residual(a, q, r.mT).norm(dim=-2) - a.shape[-2] * (info.tiny / sizes[..., 0, :]) * info.eps
    skew = _exact_residual(torch.eye(q.shape[-1], device=q.device), q.mT, q.mT)
    return max(_worst(each / info.eps) for each in (residuals / a.norm(dim=-2).clamp(min=1), skew.abs()))


def eigh(values, vectors, a):
    return svd(vectors, values, vectors.mT, a)


def svd(u, values, vh, a):
    """The worst of the residual's 2-norm and the vectors' orthogonality, which together bound the values' errors."""
    info, u, values, vh, a = torch.finfo(a.dtype), u.double(), values.double(), vh.double(), a.double()
    steps, norms = values.shape[-1], values.abs().amax(-1, keepdim=True).clamp(min=info.tiny)[..., None]
    scales = norms / norms.frexp().mantissa
    residuals = _exact_residual(a / scales, u[..., :steps] * (values[..., None, :] / scales), vh[..., :steps, :].mT)
    skews = (_exact_residual(torch.eye(x.shape[-2], device=a.device), x, x).abs() for x in (u.mT, vh))
    errors = (_two_norms(residuals) * scales - max(a.shape[-2:]) * info.tiny * info.eps) / norms
    return max(_worst((each / info.eps).nan_to_num(math.inf)) for each in (errors, *skews))


def _two_norms(x):
    """By power iteration from the longest column, so to within a few per cent."""
    x = x / (largest := x.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300))
    vector = x.take_along_dim(x.norm(dim=-2, keepdim=True).argmax(-1, keepdim=True), -1)
    for _ in range(40):
        x = x.mT
        vector = x @ (vector / vector.norm(dim=-2, keepdim=True).clamp(min=1e-300))
    return largest * vector.norm(dim=-2, keepdim=True)


def lu_solve(x, factors, pivots, a, b):
    """Of `a @ x = b`. As through Cholesky, no solve can give back what the factors have lost to underflow."""
    (lower, upper), a, b, n = triangles_of(factors.double()), swapped(a, pivots), swapped(b, pivots), a.shape[-1]
    lost = (lower @ upper - a).clamp(-n * SUBNORMAL, n * SUBNORMAL)
    terms = 3 * torch.matmul(*triangles_of(_at_least_normal(factors))) @ _at_least_normal(x)
    units = _units((a + lost) @ x.double() - b, terms * (torch.finfo(x.dtype).eps / EPS), n * (x.itemsize == 4))
    return _worst(units, _overflowed(x, b, (lower, False), (upper, True)))


def triangles_of(factors):
    steps = min(factors.shape[-2:])
    lower = factors[..., :steps].tril(-1) + torch.eye(factors.shape[-2], steps, device=factors.device)
    return lower, factors[..., :steps, :].triu()


def swapped(x, pivots):
    """P^T x, in float64."""
    order = torch.arange(x.shape[-2]).repeat(*pivots.shape[:-1], 1)
    for step, other in enumerate(pivots.cpu().long().split(1, -1)):
        displaced, order[..., step, None] = order[..., step, None].clone(), order.gather(-1, other - 1)
        order.scatter_(-1, other - 1, displaced)
    return x.double().take_along_dim(order.to(x.device)[..., None], -2)


def cholesky_solve(x, factor, b, a=None):
    """Of `a @ x = b`, with a lower factor that was computed from `a`, or without `a` is exact."""
    factor, n = factor.double(), factor.shape[-1]
    size, error = factor.abs(), factor @ (factor.mT @ x.double()) - b
    if a is not None:
        # No solve can give back the n subnormals that the factor's own bound allows, and x may magnify them.
        lost = (factor @ factor.mT - a).clamp(-n * SUBNORMAL, n * SUBNORMAL)
        size, error = _at_least_normal(factor).tril(), (a + lost) @ x.double() - b
    units = _units(error, 3 * size @ (size.mT @ _at_least_normal(x)), n)
    return _worst(units, _overflowed(x, b, (factor, False), (factor.mT, True)))


def cholesky_inverse(x, factor):
    """Each column, from the diagonal down, is a solve through the trailing factor. The rest is its mirror image."""
    factor, identity = factor.double(), _identity_like(factor)
    error = factor @ (factor.mT @ x.double().tril()).tril() - identity
    terms = 3 * factor.abs() @ (factor.abs().mT @ _at_least_normal(x).tril()).tril()
    return _worst(
        _units(error, terms, x.shape[-1]), _overflowed(x.tril(), identity, (factor, False), (factor.mT, True))
    )


def largest_terms(b, *sweeps):
    """For each vector, the largest sum or entry that float64 meets on its way through some (triangle, upper).

    Errors like FP32's roundings and underflows are added, since a triangle can magnify those alone to overflow.
    """
    x, met = b.double(), []
    wobble = torch.arange(b.shape[-2], device=b.device).double().square().cos()[:, None]
    for triangle, upper in sweeps:
        t = triangle.double()
        x = torch.linalg.solve_triangular(t, x, upper=upper)
        errors = EPS * (t.abs() @ _at_least_normal(x)) + t.shape[-1] * SUBNORMAL
        x = x + torch.linalg.solve_triangular(t, wobble * errors, upper=upper)
        met.append(x.abs().maximum(t.abs() @ x.abs()))
    return torch.cat(met, -2).nan_to_num(math.inf).amax(-2, keepdim=True)


def _overflowed(x, b, *sweeps):
    """The vectors that are not finite, and have a reason."""
    overflowed = ~x.isfinite().all(-2, keepdim=True)
    return overflowed & (largest_terms(b, *sweeps) > WELL_INSIDE) if overflowed.any() else None


def _units(error, terms, n):
    excess = error.abs() - n * SUBNORMAL
    return (excess / (EPS * terms)).masked_fill(excess <= 0, 0).nan_to_num(math.inf, math.inf)


def _worst(units, may_overflow=None):
    return (units if may_overflow is None else units.masked_fill(may_overflow, 0)).max().item()


def _at_least_normal(x):
    return x.double().abs().clamp(min=TINY)


def _identity_like(t):
    return torch.eye(t.shape[-1], dtype=torch.float64, device=t.device)

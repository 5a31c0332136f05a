"""FP32 matrices that are safe to factor, triangles, and right-hand sides whose solutions seldom overflow."""

import torch
from contract import patterns
from contract.ranges import matrix, rounded, shrinking, uneven, units
from support.bounds import LARGEST, SUBNORMAL, largest_terms
from support.matrices import mirrored

# For each kernel: orders, and numbers of vectors.
SMALL_SOLVES = {
    "in_block": ((1, 3, 15, 16, 17, 31, 32, 33, 63, 65, 100), (1, 5, 33)),
    "bands": ((3, 16, 17, 20, 32, 33, 64, 65, 100), (1, 20, 33, 68)),
    "lone": ((25, 32, 33, 65, 100, 260, 290), (1,)),
    "resident": ((33, 63, 64, 65, 100, 165, 260), (1, 3, 8, 13, 33)),
    "streamed": ((33, 63, 64, 65, 129, 165, 290), (1, 3, 9, 33)),
    "narrow": ((33, 63, 64, 65, 100, 129, 150), (17, 63, 65)),
    "wide": ((65, 127, 128, 129, 150, 257), (17, 127, 129)),
}
LARGE_SOLVES = {
    "in_block": ((1, 3, 15, 16, 17, 31, 32, 33, 63, 65, 100, 129), (1, 5, 33, 500)),
    "bands": ((3, 16, 17, 20, 32, 33, 64, 65, 100, 129, 160), (1, 20, 33, 68, 500)),
    "lone": ((25, 32, 33, 65, 196, 257, 513, 1024, 2049, 3000), (1,)),
    "resident": ((33, 64, 65, 100, 165, 196, 513, 1000), (1, 3, 8, 13, 33, 200)),
    "streamed": ((33, 65, 255, 513, 1024, 2049, 3000), (1, 3, 9, 33)),
    "narrow": ((33, 63, 65, 129, 320, 1023, 1025, 2048), (17, 63, 65, 1024)),
    "wide": ((65, 127, 129, 385, 1024, 1500, 2049, 3000), (17, 127, 129, 1100)),
}


def batch_for(draw, n):
    if draw.on_gpu:
        return draw.choose("batch", [(), (2,), (3, 2), (150,)][: 4 if n < 200 else 3 if n < 1100 else 1])
    return draw.choose("batch", [(), (2,), (3, 2)][: 3 if n < 35 else 2 if n < 130 else 1])


def solve_sizes(draw, way):
    orders, vectors = (LARGE_SOLVES if draw.on_gpu else SMALL_SOLVES)[way]
    n = draw.choose("n", orders)
    return batch_for(draw, n), n, draw.choose("vectors", vectors)


def _gram(draw, shape):
    x = uneven(draw, (*shape[:-1], max(1, shape[-1] // draw.choose("rank is n over", (1, 1, 8)))))
    x = x / x.norm(dim=-1, keepdim=True).clamp(min=1e-150)
    return x @ x.mT


def _dominant(draw, shape):
    """Like a graph's Laplacian: any entries, under a diagonal that just outweighs them."""
    x = mirrored(uneven(draw, shape).tril(-1))
    roots = x.abs().sum(-1, keepdim=True).clamp(min=1e-150).sqrt()
    return draw.identity(shape[-1]) - x / roots / roots.mT


def _brownian(draw, shape):
    times = draw.uniform(*shape[:-1], 1).cumsum(-2)
    return (times.minimum(times.mT) / times.maximum(times.mT)).sqrt()


SEMIDEFINITE = {"gram": _gram, "dominant": _dominant, "rbf": patterns.rbf, "decay": patterns.decay, "min": _brownian}
# An entrywise product of semidefinite matrices is semidefinite.
DECOUPLINGS = {"blocks": patterns.blocks, "interleaved": patterns.interleaved, "fading": patterns.decay}


def _definite(draw, shape):
    a = draw.apply("kind", SEMIDEFINITE, shape)
    if draw.pick.random() < 0.4:
        a = a * draw.apply("structure", DECOUPLINGS, shape)
    return a + draw.choose("noise", (1, 1e-2, 1e-4 if shape[-1] < 500 else 1e-3)) * draw.identity(shape[-1])


def _moved(draw, pivots, low, high):
    """A scale that leaves the pivots, or takes them towards either end of what is allowed."""
    least, most = low / pivots.abs().min().item(), high / pivots.abs().max().item()
    return min(max({"no": 1, "down": least, "up": most}[draw.choose("moved", ("no", "no", "down", "up"))], least), most)


def spd(draw, batch, n):
    """Its least eigenvalue at a unit diagonal is far above what FP32's roundings can take away."""
    rows = units(draw, "rows", n, chance=0.6, most=100)
    a = _definite(draw, (*batch, n, n)) * rows * rows.mT
    a = a * _moved(draw, a.diagonal(0, -2, -1), draw.least_pivot, LARGEST)
    if draw.sometimes("padded", 0.1):
        is_real = draw.index(n) < draw.pick.randrange(n // 3, n)
        a = a.where(is_real[:, None] & is_real, draw.choose("padding", (1, 1e30, LARGEST)) * draw.identity(n))
    if draw.sometimes("penalty", 0.2):
        a = a + (draw.uniform(n) < 0.2) * draw.identity(n) * draw.choose("size", (1e8, 1e20, 1e30, LARGEST))
    return rounded(mirrored(a) + 4 * n * SUBNORMAL * draw.identity(n))


def _any_triangle(draw, shape):
    x = uneven(draw, shape).tril(-1)
    pivots = draw.normal(*shape[:-1]).sign() * (1 + draw.uniform(*shape[:-1]))
    return x / x.abs().sum(-1, keepdim=True).clamp(min=1) + pivots.diag_embed()


def _recurrence(draw, shape):
    """Its solutions grow or shrink from row to row."""
    rate = 2.0 ** (draw.choose("bits gained", (-200, -40, 20, 50)) / shape[-1])
    return draw.identity(shape[-1]) - (rate * (1 + draw.normal(*shape[:-2], shape[-1] - 1) / 64)).diag_embed(-1)


TRIANGLES = {
    "any": _any_triangle,
    "factor": lambda draw, shape: torch.linalg.cholesky(_definite(draw, shape)),
    "recurrence": _recurrence,
}


def lower(draw, batch, n, unit=False, least_pivot=0, most=100):
    """Its rows, and its columns, have units within 2^most of each other."""
    kind = draw.choose("triangle", ("any", "any", "any", "factor", "factor", "recurrence"))
    t, rows = TRIANGLES[kind](draw, (*batch, n, n)), units(draw, "rows", n, most, chance=0.5)
    if unit:
        return rounded((t / t.diagonal(0, -2, -1)[..., None, :] * rows / rows.mT).tril(-1) + draw.identity(n))
    t = t * rows * units(draw, "columns", n, most).mT
    t = t * _moved(draw, t.diagonal(0, -2, -1), max(least_pivot, draw.least_pivot), LARGEST)
    if draw.sometimes("penalty", 0.1):
        t = t + (draw.uniform(n) < 0.2) * draw.identity(n) * draw.choose("size", (1e10, 1e30))
    return rounded(t)


def right_hand_sides(draw, k, *sweeps):
    """For a solve through some (triangle, upper) in turn."""
    first = sweeps[0][0].double()
    b, kind = matrix(draw, "b", (*first.shape[:-1], k)), draw.choose("b is", ("as drawn", "in row units", "an image"))
    if kind == "in row units":
        b = b * first.abs().amax(-1, keepdim=True)
    elif kind == "an image":
        for t, _ in reversed(sweeps):
            b = t.double() @ b
    b = rounded(b * shrinking(b.abs().amax(-2, keepdim=True), 2.0**128))
    return b if draw.sometimes("overflow", 0.05) else rounded(b * shrinking(largest_terms(b, *sweeps), 2.0**116))

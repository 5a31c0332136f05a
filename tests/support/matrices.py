"""Seeded test matrices, in float64 on the CPU."""

import torch

from trilith._bench.matrices import HARD_SPECTRA, glued_wilkinson, rbf, sorted_rbf, with_spectrum

# For a batch of two or more: an order for each kernel, and none a multiple of its block.
ORDERS = {"in_warp": 13, "in_block": 70, "tile_graph": 310}


def normal(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def damped_gram(*batch, n, rank=None, damping=0.01):
    x = torch.randn(*batch, n, rank or n, dtype=torch.float64)
    gram = mirrored(x @ x.mT)  # on some processors the product is not exactly symmetric
    return gram / max(1, rank or n) + damping * torch.eye(n)


def with_scaled_rows(a, decades):
    scales = 10 ** (decades * (torch.rand(len(a), dtype=torch.float64) - 0.5))
    return a * scales * scales[:, None]


HARD = {
    "rbf 1-D, noise 1e-2": lambda n: sorted_rbf(n, 1e-2),
    "rbf 1-D, noise 1e-4": lambda n: sorted_rbf(n, 1e-4),
    "rbf 2-D": lambda n: rbf(torch.rand(n, 2, dtype=torch.float64), 0.3, 1e-4),
    "rbf 8-D": lambda n: rbf(torch.rand(n, 8, dtype=torch.float64), 1.0, 1e-5),
    "low rank": lambda n: damped_gram(n=n, rank=max(1, n // 8), damping=1e-4),
    "geometric spectrum": lambda n: with_spectrum(torch.logspace(0, -5, n, dtype=torch.float64)),
    "one large eigenvalue": lambda n: with_spectrum(torch.tensor([1.0] + [1e-5] * (n - 1), dtype=torch.float64)),
    "one small eigenvalue": lambda n: with_spectrum(torch.tensor([1e-5] + [1.0] * (n - 1), dtype=torch.float64)),
    "rows over 24 decades": lambda n: with_scaled_rows(damped_gram(n=n), 24),
    "scaled by 1e-30": lambda n: damped_gram(n=n) * 1e-30,
    "scaled by 1e30": lambda n: damped_gram(n=n) * 1e30,
}


def with_condition(n, condition):
    """Not symmetric. Its singular values fall geometrically from 1."""
    left, right = torch.linalg.qr(torch.randn(2, n, n, dtype=torch.float64)).Q
    return left * condition ** -torch.linspace(0, 1, n, dtype=torch.float64) @ right


def lapack_s_kinds(n, dtype):
    """The eleven on which LAPACK tests getrf. They are in their own type."""
    info, plain = torch.finfo(dtype), with_condition(n, 2)
    upper, small = torch.linalg.qr(plain).R, info.tiny / info.eps / 4
    zeroed = {"first column zero": [0], "last column zero": [n - 1], "last half zero": range(n // 2, n)}
    kinds = {
        "diagonal": torch.linalg.svdvals(plain).diag(),
        "upper": upper,
        "lower": upper.T,
        "condition 2": plain,
        **{name: plain.index_fill(1, torch.tensor(columns), 0) for name, columns in zeroed.items()},
        "ill-conditioned": with_condition(n, (0.1 / info.eps) ** 0.5),
        "nearly singular": with_condition(n, 0.1 / info.eps),
        "near underflow": plain * small,
        "near overflow": plain / small,
    }
    return {name: a.to(dtype) for name, a in kinds.items()}


def qr_families(rows, columns, dtype):
    """Those of GPU MODE's leaderboard, by their description; and others with a hard rank, condition or scale."""
    info, quarter, steps = torch.finfo(dtype), columns // 4, min(rows, columns)
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    left, right = (torch.linalg.qr(normal(side, steps)).Q for side in (rows, columns))

    def drawn():
        return normal(rows, columns)

    def graded(count, decades):
        return torch.logspace(0, -decades, count, dtype=torch.float64)

    def with_last_quarter(last_of):
        a = drawn()
        a[:, -quarter:] = last_of(a[:, :quarter])
        return a

    clusters = torch.where(column >= columns // 2, 4 * info.eps, 1).double()
    clusters[columns // 2 - 2 : columns // 2 + 2] = info.eps**0.5
    families = {
        "dense": drawn() * graded(columns, 2),
        "rank-deficient": with_last_quarter(torch.zeros_like),
        "repeated columns": with_last_quarter(torch.clone),
        "nearly deficient": with_last_quarter(lambda first: first + 1e-5 * torch.randn_like(first)),
        "clustered": drawn() * clusters,
        "band": drawn() * ((row - column).abs() <= max(2, columns // 32)) + (row == column),
        "graded rows": drawn() * graded(rows, 4)[:, None],
        "nearly collinear": normal(rows, 1) + 1e-4 * drawn(),
        "upper": drawn().triu(),
        "ones": torch.ones(rows, columns),
        "zeros": torch.zeros(rows, columns),
        "columns in far units": drawn() * 1e25 ** (column % 3 - 1).double(),
        "rows over 60 decades": drawn() * 1e30 * graded(rows, 60)[:, None],
        "a tiny tail": drawn() * torch.where(row > column, 1e-30, 1),
        "subnormal": drawn() * info.tiny / 100,
        **{f"condition 1e{power}": left * graded(steps, power) @ right.T for power in (0, 3, 6, 9)},
    }
    return {name: a.to(dtype) for name, a in families.items()}


def spectra_families(n, dtype, is_symmetric, device="cpu"):
    """Those on which LAPACK tests its drivers, and those of GPU MODE's leaderboard, as they are described; and more."""
    info, place = torch.finfo(dtype), torch.arange(n, dtype=torch.float64, device=device)
    left, right = torch.linalg.qr(normal(2, n, n, device=device)).Q
    steps, distance = place / max(1, n - 1), place - place[:, None]
    signs = normal(n, device=device).sign()

    def drawn():
        return normal(n, n, device=device)

    def planted(values):
        return left * values @ (left if is_symmetric else right).T

    def scaled(a, decades):
        return a * 10 ** (-decades * steps) * 10 ** (-decades * steps[:, None])

    spectra = {
        "even": signs * (1 - steps + steps * info.eps),
        "geometric": signs * info.eps**steps,
        "one large": signs * torch.where(place > 0, info.eps, 1),
    }
    families = {
        "zero": 0 * left,
        "identity": (1 + 0 * place).diag(),
        **{name: planted(values) for name, values in spectra.items()},
        **{f"{name}, diagonal": values.diag() for name, values in spectra.items()},
        "normal": drawn(),
        "band": drawn() * (distance.abs() <= max(2, n // 32)),
        "near overflow": drawn() * (info.max / 8 / n),
        "near underflow": drawn() * (info.tiny / info.eps),
        "subnormal": drawn() * info.tiny / 100,
        "times 1e30": drawn() * 1e30,
        "times 1e-30": drawn() * 1e-30,
        "scaled by 2 decades": scaled(drawn(), 2),
        "scaled by 12 decades": scaled(drawn(), 12),
        "scaled upwards": scaled(drawn(), -12),
        "semidefinite": planted(normal(n, device=device).square()),
        "nearly deficient": planted(torch.where(steps < 0.25, 1e-8 * 100**steps, steps)),
        "one value": planted(1 + 0 * place),
        **{name: make(n, device) for name, make in HARD_SPECTRA.items()},
        **{f"glued by {glue}": glued_wilkinson(n, device, glue) for glue in (1e-2, 1e-4, info.eps, info.eps**2)},
        "second differences": 2.0 * (distance == 0) - 1.0 * (distance.abs() == 1),
        "zero diagonal": 1.0 * (distance.abs() == 1),
        "shift": 1.0 * (distance == -1),
        "ones": 1 + 0 * left,
        "ones, centring": 1.0 * (distance == 0) - (1 + 0 * left) / n,
        "ones, Laplacian": n * (distance == 0) - (1 + 0 * left),
    }
    return {name: (mirrored(a) if is_symmetric else a).to(dtype) for name, a in families.items()}


def mirrored(a):
    """The symmetric matrices that have this lower triangle."""
    return a.tril() + a.tril(-1).mT

"""Seeded operands of one set of sizes and one type, on the CPU."""

import math
from typing import NamedTuple

import torch
from support.matrices import damped_gram


class Sizes(NamedTuple):
    """Square matrices have order n, and right-hand sides k columns. Other operands have m rows of n entries."""

    batch: tuple[int, ...] = (3,)
    m: int = 5
    n: int = 12
    k: int = 7


class Draw:
    """Whatever a function must not read holds NaN."""

    def __init__(self, sizes, dtype):
        self.batch, self.m, self.n, self.k = sizes
        self.dtype = dtype

    def shared(self, *shape):
        return torch.randn(shape, dtype=torch.float64).to(self.dtype)

    def each(self, *shape):
        return self.shared(*self.batch, *shape)

    def listed(self, *shape):
        return [self.shared(*shape) for _ in range(math.prod(self.batch))]

    def rows(self, times=1):
        return self.each(self.m, times * self.n)

    def sides(self):
        return self.each(self.n, self.k)

    def unread(self, *shape):
        return self.each(*shape).fill_(math.nan)

    def triangle(self, upper=False, unit=False):
        """Well conditioned, both as a triangular matrix and as half of a positive definite one."""
        whole = (damped_gram(*self.batch, n=self.n, damping=3) / 4).to(self.dtype)
        is_read = torch.ones(self.n, self.n, dtype=torch.bool).tril(-unit)
        return whole.where(is_read.mT if upper else is_read, math.nan)

    def square(self):
        """Well conditioned, with its rows in an order that pivoting must undo."""
        dominant = torch.eye(self.n, dtype=self.dtype) + self.each(self.n, self.n) / (4 + self.n)
        return dominant[..., torch.randperm(self.n), :]

    def spread(self, least):
        """Its eigenvalues are about 1 apart from `least` up, and each vector has one large entry to give a sign."""
        values = (least + torch.randperm(self.n)).to(self.dtype)
        return values.diag() + self.each(self.n, self.n).clamp(-2, 2) / 16

    def spread_triangle(self):
        return self.spread(-self.n / 2).where(torch.ones(self.n, self.n, dtype=torch.bool).tril(), math.nan)

    def keys(self, heads):
        """Only the first m count."""
        return torch.cat([self.each(self.m, heads, self.n), self.unread(2, heads, self.n)], -3)

    def scale(self):
        return torch.rand(1) + 1

    def index(self, value):
        return torch.tensor([value], dtype=torch.int32)

"""A valid call of every public function on tensors, for any sizes. The rules are tested on each entry."""

# ruff: noqa: C408 (arguments read best as keywords)

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from rules.calls import Call
from rules.draws import Draw, Sizes
from torch.utils._pytree import tree_map_only

import trilith
from trilith import blas, nn

WIDE = (torch.float32, torch.float64)
FLOATS = (*WIDE, torch.float16, torch.bfloat16)
NARROW = (torch.float16, torch.bfloat16, torch.float32)
USUAL = Sizes()


class Entry(NamedTuple):
    function: Callable
    """Its reference has the same name in `references`."""
    arguments: Callable[[Draw], dict]
    dtypes: tuple[torch.dtype, ...]
    """The first is the usual one."""
    form: str = ""
    """Tells two entries of one function apart."""
    updates: tuple[str, ...] = ()
    differentiable: bool = False
    factors: str | None = None
    """The argument whose factorisation can fail."""
    is_general: bool = False
    """That need not be symmetric."""
    is_a_downdate: bool = False
    """That is no matrix to factor, but is taken from one."""
    is_spectral: bool = False
    """That fails only if it is not finite, and takes more workspace."""
    may_share: tuple[str, ...] = ()
    """Large operands that a batch may have in common."""
    mixes_members: bool = False

    @property
    def name(self):
        return "-".join(filter(None, (self.function.__name__, self.form)))

    @property
    def waits(self):
        """It waits for the GPU, in order to raise if a factorisation fails."""
        return self.factors is not None and not self.name.endswith(("_ex", "-unchecked"))

    def call(self, device="cpu", sizes=USUAL, dtype=None):
        arguments = self.arguments(Draw(sizes, dtype or self.dtypes[0]))
        return Call(self.function, tree_map_only(torch.Tensor, lambda x: x.to(device), arguments), self.updates)


def solving(function, arguments, **traits):
    return Entry(function, arguments, WIDE, differentiable=True, **traits)


def factoring(function, arguments, factors="A", **traits):
    """A function that raises on failure, and its twin."""
    twin = getattr(trilith, f"{function.__name__}_ex")
    return [solving(each, arguments, factors=factors, **traits) for each in (function, twin)]


def spectral(function, arguments, **traits):
    """A function that raises on failure, and its form that does not."""
    if hasattr(trilith, f"{function.__name__}_ex"):
        return factoring(function, arguments, is_spectral=True, **traits)
    checked = solving(function, arguments, factors="A", is_spectral=True, **traits)
    return [checked, checked._replace(arguments=lambda d: arguments(d) | {"check_errors": False}, form="unchecked")]


def by_lu(d):
    factors, pivots = torch.linalg.lu_factor(d.square())
    return dict(LU=factors, pivots=pivots, B=d.each(d.k, d.n), left=False, adjoint=True)


def by_reflectors(d):
    packed, tau = torch.geqrf(d.square())
    return dict(input=packed, tau=tau)


def layer(d):
    scales = {"x_scale": d.each(d.m, 1), "weight_scale": d.shared(d.k), "out_scale": d.scale()}
    residual = {"residual": d.each(d.m, d.k), "beta": d.scale(), "residual_gate": d.shared(d.k)}
    return dict(x=d.rows(), weight=d.shared(d.k, d.n), bias=d.shared(d.k), activation="silu", **scales, **residual)


def scalars(d):
    return {"alpha": d.scale(), "beta": d.scale()}


def rank_k(d, upper):
    return dict(a=d.sides(), b=d.sides(), c=d.each(d.n, d.n), upper=upper, **scalars(d))


def rope(d, position):
    size = 2 * max(d.n, 1)
    caches = {name: d.each(d.m + 3, 1, size) for name in ("k_cache", "v_cache")}
    return dict(qkv=d.each(d.m, 4 * size), table=d.shared(d.m, size), heads=2, position=position, **caches)


def attending(d):
    return dict(q=d.each(d.k, 2, d.n), k=d.keys(1), v=d.keys(1), valid=d.index(d.m), scale=0.2, out_scale=d.scale())


FACTORS_AND_SOLVES = [
    *factoring(trilith.cholesky, lambda d: dict(A=d.triangle(), upper=False)),
    *factoring(
        trilith.cholesky_update,
        lambda d: dict(L=d.triangle(), V=d.sides() / (4 + d.n + d.k), downdate=True, upper=False),
        factors="V",
        is_a_downdate=True,
    ),
    *factoring(trilith.solve_spd, lambda d: dict(A=d.triangle(), B=d.sides()), may_share=("A",)),
    *factoring(trilith.logdet_spd, lambda d: dict(A=d.triangle()), may_share=("A",)),
    *factoring(trilith.inverse_spd, lambda d: dict(A=d.triangle())),
    *factoring(trilith.lu_factor, lambda d: dict(A=d.square(), pivot=True), is_general=True),
    *factoring(trilith.solve, lambda d: dict(A=d.square(), B=d.sides(), left=True), is_general=True, may_share=("A",)),
    *factoring(trilith.inv, lambda d: dict(A=d.square()), is_general=True),
    solving(trilith.lu, lambda d: dict(A=d.square(), pivot=True)),
    solving(trilith.det, lambda d: dict(A=d.square()), may_share=("A",)),
    solving(trilith.slogdet, lambda d: dict(A=d.square()), may_share=("A",)),
    solving(trilith.lu_solve, by_lu, may_share=("LU", "pivots")),
    solving(trilith.qr, lambda d: dict(A=d.square(), mode="reduced")),
    Entry(trilith.geqrf, lambda d: dict(input=d.square()), WIDE),
    solving(trilith.householder_product, by_reflectors),
    solving(trilith.ormqr, lambda d: dict(**by_reflectors(d), other=d.sides(), left=True, transpose=True)),
    solving(trilith.lstsq, lambda d: dict(A=d.square(), B=d.sides()), is_spectral=True, may_share=("A",)),
    *spectral(trilith.eigh, lambda d: dict(A=d.spread_triangle(), UPLO="L")),
    *spectral(trilith.eigvalsh, lambda d: dict(A=d.triangle(upper=True), UPLO="U")),
    *spectral(trilith.svd, lambda d: dict(A=d.spread(1).flip(-1), full_matrices=False), is_general=True),
    *spectral(trilith.svdvals, lambda d: dict(A=d.spread(1).flip(-1)), is_general=True),
    *spectral(trilith.pinv, lambda d: dict(A=d.square(), rtol=0.001), is_general=True),
    *spectral(trilith.polar, lambda d: dict(A=d.square()), is_general=True),
    *factoring(trilith.inverse_cholesky, lambda d: dict(A=d.triangle(), upper=True)),
    *factoring(
        trilith.gaussian_log_prob,
        lambda d: dict(y=d.each(d.n), covariance=d.triangle(), mean=d.shared(d.n)),
        factors="covariance",
        may_share=("covariance",),
    ),
    solving(
        trilith.gaussian_log_prob,
        lambda d: dict(y=d.each(d.n), factor=d.triangle()),
        form="factor",
        may_share=("factor",),
    ),
    solving(trilith.cholesky_solve, lambda d: dict(B=d.sides(), L=d.triangle(), upper=False), may_share=("L",)),
    solving(trilith.cholesky_inverse, lambda d: dict(L=d.triangle(upper=True), upper=True)),
    solving(
        trilith.solve_triangular,
        lambda d: dict(A=d.triangle(True, unit=True), B=d.each(d.k, d.n), upper=True, left=False, unitriangular=True),
        may_share=("A",),
    ),
    solving(trilith.triangular_inverse, lambda d: dict(A=d.triangle(), upper=False, unitriangular=False)),
]
PRODUCTS = [
    Entry(trilith.matmul, lambda d: dict(a=d.rows(), b=d.sides()), FLOATS, differentiable=True, may_share=("a",)),
    Entry(trilith.linear, layer, FLOATS, may_share=("x",)),
]
LEVEL_3 = [
    Entry(blas.geam, lambda d: dict(a=d.rows(), b=d.rows(), **scalars(d)), FLOATS),
    Entry(
        blas.gemm,
        lambda d: dict(a=d.rows(), b=d.sides(), c=d.unread(d.m, d.k), alpha=0.5, beta=0),
        FLOATS,
        updates=("c",),
        may_share=("a",),
    ),
    Entry(
        blas.gemm_batched,
        lambda d: dict(a_list=d.listed(d.m, d.n), b_list=d.listed(d.n, d.k), c_list=d.listed(d.m, d.k), **scalars(d)),
        FLOATS,
        updates=("c_list",),
    ),
    Entry(
        blas.symm,
        lambda d: dict(a=d.triangle(upper=True), b=d.sides(), c=d.sides(), upper=True, **scalars(d)),
        FLOATS,
        updates=("c",),
        may_share=("a",),
    ),
    Entry(blas.syrk, lambda d: dict(a=d.sides(), upper=False, alpha=d.scale()), FLOATS),
    Entry(blas.syrkx, lambda d: rank_k(d, upper=True), FLOATS, updates=("c",)),
    Entry(blas.syr2k, lambda d: rank_k(d, upper=False), FLOATS, updates=("c",)),
    Entry(
        blas.trmm,
        lambda d: dict(a=d.triangle(unit=True), b=d.sides(), upper=False, unitriangular=True, alpha=d.scale()),
        FLOATS,
        may_share=("a",),
    ),
    Entry(
        blas.trsm,
        lambda d: dict(a=d.triangle(), b=d.each(d.k, d.n), upper=False, left=False, alpha=d.scale()),
        WIDE,
        may_share=("a",),
    ),
]
TRANSFORMER = [
    Entry(
        nn.layer_norm, lambda d: dict(x=d.rows(), weight=d.shared(d.n), bias=d.shared(d.n), out_scale=d.scale()), NARROW
    ),
    Entry(nn.rms_norm, lambda d: dict(x=d.rows(), weight=d.shared(d.n), out_scale=d.scale()), NARROW),
    Entry(nn.rms_norm, lambda d: dict(x=d.rows(), style=d.rows(3), out_scale=d.scale()), NARROW, form="styled"),
    Entry(
        nn.add_rms_norm_,
        lambda d: dict(residual=d.rows(), x=d.rows(), gate=d.shared(d.n), style=d.rows(3), out_scale=d.scale()),
        NARROW,
        updates=("residual",),
    ),
    Entry(
        nn.add_,
        lambda d: dict(residual=d.rows(), x=d.rows(), bias=d.shared(d.n), gate=d.shared(d.n)),
        NARROW,
        updates=("residual",),
    ),
    Entry(
        nn.add_positions_,
        lambda d: dict(x=d.rows(), positions=d.shared(2, d.n), bias=d.shared(d.n)),
        NARROW,
        updates=("x",),
    ),
    Entry(
        nn.euler_step_,
        lambda d: dict(x=d.rows(), velocity=d.rows(), dt=d.scale(), bias=d.shared(d.n)),
        NARROW,
        updates=("x",),
    ),
    Entry(nn.quantize_fp8, lambda d: dict(x=d.rows(), scale=d.scale()), NARROW),
    Entry(nn.quantize_fp8, lambda d: dict(x=d.rows()), NARROW, form="dynamic", mixes_members=True),
    Entry(nn.gelu, lambda d: dict(x=d.rows(), out_scale=d.scale()), NARROW),
    Entry(nn.silu, lambda d: dict(x=d.rows(), out_scale=2.0), NARROW),
    Entry(nn.geglu, lambda d: dict(joined=d.rows(2), out_scale=d.scale()), NARROW),
    Entry(nn.rope_cache, lambda d: rope(d, 1), NARROW, updates=("k_cache", "v_cache")),
    Entry(nn.rope_cache, lambda d: rope(d, d.index(2)), NARROW, form="moving", updates=("k_cache", "v_cache")),
    Entry(nn.attention, attending, NARROW, may_share=("k", "v")),
    Entry(nn.patchify, lambda d: dict(images=d.each(2 * d.m, 2 * d.n, 2), patch=2), NARROW),
]
CATALOGUE = {entry.name: entry for entry in (*FACTORS_AND_SOLVES, *PRODUCTS, *LEVEL_3, *TRANSFORMER)}


def for_entries(that=lambda entry: True):
    """Runs a test for each `entry`, or for those that a rule applies to."""
    return pytest.mark.parametrize(
        "entry", [pytest.param(each, id=name) for name, each in CATALOGUE.items() if that(each)]
    )


def writes(entry):
    return bool(entry.updates) or entry.call().takes("out")

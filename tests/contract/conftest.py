"""A search for inputs that break FP32's contract.

Each test tries a few seeds. TRILITH_SEEDS=500 tries 500, and TRILITH_SEEDS=17:18 only seed 17.
"""

import math
import os
from unittest import mock

import pytest
from contract import operands
from contract.draws import Draw
from support.plans import forget_plans, prefer

from trilith._jit import launcher
from trilith._ops.gemm import plan as product_plan
from trilith._ops.gemm import strided_plan
from trilith._ops.gemm.product import GemmKernel
from trilith._ops.trsm import plan as solve_plan

SEEDS = range(*map(int, os.environ.get("TRILITH_SEEDS", "3").split(":")))
FAILURES_SHOWN = 8


@pytest.fixture(
    params=["reference", "emulator", *(pytest.param(place, marks=pytest.mark.gpu) for place in ("gpu", "gpu-as-sm86"))]
)
def any_device(any_device):
    """With the older GPU too."""
    return any_device


@pytest.fixture
def search(request, any_device, seed):
    """Gives a trial a `Draw` for each seed, and reports those that fail."""
    subnormal_pivots = request.node.callspec.params["any_device"] != "reference"  # LAPACK's reciprocals overflow

    def failure_of(trial, number):
        draw = Draw(seed + number, any_device, subnormal_pivots)
        try:
            trial(draw)
        except AssertionError as error:
            message = str(error).split("\nassert ")[0]  # without pytest's dump of the tensors
            return f"{message}\n    {draw}"
        return None

    def verdict_on_pytorch(trial, number):
        forget_plans()
        with mock.patch.object(launcher.current, "runs_kernels_on", return_value=False):
            verdict = "fails too" if failure_of(trial, number) else "passes"
        forget_plans()
        return verdict

    def run(trial):
        failures = [(number, failure) for number in SEEDS if (failure := failure_of(trial, number))]
        lines = [
            f"seed {number} (the reference {verdict_on_pytorch(trial, number)}): {failure}"
            for number, failure in failures[:FAILURES_SHOWN]
        ]
        if failures:
            pytest.fail("\n".join([f"{len(failures)} of {len(SEEDS)} seeds fail", *lines]), pytrace=False)

    return run


@pytest.fixture(params=["planned", "thin", "packed", "bf16x3", "split", "packed-split", "bf16x3-split"])
def product_way(request, monkeypatch):
    if request.param == "thin":
        monkeypatch.setattr(operands, "SMALL_FORMS", operands.THIN_FORMS)
        monkeypatch.setattr(operands, "LARGE_FORMS", operands.THIN_FORMS)
    if "packed" in request.param:
        request.getfixturevalue("always_packs")
    if "bf16x3" in request.param:
        prefer(monkeypatch, GemmKernel.BF16X3)
    if "split" in request.param:
        monkeypatch.setattr(product_plan, "_splits", lambda *_: [3])
        monkeypatch.setattr(strided_plan, "splits", lambda *_: [3])
    forget_plans()
    yield request.param
    forget_plans()


@pytest.fixture(params=solve_plan.ALGORITHMS)
def solve_algorithm(request, monkeypatch):
    """Sends one kernel every solve that it can do."""
    usual = solve_plan.choose_algorithm

    def choose(sweeps, device):
        can = solve_plan.ALGORITHMS[request.param].microseconds(sweeps, device) < math.inf
        return request.param if can else usual(sweeps, device)

    monkeypatch.setattr(solve_plan, "choose_algorithm", choose)
    forget_plans()
    yield request.param
    forget_plans()

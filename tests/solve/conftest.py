import math

import pytest
from support.plans import forget_plans

from trilith._jit.kernel import PORTABLE_CLUSTER
from trilith._ops.trsm import lone, plan

SIZES = {
    "in_block": (37, 19),
    "bands": (53, 41),
    "lone": (293, 1),
    "resident": (164, 27),
    "streamed": (165, 7),
    "narrow": (100, 70),
    "wide": (150, 140),
}


@pytest.fixture
def use_algorithm(monkeypatch):
    """Sends solves to one kernel, at sizes for which the planner might not choose it."""

    def use(name):
        def choose(sweeps, device):
            if plan.ALGORITHMS[name].microseconds(sweeps, device) == math.inf:
                pytest.skip(f"{name} cannot do this on {device.name}")
            return name

        monkeypatch.setattr(plan, "choose_algorithm", choose)
        # The emulated Hopper has too few SMs to get clusters otherwise.
        monkeypatch.setattr(lone, "largest_cluster", lambda device: PORTABLE_CLUSTER if device.has_wgmma else 1)
        forget_plans()

    yield use
    forget_plans()


@pytest.fixture(params=plan.ALGORITHMS)
def size(request, use_algorithm):
    """For each algorithm: an order and a number of vectors that span its blocks, and are no multiple of any."""
    use_algorithm(request.param)
    return SIZES[request.param]


@pytest.fixture(params=["narrow", "wide"])
def tile(request, use_algorithm):
    use_algorithm(request.param)
    return 64 if request.param == "narrow" else 128

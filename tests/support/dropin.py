"""Fixtures for tests of the drop-in."""

import pytest
import torch

from trilith._dropin import overrides, rules, switch
from trilith._jit import launcher


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def dropin_device(request, monkeypatch):
    """Without a GPU, the overrides go in front of PyTorch's CPU kernels, and lead to the emulator."""
    if request.param == "emulator":
        request.getfixturevalue("emulator")
        monkeypatch.setattr(overrides, "DISPATCH_KEY", "CPU")
    monkeypatch.setattr(rules, "_MEASURED_GPU", launcher.current.describe(0).capability)
    forget_overrides()
    yield torch.device("cuda" if request.param == "gpu" else "cpu")
    forget_overrides()


def rerouted_calls():
    return {each.route.name: each.outcomes[None] for each in switch.OVERRIDES if each.outcomes[None]}


def forget_overrides():
    for override in switch.OVERRIDES:
        override.__init__(override.route)


@pytest.fixture
def any_size_pays(monkeypatch):
    """Sets the rules' lower limits aside, so that small problems are rerouted too."""
    for name in vars(rules):
        if name.startswith("_MIN_"):
            monkeypatch.setattr(rules, name, 1)

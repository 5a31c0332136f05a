import re

import pytest
import torch

from trilith._check import catalogue


def test_on_the_cpu_every_definition_passes_and_nothing_is_recorded(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run = command("check")
    assert (run.status, len(run.remarks)) == (0, 1), run.output
    assert "no CUDA GPU found" in run.remarks[0]
    assert all(re.search(rf"{name} +{len(cases)} +0 +0 ", run.output) for name, cases in catalogue.FAMILIES.items())
    assert "No kernel was checked" in run.output
    assert not any(tmp_path.iterdir())


def test_a_missing_gpu_is_an_error_if_one_is_asked_for(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command("check --device cuda") == (1, "", ["trilith: PyTorch finds no CUDA GPU"])


def test_a_failure_is_named_and_gives_status_1(command, monkeypatch):
    right = catalogue.FAMILIES["level 3"][0]
    monkeypatch.setattr(catalogue, "FAMILIES", {"level 3": [right, right._replace(ours=torch.add)]})
    run = command("check --device cpu")
    assert run.status == 1
    assert re.search(r"FAILED: level 3, geam: error \S+, limit 5.0e-06", run.output)
    assert run.remarks == ["trilith: 1 of 2 checks failed, so do not trust results from this device"]


@pytest.mark.gpu
def test_a_gpu_is_described_and_its_pass_recorded(command, monkeypatch, tmp_path):
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(catalogue, "FAMILIES", {"level 3": catalogue.FAMILIES["level 3"][:1]})
    run = command("check")
    (record,) = tmp_path.glob("checks/*/*.json")
    assert run.status == 0
    assert all(text in run.output for text in (torch.cuda.get_device_name(), "driver", "NVRTC", str(record)))

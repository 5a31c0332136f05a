import re

import pytest
import torch
import triton
from support.processes import output_of, start_python

from trilith._check import catalogue
from trilith._jit import gate, launcher
from trilith._jit.kernel import Kernel


@pytest.fixture(autouse=True)
def two_cases(monkeypatch, tmp_path):
    """One for each compiler, and empty caches."""
    monkeypatch.setattr(catalogue, "FAMILIES", {name: catalogue.FAMILIES[name][:1] for name in ("Cholesky", "level 3")})
    monkeypatch.setenv("TRILITH_CACHE_DIR", str(tmp_path / "trilith"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def cubins_in(folder):
    return sorted([*folder.glob("trilith/kernels-v1/*"), *folder.glob("triton/*/*.cubin")])


def test_both_caches_are_filled_for_each_architecture(command, monkeypatch, tmp_path):
    monkeypatch.setattr(gate, "is_required", True)
    real = launcher.current
    run = command("compile sm_89 sm_90a sm_90 sm_103 sm_121 sm_75")
    assert (run.status, run.remarks) == (0, []), run.output
    assert re.findall(r"(sm_\d+) .*: (\d) of (\d) kernels are in the cache", run.output) == [
        *((name, "2", "2") for name in ("sm_89", "sm_90", "sm_103", "sm_121")),
        ("sm_75", "1", "1"),  # too old for Cholesky
    ]
    assert len(cubins_in(tmp_path)) == 9
    assert launcher.current is real


def test_a_kernel_that_fails_is_named_and_the_others_are_kept(command, monkeypatch, tmp_path):
    monkeypatch.setattr(Kernel, "source", lambda _: "nonsense")
    run = command("compile sm_80")
    assert (run.status, run.remarks) == (1, ["trilith: kernels are missing for sm_80"])
    assert "FAILED: Cholesky: cholesky_in_warp does not compile for sm_80" in run.output
    assert len(cubins_in(tmp_path)) == 1


def test_sm_110_needs_triton_3_7(command, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    run = command("compile sm_110 sm_80")
    assert (run.status, run.remarks) == (1, ["trilith: kernels are missing for sm_110"])
    assert "FAILED: level 3: sm_110 needs Triton 3.7" in run.output


@pytest.mark.parametrize(
    ("line", "remark"), [("compile", "no CUDA GPU found, so name"), ("compile sm_80 8.9", "'8.9' is none of the known")]
)
def test_the_known_architectures_are_listed_when_none_is_given(command, line, remark, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output, (given,) = command(line)
    assert (status, output) == (1, "")
    assert remark in given
    assert "sm_75, sm_80" in given


@pytest.mark.parametrize(
    ("variable", "value"), [("TRILITH_CACHE_DIR", "file"), ("TRITON_CACHE_DIR", "file"), ("TRILITH_CACHE_MAX_MIB", "0")]
)
def test_a_cache_that_does_not_keep_its_kernels_is_an_error(command, monkeypatch, tmp_path, variable, value):
    (tmp_path / "file").touch()  # permissions would not stop root
    monkeypatch.setenv(variable, value)
    run = command("compile sm_80")
    assert run.status == 1
    assert re.search(f"1 of 2 kernels are in the cache\nFAILED: .*{variable}", run.output)


def test_planning_leaves_triton_s_cache_keys_to_the_compiler():
    """In Triton 3.6 a key depends on which functions were hashed before."""
    script = """
import gc, triton, trilith
from trilith._check.compiling import kernels_of_cases
kernels_of_cases(trilith.device_info("sm_90"))
ours = [each for each in gc.get_objects() if type(each) is triton.JITFunction and "trilith" in each.__module__]
print(len(ours) > 50, [each.__name__ for each in ours if each.hash])
"""
    assert output_of(start_python("-c", script)).strip() == "True []"


@pytest.mark.gpu
def test_the_self_check_then_compiles_nothing(tmp_path):
    output_of(start_python("-m", "trilith", "compile"))
    compiled = cubins_in(tmp_path)
    output_of(start_python("-m", "trilith", "check"))
    assert cubins_in(tmp_path) == compiled

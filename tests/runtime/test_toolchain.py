"""A compiler that is missing, too old or changed gives an error that says so."""

import ast
import re
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from cuda.bindings import nvrtc
from support.compiling import Recorder
from support.processes import output_of, start_python

import trilith
from trilith._jit import launcher, toolchain
from trilith._jit.triton_compiler import compile_for

WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, trilith
from trilith._check.catalogue import FAMILIES
from trilith._jit import launcher
from trilith._jit.launcher import Recorder

def outcome(call):
    try:
        call()
    except trilith.CompileError as error:
        return "explained" if "Linux or WSL" in str(error) else str(error)
    return "runs"

launcher.current = Recorder(trilith.device_info("sm_90"))
for family, cases in FAMILIES.items():
    outcomes = {outcome(lambda: case.ours(*(draw(torch.Generator()) for draw in case.inputs))) for case in cases}
    print(family, *sorted(outcomes))
print("backward", outcome(trilith.cholesky_ex(torch.eye(3, requires_grad=True)).L.sum().backward))
"""


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(launcher, "current", recorder := Recorder("sm_80"))
    trilith.blas.geam(*torch.ones(2, 3, 3), alpha=2, beta=3)
    return recorder.kernels.pop()


def test_without_triton_every_call_runs_or_says_what_is_missing():
    assert output_of(start_python("-c", WITHOUT_TRITON)).splitlines() == [
        *(f"{family} runs" for family in ("Cholesky", "solves")),
        *(f"{family} explained runs" for family in ("LU", "QR", "spectra")),  # one panel needs no Triton
        *(f"{family} explained" for family in ("products", "level 3", "rows", "attention")),
        "pi0.5 explained runs",  # nor does attention in a cluster
        "backward explained",
    ]


def test_a_triton_that_is_too_old(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.5.1+git0abc")
    with pytest.raises(trilith.CompileError, match=r"Triton 3\.6 or later is needed, but this is 3\.5\.1"):
        toolchain.triton_version()
    monkeypatch.setattr(triton, "__version__", "3.10.0")
    assert toolchain.triton_version() == "3.10.0"


@pytest.mark.parametrize(
    ("built_for", "advice"), [("11.8", "pip install 'cuda-bindings==11.*'"), (None, "PyTorch's CUDA build")]
)
def test_an_nvrtc_that_cannot_be_found(built_for, advice, monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", Mock(side_effect=RuntimeError("no such library")))
    monkeypatch.setattr(torch.version, "cuda", built_for)
    with pytest.raises(trilith.CompileError, match=re.escape(advice)):
        toolchain.nvrtc_version.__wrapped__()


def test_without_cuda_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda", None)
    for first_use in (toolchain.nvrtc_version, launcher._driver):
        with pytest.raises(trilith.CompileError, match="cuda-bindings cannot be imported"):
            first_use.__wrapped__()


def test_a_damaged_entry_in_triton_s_cache(kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_for(kernel, trilith.device_info("sm_80"))
    next(tmp_path.glob("*/geam_kernel.json")).write_text("")
    with pytest.raises(trilith.CompileError, match=r"an entry is damaged.*TRITON_CACHE_DIR"):
        compile_for(kernel, trilith.device_info("sm_80"))


def test_multiply_adds_are_fused_whatever_triton_s_default(kernel, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert "fma.rn.f32" in compile_for(kernel, trilith.device_info("sm_80")).ptx


def test_threads_take_turns_in_triton_s_front_end(kernel, monkeypatch, tmp_path):
    """Up to Python 3.11.7, one of two parses that overlap may raise SystemError."""
    parsing, overlaps = threading.Lock(), []

    def slow_parse(*arguments, real=ast.parse):
        overlaps.append(parsing.locked())
        with parsing:
            time.sleep(0.005)
            return real(*arguments)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_for(kernel, trilith.device_info("sm_80"))  # its imports may add filters
    filters = list(warnings.filters)
    monkeypatch.setattr(ast, "parse", slow_parse)
    monkeypatch.setattr(kernel.function, "hash", None)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: compile_for(kernel, trilith.device_info(name)), ["sm_86", "sm_89", "sm_90"]))
    assert set(overlaps) == {False}
    assert warnings.filters == filters


def test_an_error_in_a_called_function_keeps_its_cause(kernel, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("triton.language.semantic.TritonSemantic.store", Mock(side_effect=ValueError("the cause")))
    with pytest.raises(trilith.CompileError, match=r"(?s)geam_kernel does not compile for sm_80: .*the cause"):
        compile_for(kernel, trilith.device_info("sm_80"))


def test_a_private_name_that_triton_has_lost(kernel, monkeypatch):
    monkeypatch.delattr("triton.compiler.ASTSource")
    with pytest.raises(trilith.CompileError, match=r"Triton \S+ has changed .*ASTSource"):
        compile_for(kernel, trilith.device_info("sm_80"))


@pytest.mark.parametrize(
    ("need", "message"),
    [("global_scratch_size", "scratch memory"), ("profile_scratch_size", "scratch memory"), ("tmem_size", "tensor")],
)
def test_a_kernel_that_needs_what_no_launch_gives_is_refused(kernel, need, message, monkeypatch):
    def needing_more(*arguments, real=triton.compile):
        compiled = real(*arguments)
        return SimpleNamespace(asm=compiled.asm, metadata=compiled.metadata._replace(**{need: 1024}))

    monkeypatch.setattr(triton, "compile", needing_more)
    with pytest.raises(trilith.CompileError, match=message):
        compile_for(kernel, trilith.device_info("sm_80"))

"""The kernels compile for every architecture, and Hopper's machine code has the order that their speed rests on."""

import re

import pytest
import torch
from support.compiling import Recorder, machine_code
from support.transformer import E4M3, a_call_of_each, call, normal

import trilith
from trilith import nn
from trilith._jit import launcher
from trilith._jit.triton_compiler import compile_for
from trilith.nn._norms import add_parts_rms_norm_
from trilith.nn._tiling import WIDEST_ROW

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
ONE_OF_EACH_KERNEL = ["add_rms_norm_", "geglu", "moving rope_cache", "attention", "dynamic quantize_fp8"]
ONE_OF_EACH_KERNEL += ["add_", "add_positions_", "euler_step_", "wide", "rope_cache"]


def images_of(given, architecture, monkeypatch):
    monkeypatch.setattr(launcher, "current", recorder := Recorder(architecture))
    given()
    assert recorder.kernels
    return [compile_for(kernel, trilith.device_info(architecture)) for kernel in recorder.kernels]


def calls(out_dtype):
    residual, parts, style = (normal(*shape, dtype=torch.float32) for shape in ((10, 1024), (16, 10, 1024), (3072,)))
    return a_call_of_each(10, 1024, torch.bfloat16, out_dtype) | {
        "wide": call(nn.layer_norm, normal(2, WIDEST_ROW + 1), out_dtype=out_dtype),
        "parts": call(add_parts_rms_norm_, residual, parts, gate=style[2048:], style=style, out_dtype=out_dtype),
    }


def assert_compile(architecture, forms, monkeypatch):
    device = trilith.device_info(architecture)
    each = calls(E4M3 if device.has_fp8 else None)
    for form in forms:
        if device.has_fp8 or "fp8" not in form:
            for image in images_of(each[form], architecture, monkeypatch):
                assert image.cubin.startswith(b"\x7fELF")
                assert image.uses_pdl == (device.capability >= (9, 0))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_some_kernels_compile_for_each_architecture(architecture, monkeypatch):
    """They take turns, so that each meets one from before Hopper and one from Hopper on."""
    assert_compile(architecture, ONE_OF_EACH_KERNEL[(ARCHITECTURES.index(architecture) + 2) % 3 :: 3], monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_all_kernels_compile_for_each_architecture(architecture, monkeypatch):
    """It needs no GPU, only more time than the other tests have."""
    assert_compile(architecture, ONE_OF_EACH_KERNEL, monkeypatch)


@pytest.mark.parametrize("form", ["layer_norm", "add_rms_norm_", "parts", "geglu", "moving rope_cache"])
def test_all_loads_are_vectors_and_come_before_any_arithmetic_on_them(form, monkeypatch):
    (image,) = images_of(calls(E4M3)[form], "sm_90", monkeypatch)
    code = machine_code(image.cubin)
    loading = code[code.index("LDG") : code.rindex("LDG")]
    assert max(code.index("ACQBULK"), code.index("PREEXIT")) < code.index("LDG")  # the wait, and the invitation
    assert not re.search("FADD|FMUL|FFMA|BAR", loading)
    assert code.count("LDG") - code.count("LDG.E.128") <= 1  # a scale or a position
    assert image.shared_bytes <= 64  # for sums alone

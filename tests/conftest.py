"""Where tests run. A test that takes `device` runs the kernels; one that takes `any_device` also the reference."""

import os
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.emulator import Emulator
from support.plans import forget_plans

import trilith
from trilith._jit import launcher
from trilith._ops.gemm import plan

pytest.register_assert_rewrite("support.compiling", "support.contract", "support.products", "support.systems")
pytest.register_assert_rewrite("support.graphs", "support.spectra")
pytest_plugins = ["support.dropin", "support.memory"]

# With two SMs, a batch of a few matrices already gets the plans that are meant for a full GPU.
EMULATED_GPU = replace(trilith.device_info("sm_90"), sm_count=2)
OLDER_GPU = launcher.Launcher(replace(trilith.device_info("sm_86"), sm_count=2))

KERNEL_PLACES = ["emulator", *(pytest.param(place, marks=pytest.mark.gpu) for place in ("gpu", "gpu-as-sm86"))]


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="fetch GPT-2 (548 MB) for the tests that need it")


def pytest_configure(config):
    os.environ.setdefault("TRILITH_CACHE_DIR", str(config.cache.mkdir("kernels")))
    os.environ.setdefault("TRITON_CACHE_DIR", str(config.cache.mkdir("triton")))
    os.environ["PYTHONPATH"] = str(Path(trilith.__file__).parents[1])  # for the processes that tests start
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seed(request):
    value = zlib.crc32(request.node.nodeid.encode()) >> 1
    torch.manual_seed(value)
    return value


@pytest.fixture
def emulator(monkeypatch, seed):
    """Sends CPU tensors through the kernels."""
    monkeypatch.setattr(launcher, "current", Emulator(EMULATED_GPU, seed))
    return launcher.current


def enter_place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulator")
    elif request.param == "gpu-as-sm86":
        request.getfixturevalue("monkeypatch").setattr(launcher, "current", OLDER_GPU)
    return torch.device("cuda" if request.param.startswith("gpu") else "cpu")


@pytest.fixture(params=KERNEL_PLACES)
def device(request):
    return enter_place(request)


@pytest.fixture(params=["reference", *KERNEL_PLACES[:2]])
def any_device(request):
    return enter_place(request)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def quick_device(request):
    """For tests with too many calls for the emulator."""
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def gpt2_hessian_file(request):
    saved = request.config.cache.mkdir("data") / "gpt2_hessian.npy"
    if not saved.exists():
        if not request.config.getoption("--download"):
            pytest.skip("needs --download")
        from _data import gpt2_hessian  # statsmodels takes a second to import

        np.save(saved, gpt2_hessian().float())
    return saved


@pytest.fixture
def tf32_allowed():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def always_packs(monkeypatch):
    """Sends FP32 products of any size through FP16 planes."""
    for limit in ("PRODUCTS", "REUSE", "DEPTH"):
        monkeypatch.setattr(plan, f"_MIN_{limit}_TO_PACK", 0)
    monkeypatch.setattr(plan, "_packed_microseconds", lambda *_: 0)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def require_type():
    """Skips a test if the GPU, or the one that it acts as, has no FP8 and that is wanted."""

    def require(dtype):
        if dtype.itemsize == 1 and torch.cuda.is_available() and not launcher.current.describe(0).has_fp8:
            pytest.skip("needs FP8")

    return require

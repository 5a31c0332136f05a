"""Fresh interpreters, for what depends on a process's start."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start_python(*arguments, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], **pipes, text=True, env=env)


def start_torchrun(ranks, *arguments):
    """The ranks talk over the loopback interface, and can import `support`."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    return start_python(*torchrun.split(), *arguments, env=variables)


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def assert_sanitizer_finds_nothing(tool, *arguments, kernels=()):
    """Run Python under one of compute-sanitizer's tools; if kernels are named, on those alone."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    sanitizer += ["--report-api-errors", "no"]  # cuda.bindings asks for functions that an older driver lacks
    sanitizer += [word for name in kernels for word in ("--kernel-name", f"kns={name}")]
    if tool == "synccheck":  # it does not find a cluster's barriers by itself
        sanitizer += ["--num-cuda-barriers", "64"]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a stray address would still be PyTorch's
    run = subprocess.run([*sanitizer, sys.executable, *arguments], capture_output=True, env=variables)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()

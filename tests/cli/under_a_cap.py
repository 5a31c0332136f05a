"""Runs `trilith` as under `ulimit -v`. The first argument is the bytes to spare, once its libraries are in."""

import importlib
import resource
import sys

import psutil
import torch

from trilith._cli import main

for library in ("safetensors.torch", "trilith.pi05._server"):
    importlib.import_module(library)
torch.set_num_threads(1)  # OpenMP ends the process if it cannot start a thread
limit = psutil.Process().memory_info().vms + int(sys.argv.pop(1))
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
main()

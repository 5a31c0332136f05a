"""Runs the kernels' own source on CPU tensors: CUDA C++ through g++ and the headers here, Triton interpreted."""

import ctypes
import functools

import torch

import trilith
from support.emulator.compiler import load
from support.emulator.interpreter import interpret
from trilith._jit.kernel import TENSOR_MAP_WORDS
from trilith._jit.launcher import Launcher
from trilith._jit.program import Mark, Memset
from trilith._jit.triton_kernel import TritonLaunch

NAN_BYTE = 0xFF


class Emulator(Launcher):
    """Plans as for the device described, and gives each launch another order of threads."""

    def __init__(self, acting_as, seed=1):
        super().__init__(acting_as)
        self.seed = seed
        self.launches = []
        self._faults = []

    def runs_kernels_on(self, tensor):
        return tensor.device == torch.device("cpu")

    def queue(self, program, device, picked, workspace, stream):
        values = program.by_name(picked, workspace)
        ctypes.memset(workspace, NAN_BYTE, program.workspace_bytes)  # or it may hold an earlier call's right answers
        for launch in self.in_some_order(program.steps):
            if isinstance(launch, Memset):
                ctypes.memset(values[launch.start.name] + launch.start.offset, 0, launch.nbytes)
                continue
            self.launches.append(launch)
            self.seed += 1
            if isinstance(launch, TritonLaunch):
                interpret(launch, values, self.seed)
            else:
                self.emulate(launch, launch.fields(values, encode_tensor_map))

    def in_some_order(self, steps):
        """Of two branches, either may run first."""
        parts = [[]]
        for step in steps:
            parts.append([]) if isinstance(step, Mark) else parts[-1].append(step)
        for other in range(1, len(parts), 3):
            if (self.seed + other) % 2:
                parts[other : other + 2] = parts[other + 1], parts[other]
        return [step for part in parts for step in part]

    def emulate(self, launch, fields):
        assert launch.shared_bytes <= self.describe(0).shared_memory
        run = load(self.source_of(launch.kernel), launch.kernel.entry)
        struct = (ctypes.c_int64 * len(fields))(*fields)
        shape = launch.blocks, launch.threads, launch.shared_bytes, launch.cluster, launch.is_cooperative
        if failure := run((ctypes.c_uint * len(shape))(*shape), self.seed, struct, len(fields)):
            raise trilith.LaunchError(failure.decode())

    def plant(self, right, wrong):
        """Changes a piece of the source from now on. Some kernel that has run must hold it just once."""
        sources = {self.source_of(launch.kernel) for launch in self.launches if not isinstance(launch, TritonLaunch)}
        assert any(source.count(right) == 1 for source in sources)
        self._faults.append((right, wrong))

    def source_of(self, kernel):
        return functools.reduce(lambda source, fault: source.replace(*fault), self._faults, kernel.source())


def encode_tensor_map(tiles, base):
    fields = base + tiles.data.offset, tiles.data.dtype.itemsize, *tiles.shape, *tiles.strides, *tiles.tile
    return bytes((ctypes.c_int64 * TENSOR_MAP_WORDS)(*fields))

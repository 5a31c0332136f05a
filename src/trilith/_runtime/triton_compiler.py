"""A Triton kernel to a loadable image. It needs no GPU and no C compiler, and uses Triton's own disk cache."""

import functools
import re
from collections import namedtuple
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trilith._runtime.arguments import Fixed, leaves, map_leaves
from trilith._runtime.device import DeviceInfo
from trilith._runtime.errors import CompileError
from trilith._runtime.triton_kernel import TritonKernel, Typed

SCRATCH_POINTERS = 2
"""Triton adds these after a kernel's own parameters. Ours leave them null."""


class TritonImage(NamedTuple):
    """A compiled kernel, and what its launches need."""

    entry: str
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    tile_maps: list[dict[str, Any]]
    """How each `TileMap` is to be encoded, in the arguments' order."""
    waits_for_earlier_work: bool


def compile_for(kernel: TritonKernel, device: DeviceInfo) -> TritonImage:
    """Compile within a device's shared memory."""
    name, (major, minor) = kernel.function.__name__, device.capability
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    try:
        compiled = triton.compile(_source_of(kernel), GPUTarget("cuda", 10 * major + minor, 32), options)
    except (triton.TritonError, RuntimeError, OSError) as error:
        raise CompileError(f"{name} does not compile for {device.architecture}: {error}") from error
    about, ptx = compiled.metadata, compiled.asm["ptx"]
    if about.shared > device.shared_memory:
        raise CompileError(f"{name} needs {about.shared} bytes of shared memory, but there are {device.shared_memory}")
    if len(re.findall(rf"^\s*\.param .*\b{about.name}_param_\d+", ptx, re.MULTILINE)) != _parameter_count(kernel):
        raise CompileError(f"Triton {triton.__version__} passes parameters in a way that Trilith does not know")
    tile_maps = getattr(about, "tensordesc_meta", None) or []
    waits = "griddepcontrol.wait" in ptx
    return TritonImage(about.name, compiled.asm["cubin"], ptx, 32 * about.num_warps, about.shared, tile_maps, waits)


def _source_of(kernel: TritonKernel) -> ASTSource:
    signature = tuple(map(_ending_in_a_constant, kernel.signature))
    types = map_leaves(lambda leaf: leaf.name if isinstance(leaf, Typed) else "constexpr", signature)
    known = dict(leaves(signature))
    constants = {path: leaf.value for path, leaf in known.items() if isinstance(leaf, Fixed)}
    multiples = {path: leaf.multiple_of for path, leaf in known.items() if isinstance(leaf, Typed)}
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items() if multiple > 1}
    return ASTSource(kernel.function, dict(zip(kernel.function.arg_names, types, strict=True)), constants, hints)


def _ending_in_a_constant(tree: Any) -> Any:
    """Records with one more field.

    Triton 3.6 renews a record's type only on setting one of its own fields, and sets constants last. Without
    this field it would take the constants of nested records for None, inside every loop and branch.
    """
    if not hasattr(tree, "_fields"):
        return tree
    return _record_type((*tree._fields, "last"))(*map(_ending_in_a_constant, tree), Fixed(None))


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields)


def _parameter_count(kernel: TritonKernel) -> int:
    return SCRATCH_POINTERS + sum(leaf.parameters for _, leaf in leaves(kernel.signature) if isinstance(leaf, Typed))

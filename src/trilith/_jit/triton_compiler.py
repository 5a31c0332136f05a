"""A Triton kernel to a loadable image. It needs no GPU and no C compiler, and uses Triton's own disk cache.

All that Trilith knows of Triton's internals is here: its compiler's entry, its metadata and its calling convention.
"""

import functools
import json
import os
import re
import threading
from collections import namedtuple
from typing import Any, NamedTuple

from trilith._errors import CompileError
from trilith._jit.arguments import Fixed, leaves, map_leaves
from trilith._jit.device import DeviceInfo
from trilith._jit.toolchain import release_of, triton_version
from trilith._jit.triton_kernel import TritonKernel, Typed

SCRATCH_POINTERS = 2
"""Triton adds these after a kernel's own parameters. Ours leave them null."""

_TENSOR_MEMORY_COLUMNS = 512

# Triton's front end is not thread-safe: it swaps the process's warning filters, and calls `ast.parse`, whose state is
# global up to Python 3.11.7. It holds the GIL anyway, and the passes after it still run side by side.
_front_end = threading.Lock()


class TritonImage(NamedTuple):
    """A compiled kernel, and what its launches need."""

    entry: str
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    boxes: list[tuple[tuple[int, ...], int]]
    """For each `TensorMap`, in the arguments' order: what one copy moves, and its swizzle."""
    uses_pdl: bool


def compile_for(kernel: TritonKernel, device: DeviceInfo) -> TritonImage:
    """Compile within a device's shared memory."""
    version, name = triton_version(), kernel.function.__name__
    has_own_assembler = "TRITON_PTXAS_BLACKWELL_PATH" in os.environ
    if device.capability == (11, 0) and release_of(version) < (3, 7) and not has_own_assembler:
        raise CompileError(f"sm_110 needs Triton 3.7 or later, which comes with PyTorch 2.12, but this is {version}")
    try:
        image = _compile(kernel, device)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        raise CompileError(f"Triton {version} has changed in a way that Trilith does not know: {error!r}") from error
    if image.shared_bytes > device.shared_memory:
        raise CompileError(
            f"{name} needs {image.shared_bytes} bytes of shared memory, but there are {device.shared_memory}"
        )
    parameters = re.findall(rf"^\s*\.param .*\b{image.entry}_param_\d+", image.ptx, re.MULTILINE)
    if len(parameters) != _parameter_count(kernel):
        raise CompileError(f"Triton {version} passes parameters in a way that Trilith does not know")
    return image


def _compile(kernel: TritonKernel, device: DeviceInfo) -> TritonImage:
    import triton
    from triton.backends.compiler import GPUTarget

    name, (major, minor) = kernel.function.__name__, device.capability
    # Fused multiply-adds are asked for, since Triton 3.10 no longer makes them by default.
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    source = _source_of(kernel)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", 10 * major + minor, 32), options)
    except (OSError, json.JSONDecodeError) as error:
        cause = getattr(error, "strerror", None) or "an entry is damaged"
        raise CompileError(f"Triton cannot use its cache ({cause}); clear it, or set TRITON_CACHE_DIR") from error
    except (triton.TritonError, RuntimeError) as error:
        raise CompileError(f"{name} does not compile for {device.architecture}: {_innermost(error)}") from error
    about, ptx = compiled.metadata, compiled.asm["ptx"]
    if about.global_scratch_size or about.profile_scratch_size:
        raise CompileError(f"{name} needs scratch memory in Triton {triton.__version__}, and Trilith gives it none")
    if (about.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise CompileError(
            f"{name} needs {about.tmem_size} columns of tensor memory, but there are {_TENSOR_MEMORY_COLUMNS}"
        )
    boxes = [(tuple(each["block_size"]), each["swizzle"]) for each in getattr(about, "tensordesc_meta", None) or []]
    waits = "griddepcontrol.wait" in ptx
    return TritonImage(about.name, compiled.asm["cubin"], ptx, 32 * about.num_warps, about.shared, boxes, waits)


def _source_of(kernel: TritonKernel) -> Any:
    """Hashing and `make_ir` are the front end."""
    from triton.compiler import ASTSource

    class Source(ASTSource):  # type: ignore[misc]
        def make_ir(self, *arguments: Any, **keywords: Any) -> Any:
            with _front_end:
                return super().make_ir(*arguments, **keywords)

    source = Source(kernel.function, *_specialisation_of(kernel))
    with _front_end:
        _hash_callees_first(kernel.function, set())
        source.hash()
    return source


def _innermost(error: BaseException) -> BaseException:
    """For a fault in a called function, Triton's outer errors give only the lines of the calls."""
    return _innermost(error.__cause__) if error.__cause__ else error


def _hash_callees_first(function: Any, seen: set[Any]) -> None:
    """Triton 3.6 keys its cache on the constants of only those callees that it has hashed before.

    So a kernel would be found again only by a process that compiles the same others before it.
    """
    seen.add(function.fn)
    for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
        if isinstance(callee, type(function)) and callee.fn not in seen:
            _hash_callees_first(callee, seen)
    hash(function)


def _specialisation_of(kernel: TritonKernel) -> tuple[dict[Any, Any], ...]:
    """The types of the arguments, the constants among them, and what is known of the others."""
    signature = tuple(map(_ending_in_a_constant, kernel.signature))
    types = map_leaves(lambda leaf: leaf.name if isinstance(leaf, Typed) else "constexpr", signature)
    known = dict(leaves(signature))
    constants = {path: leaf.value for path, leaf in known.items() if isinstance(leaf, Fixed)}
    multiples = {path: leaf.multiple_of for path, leaf in known.items() if isinstance(leaf, Typed)}
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items() if multiple > 1}
    return dict(zip(kernel.function.arg_names, types, strict=True)), constants, hints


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

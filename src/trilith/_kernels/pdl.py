"""Programmatic dependent launch (PDL), by which a kernel starts while the one before it still runs."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def pdl_wait(uses_pdl: tl.constexpr, launches_dependents: tl.constexpr) -> None:
    """Call before touching memory. The launcher uses PDL for a kernel in which it finds this wait."""
    if uses_pdl:
        cuda.gdc_wait()
        if launches_dependents:
            cuda.gdc_launch_dependents()


@triton.jit
def is_skipped(condition: tl.tensor, uses_pdl: tl.constexpr) -> tl.tensor:
    """For `TritonLaunch.only_if`. An earlier kernel sets the condition, so it is read only after the wait."""
    pdl_wait(uses_pdl, False)
    return tl.load(condition) == 0


@triton.jit
def pdl_launch_dependents(uses_pdl: tl.constexpr) -> None:
    """Let the next kernel start even before earlier work is done. It still waits for all of that."""
    if uses_pdl:
        cuda.gdc_launch_dependents()


@triton.jit
def fence_loads(uses_pdl: tl.constexpr) -> None:
    """Call between some loads and their first use, in a kernel that has already launched its dependents.

    To save registers, ptxas holds loads back until others have arrived. It moves none past that instruction, and a
    second one has no other effect.
    """
    if uses_pdl:
        cuda.gdc_launch_dependents()


@triton.jit
def prefetch(at: tl.tensor, wanted: tl.tensor) -> None:
    """Ask L2 for cache lines. It reads no value, so it may come before `pdl_wait`."""
    code: tl.constexpr = "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.s32 $0, 0; }"
    tl.inline_asm_elementwise(code, "=r,l,r", [at, wanted.to(tl.int32)], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch_after(at: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Ask L2 for lines once those of an `earlier` call have come. That is what the call returned, or at first zeros.

    It loads a word of each line, so the addresses must be valid. The word serves only as something to wait for: if it
    happens to be the constant here, a prefetch is left out.
    """
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.s32 p, $2, 0x5a17c3e9; mov.s32 $0, 0;"
        "  @p prefetch.global.L2 [$1]; @p ld.volatile.global.L2::128B.s32 $0, [$1]; }"
    )
    return tl.inline_asm_elementwise(code, "=&r,l,r", [at, earlier], tl.int32, is_pure=False, pack=1)

"""The launches of the second stage, from a band to two diagonals, and of the product with its reflectors."""

from typing import Annotated, NamedTuple

import torch

from trilith._errors import UnsupportedArgumentError
from trilith._jit.arguments import Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._kernels.views import UPPER, Views
from trilith._rounding import divide_up, next_power_of_2
from trilith._tensor.folding import Operand

BAND = WARP

_REGISTER_BYTES = 64  # over an entry's size, the warps whose registers an SM has
_MOST_WARPS, _SHARED_WARPS = 32, 4  # on an SM, with spills; of a thread block that shares its matrix
_LETTERS, _LINES = 3 * BAND + 2, 6  # in a Mailbox; in a Scratch


class ChasedReflectors(NamedTuple):
    """As layout.cuh describes them. Without vectors they are not kept."""

    lines: Annotated[Pointer | int, "Line*"]
    n: int
    positions: int
    matrix_lines: int

    @classmethod
    def in_workspace(cls, workspace: Workspace, matrices: int, n: int, dtype: torch.dtype) -> "ChasedReflectors":
        """Room for those of so many matrices."""
        lines = sum(range(n, 0, -BAND))
        return cls(workspace.take(dtype, matrices * lines * BAND) if matrices else 0, n, divide_up(n, BAND), lines)


class Chase(NamedTuple):
    """The argument of chase.cu."""

    a: Views
    triangles: Views
    d: Annotated[Pointer, "Real*"]
    e: Annotated[Pointer, "Real*"]
    reflectors: ChasedReflectors
    mailboxes: Annotated[Pointer, "Mailbox*"]
    batch: int
    blocks: int


class BackTransform(NamedTuple):
    """The argument of back_transform.cu."""

    vectors: Views
    reflectors: ChasedReflectors
    strips: int


def check_order(n: int, device: DeviceInfo) -> None:
    """All of a matrix's positions must run at once."""
    if n > (most := device.sm_count * _MOST_WARPS * BAND):
        raise UnsupportedArgumentError(f"A has order {n}, but {device.name} can decompose only up to {most}")


def chase(
    device: DeviceInfo, diagonals: Operand, reflectors: ChasedReflectors, a: Operand, triangles: Operand
) -> Program:
    """`triangles` is (sides, batch, positions, 32, 32), and has those of `a`'s blocks that were factored."""
    (sides, batch, positions, *_), size, zeroed = triangles.shape, a.dtype.itemsize, Workspace(is_zeroed=True)
    on_an_sm = max(_REGISTER_BYTES // size, next_power_of_2(divide_up(positions, device.sm_count)))
    warps = positions if positions <= on_an_sm else _SHARED_WARPS
    blocks = divide_up(positions, warps)
    groups = batch if blocks == 1 else min(batch, device.sm_count * (on_an_sm // warps) // blocks)
    mailboxes = zeroed.take(a.dtype, (blocks > 1) * batch * blocks * 2 * _LETTERS)
    scratch_bytes = (_LINES * BAND + 2 * _LETTERS) * size
    defines = {"SINGULAR": sides - 1, "WARPS": on_an_sm, "SCRATCH_BYTES": scratch_bytes}
    kernel = kernel_of("_ops/band/chase.cu", "chase_bulges", Chase, a.dtype, device, **defines)
    launch = Launch(kernel, groups * blocks, warps * WARP, warps * scratch_bytes, is_cooperative=blocks > 1)
    factored, e = Views.of(triangles, BAND * BAND).only(UPPER), diagonals.data + diagonals.strides[0]
    problem = Chase(Views.of_flat(a), factored, diagonals.data, e, reflectors, mailboxes, batch, blocks)
    return Program(launch.given(problem), workspaces=[zeroed])


def back_transform(device: DeviceInfo, vectors: Operand, reflectors: ChasedReflectors) -> Program:
    """For a flat batch with contiguous rows."""
    (batch, n, _), size, positions = vectors.shape, vectors.dtype.itemsize, reflectors.positions
    strips, stage_bytes, most = divide_up(n, WARP), BAND * (BAND + WARP) * size, _REGISTER_BYTES // size
    # A warp keeps two blocks behind the one before. Even on a full GPU some help: each finds its rows in the cache.
    to_fill = min(divide_up(most * device.sm_count, batch * strips), divide_up(positions, 2))
    warps = min(
        max(to_fill, min(_SHARED_WARPS, positions // 8)), most, (device.shared_memory - 4 * WARP) // stage_bytes
    )
    path = "_ops/band/back_transform.cu"
    kernel = kernel_of(path, "back_transform", BackTransform, vectors.dtype, device, WARPS=most)
    launch = Launch(kernel, batch * strips, warps * WARP, 4 * WARP + warps * stage_bytes)
    return Program(launch.given(BackTransform(Views.of_flat(vectors), reflectors, strips)))

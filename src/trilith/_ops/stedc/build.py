"""The program of divide and conquer. Its values do not depend on its vectors, which products carry up the tree."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import Launch
from trilith._jit.program import Program
from trilith._kernels.launches import WARP, kernel_of
from trilith._ops.gemm.build import build as gemm
from trilith._rounding import divide_up, next_power_of_2, round_up
from trilith._tensor.folding import Operand

_THREADS, _PHASES = 128, 3
_RECORD_ENTRIES = 8, 2, 4, 4  # of a Node, a Pole, a Root and a Term


class Spectra(NamedTuple):
    """Where a batch's eigenvalues or singular values go."""

    batch: int
    is_singular: bool
    values: Pointer
    info: Pointer
    notes: Pointer | int = 0
    """From `lascl`, if that scaled the matrices."""

    @property
    def sides(self) -> int:
        """How many sets of vectors a matrix has."""
        return 1 + self.is_singular


class Tree(NamedTuple):
    """Part of both kernels' arguments."""

    d: Annotated[Pointer, "Real*"]
    e: Annotated[Pointer, "Real*"]
    shifts: Annotated[Pointer, "int*"]
    nodes: Annotated[Pointer, "Node*"]
    poles: Annotated[Pointer, "Pole*"]
    roots: Annotated[Pointer, "Root*"]
    terms: Annotated[Pointer, "Term*"]
    batch: int
    n: int
    places: int


class Leaves(NamedTuple):
    """The argument of leaves.cu."""

    tree: Tree
    size: int
    vectors: Annotated[Pointer, "Real*"]


class Level(NamedTuple):
    """The argument of level.cu."""

    tree: Tree
    size: int
    phase: int
    columns: Annotated[Pointer, "Real*"]
    pitch: int
    order: Annotated[Pointer, "int*"]
    values: Annotated[Pointer, "Real*"]
    info: Annotated[Pointer, "int*"]
    notes: Annotated[Pointer | int, "int*"]


def stedc(device: DeviceInfo, diagonals: Operand, spectra: Spectra, vectors: Operand | None) -> Program:
    """For an order above 32. `diagonals` is (2, batch, n), and `vectors` has its right side before its left.

    `vectors` is (sides * batch, n, n), with contiguous rows.
    """
    (_, batch, n), dtype, workspace = diagonals.shape, diagonals.dtype, Workspace()
    leaves = next_power_of_2(divide_up(n, WARP))
    leaf = round_up(divide_up(n, leaves), ALIGNMENT // dtype.itemsize)
    places, members = leaf * leaves, vectors.shape[0] if vectors else 0
    shifts, order = workspace.take(torch.int32, batch), workspace.take(torch.int32, batch * n)
    nodes, poles, roots, terms = (workspace.take(dtype, batch * places * entries) for entries in _RECORD_ENTRIES)
    tree = Tree(diagonals.data, diagonals.data + batch * n, shifts, nodes, poles, roots, terms, batch, n, places)
    defines = {"SINGULAR": int(spectra.is_singular), "VECTORS": int(bool(vectors))}

    # Levels write to these in turn, the last but one to the first.
    turns = [workspace.take(dtype, members * places * places // share) for share in (2, 4)]
    pitch = vectors.strides[1] if vectors else 0
    columns = workspace.take(dtype, members * max(n * pitch, places * places // 2))

    def halves(data: Pointer, half: int, width: int) -> Operand:
        return Operand(data, (members * places // half, half, width), (half * width, width, 1))

    def vectors_of(size: int) -> Pointer:
        return turns[(places // size).bit_length() % 2]

    def merges(size: int) -> Iterator[Launch | Program]:
        kernel = kernel_of("_ops/stedc/level.cu", "stedc_level", Level, dtype, device, **defines)
        launch, half, is_last = (
            Launch(kernel, divide_up(batch * places, _THREADS), _THREADS, 0),
            size // 2,
            size == places,
        )
        results = order, spectra.values, spectra.info, spectra.notes
        for phase in range(_PHASES - (is_last and not vectors)):
            yield launch.given(Level(tree, size, phase, columns, pitch if is_last else size, *results))
        if vectors and is_last:
            yield _last_product(device, vectors, halves(vectors_of(half), half, half), vectors._replace(data=columns))
        elif vectors:
            out, b = (halves(each, half, size) for each in (vectors_of(size), columns))
            yield gemm(device, out, a=halves(vectors_of(half), half, half), b=b, dtype=dtype)

    kernel = kernel_of("_ops/stedc/leaves.cu", "stedc_leaves", Leaves, dtype, device, **defines)
    column_bytes = (spectra.sides if vectors else 1) * (WARP * dtype.itemsize + ALIGNMENT)
    shared_bytes = WARP * (sum(_RECORD_ENTRIES[1:]) * dtype.itemsize + column_bytes)
    first = Launch(kernel, batch * leaves, WARP, shared_bytes).given(Leaves(tree, leaf, vectors_of(leaf)))
    steps = (step for level in range(1, leaves.bit_length()) for step in merges(leaf << level))
    return Program(first, *steps, workspaces=[workspace])


def _last_product(device: DeviceInfo, out: Operand, halves: Operand, columns: Operand) -> Program:
    """The second half may be the shorter."""
    half, n = halves.shape[-1], out.shape[-1]

    def of_half(which: int, rows: int) -> Program:
        own, b = (each.viewed(lambda x: x.narrow(1, which * half, rows)) for each in (out, columns))
        return gemm(device, own, a=halves.viewed(lambda x: x[which::2, :rows, :rows]), b=b, dtype=out.dtype)

    return Program(of_half(0, half), of_half(1, n - half))

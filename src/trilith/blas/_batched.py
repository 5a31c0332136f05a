"""Products of matrices that lie anywhere in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith._jit import launcher
from trilith._jit.arguments import ALIGNMENT
from trilith._kernels.memory import TABLE_ENTRIES, write_table
from trilith._ops.gemm.build import build_listed
from trilith._tensor.checks import Array, Precision, Scalar, as_operand, as_writable, check_alike, product_shape
from trilith._tensor.layouts import overlapping_pairs
from trilith._tensor.outputs import Output
from trilith._torch.call_cache import writes
from trilith._torch.internals import is_plain_call, memory_of
from trilith._torch.operation import check_apart, launch
from trilith.blas._arguments import Update, checked_update
from trilith.blas._products import gemm


@writes("c_list")
def gemm_batched(
    a_list: Sequence[Array],
    b_list: Sequence[Array],
    c_list: Sequence[Array] | None = None,
    *,
    alpha: Scalar = 1,
    beta: Scalar = 0,
    precision: Precision = "full",
    out_dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """Update each `c` in place to `alpha * a @ b + beta * c`, in one product kernel, and return the list of them.

    The lists have one length, and a list's matrices have one shape, type and device. Inputs may repeat; no `c` may
    overlap anything. Without `c_list` the results are new. The other arguments are as for `gemm`.
    """
    a = _as_matrices("a_list", a_list, a_list)
    b, c = _as_matrices("b_list", b_list, a), None if c_list is None else _as_matrices("c_list", c_list, a)
    if not a:
        return []
    check_alike("b_list", b[0], "a_list", a[0])
    shape = product_shape(a[0].shape, b[0].shape, "a_list @ b_list")
    firsts, c_name = {"a_list[0]": a[0], "b_list[0]": b[0]}, "c_list[0]" if c else "c_list"
    update = checked_update(firsts, shape, c[0] if c else None, alpha, beta, precision, out_dtype, c_name)
    is_plain = is_plain_call(*a, *b, *(c or ()), update.alpha, update.beta)
    if c:
        _check_outputs(a, b, c, update, is_plain)

    if is_plain and launcher.current.runs_kernels_on(a[0]) and all(map(_share_strides, (a, b, c or a))):
        results = c or list(a[0].new_empty((len(a), *shape), dtype=update.dtype))
        _multiply_where_they_lie(a, b, results, update)
        return results
    with torch.autocast("cpu", enabled=False):  # there `stack` refuses float16
        stacks = torch.stack(a), torch.stack(b), torch.stack(c) if c else None
    products = list(gemm(*stacks, alpha=alpha, beta=beta, precision=precision, out_dtype=update.dtype))
    return [matrix.copy_(product) for matrix, product in zip(c, products, strict=True)] if c else products


def _as_matrices(name: str, given: Sequence[Array], a_list: Sequence[Array]) -> list[Tensor]:
    if not isinstance(given, (list, tuple)):
        raise ArgumentTypeError(f"{name} is a {type(given).__name__}, but a list of matrices is needed")
    if len(given) != len(a_list):
        raise ArgumentError(f"{name} has {len(given)} matrices, but a_list has {len(a_list)}")
    matrices: list[Tensor] = []
    for index, value in enumerate(given):
        item = f"{name}[{index}]"
        matrices.append(as_operand(item, as_writable(item, value) if name == "c_list" else value, 2))
        matrix, first = matrices[-1], matrices[0]
        if matrix.ndim != 2:
            raise ArgumentError(f"{item} has shape {tuple(matrix.shape)}, but must be one matrix")
        if (matrix.shape, matrix.dtype, matrix.device) != (first.shape, first.dtype, first.device):
            raise ArgumentError(
                f"{item} is {matrix.dtype} of shape {tuple(matrix.shape)} on {matrix.device}, "
                f"but a list needs matrices of one type, shape and device"
            )
    return matrices


def _check_outputs(a: list[Tensor], b: list[Tensor], c: list[Tensor], update: Update, is_plain: bool) -> None:
    for index, matrix in enumerate(c):
        check_apart(
            [Output(f"c_list[{index}]", matrix, matrix.shape)], {"alpha": update.alpha, "beta": update.beta}, {}
        )
    memories = [*c, *a, *b] if is_plain else [*map(memory_of, (*c, *a, *b))]
    if pair := next(overlapping_pairs(memories, written=len(c)), None):
        one, other = (f"{'cab'[index // len(c)]}_list[{index % len(c)}]" for index in pair)
        raise ArgumentError(f"{one} overlaps {other}, but needs memory of its own")


def _share_strides(matrices: list[Tensor]) -> bool:
    return len({matrix.stride() for matrix in matrices}) == 1


def _multiply_where_they_lie(a: list[Tensor], b: list[Tensor], c: list[Tensor], update: Update) -> None:
    """The kernel sees each list as its first matrix, broadcast, with a table of offsets."""
    if c[0].numel() == 0:
        return
    a_batch, b_batch, c_batch = (matrices[0].expand(len(a), -1, -1) for matrices in (a, b, c))
    product = update._replace(addend=None if update.c is None else c_batch).product(a_batch, b_batch)
    lists = {"a": a, "b": b, "out": c} | ({} if product.addend is None else {"addend": c})
    listed, offsets = [], []
    for name, matrices in lists.items():
        distances = [(matrix.data_ptr() - matrices[0].data_ptr()) // matrix.itemsize for matrix in matrices]
        unit = 1 if any(distance % ALIGNMENT for distance in distances) else ALIGNMENT
        listed.append((name, unit))
        offsets += [distance // unit for distance in distances]
    torch.autograd.graph.increment_version(c)
    table = c[0].new_empty(len(offsets), dtype=torch.int64)
    for first in range(0, len(offsets), TABLE_ENTRIES):
        launch(write_table, to=table[first:], entries=offsets[first : first + TABLE_ENTRIES])
    launch(build_listed, out=c_batch, offsets=table, listed=listed, **product._asdict())

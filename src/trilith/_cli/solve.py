"""`trilith solve`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor

from trilith import linalg
from trilith._cli import files
from trilith._cli.console import CommandError, DeviceOption, choose_device, remark_if_no_gpu
from trilith._cli.files.format import Key
from trilith._cli.matrices import (
    FORMATS,
    OutputOption,
    TypeOption,
    check_memory,
    first_index,
    hint_for,
    name_matrix,
    refuse_entries,
    report,
    timed,
    working_type,
)
from trilith._tensor.dtypes import power_of_two_below
from trilith._tensor.layouts import broadcast_batch
from trilith.linalg._general import is_taken_for_vectors

_CHECKED_BYTES = 8  # errors are measured in float64
_PERTURBATIONS = 4
_NO_DIGIT_IS_RIGHT = 0.1


class _Outcome(NamedTuple):
    x: Tensor
    seconds: float
    errors: dict[str, Tensor]
    ranks: Tensor | None = None


def solve(
    a_file: Annotated[Path, typer.Argument(metavar="A", help=f"The matrices. {FORMATS}")],
    b_file: Annotated[Path, typer.Argument(metavar="B", help="The right-hand sides: a vector, or columns.")],
    output: OutputOption,
    a_key: Annotated[str | None, typer.Option(help="Which tensor of a .safetensors file is A.")] = None,
    b_key: Annotated[str | None, typer.Option(help="Which is B.")] = None,
    dtype: TypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Solve A X = B, by LU or least squares."""
    target = choose_device(device)
    files.check_destination(output, a_file, b_file)

    def admit_a(shape: tuple[int, ...], _: torch.dtype) -> None:
        if len(shape) < 2:
            raise CommandError(f"{a_file}: its shape is {shape}, but a matrix or a batch of them is needed")
        check_memory(f"{a_file}: shape {shape}", [shape], _CHECKED_BYTES, target)

    def admit_b(shape: tuple[int, ...], _: torch.dtype) -> None:
        solution = _shape_of_solution(a, shape, b_file)
        check_memory(f"a solution of shape {solution}", [a.shape, shape, solution], _CHECKED_BYTES, target)
        files.check_room(output, solution)

    a = files.read(a_file, Key("--a-key", a_key), admit_a)
    b = files.read(b_file, Key("--b-key", b_key), admit_b)
    working = working_type(torch.promote_types(a.dtype, b.dtype), dtype)
    shape, a, b = _shape_of_solution(a, b.shape, b_file), a.to(target), b.to(target)
    are_vectors = is_taken_for_vectors(b.shape, a)
    _check_entries(a, working, a_file)
    _check_entries(b, working, b_file, are_vectors)
    b, unfolded = _folded(a, b[..., None] if are_vectors else b)
    x, seconds, errors, ranks = (_by_lu if a.shape[-1] == a.shape[-2] else _by_least_squares)(a, b, working, a_file)
    solution = unfolded(x).reshape(shape).contiguous()
    files.write(output, "X", solution.cpu())
    remark_if_no_gpu(device)
    report(solution, seconds, **errors)
    if ranks is not None and ranks.numel():
        _report_rank(ranks, min(a.shape[-2:]), working)


def _report_rank(ranks: Tensor, full: int, working: torch.dtype) -> None:
    """The least, and whose it is."""
    least = int(ranks.min())
    where = f", for {name_matrix(at)}" if least < full and (at := first_index(ranks == least)) else ""
    typer.echo(f"rank            {least} of {full}{where}{hint_for(working) if least < full else ''}")


def _by_lu(a: Tensor, b: Tensor, working: torch.dtype, file: Path) -> _Outcome:
    matrices, sides = a.to(working), b.to(working)
    (x, info), seconds = timed(lambda: linalg.solve_ex(matrices, sides), a.device)
    if (at := first_index(info != 0)) is not None:
        problem = f"is singular: its pivot number {int(info[at])} is zero"
        raise CommandError(f"{file}: {name_matrix(at)} {problem}{hint_for(working)}")
    backward, estimated = _errors(a.double(), b.double(), x, matrices)
    _refuse_meaningless(x, b, backward, estimated, file)
    return _Outcome(x, seconds, {"backward": backward, "estimated": estimated})


def _by_least_squares(a: Tensor, b: Tensor, working: torch.dtype, file: Path) -> _Outcome:
    """The residual error is each column's, as a share of its right-hand side's norm."""
    matrices, sides = a.to(working), b.to(working)
    fit, seconds = timed(lambda: linalg.lstsq(matrices, sides), a.device)
    x, unit = fit.solution, _largest(b.double())[..., None, :] if b.numel() else 1
    residual, whole = ((each / unit).norm(dim=-2) for each in (b - a.double() @ x.double(), b.double()))
    errors = (residual / whole).masked_fill(~b.any(-2), 0)
    if (x.numel() and b.numel() and _has_underflowed(x, a.double(), b.double())) or not errors.isfinite().all():
        raise CommandError(f"{file}: the solution is beyond the range of {torch.finfo(working).dtype}")
    return _Outcome(x, seconds, {"residual": errors}, fit.rank)


def _has_underflowed(x: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether a column is so large that its unknown matters even below the normal numbers."""
    tiny, sides = torch.finfo(x.dtype).tiny, _largest(b)[..., None, :]
    return bool(((sides > 0) & (sides / _largest(a)[..., None] < tiny) & (x.abs() < tiny)).any())


def _shape_of_solution(a: Tensor, shape: tuple[int, ...], file: Path) -> tuple[int, ...]:
    (n, unknowns), are_vectors = a.shape[-2:], is_taken_for_vectors(shape, a)
    columns = (*shape, 1) if are_vectors else shape
    if len(columns) < 2 or columns[-2] != n:
        raise CommandError(f"{file}: its shape is {shape}, but A needs a vector of {n} entries, or columns of {n} rows")
    if (batch := broadcast_batch(a.shape, columns)) is None:
        raise CommandError(f"{file}: its shape is {shape}, but its batch must broadcast with {tuple(a.shape[:-2])}")
    return (*batch, unknowns) if are_vectors else (*batch, unknowns, columns[-1])


def _check_entries(stored: Tensor, dtype: torch.dtype, file: Path, are_vectors: bool = False) -> None:
    refuse_entries(~stored.isfinite(), stored, str(file), "is not finite")
    refuse_entries(stored.to(dtype).isinf(), stored, str(file), "is too large for float32")
    if (stored.dtype, dtype) == (torch.float64, torch.float32) and stored.numel():
        # An entry may underflow beside a larger one, but a whole column would leave another system to solve.
        is_lost = stored.abs().amax(-1 if are_vectors else -2, keepdim=True) < torch.finfo(dtype).tiny
        subject = "is" if stored.ndim == 1 else "has a row" if are_vectors else "has a column"
        refuse_entries(is_lost & (stored != 0), stored, str(file), f"{subject} too small for float32")


def _folded(a: Tensor, b: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """B with A's own batch, and the way back. Members that share a matrix become further columns.

    PyTorch's products and solves would copy the matrix for each.
    """
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    own = (1,) * (len(batch) + 2 - a.ndim) + a.shape[:-2]
    shared = [axis for axis, size in enumerate(own) if size == 1]
    last = list(range(-len(shared), 0))
    moved = b.expand(*batch, -1, -1).movedim(shared, last)
    columns = math.prod(moved.shape[len(batch) - len(shared) + 1 :])
    unfolded, rows_axis = list(moved.shape), len(batch) - len(shared)
    unfolded[rows_axis] = a.shape[-1]
    return moved.reshape(*a.shape[:-1], columns), lambda x: x.reshape(unfolded).movedim(last, shared)


def _errors(a: Tensor, b: Tensor, x: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """For each column: the backward error against the files' own numbers, and an estimate of the relative error.

    That is how far the column moves under its residual, and a rounding of random sign in each row.
    """
    if not x.numel():
        return x, x
    unit = power_of_two_below(_largest(b)[..., None, :].clamp(min=torch.finfo(b.dtype).tiny))  # keeps the sums in range
    dtype, b, x = x.dtype, b / unit, x.double() / unit
    residual, sizes = b - a @ x, a.abs() @ x.abs() + b.abs()
    factors, pivots, _ = linalg.lu_factor_ex(matrices)
    generator, moves = torch.Generator(x.device).manual_seed(0), []
    for _ in range(_PERTURBATIONS):
        roundings = torch.empty_like(sizes).normal_(0, torch.finfo(dtype).eps, generator=generator)
        moves.append(_largest(linalg.lu_solve(factors, pivots, (residual + roundings * sizes).to(dtype))))
    is_zero = _largest(b) == 0
    estimated = torch.stack(moves).amax(0) / _largest(x)
    return (_largest(residual) / _largest(sizes)).masked_fill(is_zero, 0), estimated.masked_fill(is_zero, 0)


def _largest(columns: Tensor) -> Tensor:
    return columns.abs().amax(-2)


def _refuse_meaningless(x: Tensor, b: Tensor, backward: Tensor, estimated: Tensor, file: Path) -> None:
    if (at := first_index(~(estimated < _NO_DIGIT_IS_RIGHT))) is None:
        return
    info, which = torch.finfo(x.dtype), name_matrix(at[:-1])
    if not info.tiny <= _largest(x)[at] <= info.max or _largest(b)[at] < info.tiny:
        problem = f"with {which}, the solution is beyond the range of {info.dtype}"
    elif backward[at] > math.sqrt(info.eps):
        problem = f"LU is unstable for {which}: the backward error is {backward[at]:.1e}"
    else:
        problem = f"{which} is singular to working precision{hint_for(x.dtype)}"
    raise CommandError(f"{file}: {problem}")

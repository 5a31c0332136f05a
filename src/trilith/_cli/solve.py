"""`trilith solve`."""

from pathlib import Path
from typing import Annotated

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
    check_square,
    first_index,
    hint_for,
    name_matrix,
    refuse_entries,
    report,
    timed,
    working_type,
)
from trilith._tensor.layouts import broadcast_batch

_CHECKED_BYTES = 8  # errors are measured in float64
_PERTURBATIONS = 4
_NO_DIGIT_IS_RIGHT = 0.1


def solve(
    a_file: Annotated[Path, typer.Argument(metavar="A", help=f"The square matrices. {FORMATS}")],
    b_file: Annotated[Path, typer.Argument(metavar="B", help="The right-hand sides: a vector, or columns.")],
    output: OutputOption,
    a_key: Annotated[str | None, typer.Option(help="Which tensor of a .safetensors file is A.")] = None,
    b_key: Annotated[str | None, typer.Option(help="Which is B.")] = None,
    dtype: TypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Solve A X = B, by LU with partial pivoting."""
    target = choose_device(device)
    files.check_destination(output, a_file, b_file)

    def admit_a(shape: tuple[int, ...], _: torch.dtype) -> None:
        check_square(a_file, shape)
        check_memory(f"{a_file}: shape {shape}", [shape], _CHECKED_BYTES, target)

    def admit_b(shape: tuple[int, ...], _: torch.dtype) -> None:
        solution = _shape_of_solution(a, shape, b_file)
        check_memory(f"a solution of shape {solution}", [a.shape, solution, solution], _CHECKED_BYTES, target)
        files.check_room(output, solution)

    a = files.read(a_file, Key("--a-key", a_key), admit_a)
    b = files.read(b_file, Key("--b-key", b_key), admit_b)
    working = working_type(torch.promote_types(a.dtype, b.dtype), dtype)
    shape, a, b = _shape_of_solution(a, b.shape, b_file), a.to(target), b.to(target)
    matrices, sides = _in_type(a, working, a_file), _in_type(b, working, b_file)
    if _are_vectors(a, b.shape):
        b, sides = b[..., None], sides[..., None]
    # With as many dimensions as A, columns cannot be taken for vectors.
    sides = sides[(None,) * (a.ndim - sides.ndim)]

    (x, info), seconds = timed(lambda: linalg.solve_ex(matrices, sides), target)
    if (at := first_index(info != 0)) is not None:
        problem = f"is singular: its pivot number {int(info[at])} is zero"
        raise CommandError(f"{a_file}: {name_matrix(at)} {problem}{hint_for(working)}")
    backward, estimated = _errors(a.double(), b.double(), x, matrices)
    _refuse_meaningless(x, estimated, a_file)
    files.write(output, "X", x.reshape(shape).contiguous().cpu())
    remark_if_no_gpu(device)
    report(x.reshape(shape), seconds, backward=backward, estimated=estimated)


def _are_vectors(a: Tensor, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or shape == a.shape[:-1]


def _shape_of_solution(a: Tensor, shape: tuple[int, ...], file: Path) -> tuple[int, ...]:
    n, are_vectors = a.shape[-1], _are_vectors(a, shape)
    columns = (*shape, 1) if are_vectors else shape
    if len(columns) < 2 or columns[-2] != n:
        raise CommandError(f"{file}: its shape is {shape}, but A needs a vector of {n} entries, or columns of {n} rows")
    if (batch := broadcast_batch(a.shape, columns)) is None:
        raise CommandError(f"{file}: its shape is {shape}, but its batch must broadcast with {tuple(a.shape[:-2])}")
    return (*batch, n) if are_vectors else (*batch, *columns[-2:])


def _in_type(stored: Tensor, dtype: torch.dtype, file: Path) -> Tensor:
    refuse_entries(~stored.isfinite(), stored, str(file), "is not finite")
    converted = stored.to(dtype)
    refuse_entries(converted.isinf(), stored, str(file), "is too large for float32")
    return converted


def _errors(a: Tensor, b: Tensor, x: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """For each column: the backward error against the files' own numbers, and an estimate of the relative error.

    That is how far the column moves under its residual, and a rounding of random sign in each row.
    """
    if not x.numel():
        return x, x
    residual, sizes = b - a @ x.double(), a.abs() @ x.double().abs() + b.abs()
    factors, pivots, _ = linalg.lu_factor_ex(matrices)
    generator, moves = torch.Generator(x.device).manual_seed(0), []
    for _ in range(_PERTURBATIONS):
        roundings = torch.empty_like(sizes).normal_(0, torch.finfo(x.dtype).eps, generator=generator)
        moves.append(_largest(linalg.lu_solve(factors, pivots, (residual + roundings * sizes).to(x.dtype))))
    is_zero = _largest(b) == 0
    estimated = torch.stack(moves).amax(0) / _largest(x)
    return (_largest(residual) / _largest(sizes)).masked_fill(is_zero, 0), estimated.masked_fill(is_zero, 0)


def _largest(columns: Tensor) -> Tensor:
    return columns.abs().amax(-2)


def _refuse_meaningless(x: Tensor, estimated: Tensor, file: Path) -> None:
    type_name = str(x.dtype).removeprefix("torch.")
    if x.numel() and (at := first_index(~x.isfinite().all(-2) | (~estimated.isfinite() & (_largest(x) == 0)))):
        raise CommandError(f"{file}: with {name_matrix(at[:-1])}, the solution is beyond the range of {type_name}")
    if (at := first_index(~(estimated < _NO_DIGIT_IS_RIGHT))) is not None:
        problem = "is singular to working precision: no digit of the solution can be trusted"
        raise CommandError(f"{file}: {name_matrix(at[:-1])} {problem}{hint_for(x.dtype)}")

"""`trilith cholesky`."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from trilith._bench.accuracy import backward_errors
from trilith._cli import files
from trilith._cli.console import CommandError, DeviceOption, choose_device, remark, remark_if_no_gpu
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
from trilith._cli.symmetry import symmetric_matrices
from trilith.linalg import cholesky_ex


def cholesky(
    file: Annotated[Path, typer.Argument(metavar="FILE", help=FORMATS)],
    output: OutputOption,
    upper: Annotated[bool, typer.Option("--upper", help="Write U with A = U^T U, not L with A = L L^T.")] = False,
    key: Annotated[str | None, typer.Option(help="Which tensor of a .safetensors file to read.")] = None,
    dtype: TypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Factor the symmetric positive definite matrices in a file."""
    target = choose_device(device)
    files.check_destination(output, file)

    def admit(shape: tuple[int, ...], stored_type: torch.dtype) -> None:
        check_square(file, shape)
        element_bytes = max(stored_type.itemsize, working_type(stored_type, dtype).itemsize)
        check_memory(f"{file}: shape {shape}", [shape], element_bytes, target)
        files.check_room(output, shape)

    stored = files.read(file, Key("--key", key), admit).to(target)
    matrices, about_symmetry = symmetric_matrices(stored, str(file), upper)
    working = matrices.to(working_type(stored.dtype, dtype))
    if working.itemsize < matrices.itemsize:
        _check_range(working, matrices, file)
    factors, seconds = _factor(working, file, upper)
    errors = backward_errors(matrices, factors, upper=upper)
    files.write(output, "U" if upper else "L", factors.cpu())

    remark_if_no_gpu(device)
    if about_symmetry:
        remark(about_symmetry)
    report(factors, seconds, backward=errors)


def _check_range(narrowed: Tensor, stored: Tensor, file: Path) -> None:
    refuse_entries(narrowed.isinf(), stored, str(file), "is too large for float32")
    diagonal = stored.diagonal(dim1=-2, dim2=-1)
    underflows = (diagonal > 0) & (diagonal < torch.finfo(narrowed.dtype).tiny)
    refuse_entries(underflows.diag_embed(), stored, str(file), "is too small for float32")


def _factor(matrices: Tensor, file: Path, upper: bool) -> tuple[Tensor, float]:
    """Row-major factors, and the seconds that they took."""
    out = matrices.new_empty(matrices.shape), matrices.new_empty(matrices.shape[:-2], dtype=torch.int32)
    (factors, info), seconds = timed(lambda: cholesky_ex(matrices, upper=upper, out=out), matrices.device)
    if (at := first_index(info != 0)) is not None:
        raise CommandError(
            f"{file}: {name_matrix(at)} is not positive definite: "
            f"its leading minor of order {int(info[at])} is not positive{hint_for(matrices.dtype)}"
        )
    return factors, seconds

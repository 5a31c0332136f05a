"""The `trilith` command."""

import sys
from typing import Annotated

import torch
import typer

from trilith._cli import bench, calibrate, check, cholesky, run, serve, solve, verify
from trilith._cli.compile import compile_kernels
from trilith._cli.console import CommandError, remark
from trilith._errors import TrilithError
from trilith._jit.toolchain import VERSION

app = typer.Typer(
    help="Dense linear algebra on NVIDIA tensor cores.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(cholesky.cholesky)
app.command()(solve.solve)
app.command()(check.check)
app.command("compile")(compile_kernels)
app.command()(bench.bench)
app.command(context_settings=run.PARSING)(run.run)
app.command()(serve.serve)
app.command()(calibrate.calibrate)
app.command()(verify.verify)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"trilith {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. What the user can put right ends it with one line and status 1."""
    try:
        app(prog_name="trilith")
    except (CommandError, TrilithError, OSError) as error:
        remark(str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError, ImportError) as error:
        if not _is_out_of_memory(error):
            raise
        remark("the work does not fit in memory")
        sys.exit(1)


def _is_out_of_memory(error: Exception) -> bool:
    """Only the words tell when PyTorch cannot allocate on the CPU or map a file, or a library cannot be loaded."""
    signs = ("can't allocate memory", "Cannot allocate memory", "std::bad_alloc", "failed to map segment")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error) for sign in signs)

"""The `trilith` command."""

import sys

import torch
import typer

from trilith._cli import bench, check, cholesky, run, serve
from trilith._cli.console import CommandError, remark
from trilith._runtime.errors import TrilithError

app = typer.Typer(
    help="Dense linear algebra on NVIDIA tensor cores.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(cholesky.cholesky)
app.command()(check.check)
app.command()(bench.bench)
app.command(context_settings=run.PARSING)(run.run)
app.command()(serve.serve)


def main() -> None:
    """Run a command. What the user can put right ends it with one line and status 1."""
    try:
        app(prog_name="trilith")
    except (CommandError, TrilithError, OSError) as error:
        remark(str(error))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, (MemoryError, torch.OutOfMemoryError)) and "can't allocate memory" not in str(error):
            raise  # on the CPU, PyTorch has no type of its own for that
        remark("the work does not fit in memory")
        sys.exit(1)

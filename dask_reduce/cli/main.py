"""The `dask-reduce` command."""

import io
import sys

import typer

from dask_reduce.cli.collector import sparing_modules
from dask_reduce.cli.commands import (
    apply,
    bin,
    dependencies,
    pca,
    profile,
    rank,
    run,
    sample,
    tree,
    verify,
)
from dask_reduce.cli.execution import with_execution_options
from dask_reduce.cli.interrupts import stopping_on_signals
from dask_reduce.cli.text import printable
from dask_reduce.errors import ReduceError

app = typer.Typer(
    help="Shrink datasets larger than memory: fewer columns, fewer values, fewer rows.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    run.run,
    apply.apply,
    verify.verify,
    profile.profile,
    rank.rank,
    tree.tree,
    bin.bin,
    pca.pca,
    sample.sample,
    dependencies.dependencies,
):
    app.command()(with_execution_options(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        with stopping_on_signals(), sparing_modules():
            app(prog_name="dask-reduce")
    except ReduceError as error:
        sys.exit(f"Error: {printable(str(error))}")

"""`apply`: a saved plan on other data."""

from pathlib import Path
from typing import Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import (
    Csv,
    Data,
    OutputFolder,
    Overwrite,
    read_data,
)


def apply(
    plan: Annotated[Path, typer.Argument(help="A saved plan.")],
    data: Data,
    output: OutputFolder,
    overwrite: Overwrite = False,
    csv: Csv = None,
) -> None:
    """Give other data a plan's columns and values, keeping every row. Writes FOLDER/*.parquet."""
    from dask_reduce.cli import display
    from dask_reduce.pipeline.jobs import apply_job

    fitted, lake = dr.load(plan), read_data(data, csv)
    with display.progress():
        written = apply_job(fitted, lake, output, overwrite)
    display.sizes(lake, written, output)

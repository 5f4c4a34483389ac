"""`run` and `apply`: the main job, and its reuse."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dask_reduce as dr
from dask_reduce.cli.options import (
    Bins,
    Csv,
    Data,
    OutputFolder,
    Overwrite,
    Seed,
    Target,
    read_data,
)


def _patterns(help_: str) -> Any:
    return typer.Option(metavar="GLOB", help=f"{help_} May be repeated.")


def run(
    data: Data,
    output: OutputFolder,
    target: Target = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Sample this many rows.")] = None,
    features: Annotated[
        int | None, typer.Option(min=1, help="Keep only the best features.")
    ] = None,
    bins: Bins = 32,
    exclude: Annotated[list[str] | None, _patterns("Columns to remove.")] = None,
    keep: Annotated[list[str] | None, _patterns("Columns to leave untouched.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Existing row weights.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    csv: Csv = None,
) -> None:
    """Reduce a lake. Writes FOLDER/data/*.parquet and FOLDER/plan.json."""
    from dask_reduce.cli import display
    from dask_reduce.pipeline.jobs import run_job

    lake = read_data(data, csv)
    reducer = dr.Reducer(
        exclude, keep, None, rows, seed, n_features=features, n_bins=bins, weights=weights
    )
    with display.progress():
        written = run_job(reducer, lake, target, output, overwrite)
    display.fates(reducer)
    display.sizes(lake, written, output)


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

"""`run` and `apply`: the main job, and its reuse."""

from pathlib import Path
from typing import Annotated, Any

import typer

import dask_reduce as dr
from dask_reduce.cli.options import (
    BinnerOptions,
    Bins,
    Csv,
    Data,
    OutputFolder,
    Overwrite,
    Seed,
    Target,
    binner_named,
    method_option,
    read_data,
)
from dask_reduce.errors import ParameterError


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
    bins: Bins = None,
    binner: Annotated[str | None, method_option("By default, 32 quantile bins.")] = None,
    option: BinnerOptions = None,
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
    reducer = dr.Reducer(exclude, keep, None, rows, seed, n_features=features, weights=weights)
    if binner is not None:
        smoothing = [] if binner == "round" else ["output=mean"]
        reducer.binner = binner_named("--binner", binner, bins, [*smoothing, *(option or ())])
    elif option:
        raise ParameterError("--option is for the binner. Give --binner too.")
    elif bins is not None:
        reducer.n_bins = bins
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

"""`dependencies`."""

from typing import Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import (
    BinnerOptions,
    Bins,
    Columns,
    Csv,
    Data,
    method_option,
    optional_binner,
    read_data,
)


def dependencies(
    data: Data,
    column: Columns = None,
    max_lhs: Annotated[
        int | None, typer.Option(min=0, help="The most columns on the left.")
    ] = None,
    max_error: Annotated[float, typer.Option(help="The share of rows that may disagree.")] = 0.0,
    nulls_equal: Annotated[bool, typer.Option(help="Whether null equals null.")] = True,
    discretize: Annotated[str | None, method_option("Bins the float columns first.")] = None,
    bins: Bins = None,
    option: BinnerOptions = None,
    max_dependencies: Annotated[int, typer.Option(min=1, help="Stop at this many.")] = 2_000_000,
    top: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of them as JSON.")] = False,
    csv: Csv = None,
) -> None:
    """Find the minimal functional dependencies and keys. The most telling come first."""
    from dask_reduce.cli import display
    from dask_reduce.cli.results import dependencies as results

    binner = optional_binner("--discretize", discretize, bins, option)
    lake = read_data(data, csv)
    with display.progress():
        found = dr.discover_dependencies(
            lake, column, binner, max_lhs, max_error, nulls_equal, max_dependencies=max_dependencies
        ).ranked()
    if as_json:
        print(found.to_json())
    else:
        results.show(found, top)

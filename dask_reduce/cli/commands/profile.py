"""`profile`."""

from typing import Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import Columns, Csv, Data, read_data


def profile(
    data: Data,
    column: Columns = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every statistic as JSON.")] = False,
    csv: Csv = None,
) -> None:
    """Describe each column, in one pass."""
    from dask_reduce.cli import display

    graph = dr.profile(read_data(data, csv), column)
    with display.progress():
        table = graph.compute()
    (display.as_json if as_json else display.profile)(table)

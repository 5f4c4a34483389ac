"""`profile`."""

import time
from typing import Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import Columns, Csv, Data, Seed, read_data


def profile(
    data: Data,
    column: Columns = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every statistic as JSON.")] = False,
    csv: Csv = None,
    time_budget: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Read partitions in random order, and answer after 10s, 2m, ... or at Ctrl-C.",
        ),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Describe each column, in one pass."""
    started = time.monotonic()
    from dask_reduce.cli import display
    from dask_reduce.cli.results import profile as results

    if time_budget is None:
        graph = dr.profile(read_data(data, csv), column)
        with display.progress():
            table = graph.compute()
        (display.print_json if as_json else results.show)(table)
        return

    from dask_reduce.stats.progressive import seconds_of

    deadline = started + seconds_of("--time-budget", time_budget)
    run = dr.progressive(read_data(data, csv), dr.Profile(column), random_state=seed)
    estimate = run.resume(time_budget=max(deadline - time.monotonic(), 0)).compute()
    if as_json:
        display.print_json(results.with_intervals(estimate))
    else:
        results.show_estimate(estimate)

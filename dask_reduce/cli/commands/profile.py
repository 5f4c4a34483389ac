"""`profile`."""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

import dask_reduce as dr
from dask_reduce.cli.options import Columns, Csv, Data, Seed, read_data

if TYPE_CHECKING:
    import pandas as pd

    from dask_reduce.stats.estimates import Estimate

_BOUNDED = ("mean", "1%", "25%", "50%", "75%", "99%")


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

    if time_budget is None:
        graph = dr.profile(read_data(data, csv), column)
        with display.progress():
            table = graph.compute()
        (display.as_json if as_json else display.profile)(table)
        return

    from dask_reduce.stats.progressive import seconds_of

    deadline = started + seconds_of("--time-budget", time_budget)
    run = dr.progressive(read_data(data, csv), dr.Profile(column), random_state=seed)
    estimate = run.resume(time_budget=max(deadline - time.monotonic(), 0)).compute()
    if as_json:
        display.as_json(_with_intervals(estimate))
    else:
        display.profile(estimate.result)
        _print_share(estimate)


def _with_intervals(estimate: "Estimate") -> "pd.DataFrame":
    import pandas as pd

    table, intervals = estimate.result.copy(), estimate.intervals.to_dict("index")
    for statistic in _BOUNDED:
        for end in ("low", "high"):
            ends = [intervals.get((name, statistic), {}).get(end) for name in table.index]
            ends = [None if pd.isna(value) else value for value in ends]
            table[f"{statistic}_{end}"] = pd.Series(ends, table.index, object)
    return table.assign(
        share_read=estimate.share, rows_read=estimate.rows_read, total_rows=estimate.total_rows
    )


def _print_share(estimate: "Estimate") -> None:
    from dask_reduce.cli import display

    share = f"{math.floor(1000 * estimate.share) / 10:g}%"  # never rounded up to all
    print(
        f"Read {share} of {estimate.total_rows:,} rows, in {estimate.partitions_read:,} of "
        f"{estimate.partitions:,} partitions."
    )
    if estimate.complete:
        return
    print("Counts, extremes and commonest values are of those rows only.")
    table = _with_intervals(estimate)
    rows = [
        [str(name), *(_span(row[f"{s}_low"], row[f"{s}_high"]) for s in ("mean", "50%"))]
        for name, row in table.iterrows()
    ]
    if rows := [row for row in rows if any(row[1:])]:
        print()
        display.print_table(["Column", "Mean, 95% interval", "Median, 95% interval"], rows, (1, 2))
    else:
        print("That is too few to say how far the means and medians may be off.")


def _span(low: object, high: object) -> str:
    if any(end is None or end in (-math.inf, math.inf) for end in (low, high)):
        return ""
    return " to ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in (low, high))

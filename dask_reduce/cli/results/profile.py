"""What `profile` prints."""

import math
from typing import TYPE_CHECKING

import pandas as pd

from dask_reduce.cli.display import brief, print_table

if TYPE_CHECKING:
    from dask_reduce.stats.progressive import Estimate

_BOUNDED = ("mean", "1%", "25%", "50%", "75%", "99%")


def show(table: pd.DataFrame) -> None:
    def cells(name: str, row: pd.Series) -> list[str]:
        if pd.isna(row["count"]):  # `type` tells of a conflict between files
            return [name, *[""] * 7, row["type"]]
        if not row["analysed"]:
            return [name, brief(row["type"]), f"{row['nulls']:,}", *[""] * 5, "not analysed"]
        distinct = f"{'' if row['exact'] else '~'}{row['distinct']:,}"
        numbers = [brief(row[statistic]) for statistic in ("mean", "min", "50%", "max")]
        top = "".join(f"{brief(value)} ({count:,})" for value, count in row["top"][:1])
        return [name, brief(row["type"]), f"{row['nulls']:,}", distinct, *numbers, top]

    header = ["Column", "Type", "Nulls", "Distinct", "Mean", "Min", "Median", "Max", "Commonest"]
    print_table(header, (cells(*pair) for pair in table.iterrows()), range(2, 8))
    print(f"\n{table[['count', 'nulls', 'infinite']].head(1).to_numpy().sum():,} rows")


def with_intervals(estimate: "Estimate") -> pd.DataFrame:
    table, intervals = estimate.result.copy(), estimate.intervals.to_dict("index")
    for statistic in _BOUNDED:
        for end in ("low", "high"):
            ends = [intervals.get((name, statistic), {}).get(end) for name in table.index]
            ends = [None if pd.isna(value) else value for value in ends]
            table[f"{statistic}_{end}"] = pd.Series(ends, table.index, object)
    return table.assign(
        share_read=estimate.share, rows_read=estimate.rows_read, total_rows=estimate.total_rows
    )


def show_estimate(estimate: "Estimate") -> None:
    show(estimate.result)
    share = f"{math.floor(1000 * estimate.share) / 10:g}%"  # never rounded up to all
    print(
        f"Read {share} of {estimate.total_rows:,} rows, in {estimate.partitions_read:,} of "
        f"{estimate.partitions:,} partitions."
    )
    if estimate.complete:
        return
    print("Counts, extremes and commonest values are of those rows only.")
    table = with_intervals(estimate)
    rows = [
        [str(name), *(_span(row[f"{s}_low"], row[f"{s}_high"]) for s in ("mean", "50%"))]
        for name, row in table.iterrows()
    ]
    if rows := [row for row in rows if any(row[1:])]:
        print()
        print_table(["Column", "Mean, 95% interval", "Median, 95% interval"], rows, (1, 2))
    else:
        print("That is too few to say how far the means and medians may be off.")


def _span(low: object, high: object) -> str:
    if any(end is None or end in (-math.inf, math.inf) for end in (low, high)):
        return ""
    return " to ".join(f"{end:.6g}" if isinstance(end, float) else str(end) for end in (low, high))

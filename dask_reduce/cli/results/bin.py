"""What `bin` prints."""

from typing import Any

import pandas as pd

from dask_reduce.binning import describing
from dask_reduce.binning.base import MAX_BINS, Binner
from dask_reduce.cli.display import brief, print_table
from dask_reduce.engine.dataset import Dataset
from dask_reduce.errors import DataError

_MOST_CLASSES = 8


def table_of(binner: Binner, lake: Dataset, target: str | None) -> pd.DataFrame:
    """The bins of every column that has them, with class shares if the target holds classes."""
    bins = {str(label): binner._bins[str(label)] for label in binner.cuts_}
    try:
        return describing.table(lake, target, bins, ())
    except DataError:
        if target is None:
            raise
        return describing.table(lake, None, bins, ())


def show(binner: Any, table: pd.DataFrame) -> None:
    shares = list(table.columns[table.columns.get_loc("count") + 1 :])
    shown = shares if len(shares) <= _MOST_CLASSES else []
    rows, previous = [], None
    for (name, interval), row in zip(table.index, table.to_dict("records"), strict=True):
        code = "" if pd.isna(row["code"]) else str(row["code"])
        value = "" if pd.isna(row["representative"]) else brief(row["representative"])
        cells = ["" if name == previous else str(name), code, interval, f"{row['count']:,}", value]
        rows.append(cells + ["" if pd.isna(row[s]) else f"{row[s]:.1%}" for s in shown])
        previous = name
    header = ["Column", "Code", "Interval", "Rows", "Value", *shown]
    print_table(header, rows, [1, *range(3, len(header))])
    if shares and not shown:
        print(f"\n--json gives the shares of the {len(shares):,} classes")
    if wide := len(binner._bins) - len(binner.cuts_):
        print(f"\nRounded columns not shown, since they span over {MAX_BINS:,} values: {wide:,}")
    if found := getattr(binner, "consistency_", None):
        print(
            f"\nOn all {found.rows:,} rows: inconsistency {found.inconsistency:.2%}, dependency "
            f"degree {found.dependency:.2%}, alone in their group {found.singletons:.2%}"
        )
        if binner.sample_rows_ < found.rows:
            print(f"The search used a sample of {binner.sample_rows_:,} rows")
    print()


def show_comparison(table: pd.DataFrame) -> None:
    formats = {"intervals": ",.0f", "seconds": ".3f"}
    rows = (
        [str(method), *(format(value, formats.get(name, ".2%")) for name, value in row.items())]
        for method, row in table.iterrows()
    )
    header = ["Method", *(name.replace("_", " ").capitalize() for name in table.columns)]
    print_table(header, rows, range(1, len(header)))

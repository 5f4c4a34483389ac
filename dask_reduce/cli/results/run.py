"""What `run` prints."""

from collections.abc import Sequence

import pandas as pd

from dask_reduce.cli.display import print_json, print_rest, print_sizes, print_table, sizes
from dask_reduce.cli.text import printable
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.write import Written
from dask_reduce.reducer.reducer import Reducer

_MOST_LISTED = 20


def show(reducer: Reducer, lake: Dataset, written: Written, output: str) -> None:
    table, quality = reducer.fates_, reducer.quality_
    if quality and quality.warning:
        print(printable(quality.warning), end="\n\n")
    dropped = table[table["action"] == "dropped"]
    if len(dropped):
        listed = dropped[["reason", "detail"]].head(_MOST_LISTED).itertuples()
        print_table(["Dropped column", "Reason", ""], listed, ())
        print_rest(len(dropped), _MOST_LISTED, "listed in the report")
        print()
    best = table[table["action"] != "dropped"]["score"].dropna().nlargest(5)
    _print_names("Best features, each alone", best.index)
    _print_names("Not analysed", table.index[table["reason"] == "not analysed"])
    print(f"Columns binned: {(table['action'] == 'binned').sum():,}")
    if reducer.n_rows_without_target_:
        print(f"Rows left out, having no target or weight: {reducer.n_rows_without_target_:,}")
    print()
    for line in [quality.headline, *quality.notes, ""] if quality else ():
        print(printable(line))
    print_sizes(lake, written, output)


def _print_names(heading: str, names: Sequence[str]) -> None:
    if len(names):
        print(f"{heading}: {printable(', '.join(names))}")


def show_json(reducer: Reducer, lake: Dataset, written: Written, output: str) -> None:
    quality = reducer.quality_
    checked = quality and quality.to_dict() | {"headline": quality.headline}
    print_json(sizes(lake, written, output) | {"quality": checked, "columns": reducer.fates_})


def show_passes(passes: pd.DataFrame) -> None:
    print_table(["Pass", "Reads", "Finds"], ([*map(str, row)] for row in passes.itertuples()), [0])

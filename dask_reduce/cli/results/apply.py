"""What `apply` prints. `changes` is the frame of `drift`, if the plan allows one."""

from typing import Any

import pandas as pd

from dask_reduce.cli.display import print_json, print_rest, print_sizes, print_table, sizes
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.write import Written

_MOST_LISTED = 20
_HEADER = ["Column", "Drift", "PSI", "Nulls in fit", "Nulls", "Below", "Above", "Unseen", ""]


def show(changes: pd.DataFrame | None, lake: Dataset, written: Written, output: str) -> None:
    if changes is not None and len(changes):
        outside = changes[["below", "above"]].sum(axis=1) > 0
        unseen = changes["unseen"].fillna(0) > 0
        compared = changes["change"] == ""
        if not compared.all():
            listed = changes[~compared][["change"]].head(_MOST_LISTED).itertuples()
            print_table(["Column", "Drift"], listed, ())
            print_rest(int((~compared).sum()), _MOST_LISTED)
            print()
        notable = changes[compared & (changes["drifted"] | outside | unseen)]
        if len(notable):
            print_table(_HEADER, map(_cells, notable.head(_MOST_LISTED).itertuples()), range(2, 8))
            print_rest(len(notable), _MOST_LISTED)
            print()
        print(
            f"Features compared with the fit: {compared.sum():,}. "
            f"Drifted: {changes['drifted'].sum():,}. With values out of range: {outside.sum():,}. "
            f"With unseen categories: {unseen.sum():,}.\n"
        )
    print_sizes(lake, written, output)


def _cells(row: Any) -> list[str]:
    counts = (row.below, row.above, row.unseen)
    return [
        str(row.Index),
        "yes" if row.drifted else "no",
        f"{row.psi:.2f}",
        f"{row.null_share_in_fit:.1%}",
        f"{row.null_share:.1%}",
        *("" if pd.isna(count) else f"{count:,}" for count in counts),
        ", ".join(row.unseen_examples),
    ]


def show_json(changes: pd.DataFrame | None, lake: Dataset, written: Written, output: str) -> None:
    print_json(sizes(lake, written, output) | {"drift": changes})

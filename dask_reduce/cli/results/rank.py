"""What `rank` prints."""

import pandas as pd

from dask_reduce.cli.display import print_table


def show(table: pd.DataFrame) -> None:
    rows = (
        [str(name), *("" if value != value else f"{value:.6g}" for value in values)]
        for name, *values in table.itertuples()
    )
    print_table(["feature", *table], rows, range(1, table.shape[1] + 1))

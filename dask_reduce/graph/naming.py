"""Giving an array's columns the names that a fit saw."""

from collections.abc import Sequence
from typing import Any

from dask_reduce.graph.sources import as_table, is_array


def named_table(data: Any, labels: Sequence[Any]) -> Any:
    """`data` as a table. The first columns of an array are taken to be `labels`."""
    table = as_table(data)
    if is_array(data):
        return table.rename(columns=dict(zip(table.columns, labels, strict=False)))
    return table

"""Quantiles: within a proven rank error in one pass, or exact in a few."""

import copy
from collections.abc import Sequence
from typing import Any

from dask.delayed import Delayed

from dask_reduce.core.batch import Request
from dask_reduce.graph.scanning import scan_one, summarize, summarize_later
from dask_reduce.graph.sources import read
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.brackets import Brackets, rounds_needed
from dask_reduce.summaries.quantiles import Quantiles


def quantiles(
    data: Any, q: Any, columns: Any = None, by: Any = None, exact: bool = False
) -> Delayed:
    """Quantiles of number and time columns, interpolated linearly as NumPy's are.

    One pass gives a rank error of at most 0.001 on any data, in each group. This is a bound, not
    a probability. With at most 8,192 distinct values there is no error. Nulls, NaN and
    infinities are left out. Memory is about 1 MB for each group and column at most.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    q
        A number from 0 to 1, or a list of them.
    columns
        By default, every number and time column.
    by
        One or more columns to group by. Null is a group.
    exact
        Read again until there is no error: usually once more, and never more than three times
        below a trillion rows. Memory stays bounded.

    Returns
    -------
    dask.delayed.Delayed
        Computes to what ``DataFrame.quantile`` or ``DataFrameGroupBy.quantile`` would give.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> dr.quantiles(pd.DataFrame({"x": [1, 2, 3, 10]}), [0.25, 0.5]).compute()
             x
    0.25  1.75
    0.50  2.50
    """
    summary = Quantiles(q, columns, by)
    if not exact:
        return scan_one(data, summary)
    dataset = read(data)
    first = summarize(dataset, summary)
    (bound := copy.deepcopy(summary)).bind(dataset.schema)
    request = Request(tuple(bound.columns), len(bound.groups.by.columns) + 1)
    brackets = call("bracket", _bracket, first)
    for _ in range(rounds_needed(dataset.num_rows)):
        filled = summarize_later(dataset, request, brackets, "narrow")
        brackets = call("bracket", _narrow, first, filled)
    return call("finish", _laid_out, first, brackets)


def _bracket(first: Sequence[Quantiles]) -> tuple[Brackets]:
    return (Brackets.after(first[0]),)


def _narrow(first: Sequence[Quantiles], filled: Sequence[Brackets]) -> tuple[Brackets]:
    return (filled[0].narrowed(first[0]),)


def _laid_out(first: Sequence[Quantiles], brackets: Sequence[Brackets]) -> Any:
    return first[0].laid_out(lambda name, slot: brackets[0].quantiles(name, slot))

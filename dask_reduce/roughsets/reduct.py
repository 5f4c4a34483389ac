"""A reduct: few columns that determine the class as well as all of them do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import whole_number
from dask_reduce.roughsets.consistency import Consistency, Granules, decision_table, measure
from dask_reduce.sampling.bottom_k_in_memory import bounded_sample

Judge = Callable[[Sequence[Sequence[str]]], Sequence[Consistency]]


@dataclass(frozen=True)
class Reduct:
    """Columns that keep the dependency degree, and of which none can be spared.

    Attributes
    ----------
    columns : tuple
        The most telling first.
    consistency : Consistency
        Of those columns, on all rows.
    sample_rows : int
        How many rows guided the choice.
    """

    columns: tuple[Any, ...]
    consistency: Consistency
    sample_rows: int


def find_reduct(
    data: Any,
    target: Any,
    columns: Any = None,
    *,
    sample_rows: int = 50_000,
    random_state: int | None = 0,
) -> Reduct:
    """Find a minimal set of columns with the dependency degree of all the columns.

    A seeded sample of `sample_rows` puts the columns in order, greedily: by the degree that each
    adds, and then by conditional entropy. The result is a true reduct of all rows, though not
    always the smallest. Proving that takes a pass of :func:`consistency` for every eight sets
    of columns tried, unless the sample was the whole table. Other arguments are as there.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"a": [0, 0, 1, 1], "same": 7, "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
    >>> dr.find_reduct(frame, "y").columns
    ('a', 'b')
    """
    size = whole_number("sample_rows", sample_rows, 1)
    dataset, name, names = decision_table(data, target, columns)
    sample = bounded_sample(dataset, names, size, random_state, name, hashed=True)
    table = sample.result()
    codes = {n: Tally.of([one_chunk(table.column(n))]).codes for n in [*names, name]}
    classes = codes.pop(name)

    def judge(subsets: Sequence[Sequence[str]]) -> Sequence[Consistency]:
        if table.num_rows < sample.rows:
            return measure(dataset, name, [dict.fromkeys(subset) for subset in subsets])
        return [Granules.of(map(codes.__getitem__, s), classes).consistency for s in subsets]

    kept, found = _minimal(*_greedy_order(codes, classes), judge)
    return Reduct(tuple(label_of(dataset.schema.field(n)) for n in kept), found, table.num_rows)


def _greedy_order(codes: Mapping[str, np.ndarray], classes: np.ndarray) -> tuple[list[str], int]:
    """All the columns, and how many of the first are enough for these rows."""
    waiting = sorted(codes, key=lambda name: Granules.of([codes[name]], classes).entropy)
    best = Granules.of(codes.values(), classes).consistency.decided
    order, granules = [], Granules.of([], classes)
    while granules.consistency.decided < best:
        rows = np.flatnonzero(granules.undecided)
        rest, merits = Granules(granules.labels[rows], classes[rows]), {}
        for name in waiting:
            tried = rest.refined(codes[name][rows])
            merits[name] = tried.consistency.decided, -round(tried.entropy, 12)
        order.append(max(merits, key=merits.__getitem__))
        waiting.remove(order[-1])
        granules = granules.refined(codes[order[-1]])
    return order + waiting, len(order)


def _minimal(order: list[str], enough: int, judge: Judge) -> tuple[list[str], Consistency]:
    sizes = sorted({min(enough + more, len(order)) for more in (0, 1, 2, 4, 8, 16, 32, len(order))})
    starts = judge([order[:size] for size in sizes])
    decided = starts[-1].decided
    size, found = next(p for p in zip(sizes, starts, strict=True) if p[1].decided == decided)
    kept = spare = order[:size]
    # A column that cannot be spared now cannot be spared from fewer columns either.
    while spare:
        without = judge([[other for other in kept if other != name] for name in spare])
        as_good = {n: c for n, c in zip(spare, without, strict=True) if c.decided == decided}
        if as_good:
            dropped, found = as_good.popitem()
            kept = [name for name in kept if name != dropped]
        spare = list(as_good)
    return kept, found

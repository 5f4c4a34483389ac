"""Reducts: minimal sets of columns that determine the class as well as all columns do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_reduce.core.batch import one_chunk
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import check_integer
from dask_reduce.roughsets.consistency import Consistency, Granules, decision_table, measure
from dask_reduce.sampling.bottom_k_in_memory import bounded_sample
from dask_reduce.typing import Columns, Data, Seed, TargetLike

#: Measures the consistency of each of several sets of columns.
MeasureSubsets = Callable[[Sequence[Sequence[str]]], Sequence[Consistency]]


@dataclass(frozen=True)
class Reduct:
    """Columns that keep the dependency degree, and of which none can be removed.

    Attributes
    ----------
    columns : tuple
        The most informative first.
    consistency : Consistency
        Of those columns, on all rows.
    sample_rows : int
        How many rows guided the choice.

    See Also
    --------
    find_reduct : Returns a reduct.
    Consistency : The counts behind the dependency degree.
    """

    columns: tuple[Any, ...]
    consistency: Consistency
    sample_rows: int


def find_reduct(
    data: Data,
    target: TargetLike,
    columns: Columns | None = None,
    *,
    sample_rows: int = 50_000,
    random_state: Seed = 0,
) -> Reduct:
    """Find a minimal set of columns with the dependency degree of all the columns.

    A seeded sample of `sample_rows` puts the columns in order, greedily: by the degree that each
    adds, and then by conditional entropy. The result is a true reduct of all rows, though not
    always the smallest. Proving that takes a pass of :func:`consistency` for every eight sets
    of columns tried, unless the sample was the whole table.

    Parameters
    ----------
    data, target, columns
        As in :func:`consistency`, which also gives the rules for nulls.
    sample_rows : int, default=50_000
        The rows held in memory to order the columns.
    random_state : int or None, default=0
        The seed of the sample.

    See Also
    --------
    consistency : The dependency degree of given columns.
    minimal_rules : Drops conditions rule by rule, instead of whole columns.

    Notes
    -----
    A reduct is a notion of Pawlak's rough sets.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"a": [0, 0, 1, 1], "same": 7, "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]})
    >>> dr.find_reduct(frame, "y").columns
    ('a', 'b')
    """
    size = check_integer("sample_rows", sample_rows, 1)
    dataset, name, names = decision_table(data, target, columns)
    sample = bounded_sample(dataset, names, size, random_state, name, hashed=True)
    table = sample.result()
    codes = {n: Tally.of([one_chunk(table.column(n))]).codes for n in [*names, name]}
    classes = codes.pop(name)

    def measure_subsets(subsets: Sequence[Sequence[str]]) -> Sequence[Consistency]:
        if table.num_rows < sample.rows:
            return measure(dataset, name, [dict.fromkeys(subset) for subset in subsets])
        return [Granules.of(map(codes.__getitem__, s), classes).consistency for s in subsets]

    kept, result = _drop_redundant(*_greedy_order(codes, classes), measure_subsets)
    return Reduct(tuple(label_of(dataset.schema.field(n)) for n in kept), result, table.num_rows)


def _greedy_order(codes: Mapping[str, np.ndarray], classes: np.ndarray) -> tuple[list[str], int]:
    """Order the columns by forward selection. Also return how many suffice for these rows."""
    remaining = sorted(codes, key=lambda name: Granules.of([codes[name]], classes).entropy)
    best = Granules.of(codes.values(), classes).consistency.decided
    order, granules = [], Granules.of([], classes)
    while granules.consistency.decided < best:
        rows = np.flatnonzero(granules.undecided)
        rest, scores = Granules(granules.labels[rows], classes[rows]), {}
        for name in remaining:
            tried = rest.refined(codes[name][rows])
            scores[name] = tried.consistency.decided, -round(tried.entropy, 12)
        order.append(max(scores, key=scores.__getitem__))
        remaining.remove(order[-1])
        granules = granules.refined(codes[order[-1]])
    return order + remaining, len(order)


def _drop_redundant(
    order: list[str], enough: int, measure_subsets: MeasureSubsets
) -> tuple[list[str], Consistency]:
    """Find a prefix of `order` that keeps the degree, then drop its redundant columns."""
    sizes = sorted({min(enough + more, len(order)) for more in (0, 1, 2, 4, 8, 16, 32, len(order))})
    starts = measure_subsets([order[:size] for size in sizes])
    decided = starts[-1].decided
    size, result = next(p for p in zip(sizes, starts, strict=True) if p[1].decided == decided)
    kept = removable = order[:size]
    # A column that is needed in this set is also needed in every subset of it.
    while removable:
        without = measure_subsets(
            [[other for other in kept if other != name] for name in removable]
        )
        as_good = {n: c for n, c in zip(removable, without, strict=True) if c.decided == decided}
        if as_good:
            dropped, result = as_good.popitem()
            kept = [name for name in kept if name != dropped]
        removable = list(as_good)
    return kept, result

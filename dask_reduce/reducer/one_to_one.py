"""Find columns that determine each other, such as a code and its name.

`one_to_one_candidates` groups the columns by their profiles, and `OneToOneColumns` checks those
groups on all rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.grouping import GroupKeys, Tally, canonicalize, union_keys
from dask_reduce.reducer.fates import Fate
from dask_reduce.summaries.counts import EXACT_BYTES
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import MAX_GROUPS, Summary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, WeightedPoints

#: Any two all-distinct columns determine each other, so values must repeat this much.
_ROWS_PER_VALUE = 10
_DISTINCT_TOLERANCE = 1.06

#: Columns that are one to one so far, each with its distinct values in the same order.
_EquivalenceClass = dict[str, pa.Array]


def one_to_one_candidates(
    columns: Sequence[tuple[ColumnProfile, WeightedPoints | None]], rows: int
) -> list[list[str]]:
    """Group the columns, in order, whose value frequencies or distinct counts agree."""
    alike: dict[Any, list[tuple[str, int]]] = defaultdict(list)
    for column, points in columns:
        sizes = column.sizes(rows, points)
        distinct = sizes["distinct"] + (sizes["nulls"] > 0)
        if pa.types.is_floating(column.field.type) or distinct * _ROWS_PER_VALUE > rows:
            continue
        counts = None
        if sizes["exact"] and distinct < EXACT_VALUES:
            each: Any = column.counts.counts if column.counts else points and points.weights
            if sizes["nulls"]:
                each = np.append(each, sizes["nulls"])
            counts = np.sort(np.ravel(each)).astype(int).tobytes()
        alike[counts].append((column.field.name, distinct))
    return [
        names
        for group in alike.values()
        for names in _group_by_distinct_count(group)
        if len(names) > 1
    ]


def _group_by_distinct_count(columns: Sequence[tuple[str, int]]) -> Iterator[list[str]]:
    """Sort the columns by their estimated distinct count, and split them at each large gap."""
    counts = np.array([distinct for _, distinct in columns])
    order = counts.argsort()
    gaps = np.flatnonzero(counts[order[1:]] > _DISTINCT_TOLERANCE * counts[order[:-1]]) + 1
    for run in np.split(order, gaps):
        yield [columns[i][0] for i in np.sort(run)]


class OneToOneColumns(Summary):
    """The equivalence classes of one-to-one columns, found by partition refinement.

    Each column's values are numbered in order of appearance. Two columns are one to one exactly if
    they get the same codes, so no pair of columns is ever compared.
    """

    def __init__(self, candidates: Sequence[Sequence[str]]) -> None:
        self.columns = list(itertools.chain(*candidates))
        self.classes: list[_EquivalenceClass] = [
            dict.fromkeys(names, pa.nulls(0)) for names in candidates
        ]

    def update(self, batch: Batch) -> None:
        classes: list[_EquivalenceClass] = []
        for known in self.classes:
            classes += _refine((name, *_factorize(batch.stored(name))) for name in known)
        self._intersect(classes)

    def merge(self, other: Self) -> None:
        self._intersect(other.classes)

    def _intersect(self, classes: Sequence[_EquivalenceClass]) -> None:
        """Keep columns together if both sides do so, and map their values the same way."""
        class_of = {name: number for number, other in enumerate(classes) for name in other}
        refined: list[_EquivalenceClass] = []
        for known in self.classes:
            shared: dict[int, list[str]] = defaultdict(list)
            for name in filter(class_of.__contains__, known):
                shared[class_of[name]].append(name)
            for number, names in shared.items():
                refined += _refine(
                    (name, *union_keys((known[name],), (classes[number][name],))) for name in names
                )
        self.classes = refined

    def fates(self) -> dict[str, Fate]:
        """Return a fate that drops each column but the first of its class."""
        return {
            name: Fate("dropped", "equivalent", f"one to one with {first}", first)
            for first, *others in self.classes
            for name in others
        }


def _factorize(array: pa.Array) -> tuple[GroupKeys, np.ndarray]:
    """Return the distinct values in order of appearance, and each row's index among them."""
    tally = Tally.of([array])
    firsts = np.full(len(tally.counts), len(array))
    np.minimum.at(firsts, tally.codes, np.arange(len(array)))
    order = firsts.argsort()
    codes = order.argsort().astype(np.min_scalar_type(len(order)))
    return (canonicalize(tally.keys[0].take(order)),), codes.take(tally.codes)


def _refine(columns: Iterator[tuple[str, GroupKeys, np.ndarray]]) -> list[_EquivalenceClass]:
    """Group the columns that have equal codes. A column too large to check is left out."""
    classes: dict[bytes, _EquivalenceClass] = defaultdict(dict)
    for name, (values,), numbers in columns:
        if len(values) <= MAX_GROUPS and values.nbytes <= EXACT_BYTES:
            classes[numbers.tobytes()][name] = values
    return [members for members in classes.values() if len(members) > 1]

"""Counts by value and class, for bins that are chosen only after the read.

The distribution of each ordered column, with the classes of each point's rows.

Rows are pooled into points without regard to their class. A sketch for each class would move the
classes apart by its rank error, and a test of significance takes that for a signal.
Batches that differ in their class shares do the same, and `ClassPoints.unevenness` says how much.
"""

from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import axis_of, without_infinite_times
from dask_reduce.core.dtypes import ORDERED
from dask_reduce.core.jit import kernel
from dask_reduce.summaries.bin_totals import cuts_on_axis
from dask_reduce.summaries.bucketing import Classes
from dask_reduce.summaries.quantile_sketch import ColumnDistribution, Sketch
from dask_reduce.summaries.summary import Cells, ColumnSummary, grown
from dask_reduce.summaries.weighted_points import Points


class ColumnClassPoints:
    """One sketch, whose points have a count for each slot."""

    def __init__(self, type_: pa.DataType) -> None:
        self.sketch = Sketch(axis_of(type_))

    @property
    def nbytes(self) -> int:
        return self.sketch.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        (values, valid, all_finite), codes = cells.numbers, cells.groups.codes
        valid = without_infinite_times(values, valid, cells.array.type)
        if len(valid) or not all_finite:
            kept_values, kept_codes = np.empty_like(values), np.empty_like(codes)
            size = _keep_finite(values, valid, codes, kept_values, kept_codes)
            values, codes = kept_values[:size], kept_codes[:size]
        # The batch numbers the classes in its own way.
        own = Sketch(self.sketch.axis)
        own.add(values, Classes(codes, len(slots)))
        self.sketch.merge(own, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.sketch.merge(other.sketch, slots)

    def compact(self) -> None:
        self.sketch.compact()

    def points(self) -> Points:
        return self.sketch.points()


class WatchedClassPoints(ColumnClassPoints):
    """Also notes the batches' class shares, which are the same for every column."""

    def __init__(self, type_: pa.DataType) -> None:
        super().__init__(type_)
        #: For each slot, the sum over the batches of rows * (the slot's share of them)**2.
        self.squares = np.zeros(0)

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        super().add(cells, slots)
        self._include(cells.groups.counts**2 / max(len(cells.array), 1), slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        super().merge(other, slots)
        self._include(other.squares, slots[: len(other.squares)])

    def _include(self, squares: np.ndarray, slots: np.ndarray) -> None:
        added = np.bincount(slots, squares, len(self.squares))
        self.squares = grown(self.squares, len(added)) + added

    def unevenness(self, rows: np.ndarray) -> np.ndarray:
        """For each slot, a bound on the mean gap between its share of a batch and of all rows.

        Times the rank error, it is about how many of the slot's rows are displaced among the rest.
        """
        shares, squares = rows / rows.sum(), grown(self.squares, len(rows)) / rows.sum()
        return np.minimum(np.sqrt(np.maximum(squares - shares**2, 0)), 2 * shares * (1 - shares))


class ClassPoints(ColumnSummary[ColumnClassPoints]):
    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnClassPoints:
        return (WatchedClassPoints if field.name == self.names[0] else ColumnClassPoints)(
            field.type
        )

    def unevenness(self) -> np.ndarray:
        first = self.state(self.names[0])
        assert isinstance(first, WatchedClassPoints)
        return first.unevenness(self.groups.rows)


@kernel()
def _keep_finite(
    values: np.ndarray,
    valid: np.ndarray,
    codes: np.ndarray,
    kept_values: np.ndarray,
    kept_codes: np.ndarray,
) -> int:
    kept, masked = np.uint64(0), len(valid) > 0
    for i in range(len(values)):
        kept_values[kept], kept_codes[kept] = values[i], codes[i]
        kept += np.uint64((valid[i] if masked else True) & (values[i] - values[i] == 0))
    return int(kept)


_FEW_CLASSES = 16


class ColumnHistogram:
    """The rows of a few classes share their points. Many would make each point too large."""

    def __init__(self, type_: pa.DataType) -> None:
        self.shared, self.apart = WatchedClassPoints(type_), ColumnDistribution(type_)

    @property
    def nbytes(self) -> int:
        return self.shared.nbytes + self.apart.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        (self.shared if slots.max() < _FEW_CLASSES else self.apart).add(cells, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.apart.merge(other.apart, slots)
        if slots.max(initial=0) < _FEW_CLASSES:
            self.shared.merge(other.shared, slots)
            return
        for run in other.shared.sketch.runs:
            for slot, own in zip(slots.tolist(), _by_class(run), strict=False):
                if own.count:
                    self.apart.sketch(slot).place(own)

    def compact(self) -> None:
        self.shared.compact()
        self.apart.compact()

    def runs(self, classes: np.ndarray) -> list[Points]:
        """The points of these slots, without their classes."""
        runs = [run for slot in classes.tolist() for run in self.apart.sketch(slot).runs]
        for run in self.shared.sketch.runs:
            assert run.classes is not None
            runs.append(_weighted(run, run.classes[:, classes[classes < run.classes.shape[1]]]))
        return [run for run in runs if run.count]

    def counts(self, cuts: np.ndarray, slots: int) -> np.ndarray:
        """Counts by (bin, slot)."""
        counts = np.zeros((len(cuts) + 1, slots))
        for slot, sketch in self.apart.sketches.items():
            for run in sketch.runs:
                counts[:, slot] += _binned(run.values, run.weights, cuts)
        for run in self.shared.sketch.runs:
            assert run.classes is not None
            counts[:, : run.classes.shape[1]] += _binned(run.values, run.classes, cuts)
        return counts


def _binned(ascending: np.ndarray, weights: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The sum of `weights`, along their first axis, in each bin."""
    places = ascending.searchsorted(cuts_on_axis(cuts, ascending.dtype))
    starts = np.full(len(cuts) + 2, len(ascending))
    starts[0], starts[1 : len(places) + 1] = 0, places
    sums = np.zeros((len(cuts) + 1, *weights.shape[1:]), np.int64)
    filled = starts[:-1] < starts[1:]
    sums[filled] = np.add.reduceat(weights, starts[:-1][filled])
    return sums


def _weighted(run: Points, classes: np.ndarray) -> Points:
    """Only the rows that some columns of the run's class counts hold."""
    weights = classes @ np.ones(classes.shape[1], np.int64)
    seen, count = weights > 0, int(weights.sum())
    return Points(run.values[seen], weights[seen], count, run.error * count // run.count, run.exact)


def _by_class(run: Points) -> list[Points]:
    assert run.classes is not None
    return [_weighted(run, counts[:, None]) for counts in run.classes.T]


class ClassHistograms(ColumnSummary[ColumnHistogram]):
    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnHistogram:
        return ColumnHistogram(field.type)

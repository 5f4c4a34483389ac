"""Approximate counts by value and class, for bins that are chosen only after the pass.

`ClassPoints` keeps one quantile sketch for each column, with class counts at each point. A sketch
for each class would shift the classes against each other by the rank error, which a significance
test would mistake for a signal. Batches with different class shares cause a similar shift, which
`ClassPoints.unevenness` bounds. `ClassHistograms` accepts a sketch for each class when there are
many classes.
"""

from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import axis_dtype, without_infinite_times
from dask_reduce.core.dtypes import ORDERED
from dask_reduce.core.jit import kernel
from dask_reduce.summaries.batch_column import BatchColumn
from dask_reduce.summaries.bin_totals import cuts_on_axis
from dask_reduce.summaries.bucketing import ClassCodes
from dask_reduce.summaries.quantile_sketch import ColumnDistribution, Sketch
from dask_reduce.summaries.summary import ColumnSummary, pad_with_zeros
from dask_reduce.summaries.weighted_points import WeightedPoints

#: Up to this many classes share one sketch in a `ColumnHistogram`.
_FEW_CLASSES = 16


class ColumnClassPoints:
    """One column's quantile sketch, whose points have a count for each class's slot."""

    def __init__(self, type_: pa.DataType) -> None:
        self.sketch = Sketch(axis_dtype(type_))

    @property
    def nbytes(self) -> int:
        return self.sketch.nbytes

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        (values, valid, all_finite), codes = column.numbers, column.groups.codes
        valid = without_infinite_times(values, valid, column.array.type)
        if len(valid) or not all_finite:
            kept_values, kept_codes = np.empty_like(values), np.empty_like(codes)
            size = _keep_finite(values, valid, codes, kept_values, kept_codes)
            values, codes = kept_values[:size], kept_codes[:size]
        # The batch has its own class numbers, which the merge maps to slots.
        batch_sketch = Sketch(self.sketch.axis)
        batch_sketch.add(values, ClassCodes(codes, len(slots)))
        self.sketch.merge(batch_sketch, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.sketch.merge(other.sketch, slots)

    def compact(self) -> None:
        self.sketch.compact()

    def points(self) -> WeightedPoints:
        return self.sketch.points()


class TrackedClassPoints(ColumnClassPoints):
    """Also tracks how class shares vary between batches. One column can do this for all."""

    def __init__(self, type_: pa.DataType) -> None:
        super().__init__(type_)
        #: For each slot, the sum over the batches of rows * (the slot's share of them)**2.
        self.squares = np.zeros(0)

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        super().add(column, slots)
        self._include(column.groups.counts**2 / max(len(column.array), 1), slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        super().merge(other, slots)
        self._include(other.squares, slots[: len(other.squares)])

    def _include(self, squares: np.ndarray, slots: np.ndarray) -> None:
        added = np.bincount(slots, squares, len(self.squares))
        self.squares = pad_with_zeros(self.squares, len(added)) + added

    def unevenness(self, rows: np.ndarray) -> np.ndarray:
        """For each class, a bound on the mean absolute deviation of its share of a batch.

        Times the rank error, this is about how many of the class's rows are shifted against the
        other classes. `rows` has each class's total row count.
        """
        shares, squares = rows / rows.sum(), pad_with_zeros(self.squares, len(rows)) / rows.sum()
        return np.minimum(np.sqrt(np.maximum(squares - shares**2, 0)), 2 * shares * (1 - shares))


class ClassPoints(ColumnSummary[ColumnClassPoints]):
    """A quantile sketch with class counts for each ordered column. The groups are the classes."""

    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnClassPoints:
        if field.name == self.names[0]:
            return TrackedClassPoints(field.type)
        return ColumnClassPoints(field.type)

    def unevenness(self) -> np.ndarray:
        """How much each class's share varies between batches. See `TrackedClassPoints`."""
        first = self.state(self.names[0])
        assert isinstance(first, TrackedClassPoints)
        return first.unevenness(self.groups.rows)


@kernel()
def _keep_finite(
    values: np.ndarray,
    valid: np.ndarray,
    codes: np.ndarray,
    kept_values: np.ndarray,
    kept_codes: np.ndarray,
) -> int:
    """Copy the finite, non-null values and their codes, and return how many there are."""
    kept, masked = np.uint64(0), len(valid) > 0
    for i in range(len(values)):
        kept_values[kept], kept_codes[kept] = values[i], codes[i]
        kept += np.uint64((valid[i] if masked else True) & (values[i] - values[i] == 0))
    return int(kept)


class ColumnHistogram:
    """One column's distribution by class.

    With few classes, all rows go into the one sketch `shared`. With many, its class counts would be
    too large, so rows go into `apart`, which has a sketch for each class. Both may hold rows.
    """

    def __init__(self, type_: pa.DataType) -> None:
        self.shared, self.apart = TrackedClassPoints(type_), ColumnDistribution(type_)

    @property
    def nbytes(self) -> int:
        return self.shared.nbytes + self.apart.nbytes

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        if slots.max() < _FEW_CLASSES:
            self.shared.add(column, slots)
        else:
            self.apart.add(column, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.apart.merge(other.apart, slots)
        if slots.max(initial=0) < _FEW_CLASSES:
            self.shared.merge(other.shared, slots)
            return
        for run in other.shared.sketch.runs:
            for slot, own in zip(slots.tolist(), _split_by_class(run), strict=False):
                if own.count:
                    self.apart.sketch(slot).place(own)

    def compact(self) -> None:
        self.shared.compact()
        self.apart.compact()

    def runs(self, classes: np.ndarray) -> list[WeightedPoints]:
        """The sorted runs of points for the slots in `classes`, without class counts."""
        runs = [run for slot in classes.tolist() for run in self.apart.sketch(slot).runs]
        for run in self.shared.sketch.runs:
            assert run.classes is not None
            runs.append(
                _restrict_to_classes(run, run.classes[:, classes[classes < run.classes.shape[1]]])
            )
        return [run for run in runs if run.count]

    def counts(self, cuts: np.ndarray, slots: int) -> np.ndarray:
        """Counts by (bin, slot)."""
        counts = np.zeros((len(cuts) + 1, slots))
        for slot, sketch in self.apart.sketches.items():
            for run in sketch.runs:
                counts[:, slot] += _sum_by_bin(run.values, run.weights, cuts)
        for run in self.shared.sketch.runs:
            assert run.classes is not None
            counts[:, : run.classes.shape[1]] += _sum_by_bin(run.values, run.classes, cuts)
        return counts


def _sum_by_bin(ascending: np.ndarray, weights: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The sum of `weights`, along their first axis, in each bin."""
    places = ascending.searchsorted(cuts_on_axis(cuts, ascending.dtype))
    starts = np.full(len(cuts) + 2, len(ascending))
    starts[0], starts[1 : len(places) + 1] = 0, places
    sums = np.zeros((len(cuts) + 1, *weights.shape[1:]), np.int64)
    filled = starts[:-1] < starts[1:]
    sums[filled] = np.add.reduceat(weights, starts[:-1][filled])
    return sums


def _restrict_to_classes(run: WeightedPoints, classes: np.ndarray) -> WeightedPoints:
    """A run reweighted to some classes. `classes` has those columns of the run's class counts."""
    weights = classes @ np.ones(classes.shape[1], np.int64)
    nonzero, count = weights > 0, int(weights.sum())
    return WeightedPoints(
        run.values[nonzero], weights[nonzero], count, run.error * count // run.count, run.exact
    )


def _split_by_class(run: WeightedPoints) -> list[WeightedPoints]:
    assert run.classes is not None
    return [_restrict_to_classes(run, counts[:, None]) for counts in run.classes.T]


class ClassHistograms(ColumnSummary[ColumnHistogram]):
    """A `ColumnHistogram` for each ordered column. The groups are the classes."""

    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnHistogram:
        return ColumnHistogram(field.type)

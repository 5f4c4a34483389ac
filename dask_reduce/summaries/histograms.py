"""Counts by value and class, for bins that are chosen only after the read."""

from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import ORDERED
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.bins import cuts_on_axis
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.class_points import WatchedClassPoints
from dask_reduce.summaries.distribution import ColumnDistribution
from dask_reduce.summaries.points import Points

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


class Histograms(ColumnSummary[ColumnHistogram]):
    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnHistogram:
        return ColumnHistogram(field.type)

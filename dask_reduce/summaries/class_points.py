"""The distribution of each ordered column, with the classes of each point's rows.

Rows are pooled into points without regard to their class. A sketch for each class would move the
classes apart by its rank error, and a test of significance takes that for a signal.
"""

from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import ORDERED
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.numbers import axis_of
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.buckets import Classes, summarize
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.distribution import Sketch
from dask_reduce.summaries.points import EXACT_VALUES, Points


class ColumnClassPoints:
    """One sketch, whose points have a count for each slot."""

    def __init__(self, type_: pa.DataType) -> None:
        self.sketch = Sketch(axis_of(type_))

    @property
    def nbytes(self) -> int:
        return self.sketch.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        (values, valid, all_finite), codes = cells.numbers, cells.groups.codes
        if len(valid) or not all_finite:
            values, codes = map(frozen, _finite(values, valid, codes))
        if len(values):
            self._place(summarize(values, 0, EXACT_VALUES, Classes(codes, len(slots))), slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        for run in other.sketch.runs:
            self._place(run, slots)

    def _place(self, run: Points, slots: np.ndarray) -> None:
        assert run.classes is not None
        slots = slots[: run.classes.shape[1]]
        if not np.array_equal(slots, np.arange(len(slots))):
            moved = np.zeros((len(run.values), slots.max() + 1), np.int64)
            np.add.at(moved.T, slots, run.classes.T)
            run = replace(run, classes=moved)
        self.sketch.place(run)

    def points(self) -> Points:
        return self.sketch.points()


class ClassPoints(ColumnSummary[ColumnClassPoints]):
    kinds = ORDERED

    def new_state(self, field: pa.Field) -> ColumnClassPoints:
        return ColumnClassPoints(field.type)


@kernel()
def _finite(
    values: np.ndarray, valid: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    kept_values, kept_codes = np.empty(len(values), values.dtype), np.empty(len(codes), np.int32)
    kept, masked = np.uint64(0), len(valid) > 0
    for i in range(len(values)):
        kept_values[kept], kept_codes[kept] = values[i], codes[i]
        kept += np.uint64((valid[i] if masked else True) & (values[i] - values[i] == 0))
    return kept_values[:kept], kept_codes[:kept]

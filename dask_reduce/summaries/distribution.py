"""The distribution of each ordered column, in one read and bounded memory."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import ORDERED
from dask_reduce.core.numbers import EXACT_IN_FLOAT, axis_of
from dask_reduce.errors import DataError
from dask_reduce.summaries.base import MAX_GROUPS, ColumnSummary
from dask_reduce.summaries.buckets import summarize
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.points import EXACT_VALUES, Points

_FAN_IN = 8
_RUN_OVERHEAD = 400  # bytes of Python objects


class Sketch:
    """Runs of points, merged only with runs of a like row count.

    So a row is thinned a logarithmic number of times, in whatever order sketches are merged.
    """

    def __init__(self, axis: np.dtype, detail: int = 0, exact_values: int = EXACT_VALUES) -> None:
        self.axis = axis
        self.detail = detail
        self.exact_values = exact_values
        self.levels: dict[int, list[Points]] = {}

    @property
    def runs(self) -> list[Points]:
        return [run for level in self.levels.values() for run in level]

    @property
    def nbytes(self) -> int:
        return sum(run.nbytes + _RUN_OVERHEAD for run in self.runs)

    def add(self, values: np.ndarray) -> Points:
        """Take in some finite values, and return the points made of them."""
        run = summarize(values, self.detail, self.exact_values)
        if run.count:
            self.place(run)
        return run

    def merge(self, other: Self) -> None:
        for run in other.runs:
            self.place(run)

    def place(self, run: Points) -> None:
        level = self.levels.setdefault(run.count.bit_length() // 3, [])
        level.append(run)
        if len(level) == _FAN_IN:
            joined = Points.merged(level).thinned(self.detail, self.exact_values)
            level.clear()
            self.place(joined)

    def compact(self) -> None:
        """Merge all runs now. It saves memory, and spends some of the allowed error early."""
        if len(self.runs) > 1:
            joined = self.points().thinned(self.detail, self.exact_values)
            self.levels.clear()
            self.place(joined)

    def points(self) -> Points:
        return Points.merged(self.runs or [Points.of(np.empty(0, self.axis))])


class ColumnDistribution:
    """A sketch for each group."""

    def __init__(self, type_: pa.DataType, detail: int = 0) -> None:
        self.axis = axis_of(type_)
        self.detail = detail
        self.sketches: dict[int, Sketch] = {}
        self.infinite = 0

    @property
    def nbytes(self) -> int:
        return sum(sketch.nbytes for sketch in self.sketches.values())

    def sketch(self, slot: int) -> Sketch:
        if slot not in self.sketches:
            self.sketches[slot] = Sketch(self.axis, self.detail)
        return self.sketches[slot]

    def add(self, cells: Cells, slots: np.ndarray) -> list[Points]:
        finite = cells.finite
        self.infinite += int(finite.infinite.sum())
        return [self.sketch(slot).add(finite.of_group(i)) for i, slot in enumerate(slots.tolist())]

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.infinite += other.infinite
        for group, sketch in other.sketches.items():
            self.sketch(int(slots[group])).merge(sketch)

    def compact(self) -> None:
        for sketch in self.sketches.values():
            sketch.compact()

    def widen(self, name: str) -> None:
        """Move to the float axis."""
        self.axis = np.dtype(np.float64)
        for slot, sketch in list(self.sketches.items()):
            del self.sketches[slot]
            for run in sketch.runs:
                ends = run.values[[0, -1]].tolist()
                if sketch.axis != self.axis and max(map(abs, ends)) > EXACT_IN_FLOAT:
                    raise DataError(
                        f"Column {name!r} has had both floats and integers too large for a float. "
                        "Give it one type throughout."
                    )
                self.sketch(slot).place(replace(run, values=run.values.astype(self.axis)))

    def points(self, slot: int = 0) -> Points:
        return self.sketch(slot).points()


class Distributions(ColumnSummary[ColumnDistribution]):
    """Weighted points for each column and group. `detail` also keeps gaps and tails."""

    kinds = ORDERED

    def __init__(
        self, columns: Any = None, by: Any = None, max_groups: int = MAX_GROUPS, detail: int = 0
    ) -> None:
        super().__init__(columns, by, max_groups)
        self.detail = detail

    def new_state(self, field: pa.Field) -> ColumnDistribution:
        return ColumnDistribution(field.type, self.detail)

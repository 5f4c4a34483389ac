"""The distribution of each ordered column, in one read and bounded memory.

Quantiles from a distribution, laid out as pandas lays them out.
"""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import EXACT_IN_FLOAT, as_times, axis_of, plain_numbers
from dask_reduce.core.dtypes import ORDERED, Kind, kind_of
from dask_reduce.core.frames import printable, to_pandas
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.summaries.bucketing import Classes, summarize
from dask_reduce.summaries.summary import MAX_GROUPS, Cells, ColumnSummary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, Points

_FAN_IN = 8
_RUN_OVERHEAD = 400  # bytes of Python objects
_LOOSE_VALUES, _LOOSE_PIECES = 1 << 14, 32
_PILOT = 32


class Sketch:
    """Runs of points, merged only with runs of a like row count.

    So a row is thinned a logarithmic number of times, in whatever order sketches are merged.
    A few values that seldom repeat would each stay a point, so they wait loose for more.
    """

    def __init__(self, axis: np.dtype, detail: int = 0, exact_values: int = EXACT_VALUES) -> None:
        self.axis = axis
        self.detail = detail
        self.exact_values = exact_values
        self.nbytes = 0
        self._levels: dict[int, list[Points]] = {}
        self._loose: list[tuple[np.ndarray, Classes | None]] = []
        self._loose_count = 0
        self._loose_run: Points | None = None

    @property
    def runs(self) -> list[Points]:
        """Asking changes nothing, so what follows does not depend on who has looked."""
        runs = [run for level in self._levels.values() for run in level]
        return [*runs, self._gathered()] if self._loose else runs

    def add(self, values: np.ndarray, classes: Classes | None = None) -> Points | None:
        """Take in some finite values. Returns the points made of them, if that was done now."""
        if len(values) == 0:
            return None
        pilot = values[:_PILOT].tolist()
        if len(values) <= EXACT_VALUES and len(set(pilot)) == len(pilot):
            self._keep(values.copy(), classes and Classes(classes.codes.copy(), classes.size))
            return None
        self.place(run := summarize(values, self.detail, self.exact_values, classes))
        return run

    def merge(self, other: Self, slots: np.ndarray | None = None) -> None:
        """The other's i-th class, if it has classes, is our `slots[i]`."""
        for level in other._levels.values():
            for run in level:
                self.place(run if slots is None else run.relabelled(slots))
        for values, classes in other._loose:
            self._keep(values, classes if classes is None or slots is None else classes.at(slots))

    def place(self, run: Points) -> None:
        level = self._levels.setdefault(run.count.bit_length() // 3, [])
        level.append(run)
        self.nbytes += run.nbytes + _RUN_OVERHEAD
        if len(level) == _FAN_IN:
            joined = Points.merged(level).thinned(self.detail, self.exact_values)
            self.nbytes -= sum(run.nbytes + _RUN_OVERHEAD for run in level)
            level.clear()
            self.place(joined)

    def compact(self) -> None:
        """Merge all runs now. It saves memory, and spends some of the allowed error early."""
        if runs := self.runs:
            joined = Points.merged(runs)
            self._drop_loose()
            self._levels, self.nbytes = {}, 0
            self.place(joined.thinned(self.detail, self.exact_values) if runs[1:] else joined)

    def points(self) -> Points:
        return Points.merged(self.runs or [Points.of(np.empty(0, self.axis))])

    def _keep(self, values: np.ndarray, classes: Classes | None) -> None:
        self._loose.append((values, classes))
        self._loose_count, self._loose_run = self._loose_count + len(values), None
        self.nbytes += _loose_bytes(values, classes)
        if self._loose_count >= _LOOSE_VALUES or len(self._loose) >= _LOOSE_PIECES:
            run = self._gathered()
            self._drop_loose()
            self.place(run)

    def _gathered(self) -> Points:
        if self._loose_run is None:
            values = np.concatenate([values for values, _ in self._loose])
            classes = Classes.joined([classes for _, classes in self._loose if classes])
            self._loose_run = summarize(values, self.detail, self.exact_values, classes)
        return self._loose_run

    def _drop_loose(self) -> None:
        self.nbytes -= sum(_loose_bytes(*piece) for piece in self._loose)
        self._loose, self._loose_count, self._loose_run = [], 0, None


def _loose_bytes(values: np.ndarray, classes: Classes | None) -> int:
    return values.nbytes + (classes.codes.nbytes if classes else 0) + _RUN_OVERHEAD // 2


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

    def add(self, cells: Cells, slots: np.ndarray) -> list[Points | None]:
        finite = cells.finite
        self.infinite += sum(finite.infinite.tolist())
        spans = zip(slots.tolist(), pairwise(finite.bounds.tolist()), strict=True)
        return [self.sketch(slot).add(finite.values[start:stop]) for slot, (start, stop) in spans]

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


def as_column(positions: list[Any], field: pa.Field, keep_zone: bool = False) -> Any:
    """Positions on a column's axis, as the values that a user would expect to see.

    Times that pandas cannot print in their own zone are in UTC, unless `keep_zone`.
    """
    if kind_of(field) is Kind.TIME:
        ticks = [None if position is None else round(position) for position in positions]
        times = as_times(ticks, field.type)
        return to_pandas(times if keep_zone else printable(times))
    if pa.types.is_floating(field.type):
        return np.array(positions, np.float64)
    return plain_numbers(
        [
            (float(position) if abs(position) <= EXACT_IN_FLOAT else round(position))
            if type(position) is Fraction
            else position
            for position in positions
        ]
    )


class Quantiles(Distributions):
    """The summary behind :func:`quantiles`, for use in :func:`scan`."""

    def __init__(self, q: Any, columns: Any = None, by: Any = None) -> None:
        super().__init__(columns, by)
        given = np.asarray(q)
        numeric = given.dtype.kind in "iuf" and given.ndim <= 1 and given.size > 0
        if not numeric or not np.all((given >= 0) & (given <= 1)):
            raise ParameterError(f"q must be a number from 0 to 1, or a list of them, not {q!r}.")
        self.q = np.atleast_1d(given).astype(np.float64)
        self.scalar = given.ndim == 0

    def result(self) -> Any:
        return self.laid_out(self.quantiles)

    def quantiles(self, name: str, slot: int) -> list[Any]:
        return self.state(name).points(slot).quantiles(self.q)

    def laid_out(self, quantiles_of: Callable[[str, int], list[Any]]) -> Any:
        slots = self.groups.order().tolist()
        columns = {
            label: as_column(
                [value for slot in slots for value in quantiles_of(name, slot)],
                self.schema.field(name),
            )
            for label, name in zip(self.labels(), self.names, strict=True)
        }
        index = self.groups.index(self.schema, None if self.scalar else pd.Index(self.q))
        frame = pd.DataFrame(columns, index)
        if self.scalar and not self.groups.by.columns:
            return frame.iloc[0].rename(self.q[0])
        return frame

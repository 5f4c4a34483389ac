"""The summaries behind `fit_distributions`: sums for the fits, then counts for their tests.

The first pass runs `Likelihoods` for single columns and `JointProducts` for the multivariate
normal. The second runs `IntervalCounts` and `ShellCounts`. `Rounding` detects the step, such as 0.1
or 5, to which a column was rounded.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.grouping import count_codes
from dask_reduce.core.jit import as_readonly
from dask_reduce.core.matrix import Centres, NumericColumns, one_blas_thread
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.summaries.batch_column import BatchColumn
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.moments import ColumnMoments
from dask_reduce.summaries.summary import MAX_BYTES, ColumnSummary, Groups, Summary

_MAX_PLACES = 9
_PILOT_SIZE = 64
#: A decimal place is detectable only if the float error is at most this share of it.
_MAX_PLACE_ERROR = 1 / 16
_SORT_BELOW = 1 << 15  # values; under this, sorting is the faster way to count intervals
_TINY = 5e-324  # the smallest positive float


class Rounding:
    """Detects the grid to which a column's values were rounded.

    Every value so far has `places` decimals, and is `anchor` plus a multiple of `step`.
    """

    def __init__(self, type_: pa.DataType) -> None:
        self.is_float32 = type_ == pa.float32()
        #: The relative error of a decimal that was stored, or computed, as this type.
        self.error = 2.0**-23 if self.is_float32 else 2.0**-50
        self.places = 0
        self.largest = 0.0
        self.anchor: Fraction | None = None
        self.step = Fraction(0)

    @property
    def _may_be_rounded(self) -> bool:
        """Whether the values may still be rounded, at a place that their floats can resolve."""
        if self.places == 0:
            return self.largest <= 2**53
        float_error = self.largest * self.error * 10**self.places
        return self.places <= _MAX_PLACES and float_error <= _MAX_PLACE_ERROR

    def add(self, values: np.ndarray) -> None:
        """Add finite values."""
        if len(values) == 0 or not self._may_be_rounded:
            return
        units = self._as_multiples(values) if values.dtype.kind == "f" or self.places else values
        if units is None:
            return
        unit, least = Fraction(1, 10**self.places), units.min()
        for part in (units[:_PILOT_SIZE], units):
            if self.step != unit:  # no step is finer than `unit`, and the pilot usually reaches it
                # correct even if the int64 difference overflows
                spans = (part - least).view(np.uint64)
                self._include(int(least) * unit, int(np.gcd.reduce(spans)) * unit)

    def _as_multiples(self, values: np.ndarray) -> np.ndarray | None:
        """The values as integer multiples of their last decimal place, or None if unrounded."""
        self.largest = max(self.largest, -float(values.min()), float(values.max()))
        while self._may_be_rounded:
            if self._scaled_integers(values[:_PILOT_SIZE]) is not None:
                units = self._scaled_integers(values)
                if units is not None:
                    return units
            self.places += 1
        return None

    def _scaled_integers(self, values: np.ndarray) -> np.ndarray | None:
        """The values times 10**places as integers, or None if any is not near an integer."""
        scaled, slack = values * 10.0**self.places, self.error if self.places else 0
        units = np.rint(scaled)
        near = np.abs(scaled - units) <= slack * np.abs(units)
        return units.astype(np.int64) if near.all() else None

    def merge(self, other: Self) -> None:
        self.places = max(self.places, other.places)
        self.largest = max(self.largest, other.largest)
        if other.anchor is not None:
            self._include(other.anchor, other.step)

    def _include(self, anchor: Fraction, step: Fraction) -> None:
        if self.anchor is None:
            self.anchor = anchor
        spans = (self.step, step, anchor - self.anchor)
        parts = 10**_MAX_PLACES
        self.step = Fraction(math.gcd(*(int(span * parts) for span in spans)), parts)

    @property
    def spacing(self) -> float:
        """The step, or 0 if the values are not rounded."""
        return float(self.step) if self._may_be_rounded else 0.0

    def halfway(self, points: np.ndarray) -> np.ndarray:
        """The nearest points that lie halfway between two values that the column can hold."""
        if self.anchor is not None and (step := self.spacing):
            start = float(self.anchor % self.step)
            return start + (np.floor((points - start) / step) + 0.5) * step
        if not self.is_float32:
            return points
        with np.errstate(over="ignore"):
            stored = points.astype(np.float32)
            beyond = np.nextafter(stored, np.where(points < stored, -np.inf, np.inf).astype("f4"))
        return (stored.astype(np.float64) + beyond) / 2


class _Logarithms(BatchColumn):
    """The logarithms of a column's values. A value of 0 or less gives a meaningless finite one."""

    def __init__(self, column: BatchColumn) -> None:
        values = np.maximum(column.finite.values, _TINY)
        self.array = column.array
        self.finite = column.finite._replace(values=as_readonly(np.log(values, out=values)))


class ColumnLikelihood:
    """The moments of a column and of its logarithm, and how its values were rounded."""

    def __init__(self, type_: pa.DataType) -> None:
        self.values, self.logs = ColumnMoments(type_), ColumnMoments(pa.float64())
        self.rounding = Rounding(type_)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.logs.nbytes

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        self.values.add(column, slots)
        if np.any(self.values.marks[slots, 1] > 0):
            self.logs.add(_Logarithms(column), slots)
        self.rounding.add(column.finite.values)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.values.merge(other.values, slots)
        self.logs.merge(other.logs, slots)
        self.rounding.merge(other.rounding)


class Likelihoods(ColumnSummary[ColumnLikelihood]):
    """The sufficient statistics for fitting distributions to each column and group."""

    def new_state(self, field: pa.Field) -> ColumnLikelihood:
        return ColumnLikelihood(field.type)


def _count_intervals(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many values fall in each interval. Intervals are closed on the left."""
    values = values.astype(np.float64, copy=False)
    if len(values) < _SORT_BELOW:
        below = np.concatenate([[0], np.sort(values).searchsorted(cuts), [len(values)]])
        return below[1:] - below[:-1]
    return count_codes(as_readonly(bin_codes(values, cuts)), len(cuts) + 1, 0)


class ColumnIntervals:
    """One column's counts of finite values, by group and by interval of that group's cuts."""

    def __init__(self, cuts: Sequence[np.ndarray]) -> None:
        self.cuts = cuts
        self.counts = np.zeros((len(cuts), max(map(len, cuts)) + 1), np.int64)

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        for i, slot in enumerate(_checked_slots(slots, len(self.cuts))):
            counts = _count_intervals(column.finite.of_group(i), self.cuts[slot])
            self.counts[slot, : len(counts)] += counts

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.counts += other.counts


class IntervalCounts(ColumnSummary[ColumnIntervals]):
    """The second pass's counts between `cuts[name][slot]`, with the first pass's slots."""

    shared = (*ColumnSummary.shared, "cuts")

    def __init__(self, cuts: Mapping[str, Sequence[np.ndarray]], groups: Groups) -> None:
        super().__init__(list(cuts))
        self.cuts, self.groups = cuts, groups.emptied()

    def new_state(self, field: pa.Field) -> ColumnIntervals:
        return ColumnIntervals(self.cuts[field.name])


def _checked_slots(slots: np.ndarray, groups: int) -> list[int]:
    """The slots as a list. Raises if there is a group that the first pass did not have."""
    if slots.max() >= groups:
        raise SourceChangedError.on_second_read()
    return slots.tolist()


class _CompleteRows(Summary):
    """A summary, by group, of the rows in which every one of `names` is finite."""

    def __init__(self, names: Sequence[str], groups: Groups) -> None:
        self.names, self.groups = names, groups

    def bind(self, schema: pa.Schema) -> None:
        self.columns = list(dict.fromkeys([*self.groups.by.columns, *self.names]))

    def split(self, batch: Batch) -> Iterator[tuple[int, NumericColumns]]:
        """Count the batch's groups, and yield each group's slot and complete rows."""
        tally = self.groups.by.tally(batch)
        slots = self.groups.add(tally.keys, tally.counts)
        columns, bounds = NumericColumns(batch, self.names), tally.bounds
        if masks := list(columns.finite_masks.values()):
            rows = tally.order if len(slots) > 1 else np.arange(batch.num_rows)
            kept = np.flatnonzero(np.logical_and.reduce(masks)[rows])
            rows, bounds = rows[kept], kept.searchsorted(bounds)
            ordered = [as_readonly(values[rows]) for values in columns.values]
        else:  # the column summaries have already ordered these values by group
            ordered = [
                BatchColumn.of(batch, name, self.groups.by).finite.values for name in self.names
            ]
        for slot, (start, stop) in zip(slots.tolist(), pairwise(bounds.tolist()), strict=True):
            if start < stop:
                yield slot, NumericColumns.of_finite([values[start:stop] for values in ordered])


class JointProducts(_CompleteRows):
    """Each group's cross products over its complete rows, for the multivariate normal."""

    def __init__(self, names: Sequence[str], groups: Groups) -> None:
        super().__init__(names, groups)
        self.products: dict[int, CrossProducts] = {}

    def _group_products(self, slot: int) -> CrossProducts:
        if 8 * len(self.groups) * len(self.names) ** 2 > MAX_BYTES // 4:
            raise LimitError(
                f"A covariance of {len(self.names):,} columns for each of {len(self.groups):,} "
                "groups is too large. Choose fewer columns, or families without "
                "'multivariate_normal'."
            )
        return self.products.setdefault(slot, CrossProducts(self.names))

    def update(self, batch: Batch) -> None:
        with one_blas_thread():
            for slot, columns in self.split(batch):
                self._group_products(slot).add(columns)

    def merge(self, other: Self) -> None:
        slots = self.groups.add(other.groups.keys, other.groups.rows)
        for slot, products in other.products.items():
            self._group_products(int(slots[slot])).merge(products)


@dataclass(frozen=True)
class Shells:
    """Cuts on a row's squared Mahalanobis distance, `|whitening @ (row - centres)|**2`."""

    centres: Centres
    whitening: np.ndarray
    cuts: np.ndarray

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def distances(self, columns: NumericColumns) -> np.ndarray:
        distances = np.empty(columns.num_rows)
        for rows, block in columns.centred_blocks(self.centres.origins, shifts=self.centres.shifts):
            whitened = self.whitening @ block
            np.einsum("ij,ij->j", whitened, whitened, out=distances[rows])
        return distances


class ShellCounts(_CompleteRows):
    """The second pass's count of each group's complete rows in each of its `Shells`."""

    def __init__(self, names: Sequence[str], groups: Groups, shells: Mapping[int, Shells]) -> None:
        super().__init__(names, groups.emptied())
        self.shells = shells
        self.counts = {slot: np.zeros(len(s.cuts) + 1, np.int64) for slot, s in shells.items()}

    def update(self, batch: Batch) -> None:
        with one_blas_thread():
            for slot, columns in self.split(batch):
                if shells := self.shells.get(slot):
                    self.counts[slot] += _count_intervals(shells.distances(columns), shells.cuts)

    def merge(self, other: Self) -> None:
        for slot, counts in other.counts.items():
            self.counts[slot] += counts

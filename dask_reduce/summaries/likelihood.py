"""What fitting distributions needs of a table: sums for the fits, then counts to test them.

The evenly spaced values, such as tenths or multiples of 5, that a column was rounded to.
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
from dask_reduce.core.jit import frozen
from dask_reduce.core.matrix import Centres, Columns, one_blas_thread
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.moments import ColumnMoments
from dask_reduce.summaries.summary import MAX_BYTES, Cells, ColumnSummary, Groups, Summary

_MOST_PLACES = 9
_PILOT = 64
#: A float's error must be this small a share of a decimal place, for that place to be read.
_LEGIBLE = 1 / 16


class Rounding:
    """Every value so far has `places` decimals, and is `anchor` plus a multiple of `step`."""

    def __init__(self, type_: pa.DataType) -> None:
        self.narrow = type_ == pa.float32()
        #: The relative error of a decimal that was stored, or computed, as this type.
        self.error = 2.0**-23 if self.narrow else 2.0**-50
        self.places = 0
        self.largest = 0.0
        self.anchor: Fraction | None = None
        self.step = Fraction(0)

    @property
    def _possible(self) -> bool:
        if self.places == 0:
            return self.largest <= 2**53
        blur = self.largest * self.error * 10**self.places
        return self.places <= _MOST_PLACES and blur <= _LEGIBLE

    def add(self, values: np.ndarray) -> None:
        """Take in finite values."""
        if len(values) == 0 or not self._possible:
            return
        units = self._units(values) if values.dtype.kind == "f" or self.places else values
        if units is None:
            return
        unit, least = Fraction(1, 10**self.places), units.min()
        for part in (units[:_PILOT], units):
            if self.step != unit:  # which it soon is, and no step can be finer
                spans = (part - least).view(np.uint64)  # right even where the difference wraps
                self._include(int(least) * unit, int(np.gcd.reduce(spans)) * unit)

    def _units(self, values: np.ndarray) -> np.ndarray | None:
        """The values as counts of their last decimal place, if they have one."""
        self.largest = max(self.largest, -float(values.min()), float(values.max()))
        while self._possible:
            if self._whole(values[:_PILOT]) is not None:
                units = self._whole(values)
                if units is not None:
                    return units
            self.places += 1
        return None

    def _whole(self, values: np.ndarray) -> np.ndarray | None:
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
        parts = 10**_MOST_PLACES
        self.step = Fraction(math.gcd(*(int(span * parts) for span in spans)), parts)

    @property
    def spacing(self) -> float:
        """The step, or 0 if the values are not rounded."""
        return float(self.step) if self._possible else 0.0

    def halfway(self, points: np.ndarray) -> np.ndarray:
        """The nearest points that lie halfway between two values that the column can hold."""
        if self.anchor is not None and (step := self.spacing):
            start = float(self.anchor % self.step)
            return start + (np.floor((points - start) / step) + 0.5) * step
        if not self.narrow:
            return points
        with np.errstate(over="ignore"):
            stored = points.astype(np.float32)
            beyond = np.nextafter(stored, np.where(points < stored, -np.inf, np.inf).astype("f4"))
        return (stored.astype(np.float64) + beyond) / 2


_FEW_VALUES = 1 << 15
_TINY = 5e-324


class _Logarithms(Cells):
    """Some cells' logarithms. Those of values that have none are finite, and meaningless."""

    def __init__(self, cells: Cells) -> None:
        values = np.maximum(cells.finite.values, _TINY)
        self.array = cells.array
        self.finite = cells.finite._replace(values=frozen(np.log(values, out=values)))


class ColumnLikelihood:
    """The moments of a column and of its logarithm, and how its values were rounded."""

    def __init__(self, type_: pa.DataType) -> None:
        self.values, self.logs = ColumnMoments(type_), ColumnMoments(pa.float64())
        self.rounding = Rounding(type_)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.logs.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        self.values.add(cells, slots)
        if np.any(self.values.marks[slots, 1] > 0):
            self.logs.add(_Logarithms(cells), slots)
        self.rounding.add(cells.finite.values)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.values.merge(other.values, slots)
        self.logs.merge(other.logs, slots)
        self.rounding.merge(other.rounding)


class Likelihoods(ColumnSummary[ColumnLikelihood]):
    def new_state(self, field: pa.Field) -> ColumnLikelihood:
        return ColumnLikelihood(field.type)


def _counted(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many values fall in each interval. Intervals are closed on the left."""
    values = values.astype(np.float64, copy=False)
    if len(values) < _FEW_VALUES:
        below = np.concatenate([[0], np.sort(values).searchsorted(cuts), [len(values)]])
        return below[1:] - below[:-1]
    return count_codes(frozen(bin_codes(values, cuts)), len(cuts) + 1, 0)


class ColumnIntervals:
    """For each group, how many finite values fall between its own cuts."""

    def __init__(self, cuts: Sequence[np.ndarray]) -> None:
        self.cuts = cuts
        self.counts = np.zeros((len(cuts), max(map(len, cuts)) + 1), np.int64)

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        for i, slot in enumerate(_known(slots, len(self.cuts))):
            counts = _counted(cells.finite.of_group(i), self.cuts[slot])
            self.counts[slot, : len(counts)] += counts

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.counts += other.counts


class IntervalCounts(ColumnSummary[ColumnIntervals]):
    """A second look at `groups`, which keep their slots."""

    shared = (*ColumnSummary.shared, "cuts")

    def __init__(self, cuts: Mapping[str, Sequence[np.ndarray]], groups: Groups) -> None:
        super().__init__(list(cuts))
        self.cuts, self.groups = cuts, groups.emptied()

    def new_state(self, field: pa.Field) -> ColumnIntervals:
        return ColumnIntervals(self.cuts[field.name])


def _known(slots: np.ndarray, groups: int) -> list[int]:
    if slots.max() >= groups:
        raise SourceChangedError.on_second_read()
    return slots.tolist()


class _CompleteRows(Summary):
    """A summary, by group, of the rows in which every one of `names` is finite."""

    def __init__(self, names: Sequence[str], groups: Groups) -> None:
        self.names, self.groups = names, groups

    def bind(self, schema: pa.Schema) -> None:
        self.columns = list(dict.fromkeys([*self.groups.by.columns, *self.names]))

    def split(self, batch: Batch) -> Iterator[tuple[int, Columns]]:
        tally = self.groups.by.tally(batch)
        slots = self.groups.add(tally.keys, tally.counts)
        columns, bounds = Columns(batch, self.names), tally.bounds
        if masks := list(columns.gappy.values()):
            rows = tally.order if len(slots) > 1 else np.arange(batch.num_rows)
            kept = np.flatnonzero(np.logical_and.reduce(masks)[rows])
            rows, bounds = rows[kept], kept.searchsorted(bounds)
            ordered = [frozen(values[rows]) for values in columns.values]
        else:  # the column summaries have already put these in order
            ordered = [Cells.of(batch, name, self.groups.by).finite.values for name in self.names]
        for slot, (start, stop) in zip(slots.tolist(), pairwise(bounds.tolist()), strict=True):
            if start < stop:
                yield slot, Columns.of_finite([values[start:stop] for values in ordered])


class JointProducts(_CompleteRows):
    def __init__(self, names: Sequence[str], groups: Groups) -> None:
        super().__init__(names, groups)
        self.products: dict[int, CrossProducts] = {}

    def _of(self, slot: int) -> CrossProducts:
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
                self._of(slot).add(columns)

    def merge(self, other: Self) -> None:
        slots = self.groups.add(other.groups.keys, other.groups.rows)
        for slot, products in other.products.items():
            self._of(int(slots[slot])).merge(products)


@dataclass(frozen=True)
class Shells:
    """Cuts on a row's squared Mahalanobis distance, `|whitening @ (row - centres)|**2`."""

    centres: Centres
    whitening: np.ndarray
    cuts: np.ndarray

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def distances(self, columns: Columns) -> np.ndarray:
        distances = np.empty(columns.num_rows)
        for run, block in columns.centred_blocks(self.centres.origins, shifts=self.centres.shifts):
            white = self.whitening @ block
            np.einsum("ij,ij->j", white, white, out=distances[run])
        return distances


class ShellCounts(_CompleteRows):
    """A second look at `groups`: how many rows fall in each of their shells."""

    def __init__(self, names: Sequence[str], groups: Groups, shells: Mapping[int, Shells]) -> None:
        super().__init__(names, groups.emptied())
        self.shells = shells
        self.counts = {slot: np.zeros(len(s.cuts) + 1, np.int64) for slot, s in shells.items()}

    def update(self, batch: Batch) -> None:
        with one_blas_thread():
            for slot, columns in self.split(batch):
                if shells := self.shells.get(slot):
                    self.counts[slot] += _counted(shells.distances(columns), shells.cuts)

    def merge(self, other: Self) -> None:
        for slot, counts in other.counts.items():
            self.counts[slot] += counts

"""What fitting distributions needs of a table: sums for the fits, then counts to test them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.blas import one_blas_thread
from dask_reduce.core.groups import count_codes
from dask_reduce.core.jit import frozen
from dask_reduce.core.matrix import Centres, Columns
from dask_reduce.errors import LimitError, SourceChangedError
from dask_reduce.summaries.base import MAX_BYTES, ColumnSummary, Groups, Summary
from dask_reduce.summaries.bins import bin_codes
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.moments import ColumnMoments
from dask_reduce.summaries.rounding import Rounding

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

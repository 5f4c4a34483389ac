"""One column of one batch, in the forms that per-column states use. Read `BatchColumn` first."""

import functools
import weakref
from typing import NamedTuple

import numpy as np

from dask_reduce.core.arrays import cached_values_and_mask, without_infinite_times
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import (
    is_bytes,
    is_text,
)
from dask_reduce.core.grouping import GroupBy, Tally
from dask_reduce.core.hashing import words_of
from dask_reduce.core.jit import as_readonly, kernel
from dask_reduce.summaries.weighted_points import EXACT_VALUES, count_distinct


class Finite(NamedTuple):
    """A column's finite values, ordered by group.

    Group i is `values[bounds[i]:bounds[i + 1]]`, and had `infinite[i]` infinite values.
    """

    values: np.ndarray
    bounds: np.ndarray
    infinite: np.ndarray

    def of_group(self, group: int) -> np.ndarray:
        return self.values[self.bounds[group] : self.bounds[group + 1]]


class BatchColumn:
    """One column of one batch, as :meth:`ColumnState.add` receives it.

    Each form of the column is computed on first use and shared by all summaries of the scan, so do
    not modify the arrays. The object is only valid during the call to ``add``.

    Attributes
    ----------
    array : pyarrow.Array
        The column as it is stored, with its nulls. It may be dictionary-encoded.
    groups : Tally
        The batch's groups: ``groups.codes`` has each row's group number, and ``groups.counts`` each
        group's row count. Without ``by``, all rows are in group 0.
    finite : Finite
        A number or time column without nulls, NaN and infinities: ``finite.values`` for all groups,
        ``finite.of_group(i)`` for group i, and that group's infinities in ``finite.infinite[i]``.

    See Also
    --------
    ColumnState : Receives this object.
    ColumnSummary : Has an example with groups.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> class Printer:
    ...     nbytes = 0
    ...     def add(self, column, slots):
    ...         print(column.array.null_count, column.finite.values)
    ...     def merge(self, other, slots):
    ...         pass
    >>> class Printing(dr.ColumnSummary):
    ...     def new_state(self, field):
    ...         return Printer()
    >>> frame = pd.DataFrame({"x": [1.5, None, float("inf"), 2.5]})
    >>> _ = dr.scan(frame, Printing()).compute(scheduler="sync")
    1 [1.5 2.5]
    """

    def __init__(self, batch: Batch, name: str, by: GroupBy) -> None:
        # The batch holds this object, and a cycle would delay freeing both.
        self._batch, self._name = weakref.proxy(batch), name
        self.array = batch.stored(name)
        self.groups = by.tally(batch)

    @classmethod
    def of(cls, batch: Batch, name: str, by: GroupBy) -> "BatchColumn":
        """The instance that all summaries of this batch with the same grouping share."""
        return batch.shared(name, by, lambda: cls(batch, name, by))

    @property
    def numbers(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """The values, a validity mask, and whether all the values are finite.

        Only for number and time columns. The values are float64, int64 or uint64, and a time is a
        count of its type's unit. The mask is empty if there are no nulls.
        """
        return cached_values_and_mask(self._batch, self._name)

    @functools.cached_property
    def finite(self) -> Finite:
        """The values of a number or time column without nulls, NaN and infinities.

        ``finite.values`` has all of them, ``finite.of_group(i)`` those of the batch's group i, and
        ``finite.infinite[i]`` counts that group's infinities.
        """
        values, valid, all_finite = self.numbers
        order, bounds = self.groups.order, self.groups.bounds
        not_null, valid = valid, without_infinite_times(values, valid, self.array.type)
        if len(order) == 0 and len(valid) == 0 and all_finite:
            return Finite(values, bounds, np.zeros(1, np.int64))
        out, ends = np.empty_like(values), np.zeros(len(bounds), np.int64)
        infinite = np.zeros(len(bounds) - 1, np.int64)
        _gather_finite(values, valid, all_finite, order, bounds, out, ends, infinite)
        if valid is not not_null:
            is_infinite = ~valid & (not_null if len(not_null) else True)
            infinite = np.bincount(self.groups.codes[is_infinite], minlength=len(infinite))
        return Finite(as_readonly(out[: ends[-1]]), ends, infinite)

    @functools.cached_property
    def tally(self) -> Tally:
        """The distinct values ``keys[0]``, null included, their ``counts``, and row ``codes``."""
        return Tally.of([self.array])

    @functools.cached_property
    def words(self) -> np.ndarray | None:
        """A 64-bit hash of each non-null value of high-cardinality text; otherwise None.

        For such text, hashing costs less than `tally`.
        """
        type_ = self.array.type
        if len(self.array) < 4 * EXACT_VALUES or not (is_text(type_) or is_bytes(type_)):
            return None
        pilot = words_of(self.array[: 2 * EXACT_VALUES].drop_null())
        if count_distinct(np.sort(pilot)) <= EXACT_VALUES:
            return None
        return words_of(self.array.drop_null())


@kernel()
def _gather_finite(
    values: np.ndarray,
    valid: np.ndarray,
    all_finite: bool,
    order: np.ndarray,
    bounds: np.ndarray,
    out: np.ndarray,
    ends: np.ndarray,
    infinite: np.ndarray,
) -> None:
    """Copy the finite values to `out` by group, and fill in the groups' `ends` and `infinite`.

    An empty `valid` means no nulls, and an empty `order` means that the rows are already in order.
    """
    masked, ordered = len(valid) > 0, len(order) > 0
    kept = np.uint64(0)
    for group in range(len(infinite)):
        start, stop = np.uint64(bounds[group]), np.uint64(bounds[group + 1])
        if all_finite and not masked:
            for place in range(start, stop):
                out[place] = values[order[place]]
            kept = stop
        elif all_finite and not ordered:
            for place in range(start, stop):
                out[kept] = values[place]
                kept += np.uint64(valid[place])
        else:
            n_infinite = 0
            for place in range(start, stop):
                row = np.uint64(order[place]) if ordered else place
                value = values[row]
                is_valid = valid[row] if masked else True
                out[kept] = value
                kept += np.uint64(is_valid & (value - value == 0))
                n_infinite += is_valid & (abs(value) == np.inf)
            infinite[group] = n_infinite
        ends[group + 1] = kept

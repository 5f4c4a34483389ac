"""Counts, extremes and the first four moments of each column. Read `Moments` first."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import (
    axis_dtype,
    lossless_number_array,
    scale_for_range,
    scales_for_magnitudes,
)
from dask_reduce.core.dtypes import ORDERED
from dask_reduce.core.jit import FINITE, finite_max, finite_min, float_difference, kernel
from dask_reduce.summaries.batch_column import BatchColumn
from dask_reduce.summaries.pooling import merge_moments
from dask_reduce.summaries.summary import ColumnSummary, pad_with_zeros
from dask_reduce.summaries.weighted_points import WeightedPoints

_BLOCK = 2048  # values; both passes over a block stay in the first-level cache


class ColumnMoments:
    """The moments of one column, with a row for each group in every array.

    A row of `marks` is (origin, minimum, maximum), in the dtype that `axis_dtype` gives. The origin
    is one of the group's values, so that a large common offset costs no precision.

    A row of `scaled` is (count, mean - origin, M2, M3, M4), where Mk is the sum of the k-th powers
    of the deviations from the mean. The values are first divided by the group's entry in `units`.
    """

    def __init__(self, type_: pa.DataType, groups: int = 0) -> None:
        self.marks = np.zeros((groups, 3), axis_dtype(type_))
        self.scaled = np.zeros((groups, 5))
        self.infinite = np.zeros(groups, np.int64)

    @property
    def nbytes(self) -> int:
        return self.marks.nbytes + self.scaled.nbytes + self.infinite.nbytes

    @property
    def sizes(self) -> np.ndarray:
        """Each group's greatest magnitude."""
        return np.abs(self.marks[:, 1:].astype(np.float64)).max(axis=1)

    @property
    def units(self) -> np.ndarray:
        """Each group's divisor: 1, or a power of two that keeps M4 within a float's range."""
        return scales_for_magnitudes(self.sizes)

    @property
    def sums(self) -> np.ndarray:
        """`scaled` multiplied back by `units`. The higher powers may overflow or underflow."""
        sums, units = self.scaled.copy(), self.units[:, None]
        with np.errstate(over="ignore"):
            for power in range(1, 5):
                sums[:, power:] *= units
        return sums

    def reserve(self, groups: int) -> None:
        """Grow the arrays to at least this many groups."""
        if groups > len(self.scaled):
            self.marks, self.scaled = (
                pad_with_zeros(self.marks, groups),
                pad_with_zeros(self.scaled, groups),
            )
            self.infinite = pad_with_zeros(self.infinite, groups)

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        values, bounds, infinite = column.finite
        self.reserve(max(slots.tolist()) + 1)
        max_blocks = len(slots) + len(values) // _BLOCK
        marks, sums = np.empty((max_blocks, 3), values.dtype), np.empty((max_blocks, 5))
        block_slots = np.empty(max_blocks, np.int64)
        blocks = _block_moments(values, bounds, slots, np.empty(_BLOCK), block_slots, marks, sums)
        merge_moments(marks, sums, block_slots[:blocks], self.marks, self.scaled)
        if np.count_nonzero(infinite):
            np.add.at(self.infinite, slots, infinite)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        slots = slots[: len(other.scaled)]
        self.reserve(max(slots.tolist(), default=-1) + 1)
        merge_moments(other.marks, other.scaled, slots, self.marks, self.scaled)
        if np.count_nonzero(other.infinite):
            np.add.at(self.infinite, slots, other.infinite)

    def points(self) -> WeightedPoints:
        """A two-point sketch of the first group: its minimum and its maximum."""
        count = int(self.scaled[:1, 0].sum())
        ends = np.unique(self.marks[:1, 1:] if count else self.marks[:0])
        weights = np.diff(np.linspace(0, count, len(ends) + 1).astype(np.int64))
        return WeightedPoints(ends, weights, count, error=count, exact=len(ends) < 2)

    def statistics(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each statistic for each group, given the groups' row counts."""
        return {name: table[:, 0] for name, table in _statistics([self], rows).items()}


def _statistics(columns: Sequence[ColumnMoments], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each statistic by (group, column), given the groups' row counts."""
    shape = len(rows), len(columns)
    marks, extremes = np.empty((*shape, 3)), np.empty((*shape, 2), object)
    sums, infinite = np.empty((*shape, 5)), np.empty(shape, np.int64)
    for i, column in enumerate(columns):
        column.reserve(len(rows))
        marks[:, i], extremes[:, i] = column.marks, column.marks[:, 1:]
        sums[:, i], infinite[:, i] = column.scaled, column.infinite
    n, mean, m2, m3, m4 = sums.transpose(2, 0, 1)
    count, units = n.astype(np.int64), scales_for_magnitudes(np.abs(marks).max(axis=2))
    extremes[n == 0] = None
    with np.errstate(all="ignore"):
        var = np.where(n > 1, m2 / (n - 1), np.nan)
        skew = n * np.sqrt(n - 1) / (n - 2) * m3 / m2**1.5
        kurtosis = (n - 1) / ((n - 2) * (n - 3)) * (n * (n + 1) * m4 / m2 / m2 - 3 * (n - 1))
        var, std = var * units * units, np.sqrt(var) * units
    return {
        "count": count,
        "nulls": rows[:, None] - count - infinite,
        "infinite": infinite,
        "mean": np.where(n > 0, (marks[..., 0] / units + mean) * units, np.nan),
        "var": var,
        "std": std,
        "skew": np.where(n > 2, skew, np.nan),
        "kurtosis": np.where(n > 3, kurtosis, np.nan),
        "min": extremes[..., 0],
        "max": extremes[..., 1],
    }


class Moments(ColumnSummary[ColumnMoments]):
    """The summary behind :func:`moments`, for use in :func:`scan`.

    The result, null rule, precision and memory are those of :func:`moments`.

    Parameters
    ----------
    columns : label or list of labels, default=None
        By default, every number column.
    by : label or list of labels, default=None
        The columns to group by. Null is a group.
    max_groups : int, default=250_000
        More groups raise :class:`LimitError`.

    See Also
    --------
    moments : Computes this summary alone.
    Profile : Adds quantiles, distinct counts and the most frequent values.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> (table,) = dr.scan(pd.DataFrame({"x": [1, 3]}), dr.Moments()).compute()
    >>> table["mean"].tolist()
    [2.0]
    """

    def new_state(self, field: pa.Field) -> ColumnMoments:
        return ColumnMoments(field.type, len(self.groups))

    def result(self) -> pd.DataFrame:
        order = self.groups.order()
        statistics = _statistics([*map(self.state, self.names)], self.groups.rows)
        table = {statistic: values[order].ravel() for statistic, values in statistics.items()}
        for extreme in ("min", "max"):
            table[extreme] = lossless_number_array(table[extreme].tolist())
        return pd.DataFrame(table, self.groups.index(self.schema, self.labels().rename("column")))


class Ranges(Moments):
    """`Moments` that also accepts time columns, for their minimum and maximum."""

    kinds = ORDERED


@kernel()
def _shift_in_units(values: np.ndarray, start: int, unit: float, shifted: np.ndarray) -> float:
    """Fill `shifted` with scaled offsets from `values[start]`, and return their sum.

    Each value is divided before the subtraction, since the difference may overflow.
    """
    total = 0.0
    for i in range(len(shifted)):
        shifted[i] = values[start + i] / unit - values[start] / unit
        total += shifted[i]
    return total


@kernel(FINITE)
def _block_moments(
    values: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    shifted: np.ndarray,
    block_slots: np.ndarray,
    marks: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Compute two-pass moments for each block of each group, and return the number of blocks.

    Each block fills one row of `block_slots`, `marks` and `sums`. `shifted` is scratch space.
    """
    block = 0
    for group in range(len(slots)):
        for start in range(bounds[group], bounds[group + 1], _BLOCK):
            size, total = min(_BLOCK, bounds[group + 1] - start), 0.0
            origin = low = high = values[start]
            for i in range(size):
                value = values[np.uint64(start + i)]
                shifted[i] = float_difference(value, origin)
                total += shifted[i]
                low, high = finite_min(low, value), finite_max(high, value)
            unit = scale_for_range(low, high)
            if unit != 1:
                total = _shift_in_units(values, start, unit, shifted[:size])
            mean = total / size
            m2 = m3 = m4 = 0.0
            for i in range(size):
                deviation = shifted[i] - mean
                square = deviation * deviation
                m2 += square
                m3 += square * deviation
                m4 += square * square
            block_slots[block] = slots[group]
            marks[block, 0], marks[block, 1], marks[block, 2] = origin, low, high
            sums[block, 0], sums[block, 1] = size, mean
            sums[block, 2], sums[block, 3], sums[block, 4] = m2, m3, m4
            block += 1
    return block

"""Counts, extremes and the first four moments."""

from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.columns import ORDERED
from dask_reduce.core.jit import FINITE, greatest, kernel, least, offset
from dask_reduce.core.numbers import axis_of, plain_numbers
from dask_reduce.summaries.base import ColumnSummary, grown
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.points import Points

_BLOCK = 2048  # values; both passes over a block stay in the first-level cache


class ColumnMoments:
    """For each group: `marks` is (origin, least, greatest), on the column's axis, and `sums` is
    (count, mean - origin, and the sums of the 2nd, 3rd and 4th powers about the mean).

    The origin is a value of the group, so nothing is lost to a large common offset.
    """

    def __init__(self, type_: pa.DataType) -> None:
        self.marks = np.zeros((0, 3), axis_of(type_))
        self.sums = np.zeros((0, 5))
        self.infinite = np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return self.marks.nbytes + self.sums.nbytes + self.infinite.nbytes

    def reserve(self, groups: int) -> None:
        self.marks, self.sums = grown(self.marks, groups), grown(self.sums, groups)
        self.infinite = grown(self.infinite, groups)

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        values, bounds, infinite = cells.finite
        self.reserve(slots.max() + 1)
        _add_groups(values, bounds, slots, self.marks, self.sums)
        if len(values) < len(cells.array):
            np.add.at(self.infinite, slots, infinite)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        slots = slots[: len(other.sums)]
        self.reserve(slots.max(initial=-1) + 1)
        _merge_groups(other.marks, other.sums, slots, self.marks, self.sums)
        np.add.at(self.infinite, slots, other.infinite)

    def points(self) -> Points:
        """The first group as just its least and greatest value."""
        count = int(self.sums[:1, 0].sum())
        ends = np.unique(self.marks[:1, 1:] if count else self.marks[:0])
        weights = np.diff(np.linspace(0, count, len(ends) + 1).astype(np.int64))
        return Points(ends, weights, count, error=count, exact=len(ends) < 2)

    def statistics(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each statistic for each group, given the groups' row counts."""
        self.reserve(len(rows))
        n, mean, m2, m3, m4 = self.sums.T
        count = n.astype(np.int64)
        extremes = self.marks[:, 1:].astype(object)
        extremes[n == 0] = None
        with np.errstate(all="ignore"):
            var = np.where(n > 1, m2 / (n - 1), np.nan)
            skew = n * np.sqrt(n - 1) / (n - 2) * m3 / m2**1.5
            kurtosis = (n - 1) / ((n - 2) * (n - 3)) * (n * (n + 1) * m4 / m2 / m2 - 3 * (n - 1))
        return {
            "count": count,
            "nulls": rows - count - self.infinite,
            "infinite": self.infinite,
            "mean": np.where(n > 0, self.marks[:, 0] + mean, np.nan),
            "var": var,
            "std": np.sqrt(var),
            "skew": np.where(n > 2, skew, np.nan),
            "kurtosis": np.where(n > 3, kurtosis, np.nan),
            "min": extremes[:, 0],
            "max": extremes[:, 1],
        }


class Moments(ColumnSummary[ColumnMoments]):
    """The summary behind :func:`moments`, for use in :func:`scan`."""

    def new_state(self, field: pa.Field) -> ColumnMoments:
        return ColumnMoments(field.type)

    def result(self) -> Any:
        order = self.groups.order()
        columns = [self.state(name).statistics(self.groups.rows) for name in self.names]
        table = {
            statistic: np.stack([column[statistic][order] for column in columns], axis=1).ravel()
            for statistic in columns[0]
        }
        for extreme in ("min", "max"):
            table[extreme] = plain_numbers(table[extreme].tolist())
        return pd.DataFrame(table, self.groups.index(self.schema, self.labels().rename("column")))


class Ranges(Moments):
    """Moments of times too, for their least and greatest value."""

    kinds = ORDERED


@kernel()
def _combine(
    marks: np.ndarray, sums: np.ndarray, more_marks: np.ndarray, more_sums: np.ndarray
) -> None:
    """Pébay's pairwise update of one group."""
    a, b = sums[0], more_sums[0]
    if b == 0:
        return
    if a == 0:
        for i in range(3):
            marks[i] = more_marks[i]
        for i in range(5):
            sums[i] = more_sums[i]
        return
    marks[1] = min(marks[1], more_marks[1])
    marks[2] = max(marks[2], more_marks[2])
    n = a + b
    step = (offset(more_marks[0], marks[0]) + more_sums[1] - sums[1]) / n
    spread = step * step * n * a * b
    sums[4] += (
        more_sums[4]
        + spread * step * step * (a * a - a * b + b * b)
        + 6 * step * step * (a * a * more_sums[2] + b * b * sums[2])
        + 4 * step * (a * more_sums[3] - b * sums[3])
    )
    sums[3] += more_sums[3] + spread * step * (a - b) + 3 * step * (a * more_sums[2] - b * sums[2])
    sums[2] += more_sums[2] + spread
    sums[1] += step * b
    sums[0] = n


@kernel(FINITE)
def _measure(values: np.ndarray, marks: np.ndarray, sums: np.ndarray, shifted: np.ndarray) -> None:
    origin = low = high = values[0]
    total = 0.0
    for i in range(len(values)):
        value = values[i]
        shifted[i] = offset(value, origin)
        total += shifted[i]
        low, high = least(low, value), greatest(high, value)
    mean = total / len(values)
    if abs(mean) > 1e300:  # the sum may have overflowed, which a running mean does not
        mean = 0.0
        for i in range(len(values)):
            mean += (shifted[i] - mean) / (i + 1)
    m2 = m3 = m4 = 0.0
    for i in range(len(values)):
        deviation = shifted[i] - mean
        square = deviation * deviation
        m2 += square
        m3 += square * deviation
        m4 += square * square
    marks[0], marks[1], marks[2] = origin, low, high
    sums[0], sums[1], sums[2], sums[3], sums[4] = len(values), mean, m2, m3, m4


@kernel()
def _add_groups(
    values: np.ndarray, bounds: np.ndarray, slots: np.ndarray, marks: np.ndarray, sums: np.ndarray
) -> None:
    block_marks, block_sums, scratch = np.empty(3, marks.dtype), np.empty(5), np.empty(_BLOCK)
    for group in range(len(slots)):
        for start in range(bounds[group], bounds[group + 1], _BLOCK):
            block = values[start : min(start + _BLOCK, bounds[group + 1])]
            _measure(block, block_marks, block_sums, scratch)
            _combine(marks[slots[group]], sums[slots[group]], block_marks, block_sums)


@kernel()
def _merge_groups(
    more_marks: np.ndarray,
    more_sums: np.ndarray,
    slots: np.ndarray,
    marks: np.ndarray,
    sums: np.ndarray,
) -> None:
    for group in range(len(slots)):
        _combine(marks[slots[group]], sums[slots[group]], more_marks[group], more_sums[group])

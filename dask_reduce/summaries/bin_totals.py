"""Which bin each value falls in, and exact totals for given bins."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import axis_of, on_axis, present, without_infinite_times
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import ORDERED, require
from dask_reduce.core.grouping import By
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.summaries.bucketing import Grid
from dask_reduce.summaries.pooling import merge_means
from dask_reduce.summaries.summary import Cells, ColumnSummary, grown

_BLOCK = 1024  # values; they stay in the first-level cache
_FEW_VALUES = 2048  # for these, a plain search costs less than laying out a grid
_UNITS = ("s", "ms", "us", "ns")


def cuts_on_axis(cuts: np.ndarray, axis: np.dtype) -> np.ndarray:
    """Cuts that split values of type `axis` alike. Those above its range are left out."""
    if axis.kind == "f" or cuts.dtype == axis:
        return frozen(cuts.astype(axis))
    limits = np.iinfo(axis)
    whole = [max(math.ceil(cut), limits.min) for cut in cuts.tolist() if cut <= limits.max]
    return frozen(np.array(whole, axis))


def bin_codes(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many cuts are at or below each value: bins are closed on the left."""
    cuts = cuts_on_axis(cuts, values.dtype)
    if len(cuts) == 0:
        return np.zeros(len(values), np.int16)
    if len(values) <= _FEW_VALUES:
        return cuts.searchsorted(values, "right").astype(np.int16)
    values, grid = frozen(values), Grid.around(cuts)
    inside = np.bincount(grid.buckets(cuts), minlength=grid.size)
    earlier = (inside.cumsum() - inside).astype(np.uint32)
    step = 1 << int(inside.max()).bit_length() - 1
    # The search may look past the last cut, and finds that cut again there.
    padded = np.full(len(cuts) + 2 * step, cuts[-1])
    padded[1 : len(cuts) + 1] = cuts
    codes = grid.buckets(values)
    _count_cuts(values, earlier, padded, step, np.empty(_BLOCK, np.uint32), codes)
    return codes.view(np.int16)


@kernel()
def _count_cuts(
    values: np.ndarray,
    earlier: np.ndarray,
    padded: np.ndarray,
    first_step: int,
    found: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Turn buckets into bins: the cuts in earlier buckets, then a search, mostly of one step."""
    cuts = np.int32(len(padded) - 2 * first_step)
    for start in range(0, len(values), _BLOCK):
        block, out = values[start : start + _BLOCK], codes[start : start + _BLOCK]
        for i in range(len(block)):
            found[i] = earlier[out[i]]
        step = np.uint32(first_step)
        while step:
            for i in range(len(block)):
                found[i] += step * np.uint32(block[i] >= padded[found[i] + step])
            step = np.uint32(step >> 1)
        for i in range(len(block)):
            out[i] = np.int32(found[i]) if np.int32(found[i]) < cuts else cuts


@dataclass(frozen=True)
class ByBins(By):
    """Groups rows by the bin of one ordered column."""

    cuts: tuple[float, ...] = ()

    #: For a time column, the unit that the cuts count in.
    unit: str | None = None

    def arrays(self, batch: Batch) -> list[pa.Array]:
        (name,) = require(batch.schema, self.columns, ORDERED)
        column, cuts = batch.stored(name), np.array(self.cuts)
        if self.unit and (unit := getattr(column.type, "unit", self.unit)) != self.unit:
            cuts = cuts * 1000.0 ** (_UNITS.index(unit) - _UNITS.index(self.unit))
        values, valid = on_axis(column)
        given = present(values, valid)
        codes = bin_codes(values, cuts)
        return [pa.array(codes, mask=~given if len(given) else None)]


class ColumnBins:
    """For each bin, the finite values' mean, and their count in each group."""

    def __init__(self, cuts: np.ndarray) -> None:
        self.cuts = cuts
        self.counts = np.zeros((0, len(cuts) + 1), np.int64)
        self.means = np.zeros(len(cuts) + 1)

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + self.means.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        values, valid = on_axis(cells.array)
        valid = without_infinite_times(values, valid, cells.array.type)
        counts = np.zeros((len(slots), len(self.means)), np.int64)
        origins, sums = np.zeros(len(self.means), values.dtype), np.zeros(len(self.means))
        bins, seen = bin_codes(values, self.cuts), np.zeros(len(sums), np.bool_)
        _total(values, valid, bins, cells.groups.codes, counts, seen, origins, sums)
        rows = np.maximum(counts.sum(axis=0), 1)
        means = origins + sums / rows
        if not np.isfinite(means).all():  # a sum overflowed, which one of shares cannot
            used = np.isfinite(values) & (valid if len(valid) else True)
            shares = np.bincount(bins[used], values[used] / rows[bins[used]], len(rows))
            means = np.where(np.isfinite(means), means, shares)
        self._include(counts, means, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.counts, other.means, slots[: len(other.counts)])

    def _include(self, counts: np.ndarray, means: np.ndarray, slots: np.ndarray) -> None:
        self.means = merge_means(self.counts.sum(axis=0), self.means, counts.sum(axis=0), means)
        self.counts = grown(self.counts, slots.max(initial=-1) + 1)
        np.add.at(self.counts, slots, counts)


class BinTotals(ColumnSummary[ColumnBins]):
    """Exact counts and means for bins that are already chosen."""

    kinds = ORDERED
    needs_columns = False
    shared = (*ColumnSummary.shared, "cuts")

    def __init__(self, cuts: Mapping[str, np.ndarray], by: Any = None) -> None:
        super().__init__(list(cuts), by)
        self.cuts = cuts

    def new_state(self, field: pa.Field) -> ColumnBins:
        return ColumnBins(self.cuts[field.name])


@kernel()
def _total(
    values: np.ndarray,
    valid: np.ndarray,
    bins: np.ndarray,
    groups: np.ndarray,
    counts: np.ndarray,
    seen: np.ndarray,
    origins: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Each bin's sum is measured from its first value."""
    masked = len(valid) > 0
    for i in range(len(values)):
        value, bin_ = values[i], np.uint16(bins[i])
        if value - value != 0 or (masked and not valid[i]):
            continue
        if not seen[bin_]:
            origins[bin_], seen[bin_] = value, True
        counts[np.uint32(groups[i]), bin_] += 1
        sums[bin_] += offset(value, origins[bin_])


class ColumnEnds:
    """Each bin's least and greatest finite value."""

    def __init__(self, cuts: np.ndarray, axis: np.dtype) -> None:
        limits: Any = np.finfo(axis) if axis.kind == "f" else np.iinfo(axis)
        self.cuts = cuts
        self.ends = np.tile(np.array([limits.max, limits.min], axis), (len(cuts) + 1, 1))

    @property
    def nbytes(self) -> int:
        return self.ends.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        values = cells.finite.values
        _widen(values, bin_codes(values, self.cuts), self.ends)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        np.minimum(self.ends[:, 0], other.ends[:, 0], out=self.ends[:, 0])
        np.maximum(self.ends[:, 1], other.ends[:, 1], out=self.ends[:, 1])

    def filled(self, where_empty: Any) -> np.ndarray:
        return np.where(self.ends[:, :1] <= self.ends[:, 1:], self.ends, where_empty)


class BinEnds(ColumnSummary[ColumnEnds]):
    kinds = ORDERED
    shared = BinTotals.shared

    def __init__(self, cuts: Mapping[str, np.ndarray]) -> None:
        super().__init__(list(cuts))
        self.cuts = cuts

    def new_state(self, field: pa.Field) -> ColumnEnds:
        return ColumnEnds(self.cuts[field.name], axis_of(field.type))


@kernel()
def _widen(values: np.ndarray, bins: np.ndarray, ends: np.ndarray) -> None:
    for i in range(len(values)):
        bin_ = np.uint16(bins[i])
        if values[i] < ends[bin_, 0]:
            ends[bin_, 0] = values[i]
        if values[i] > ends[bin_, 1]:
            ends[bin_, 1] = values[i]

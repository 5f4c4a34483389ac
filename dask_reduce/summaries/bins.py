"""Which bin each value falls in, and exact totals for given bins."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import ORDERED, require
from dask_reduce.core.groups import By
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.core.numbers import axis_of, on_axis, present
from dask_reduce.summaries.base import ColumnSummary, grown
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.grid import BLOCK, Grid, centre_and_scale, key_of, locate

_BUCKETS_PER_CUT = 256
_UNITS = ("s", "ms", "us", "ns")


def _cuts_on_axis(cuts: np.ndarray, axis: np.dtype) -> np.ndarray:
    """Cuts that split values of type `axis` alike. Those above its range are left out."""
    if axis.kind == "f" or cuts.dtype == axis:
        return frozen(cuts.astype(axis))
    limits = np.iinfo(axis)
    whole = [max(math.ceil(cut), limits.min) for cut in cuts.tolist() if cut <= limits.max]
    return frozen(np.array(whole, axis))


def bin_codes(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many cuts are at or below each value: bins are closed on the left."""
    cuts = _cuts_on_axis(cuts, values.dtype)
    if len(cuts) == 0:
        return np.zeros(len(values), np.int16)
    centre, scale = centre_and_scale(cuts)
    first, last = (key_of(cuts[end], centre, scale) for end in (0, -1))
    shift = max(2, ((last - first) // (_BUCKETS_PER_CUT * len(cuts))).bit_length())
    first, last = (first >> shift) - 1, (last >> shift) + 1
    return _count_cuts(frozen(values), cuts, Grid(centre, scale, shift, first, last - first + 1))


@kernel()
def _count_cuts(values: np.ndarray, cuts: np.ndarray, grid: Grid) -> np.ndarray:
    """A table gives the cuts in earlier buckets; a binary search, mostly of one step, the rest."""
    buckets = np.empty(max(BLOCK, len(cuts)), np.uint32)
    locate(cuts, grid, buckets)
    earlier = np.zeros(grid.size + 1, np.uint16)
    for i in range(len(cuts)):
        earlier[buckets[i] + 1] += 1
    first_step = 1
    for bucket in range(grid.size):
        while earlier[bucket + 1] >= 2 * first_step:
            first_step *= 2
        earlier[bucket + 1] += earlier[bucket]
    # The search may look past the last cut, and finds that cut again there.
    padded = np.full(len(cuts) + 2 * first_step, cuts[-1])
    for i in range(len(cuts)):
        padded[i + 1] = cuts[i]
    codes = np.empty(len(values), np.int16)
    for start in range(0, len(values), BLOCK):
        block, out = values[start : start + BLOCK], codes[start : start + BLOCK]
        locate(block, grid, buckets)
        for i in range(len(block)):
            buckets[i] = earlier[buckets[i]]
        step = np.uint32(first_step)
        while step:
            for i in range(len(block)):
                buckets[i] += step * np.uint32(block[i] >= padded[buckets[i] + step])
            step = np.uint32(step >> 1)
        for i in range(len(block)):
            out[i] = min(np.int32(buckets[i]), np.int32(len(cuts)))
    return codes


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
        counts = np.zeros((len(slots), len(self.means)), np.int64)
        means = _total(values, valid, bin_codes(values, self.cuts), cells.groups.codes, counts)
        self._include(counts, means, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.counts, other.means, slots[: len(other.counts)])

    def _include(self, counts: np.ndarray, means: np.ndarray, slots: np.ndarray) -> None:
        before, added = self.counts.sum(axis=0), counts.sum(axis=0)
        share = added / np.maximum(before + added, 1)
        # In this form, a bin of one value keeps exactly that value as its mean.
        self.means = self.means + (means - self.means) * share
        self.counts = grown(self.counts, slots.max(initial=-1) + 1)
        np.add.at(self.counts, slots, counts)


class BinTotals(ColumnSummary[ColumnBins]):
    """Exact counts and means for bins that are already chosen."""

    kinds = ORDERED
    needs_columns = False

    def __init__(self, cuts: Mapping[str, np.ndarray], by: Any = None) -> None:
        super().__init__(list(cuts), by)
        self.cuts = cuts

    def new_state(self, field: pa.Field) -> ColumnBins:
        return ColumnBins(self.cuts[field.name])


@kernel()
def _total(
    values: np.ndarray, valid: np.ndarray, bins: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    size = counts.shape[1]
    origins, seen, sums = np.zeros(size, values.dtype), np.zeros(size, np.bool_), np.zeros(size)
    masked = len(valid) > 0
    for i in range(len(values)):
        value, bin_ = values[i], np.uint16(bins[i])
        if value - value != 0 or (masked and not valid[i]):
            continue
        if not seen[bin_]:
            origins[bin_], seen[bin_] = value, True
        counts[np.uint32(groups[i]), bin_] += 1
        sums[bin_] += offset(value, origins[bin_])
    for i in range(size):
        rows = 0
        for group in range(len(counts)):
            rows += counts[group, i]
        sums[i] = origins[i] + sums[i] / max(rows, 1)
    return sums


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

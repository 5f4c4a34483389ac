"""Which bin each value falls in, and exact totals for given bins."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import ORDERED
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.core.numbers import on_axis
from dask_reduce.summaries.base import ColumnSummary, grown
from dask_reduce.summaries.cells import Cells

_BLOCK = 512
_COMPARE_ALL_UP_TO = 64  # cuts; beyond this a binary search is faster


def _cuts_on_axis(cuts: np.ndarray, axis: np.dtype) -> np.ndarray:
    """Cuts that split values of type `axis` alike. Those above its range are left out."""
    if axis.kind == "f" or cuts.dtype == axis:
        return frozen(cuts.astype(axis))
    limits = np.iinfo(axis)
    whole = [max(math.ceil(cut), limits.min) for cut in cuts.tolist() if cut <= limits.max]
    return frozen(np.array(whole, axis))


def bin_codes(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """How many cuts are at or below each value: bins are closed on the left."""
    codes = np.empty(len(values), np.int16)
    _count_cuts_below(frozen(values), _cuts_on_axis(cuts, values.dtype), codes)
    return codes


@kernel()
def _count_cuts_below(values: np.ndarray, cuts: np.ndarray, codes: np.ndarray) -> None:
    found = np.empty(_BLOCK, np.uint64)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        for i in range(_BLOCK):
            found[i] = 0
        if len(cuts) <= _COMPARE_ALL_UP_TO:
            # Four cuts a sweep: the sweeps are bound by memory, not by comparisons.
            whole = len(cuts) // 4 * 4
            for j in range(0, whole, 4):
                a, b, c, d = cuts[j], cuts[j + 1], cuts[j + 2], cuts[j + 3]
                for i in range(len(block)):
                    x = block[i]
                    found[i] += np.uint64(x >= a) + (x >= b) + (x >= c) + (x >= d)
            for j in range(whole, len(cuts)):
                a = cuts[j]
                for i in range(len(block)):
                    found[i] += np.uint64(block[i] >= a)
        else:
            remaining = len(cuts) + 1
            while remaining > 1:
                half = np.uint64(remaining // 2)
                for i in range(len(block)):
                    found[i] += half * np.uint64(block[i] >= cuts[found[i] + half - np.uint64(1)])
                remaining -= remaining // 2
        out = codes[start : start + _BLOCK]
        for i in range(len(block)):
            out[i] = found[i]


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
    for bin_ in range(size):
        rows = 0
        for group in range(len(counts)):
            rows += counts[group, bin_]
        sums[bin_] = origins[bin_] + sums[bin_] / max(rows, 1)
    return sums

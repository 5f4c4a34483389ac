"""Sums that relate each column to a target.

`TargetSums` is for a numeric target: cross products with each ordered column, and the target's sum
for each category. `GroupSums` is for classes: each column's sum in each class. All sums are of
offsets from an *origin*, a value of the column, so that a large mean costs no precision.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import (
    MAX_UNSCALED,
    MIN_UNSCALED,
    rescaling_factors,
    scales_for_magnitudes,
    values_and_mask,
)
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, ORDERED, kind_of
from dask_reduce.core.grouping import GroupBy, Tally
from dask_reduce.core.jit import REORDER, as_readonly, float_difference, kernel
from dask_reduce.summaries.batch_column import BatchColumn
from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.pooling import pairwise_update
from dask_reduce.summaries.summary import ColumnSummary, pad_with_zeros

_BLOCK = 2048  # values; they stay in the first-level cache
_FEW_GROUPS = 4
_ROWS_AND_SUM = np.arange(2)


def offsets_from_origin(array: pa.Array) -> tuple[Any, np.ndarray]:
    """A column's first finite value, and each value's offset from it, or NaN if not finite."""
    return _from_origin(*values_and_mask(array))


@kernel()
def _is_finite(values: np.ndarray, valid: np.ndarray, row: int) -> bool:
    return values[row] - values[row] == 0 and (len(valid) == 0 or valid[row])


@kernel()
def _first_finite(values: np.ndarray, valid: np.ndarray) -> Any:
    for i in range(len(values)):
        if _is_finite(values, valid, i):
            return values[i]
    return np.zeros(1, values.dtype)[0]


@kernel()
def _from_origin(values: np.ndarray, valid: np.ndarray) -> tuple[Any, np.ndarray]:
    origin, out = _first_finite(values, valid), np.empty(len(values))
    for i in range(len(values)):
        out[i] = float_difference(values[i], origin) if _is_finite(values, valid, i) else np.nan
    return origin, out


@dataclass(frozen=True)
class _TargetTally(Tally):
    """A tally of one group that also has the target's origin and its offsets from that origin."""

    origin: Any
    values: np.ndarray


@dataclass(frozen=True)
class _WithTarget(GroupBy):
    """Puts all rows in one group, and passes the target to each column's state in the tally."""

    def _tally(self, batch: Batch) -> Tally:
        rows = GroupBy().tally(batch)
        (target,) = self.arrays(batch)
        return _TargetTally(
            (pa.array([True]),), rows.codes, rows.counts, *offsets_from_origin(target)
        )


class NumberTargetSums:
    """The means and centred products of a column and the target, where both are finite.

    Both are first divided by `units`, which are 1 unless squares would overflow or underflow.
    """

    nbytes = 100

    def __init__(self) -> None:
        self.count = 0.0
        self.origins: tuple[Any, Any] = (0, 0)
        self.means, self.products = np.zeros(2), np.zeros((2, 2))
        #: For the column and the target, a magnitude for which `scales_for_magnitudes` gives its
        #: unit.
        self.sizes = np.zeros(2)

    @property
    def units(self) -> np.ndarray:
        return scales_for_magnitudes(self.sizes)

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        targets: Any = column.groups
        values, valid = values_and_mask(column.array)
        origin, count, means, products = _pair_sums(values, valid, targets.values)
        origins, squares = (origin, targets.origin), products.diagonal()
        if count == 0:
            return
        sizes = np.maximum(np.abs(np.array(origins, np.float64)), np.sqrt(np.abs(squares)))
        sizes[1] = np.maximum(sizes[1], abs(means[1]))
        if not ((sizes >= MIN_UNSCALED) & (sizes <= MAX_UNSCALED)).all():
            both = np.isfinite(values) & np.isfinite(targets.values)
            both &= valid if len(valid) else True
            own, other = (
                np.abs(each[both], dtype=float).max() for each in (values, targets.values)
            )
            sizes = np.array([own, max(other, abs(float(targets.origin)))])
            if ((units := scales_for_magnitudes(sizes)) != 1).any():
                with np.errstate(over="ignore"):  # only in the rows that are left out
                    values = values if units[0] == 1 else as_readonly(values / units[0])
                    *_, means, products = _pair_sums(values, valid, targets.values / units[1])
        self._include(origins, sizes, count, means, products)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.origins, other.sizes, other.count, other.means, other.products)

    def _include(
        self,
        origins: tuple[Any, Any],
        sizes: np.ndarray,
        count: float,
        means: np.ndarray,
        products: np.ndarray,
    ) -> None:
        if self.count == 0:
            self.origins, self.count, self.means, self.products = origins, count, means, products
            self.sizes = sizes
        elif count:
            before, self.sizes = self.sizes, np.maximum(self.sizes, sizes)
            with np.errstate(over="ignore", invalid="ignore"):
                shift = np.array([*map(float_difference, origins, self.origins)])
                if min(*before, *sizes) < MIN_UNSCALED or max(self.sizes) > MAX_UNSCALED:
                    ours, theirs = (
                        rescaling_factors(before, self.units),
                        rescaling_factors(sizes, self.units),
                    )
                    self.means, means, shift = self.means * ours, means * theirs, shift / self.units
                    self.products = self.products * np.outer(ours, ours)
                    products = products * np.outer(theirs, theirs)
                gaps = means + shift - self.means
                mean_change, weighted = pairwise_update(self.count, count, gaps)
                self.products = self.products + products + weighted[:, None] * gaps
                self.count, self.means = self.count + count, self.means + mean_change


@kernel(REORDER)
def _pair_sums(
    values: np.ndarray, valid: np.ndarray, targets: np.ndarray
) -> tuple[Any, float, np.ndarray, np.ndarray]:
    """The column's origin, and the count, means and centred products of the complete rows.

    The sums are of offsets from the first complete row, which avoids cancellation.
    """
    first, masked = 0, len(valid) > 0
    while first < len(values) - 1 and not (
        _is_finite(values, valid, first) and targets[first] == targets[first]
    ):
        first += 1
    origin, target_origin = values[first], targets[first]
    count = a = b = aa = ab = bb = 0.0
    for i in range(len(values)):
        u, v = float_difference(values[i], origin), targets[i] - target_origin
        both = (abs(u) < np.inf) & (v == v) & (valid[i] if masked else True)
        u, v = u if both else 0.0, v if both else 0.0
        count, a, b = count + np.float64(both), a + u, b + v
        aa, ab, bb = aa + u * u, ab + u * v, bb + v * v
    x, y = a / max(count, 1.0), b / max(count, 1.0)
    products = np.empty((2, 2))
    products[0, 0], products[1, 1] = aa - a * x, bb - b * y
    products[0, 1] = products[1, 0] = ab - a * y
    return origin, count, np.array([x, target_origin + y]), products


def _origin_change(origin: Any, new: Any) -> np.ndarray:
    """The matrix that converts a (count, sum of offsets) row from `origin` to the origin `new`."""
    return np.array([[1, float_difference(origin, new)], [0, 1]])


class CategoryTargetSums(ColumnCounts):
    """For each category, the count and the sum of the finite targets, as offsets from `origin`.

    They are stored in `ColumnCounts.counts`, as if they were the counts of two groups.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: Any = np.zeros((0, 2))
        self.nulls: Any = np.zeros(2)
        self.origin: Any = None

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        targets: Any = column.groups
        has_target = targets.values == targets.values
        codes, (keys,) = column.tally.codes[has_target], column.tally.keys
        if len(codes) == 0:
            return
        rows = np.bincount(codes, minlength=len(keys))
        totals = np.stack([rows, np.bincount(codes, targets.values[has_target], len(keys))], axis=1)
        totals = totals @ self._change_from(targets.origin)
        null = keys.is_null().to_numpy(zero_copy_only=False)
        counters = self._decremented(np.where(null, 0, rows))
        kept = np.flatnonzero(counters > 0)
        nulls = totals[null].sum(axis=0)
        self._include((keys.take(kept),), totals[kept], counters[kept], nulls, _ROWS_AND_SUM)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.exact &= other.exact
        if other.keys:
            move = self._change_from(other.origin)
            totals, nulls = other.counts @ move, other.nulls @ move
            self._include(other.keys, totals, other.counters, nulls, _ROWS_AND_SUM)

    def _change_from(self, origin: Any) -> np.ndarray:
        """The matrix that converts totals to this state's origin, which the first call sets."""
        if self.origin is None:
            self.origin = origin
        return _origin_change(origin, self.origin)


class TargetSums(ColumnSummary[Any]):
    """A `NumberTargetSums` or a `CategoryTargetSums` for each column, and for the target itself."""

    kinds = FLAT

    def __init__(self, columns: list[str], target: str) -> None:
        super().__init__([*columns, target], _WithTarget((target,)))

    def new_state(self, field: pa.Field) -> NumberTargetSums | CategoryTargetSums:
        return NumberTargetSums() if kind_of(field) in ORDERED else CategoryTargetSums()


class ColumnSums:
    """For each group, the count of one column's finite values and their sum of offsets."""

    def __init__(self) -> None:
        self.origin: Any = 0
        self.totals = np.zeros((0, 2))

    @property
    def nbytes(self) -> int:
        return self.totals.nbytes

    def add(self, column: BatchColumn, slots: np.ndarray) -> None:
        origin, totals = _sum_groups(
            *values_and_mask(column.array), column.groups.codes, len(slots)
        )
        self._include(origin, totals, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.origin, other.totals, slots[: len(other.totals)])

    def _include(self, origin: Any, totals: np.ndarray, slots: np.ndarray) -> None:
        if not self.totals.any():
            self.origin = origin
        self.totals = pad_with_zeros(self.totals, slots.max(initial=-1) + 1)
        np.add.at(self.totals, slots, totals @ _origin_change(origin, self.origin))


@kernel(REORDER)
def _sum_groups(
    values: np.ndarray, valid: np.ndarray, groups: np.ndarray, size: int
) -> tuple[Any, np.ndarray]:
    origin, totals, masked = _first_finite(values, valid), np.zeros((size, 2)), len(valid) > 0
    if size > _FEW_GROUPS:
        for i in range(len(values)):
            if _is_finite(values, valid, i):
                totals[np.uint32(groups[i]), 0] += 1
                totals[np.uint32(groups[i]), 1] += float_difference(values[i], origin)
        return origin, totals
    # For a few groups, a vectorized sweep for each is faster.
    for start in range(0, len(values), _BLOCK):
        rows = slice(start, start + _BLOCK)
        block, codes, mask = values[rows], groups[rows], valid[rows]
        for group in range(size):
            count = total = 0.0
            for i in range(len(block)):
                u = float_difference(block[i], origin)
                used = (abs(u) < np.inf) & (codes[i] == group) & (mask[i] if masked else True)
                count, total = count + np.float64(used), total + (u if used else 0.0)
            totals[group, 0] += count
            totals[group, 1] += total
    return origin, totals


class GroupSums(ColumnSummary[ColumnSums]):
    """Each column's count and sum by group, at a fraction of the cost of `Moments`."""

    def new_state(self, field: pa.Field) -> ColumnSums:
        return ColumnSums()

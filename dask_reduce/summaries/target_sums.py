"""Each column against a target: the sums behind their correlation."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import LARGEST, SMALLEST, conversion, on_axis, units_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, ORDERED, kind_of
from dask_reduce.core.grouping import By, Tally
from dask_reduce.core.jit import REORDER, frozen, kernel, offset
from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.pooling import pairwise_update
from dask_reduce.summaries.summary import Cells, ColumnSummary, grown

_BLOCK = 2048  # values; they stay in the first-level cache
_FEW_GROUPS = 4
_ROWS_AND_SUM = np.arange(2)


def from_origin(array: pa.Array) -> tuple[Any, np.ndarray]:
    """A column's first finite value, and each value measured from it, with NaN in the gaps."""
    return _from_origin(*on_axis(array))


@kernel()
def _usable(values: np.ndarray, valid: np.ndarray, row: int) -> bool:
    return values[row] - values[row] == 0 and (len(valid) == 0 or valid[row])


@kernel()
def _first_finite(values: np.ndarray, valid: np.ndarray) -> Any:
    for i in range(len(values)):
        if _usable(values, valid, i):
            return values[i]
    return np.zeros(1, values.dtype)[0]


@kernel()
def _from_origin(values: np.ndarray, valid: np.ndarray) -> tuple[Any, np.ndarray]:
    origin, out = _first_finite(values, valid), np.empty(len(values))
    for i in range(len(values)):
        out[i] = offset(values[i], origin) if _usable(values, valid, i) else np.nan
    return origin, out


@dataclass(frozen=True)
class _Targets(Tally):
    origin: Any
    values: np.ndarray


@dataclass(frozen=True)
class _Beside(By):
    """All rows as one group, which brings the values of the target to each column."""

    def _tally(self, batch: Batch) -> Tally:
        rows = By().tally(batch)
        (target,) = self.arrays(batch)
        return _Targets((pa.array([True]),), rows.codes, rows.counts, *from_origin(target))


class NumberPair:
    """A column and the target, over the rows where both are finite.

    `means` and `products` are those of the two divided by `units`, which are 1 for ordinary data.
    """

    nbytes = 100

    def __init__(self) -> None:
        self.count = 0.0
        self.origins: tuple[Any, Any] = (0, 0)
        self.means, self.products = np.zeros(2), np.zeros((2, 2))
        #: For each of the two, a magnitude that has the same unit as its greatest.
        self.sizes = np.zeros(2)

    @property
    def units(self) -> np.ndarray:
        return units_of(self.sizes)

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        targets: Any = cells.groups
        values, valid = on_axis(cells.array)
        origin, count, means, products = _measure(values, valid, targets.values)
        origins, squares = (origin, targets.origin), products.diagonal()
        if count == 0:
            return
        sizes = np.maximum(np.abs(np.array(origins, np.float64)), np.sqrt(np.abs(squares)))
        sizes[1] = np.maximum(sizes[1], abs(means[1]))
        if not ((sizes >= SMALLEST) & (sizes <= LARGEST)).all():
            both = np.isfinite(values) & np.isfinite(targets.values)
            both &= valid if len(valid) else True
            own, other = (
                np.abs(each[both], dtype=float).max() for each in (values, targets.values)
            )
            sizes = np.array([own, max(other, abs(float(targets.origin)))])
            if ((units := units_of(sizes)) != 1).any():
                with np.errstate(over="ignore"):  # only in the rows that are left out
                    values = values if units[0] == 1 else frozen(values / units[0])
                    *_, means, products = _measure(values, valid, targets.values / units[1])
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
                shift = np.array([*map(offset, origins, self.origins)])
                if min(*before, *sizes) < SMALLEST or max(self.sizes) > LARGEST:
                    ours, theirs = conversion(before, self.units), conversion(sizes, self.units)
                    self.means, means, shift = self.means * ours, means * theirs, shift / self.units
                    self.products = self.products * np.outer(ours, ours)
                    products = products * np.outer(theirs, theirs)
                step = means + shift - self.means
                move, weighted = pairwise_update(self.count, count, step)
                self.products = self.products + products + weighted[:, None] * step
                self.count, self.means = self.count + count, self.means + move


@kernel(REORDER)
def _measure(
    values: np.ndarray, valid: np.ndarray, targets: np.ndarray
) -> tuple[Any, float, np.ndarray, np.ndarray]:
    """An origin, the count, the means and the products. Sums start from a row, to keep digits."""
    first, masked = 0, len(valid) > 0
    while first < len(values) - 1 and not (
        _usable(values, valid, first) and targets[first] == targets[first]
    ):
        first += 1
    origin, level = values[first], targets[first]
    count = a = b = aa = ab = bb = 0.0
    for i in range(len(values)):
        u, v = offset(values[i], origin), targets[i] - level
        both = (abs(u) < np.inf) & (v == v) & (valid[i] if masked else True)
        u, v = u if both else 0.0, v if both else 0.0
        count, a, b = count + np.float64(both), a + u, b + v
        aa, ab, bb = aa + u * u, ab + u * v, bb + v * v
    x, y = a / max(count, 1.0), b / max(count, 1.0)
    products = np.empty((2, 2))
    products[0, 0], products[1, 1] = aa - a * x, bb - b * y
    products[0, 1] = products[1, 0] = ab - a * y
    return origin, count, np.array([x, level + y]), products


def _move(origin: Any, new: Any) -> np.ndarray:
    """The matrix that takes a count and a sum from one origin to another."""
    return np.array([[1, offset(origin, new)], [0, 1]])


class CategoryPair(ColumnCounts):
    """For each category, its rows with a finite target, and their sum measured from `origin`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Any = np.zeros((0, 2))
        self.nulls: Any = np.zeros(2)
        self.origin: Any = None

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        targets: Any = cells.groups
        given = targets.values == targets.values
        codes, (keys,) = cells.tally.codes[given], cells.tally.keys
        if len(codes) == 0:
            return
        rows = np.bincount(codes, minlength=len(keys))
        totals = np.stack([rows, np.bincount(codes, targets.values[given], len(keys))], axis=1)
        totals = totals @ self._move_from(targets.origin)
        null = keys.is_null().to_numpy(zero_copy_only=False)
        credit = self._charged(np.where(null, 0, rows))
        kept = np.flatnonzero(credit > 0)
        nulls = totals[null].sum(axis=0)
        self._include((keys.take(kept),), totals[kept], credit[kept], nulls, _ROWS_AND_SUM)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.exact &= other.exact
        if other.keys:
            move = self._move_from(other.origin)
            totals, nulls = other.counts @ move, other.nulls @ move
            self._include(other.keys, totals, other.credit, nulls, _ROWS_AND_SUM)

    def _move_from(self, origin: Any) -> np.ndarray:
        if self.origin is None:
            self.origin = origin
        return _move(origin, self.origin)


class Paired(ColumnSummary[Any]):
    """A `NumberPair` or a `CategoryPair` for each column, and for the target itself."""

    kinds = FLAT

    def __init__(self, columns: list[str], target: str) -> None:
        super().__init__([*columns, target], _Beside((target,)))

    def new_state(self, field: pa.Field) -> NumberPair | CategoryPair:
        return NumberPair() if kind_of(field) in ORDERED else CategoryPair()


class ColumnSums:
    """For each group, the count of the finite values, and their sum measured from `origin`."""

    def __init__(self) -> None:
        self.origin: Any = 0
        self.totals = np.zeros((0, 2))

    @property
    def nbytes(self) -> int:
        return self.totals.nbytes

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        origin, totals = _sum_groups(*on_axis(cells.array), cells.groups.codes, len(slots))
        self._include(origin, totals, slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.origin, other.totals, slots[: len(other.totals)])

    def _include(self, origin: Any, totals: np.ndarray, slots: np.ndarray) -> None:
        if not self.totals.any():
            self.origin = origin
        self.totals = grown(self.totals, slots.max(initial=-1) + 1)
        np.add.at(self.totals, slots, totals @ _move(origin, self.origin))


@kernel(REORDER)
def _sum_groups(
    values: np.ndarray, valid: np.ndarray, groups: np.ndarray, size: int
) -> tuple[Any, np.ndarray]:
    origin, totals, masked = _first_finite(values, valid), np.zeros((size, 2)), len(valid) > 0
    if size > _FEW_GROUPS:
        for i in range(len(values)):
            if _usable(values, valid, i):
                totals[np.uint32(groups[i]), 0] += 1
                totals[np.uint32(groups[i]), 1] += offset(values[i], origin)
        return origin, totals
    # For a few groups, a vectorized sweep for each is faster.
    for start in range(0, len(values), _BLOCK):
        run = slice(start, start + _BLOCK)
        block, codes, given = values[run], groups[run], valid[run]
        for group in range(size):
            count = total = 0.0
            for i in range(len(block)):
                u = offset(block[i], origin)
                own = (abs(u) < np.inf) & (codes[i] == group) & (given[i] if masked else True)
                count, total = count + np.float64(own), total + (u if own else 0.0)
            totals[group, 0] += count
            totals[group, 1] += total
    return origin, totals


class GroupSums(ColumnSummary[ColumnSums]):
    """Enough for each group's means, at a fraction of the cost of its moments."""

    def new_state(self, field: pa.Field) -> ColumnSums:
        return ColumnSums()

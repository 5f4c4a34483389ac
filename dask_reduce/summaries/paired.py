"""Each column against one number column: the sums behind their correlation."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import FLAT, ORDERED, kind_of
from dask_reduce.core.groups import By, Tally
from dask_reduce.core.jit import REORDER, kernel, offset
from dask_reduce.core.numbers import on_axis
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.cells import Cells
from dask_reduce.summaries.counts import ColumnCounts

_ROWS_AND_SUM = np.arange(2)


def from_origin(array: pa.Array) -> tuple[Any, np.ndarray]:
    """A column's first finite value, and each value measured from it, with NaN in the gaps."""
    return _from_origin(*on_axis(array))


@kernel()
def _from_origin(values: np.ndarray, valid: np.ndarray) -> tuple[Any, np.ndarray]:
    origin, masked = np.zeros(1, values.dtype)[0], len(valid) > 0
    for i in range(len(values)):
        if values[i] - values[i] == 0 and (not masked or valid[i]):
            origin = values[i]
            break
    out = np.empty(len(values))
    for i in range(len(values)):
        distance = offset(values[i], origin)
        out[i] = distance if distance - distance == 0 and (not masked or valid[i]) else np.nan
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
    """A column and the target, over the rows where both are finite."""

    nbytes = 100

    def __init__(self) -> None:
        self.count = 0.0
        self.origins: tuple[Any, Any] = (0, 0)
        self.means, self.products = np.zeros(2), np.zeros((2, 2))

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        targets: Any = cells.groups
        origin, values = from_origin(cells.array)
        self._include((origin, targets.origin), *_measure(values, targets.values))

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self._include(other.origins, other.count, other.means, other.products)

    def _include(
        self, origins: tuple[Any, Any], count: float, means: np.ndarray, products: np.ndarray
    ) -> None:
        if self.count == 0:
            self.origins, self.count, self.means, self.products = origins, count, means, products
        elif count:
            share = count / (self.count + count)
            with np.errstate(over="ignore", invalid="ignore"):
                step = means + np.array([*map(offset, origins, self.origins)]) - self.means
                self.products = self.products + products + self.count * share * np.outer(step, step)
                self.count, self.means = self.count + count, self.means + step * share


@kernel(REORDER)
def _measure(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    count = a = b = aa = ab = bb = 0.0
    for i in range(len(x)):
        both = (x[i] == x[i]) & (y[i] == y[i])
        count += 1.0 if both else 0.0
        a += x[i] if both else 0.0
        b += y[i] if both else 0.0
    a, b = a / max(count, 1.0), b / max(count, 1.0)
    sum_u = sum_v = 0.0
    for i in range(len(x)):
        both = (x[i] == x[i]) & (y[i] == y[i])
        u, v = x[i] - a if both else 0.0, y[i] - b if both else 0.0
        aa, ab, bb, sum_u, sum_v = aa + u * u, ab + u * v, bb + v * v, sum_u + u, sum_v + v
    # What rounding left in the means is taken out, so that a constant has no spread.
    u, v = sum_u / max(count, 1.0), sum_v / max(count, 1.0)
    aa, ab, bb = aa - u * sum_u, ab - u * sum_v, bb - v * sum_v
    return count, np.array([a + u, b + v]), np.array([[aa, ab], [ab, bb]])


class CategoryPair(ColumnCounts):
    """For each category, its rows with a finite target, and their sum measured from `origin`."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.nulls = np.zeros((0, 2)), np.zeros(2)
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
        """The matrix that takes (rows, sum) from another origin to ours."""
        if self.origin is None:
            self.origin = origin
        return np.array([[1, offset(origin, self.origin)], [0, 1]])


class Paired(ColumnSummary[Any]):
    """A `NumberPair` or a `CategoryPair` for each column, and for the target itself."""

    kinds = FLAT

    def __init__(self, columns: list[str], target: str) -> None:
        super().__init__([*columns, target], _Beside((target,)))

    def new_state(self, field: pa.Field) -> NumberPair | CategoryPair:
        return NumberPair() if kind_of(field) in ORDERED else CategoryPair()

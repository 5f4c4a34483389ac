"""Weighted points that stand for a set of values, with a proven bound on their ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.core.numbers import between

#: Up to this many distinct values, every one is kept with its count.
EXACT_VALUES = 8192
#: No rank is ever off by more than this share of the values.
RANK_ERROR = 0.001


def allowed_error(count: int) -> float:
    """How many rows the ranks of `count` values may be off by.

    The share grows with each doubling. Errors add when points are merged, so that growth is
    what leaves room to thin them again.
    """
    return count * min(0.99 * RANK_ERROR, RANK_ERROR * (0.07 + 0.02 * math.log2(max(count, 1))))


@dataclass(frozen=True)
class Points:
    """Ascending values that all occur in the data, and how many rows each stands for.

    For any x, the weight at or below x is within `error` of the true count. The least and the
    greatest value are always present. `classes`, if kept, splits each weight by class.
    """

    values: np.ndarray
    weights: np.ndarray
    count: int
    error: int = 0
    exact: bool = True
    classes: np.ndarray | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Every distinct one of some finite values."""
        distinct, counts = _collapse(np.sort(values), np.empty(0, np.int64))
        return cls(distinct, counts, len(values))

    @classmethod
    def merged(cls, runs: Sequence["Points"]) -> "Points":
        if len(runs) <= 1:
            return runs[0] if runs else cls.of(np.empty(0))
        values = np.concatenate([run.values for run in runs])
        weights = np.concatenate([run.weights for run in runs])
        order = values.argsort(kind="stable")  # merges the sorted runs
        values, weights = _collapse(values[order], weights[order])
        tables = [run.classes for run in runs if run.classes is not None]
        return cls(
            values,
            weights,
            sum(run.count for run in runs),
            sum(run.error for run in runs),
            all(run.exact for run in runs),
            _pooled(_stacked(tables), order, weights) if tables else None,
        )

    @property
    def nbytes(self) -> int:
        return 2 * self.values.nbytes + (0 if self.classes is None else self.classes.nbytes)

    def thinned(self, detail: int, exact_values: int = EXACT_VALUES) -> "Points":
        """Fewer points, within the allowed error. See `spread_limit` for `detail`."""
        if self.exact and len(self.values) <= exact_values:
            return self
        return self.coarsened(int(allowed_error(self.count)) - self.error, detail)

    def coarsened(self, most_moved: int, detail: int) -> "Points":
        """Move light points onto a neighbour, at most `most_moved` rows from either side."""
        limit = spread_limit(self.values, self.weights, detail)
        values, weights, moved = _thin(self.values, self.weights, self.count, most_moved, limit)
        classes = self.classes
        if classes is not None:
            classes = _pooled(classes, np.arange(len(classes)), weights)
        exact = self.exact and not moved
        return Points(values, weights, self.count, self.error + moved, exact, classes)

    def at_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """The values at 0-based ranks, which are clipped to those that exist."""
        ranks = np.clip(ranks, 0, self.count - 1)
        return self.values[np.cumsum(self.weights).searchsorted(ranks, side="right")]

    def quantiles(self, q: np.ndarray) -> list[Any]:
        """NumPy's linear quantiles: floats on a float axis, else fractions; None if empty."""
        if not self.count:
            return [None] * len(q)
        ranks, shares = quantile_ranks(self.count, q)
        lows, highs = self.at_ranks(np.stack([ranks, ranks + 1]))
        return list(map(between, lows, highs, shares))


def quantile_ranks(count: int, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each quantile, the rank below it and its share of the way to the next rank."""
    shares, ranks = np.modf(q * (count - 1))
    return ranks.astype(np.int64), shares


@kernel()
def _collapse(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join equal neighbours. Empty `weights` means one row each."""
    distinct = np.empty(len(values), values.dtype)
    totals = np.empty(len(values), np.int64)
    last, total = -1, 0
    for i in range(len(values)):
        fresh = i == 0 or values[i] != values[i - 1]
        last += fresh
        total = (0 if fresh else total) + (weights[i] if len(weights) else 1)
        distinct[last] = values[i] - values[i] if values[i] == 0 else values[i]  # not -0.0
        totals[last] = total
    return distinct[: last + 1].copy(), totals[: last + 1].copy()


def _stacked(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Tables one below the other. One that is narrower has not met the later classes."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(t, ((0, 0), (0, width - t.shape[1]))) if t.shape[1] < width else t for t in tables]
    )


@kernel()
def _pooled(classes: np.ndarray, order: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Add up consecutive rows of `classes[order]` until they make each of `weights`."""
    pooled = np.zeros((len(weights), classes.shape[1]), np.int64)
    point = filled = 0
    for row in order:
        for k in range(classes.shape[1]):
            pooled[point, k] += classes[row, k]
            filled += classes[row, k]
        full = filled == weights[point]
        point, filled = point + full, 0 if full else filled
    return pooled


def spread_limit(values: np.ndarray, weights: np.ndarray, detail: int) -> float:
    """The most that rows moved * distance**2 may be, so that gaps and tails survive thinning.

    The quantizer of least squared error gives each cell an equal share of the summed
    (weight * width**2) ** (1/3). This is the limit at which there would be `detail` such cells.
    """
    if detail == 0:
        return math.inf
    if len(values) <= detail:
        return 0.0
    with np.errstate(over="ignore"):
        gaps = np.diff(values if values.dtype.kind == "f" else values.view(np.uint64))
        sizes = np.cbrt(np.square(gaps, dtype=np.float64) * np.minimum(weights[1:], weights[:-1]))
        return float(np.float64(water_level(frozen(np.minimum(sizes, 1e100)), detail)) ** 3)


@kernel()
def water_level(sizes: np.ndarray, parts: int) -> float:
    """The level at which `sizes`, each cut down to it, add up to `parts` times that level."""
    level, above = np.inf, -1
    while True:
        rest, now_above = 0.0, 0
        for size in sizes:
            rest += size if size < level else 0.0
            now_above += size >= level
        if now_above <= above or now_above >= parts:
            return level
        above = now_above
        level = rest / (parts - above)


@kernel()
def _thin(
    values: np.ndarray, weights: np.ndarray, count: int, most_moved: int, limit: float
) -> tuple[np.ndarray, np.ndarray, int]:
    kept_values = np.empty(len(values), values.dtype)
    kept_weights = np.empty(len(values), np.int64)
    kept = before = worst = i = 0
    tie = max(count // 512, 4 * most_moved)
    while i < len(values):
        # Cells shrink toward both ends, which keeps the extremes and sharpens tail quantiles.
        cap = min(most_moved, before // 16, (count - before) // 32)
        first, left, right = i, 0, 0
        # The neighbours of a large tie stay too, so that a cut beside it can part it from them.
        after_tie = i > 0 and weights[i - 1] > tie
        while not after_tie and left + weights[i] <= cap and weights[i + 1] <= cap:
            if (left + weights[i]) * offset(values[i + 1], values[first]) ** 2 > limit:
                break
            left += weights[i]
            i += 1
        centre = i
        i += 1
        # A value heavier than the cap takes on no neighbours.
        while weights[centre] <= cap and right + weights[i] <= cap and weights[i + 1] <= tie:
            if (right + weights[i]) * offset(values[i], values[centre]) ** 2 > limit:
                break
            right += weights[i]
            i += 1
        kept_values[kept] = values[centre]
        kept_weights[kept] = left + weights[centre] + right
        before += kept_weights[kept]
        kept += 1
        worst = max(worst, left, right)
    return kept_values[:kept].copy(), kept_weights[:kept].copy(), worst

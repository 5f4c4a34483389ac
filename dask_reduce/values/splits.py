"""The best split of ordered points into runs, by dynamic programming."""

from fractions import Fraction
from typing import Any

import numpy as np

from dask_reduce.core.jit import kernel, leading_zeros, offset
from dask_reduce.core.numbers import between
from dask_reduce.summaries.points import Points

_NO_TABLE = np.empty((0, 0, 2))


def least_squares_splits(points: Points, runs: int) -> np.ndarray:
    """The first point of each run but the first, for the least squared distance to run means."""
    weights = points.weights.astype(np.float64)
    return _best_splits(_running(weights), _range_sums(points.values, weights), runs)


def balanced_splits(weights: np.ndarray, runs: int) -> np.ndarray:
    """The same, for the least sum of squared run weights: runs as equal as they can be."""
    return _best_splits(_running(weights), _NO_TABLE, runs)


def cut_before(points: Points, index: int, share: float = 0.5) -> float | Fraction:
    """A cut that parts a point from the one before it, `share` of the way across the gap."""
    low, high = points.values[index - 1], points.values[index]
    cut = between(low, high, share if 0 < share <= 1 else 0.5)
    return cut if cut > low.item() else high.item()  # neighbouring floats have nothing between


def _running(weights: np.ndarray) -> np.ndarray:
    return np.concatenate([[0.0], np.cumsum(weights)])


@kernel()
def _range_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A disjoint sparse table: sums of distance and its square, outward from each block's middle.

    Any run is then two entries, measured from a point inside it. Prefix sums would lose a tight
    cluster's spread to rounding when it lies far from the others.
    """
    size = len(values)
    levels = 64 - leading_zeros(size)
    table = np.zeros((levels, size, 2))
    # In this unit, and capped, neither the bulk's squares vanish nor an outlier's overflow.
    unit = min(offset(values[3 * size // 4], values[size // 4]), 1e100)
    for level in range(levels):
        half = 1 << level
        for middle in range(half, size, 2 * half):
            for first, stop, step in (
                (middle, min(middle + half, size), 1),
                (middle - 1, middle - half - 1, -1),
            ):
                total = squares = 0.0
                for i in range(first, stop, step):
                    distance = min(max(offset(values[i], values[middle]) / unit, -1e130), 1e130)
                    total += weights[i] * distance
                    squares += weights[i] * distance * distance
                    table[level, i, 0], table[level, i, 1] = total, squares
    return table


@kernel()
def _best_splits(running: np.ndarray, table: Any, runs: int) -> np.ndarray:
    """The best start of the last run never moves left as the end moves right, or runs are added."""
    size = len(running) - 1
    starts = np.zeros((runs, size), np.int32)
    before, best = np.full(size + 1, np.inf), np.full(size + 1, np.inf)
    before[0] = 0.0
    for run in range(runs):
        step = 1 << (63 - leading_zeros(size))
        while step:
            for last in range(step - 1, size, 2 * step):
                low = max(run, starts[run - 1, last]) if run else 0
                high = last if run else 0
                if last >= step:
                    low = max(low, starts[run, last - step])
                if last + step < size:
                    high = min(high, starts[run, last + step])
                least, chosen = np.inf, min(low, high)
                for first in range(max(run, chosen), high + 1):
                    weight = running[last + 1] - running[first]
                    if len(table) == 0:
                        cost = weight * weight
                    elif first == last:
                        cost = 0.0
                    else:
                        level = 63 - leading_zeros(first ^ last)
                        total = table[level, first, 0] + table[level, last, 0]
                        cost = (
                            table[level, first, 1] + table[level, last, 1] - total * total / weight
                        )
                    if before[first] + cost < least:
                        least, chosen = before[first] + cost, first
                best[last + 1], starts[run, last] = least, chosen
            step //= 2
        before, best = best, before
        before[0] = np.inf
    splits = np.empty(runs - 1, np.int64)
    end = size
    for run in range(runs - 1, 0, -1):
        end = splits[run - 1] = starts[run, end - 1]
    return splits

"""The best split of ordered points into runs, by dynamic programming.

Summed distances from a run of ordered points to its median or its mode.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from dask_reduce.core.arrays import EXACT_IN_FLOAT, between
from dask_reduce.core.jit import kernel, leading_zeros, offset
from dask_reduce.summaries.weighted_points import Points

#: This leaves room for 2**63 rows below the largest float.
_LARGEST_SUMMED = 2.0**950


class Line(NamedTuple):
    """Points, measured from the middle one, with running totals up to each."""

    places: np.ndarray
    rows: np.ndarray
    sums: np.ndarray
    #: How often each value is known to occur. All equal, they make the median the mode.
    repeats: np.ndarray

    @classmethod
    def of(cls, points: Points, by_mode: bool) -> Self:
        # A pooled point's weight proves a repeated value only beyond the error.
        known = by_mode & (points.weights > 2 * points.error)
        places, rows, sums = _totals(summable(points.values), points.weights)
        return cls(places, rows, sums, points.weights * known)


def summable(ascending: np.ndarray) -> np.ndarray:
    """The values, scaled by a power of two if their distances could overflow in a sum over rows."""
    huge = np.abs(ascending[[0, -1]]).max() > _LARGEST_SUMMED if len(ascending) else False
    return ascending * (_LARGEST_SUMMED / 2.0**1023) if huge else ascending


@kernel()
def _totals(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sums run outward from the middle, so that a far outlier costs the others no digits."""
    size, middle = len(values), len(values) // 2
    places, rows, sums = np.empty(size), np.zeros(size + 1), np.zeros(size + 1)
    for i in range(size):
        places[i] = offset(values[i], values[middle])
        rows[i + 1] = rows[i] + weights[i]
    for i in range(middle, size):
        sums[i + 1] = sums[i] + weights[i] * places[i]
    for i in range(middle - 1, -1, -1):
        sums[i] = sums[i + 1] - weights[i] * places[i]
    return places, rows, sums


@kernel()
def distance_to(line: Line, first: int, stop: int, centre: int) -> float:
    places, rows, sums, _ = line
    below = places[centre] * (rows[centre] - rows[first]) - (sums[centre] - sums[first])
    return below + (
        sums[stop] - sums[centre + 1] - places[centre] * (rows[stop] - rows[centre + 1])
    )


@kernel()
def mode_of(line: Line, first: int, stop: int) -> tuple[int, float]:
    """Of a run's commonest points, the one nearest to the others; and the summed distance."""
    mode, least = first, np.inf
    for i in range(first, stop):
        if line.repeats[i] >= line.repeats[mode]:
            distance = distance_to(line, first, stop, i)
            if line.repeats[i] > line.repeats[mode] or distance < least:
                mode, least = i, distance
    return mode, least


_NO_TABLE = np.empty((0, 0, 2))
_NO_BANDS = np.empty((0, 2), np.int64)
_NO_LINE = Line(np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.int64))
Positions = Sequence[float | Fraction]


class Splits(NamedTuple):
    """The best splits into one run, two runs, and so on."""

    #: `starts[r, i]` starts the last of r + 1 runs over the points up to i.
    starts: np.ndarray
    #: Each split's cost, in some unit.
    costs: np.ndarray

    def into(self, runs: int) -> np.ndarray:
        """The first point of each run but the first."""
        splits, end = np.empty(runs - 1, np.int64), self.starts.shape[1]
        for run in range(runs - 1, 0, -1):
            end = splits[run - 1] = self.starts[run, end - 1]
        return splits


def least_squares_splits(points: Points, runs: int) -> Splits:
    """For the least squared distance to run means.

    Some run must span one of the `runs` widest gaps, and none need span a wider one. With the
    narrowest of them as the unit, the best split's squares neither overflow nor vanish.
    """
    values, weights = summable(points.values), points.weights.astype(np.float64)
    gaps = np.diff(values if values.dtype.kind == "f" else values.view(np.uint64))
    unit = max(float(np.sort(gaps)[-runs:][0]), math.ulp(0))
    table = np.zeros((len(weights).bit_length(), len(weights), 2))
    _range_sums(values, weights, unit, table)
    return _best_splits(_running(weights), table, _NO_LINE, runs)


def least_distance_splits(line: Line, runs: int) -> np.ndarray:
    """For the least distance to run medians."""
    return _best_splits(line.rows, _NO_TABLE, line, runs).into(runs)


def balanced_splits(weights: np.ndarray, runs: int) -> np.ndarray:
    """For the least sum of squared run weights: runs as equal as they can be."""
    running = _running(weights)
    return _best_splits(running, _NO_TABLE, _NO_LINE, runs, _bands(running, runs)).into(runs)


def _bands(running: np.ndarray, runs: int) -> np.ndarray:
    """For each of some balanced runs, the points that can be its last; unless that rules out few.

    An end that is off its even share by d adds at least d**2 * (1 / before + 1 / after) to the sum
    of squares, for so many runs before and after it. No best split adds more than a rough one.
    """
    before, mean = np.arange(1, runs + 1), running[-1] / runs
    ends = running.searchsorted(before[:-1] * mean)
    excess = np.square(np.diff(running[ends], prepend=0, append=running[-1]) - mean).sum()
    reach = np.sqrt(excess * before * (runs - before) / runs) + 1e-6 * running[-1]
    bands = running[1:].searchsorted(before[:, None] * mean + reach[:, None] * [-1, 1])
    return bands if 4 * np.diff(bands).sum() < runs * len(running) else _NO_BANDS


def as_cuts(positions: Positions, points: Points) -> np.ndarray:
    """Ascending cuts above the least value: floats, or integers where floats cannot be exact."""
    values = points.values
    if not len(positions):
        return np.empty(0)
    if needs_integers(values):
        cuts = np.array([math.ceil(position) for position in positions], values.dtype)
    else:
        cuts = np.array(positions, np.float64)
    return np.unique(cuts[cuts > values[0]])


def cut_before(points: Points, index: int, share: float = 0.5) -> float | Fraction:
    """A cut that parts a point from the one before it, `share` of the way across the gap."""
    low, high = points.values[index - 1], points.values[index]
    cut = between(low, high, share if 0 < share <= 1 else 0.5)
    return cut if cut > low.item() else high.item()  # neighbouring floats have nothing between


def midpoints(values: np.ndarray) -> np.ndarray:
    """A cut in each gap: floats, or integers where floats cannot be exact."""
    low, high = values[:-1], values[1:]
    if needs_integers(values):
        return high - ((high.view(np.uint64) - low.view(np.uint64)) >> np.uint64(1)).view(low.dtype)
    middle = low / 2 + high / 2
    return np.where(middle > low, middle, high)


def evenly(first: Fraction, step: Fraction, count: int, exact: bool = False) -> list[Any]:
    """`first`, `first + step`, ...: as fractions if `exact`, or else each as its nearest float."""
    below = first.denominator * step.denominator
    start, stride = first.numerator * step.denominator, step.numerator * first.denominator
    above = range(start, start + count * stride, stride)
    return [Fraction(n, below) for n in above] if exact else [n / below for n in above]


def needs_integers(values: np.ndarray) -> bool:
    """Whether some ascending values are integers too large to have floats between them."""
    whole = values.dtype.kind != "f" and len(values) > 0
    return whole and max(-int(values[0]), int(values[-1])) > EXACT_IN_FLOAT // 2


def _running(weights: np.ndarray) -> np.ndarray:
    return np.concatenate([[0.0], np.cumsum(weights)])


@kernel()
def _range_sums(values: np.ndarray, weights: np.ndarray, unit: float, table: np.ndarray) -> None:
    """A disjoint sparse table: sums of distance and its square, outward from each block's middle.

    Any run is then two entries, measured from a point inside it. Prefix sums would lose a tight
    cluster's spread to rounding when it lies far from the others.
    """
    levels, size, _ = table.shape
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


@kernel()
def _median(running: np.ndarray, first: int, last: int, half: float) -> int:
    """The first point, from `first` to `last`, that brings the running weight up to `half`."""
    while first < last:
        middle = (first + last) >> 1
        first, last = (middle + 1, last) if running[middle + 1] < half else (first, middle)
    return first


def _best_splits(
    running: np.ndarray, table: np.ndarray, line: Line, runs: int, bands: np.ndarray = _NO_BANDS
) -> Splits:
    splits = Splits(np.zeros((runs, len(running) - 1), np.int32), np.empty(runs))
    _solve(running, table, line, bands, *splits, *np.full((2, len(running)), np.inf))
    return splits


@kernel()
def _solve(
    running: np.ndarray,
    table: np.ndarray,
    line: Line,
    bands: np.ndarray,
    starts: np.ndarray,
    costs: np.ndarray,
    before: np.ndarray,
    best: np.ndarray,
) -> None:
    """The best start of the last run never moves left as the end moves right, or runs are added."""
    runs, size = starts.shape
    before[0] = 0.0
    for run in range(runs):
        begin, end = (bands[run, 0], bands[run, 1]) if len(bands) else (0, size)
        # The run before has filled `before` only for its own band.
        earliest, latest = 0, size if run else 0
        if run and len(bands):
            earliest, latest = bands[run - 1, 0] + 1, bands[run - 1, 1]
        step = 1 << (63 - leading_zeros(end - begin))
        while step:
            for last in range(begin + step - 1, end, 2 * step):
                low, high = max(run, earliest), min(last, latest)
                if run and not len(bands):
                    low = max(low, starts[run - 1, last])
                if last - step >= begin:
                    low = max(low, starts[run, last - step])
                if last + step < end:
                    high = min(high, starts[run, last + step])
                least, chosen = np.inf, min(low, high)
                median = -1
                for first in range(max(run, earliest, chosen), high + 1):
                    weight = running[last + 1] - running[first]
                    if len(line.places):
                        half = running[first] + weight / 2
                        if median < 0:
                            median = _median(running, first, last, half)
                        while running[median + 1] < half:
                            median += 1
                        cost = distance_to(line, first, last + 1, median)
                    elif len(table) == 0:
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
        costs[run] = best[size]
        before, best = best, before
        before[0] = np.inf

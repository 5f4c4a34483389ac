"""Summed distances from a run of ordered points to its median or its mode."""

from typing import NamedTuple, Self

import numpy as np

from dask_reduce.core.jit import kernel, offset
from dask_reduce.summaries.points import Points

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

"""Weighted points from a batch, mostly without sorting it.

Values are counted on a grid chosen for this batch. A bucket is handed on as its least and
greatest value, each with half the rows. Buckets for which that is too coarse are sorted instead,
so a poor grid costs only time.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dask_reduce.core.groups import count_codes
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.summaries.grid import BLOCK, Grid, centre_and_scale, key_of, locate
from dask_reduce.summaries.points import Points, allowed_error, spread_limit

_SORT_BELOW = 1 << 14  # values; under this, sorting is cheaper than preparing buckets
_NARROW = 4096
_FEW_CLASSES = 16  # with more, sorting is cheaper than a count for each bucket and class
_PILOT = 1024
_WINDOW = 32  # pilot values over which density is measured
_BUCKET_SHARE = 0.0005  # of the rows, aimed at for the fullest bucket
_MARGIN = 2 << 52  # two doublings of distance beyond the pilot's ends
_MAX_BUCKETS = 1 << 16
_LIMITS = {
    "f": (-np.inf, np.inf),
    "i": (-(2**63), 2**63 - 1),
    "u": (np.uint64(0), np.uint64(2**64 - 1)),
}


class Classes(NamedTuple):
    """Each value's class, from 0 to `size`."""

    codes: np.ndarray
    size: int


def summarize(
    values: np.ndarray, detail: int, exact_values: int, classes: Classes | None = None
) -> Points:
    """Points for some finite values: exact if at most `exact_values` are distinct."""
    narrow = values.dtype.kind == "i" and len(values) > _NARROW
    if narrow and (counted := _count_each(values, classes)):
        return counted.thinned(detail, exact_values)
    few = classes is None or classes.size <= _FEW_CLASSES
    grid = _choose_grid(values) if few and len(values) >= _SORT_BELOW else None
    if grid is None:
        return _classified(Points.of(values).thinned(detail, exact_values), values, classes)
    by_class, ends = _count(values, grid, *_LIMITS[values.dtype.kind], classes)
    counts = by_class[:, 0] if classes is None else _row_sums(by_class)
    coarse = np.zeros(grid.size, np.bool_)
    # Of two rows in a bucket the values are known, but not which has which class.
    known = 2 if classes is None else 1
    points, weights, error = _ends(counts, ends, coarse, known)
    if error >= 0 and len(points) <= exact_values and not _exceeds(values, exact_values):
        most_moved, limit = -1, 0.0
    else:
        most_moved = int(0.8 * allowed_error(len(values)))
        limit = spread_limit(points, weights, detail)
    runs = []
    if _mark_coarse(counts, ends, known, most_moved, limit, coarse):
        rows = _rows_in(values, grid, coarse)
        taken, among = values.take(rows), classes and classes._replace(codes=classes.codes[rows])
        runs.append(_classified(Points.of(taken), taken, among))
        points, weights, error = _ends(counts, ends, coarse, known)
    halves = classes and _halves(by_class, ends, coarse, len(points))
    runs.append(Points(points, weights, int(weights.sum()), max(error, 0), error < 0, halves))
    return Points.merged(runs).thinned(detail, exact_values)


def _classified(points: Points, values: np.ndarray, classes: Classes | None) -> Points:
    """`points`, which stand for runs of the sorted `values`, with their class counts."""
    if classes is None:
        return points
    owners = frozen(np.repeat(np.arange(len(points.values)), points.weights))
    codes = frozen(classes.codes.take(values.argsort()))
    return replace(points, classes=_cross(owners, 0, len(points.values), codes, classes.size))


def _count_each(values: np.ndarray, classes: Classes | None) -> Points | None:
    """Integers in a narrow range need no grid: each has a bucket of its own."""
    low, high = _extremes(values)
    if high - low >= _NARROW:
        return None
    table = classes and _cross(values, low, high - low + 1, *classes)
    counts = count_codes(values, high - low + 1, low) if table is None else table.sum(axis=1)
    seen = np.flatnonzero(counts)
    return Points(
        seen + low, counts[seen], len(values), classes=None if table is None else table[seen]
    )


@kernel()
def _cross(values: np.ndarray, low: int, size: int, codes: np.ndarray, classes: int) -> np.ndarray:
    """Counts by (value - low, class)."""
    table = np.zeros(size * classes, np.int64)
    for i in range(len(values)):
        table[np.uint64((values[i] - low) * classes + codes[i])] += 1
    return table.reshape(size, classes)


@kernel()
def _row_sums(table: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(table), table.dtype)
    for k in range(table.shape[1]):
        for row in range(len(table)):
            sums[row] += table[row, k]
    return sums


@kernel()
def _extremes(values: np.ndarray) -> tuple[int, int]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high


def _exceeds(values: np.ndarray, distinct: int) -> bool:
    """Whether the first values already prove that there are more than `distinct`."""
    return len(Points.of(values[: distinct * 5 // 4]).values) > distinct


def _choose_grid(values: np.ndarray) -> Grid | None:
    pilot = Points.of(values[:: len(values) // _PILOT | 1])
    centre, scale = centre_and_scale(pilot.values)
    # Where values repeat, finer buckets cost little and keep them apart.
    share = _BUCKET_SHARE if len(pilot.values) > 0.8 * pilot.count else _BUCKET_SHARE / 3
    grid = Grid(centre, scale, *_fit_grid(pilot.values, centre, scale, share))
    return grid if grid.size <= min(_MAX_BUCKETS, len(values)) else None


@kernel()
def _fit_grid(pilot: np.ndarray, centre: Any, scale: float, share: float) -> tuple[int, int, int]:
    narrowest = float(1 << 51)
    for i in range(len(pilot) - _WINDOW):
        span = float(key_of(pilot[i + _WINDOW], centre, scale)) - key_of(pilot[i], centre, scale)
        narrowest = min(narrowest, span)
    shift = max(2, int(np.log2(max(narrowest * share * _PILOT / _WINDOW, 1.0)) + 0.5))
    first = (key_of(pilot[0], centre, scale) >> shift) - (_MARGIN >> shift)
    last = (key_of(pilot[-1], centre, scale) >> shift) + (_MARGIN >> shift)
    return shift, first, last - first + 1


@kernel()
def _count(
    values: np.ndarray, grid: Grid, least: Any, most: Any, classes: Classes | None
) -> tuple[np.ndarray, np.ndarray]:
    """For each bucket: its rows of each class, and its least and greatest value."""
    width = 1 if classes is None else classes.size
    rows, ends = np.zeros(grid.size * width, np.uint32), np.empty((grid.size, 2), values.dtype)
    for bucket in range(grid.size):
        ends[bucket, 0], ends[bucket, 1] = most, least
    buckets, flat = np.empty(BLOCK, np.uint32), ends.ravel()
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        locate(block, grid, buckets)
        for i in range(len(block)):
            at, value = np.uint64(buckets[i]), block[i]
            lower, upper = at + at, at + at + np.uint64(1)
            if classes is None:
                rows[at] += 1
            else:
                rows[at * np.uint64(width) + np.uint64(classes.codes[np.uint64(start + i)])] += 1
            low, high = flat[lower], flat[upper]
            flat[lower] = value if value < low else low
            flat[upper] = value if value > high else high
    return rows.reshape(grid.size, width), ends


@kernel()
def _ends(
    counts: np.ndarray, ends: np.ndarray, coarse: np.ndarray, known: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Points for the buckets that are not coarse, and their rank error (-1 if they are exact)."""
    points = np.empty(2 * len(counts), ends.dtype)
    weights = np.empty(2 * len(counts), np.int64)
    used, error = 0, -1
    for bucket in range(len(counts)):
        rows, low, high = int(counts[bucket]), ends[bucket, 0], ends[bucket, 1]
        if rows == 0 or coarse[bucket]:
            continue
        upper = rows // 2 if low < high else 0
        points[used], weights[used] = low - low if low == 0 else low, rows - upper
        points[used + 1], weights[used + 1] = high - high if high == 0 else high, upper
        used += 1 + int(upper > 0)
        if upper and rows > known:
            error = max(error, upper)
    return points[:used].copy(), weights[:used].copy(), error


@kernel()
def _halves(by_class: np.ndarray, ends: np.ndarray, coarse: np.ndarray, size: int) -> np.ndarray:
    """The class counts of the points that `_ends` gives."""
    table = np.empty((size + 2, by_class.shape[1]), np.int64)
    used = 0
    for bucket in range(len(by_class)):
        split, rows = ends[bucket, 0] < ends[bucket, 1], 0
        for k in range(by_class.shape[1]):
            count = int(by_class[bucket, k])
            upper = ((rows + count) // 2 - rows // 2) * split
            table[used, k], table[used + 1, k] = count - upper, upper
            rows += count
        used += 0 if rows == 0 or coarse[bucket] else 1 + split
    return table[:used].copy()


@kernel()
def _mark_coarse(
    counts: np.ndarray,
    ends: np.ndarray,
    known: int,
    most_moved: int,
    limit: float,
    coarse: np.ndarray,
) -> bool:
    found = False
    for bucket in range(len(counts)):
        rows, low, high = int(counts[bucket]), ends[bucket, 0], ends[bucket, 1]
        if rows > known and low < high:
            coarse[bucket] = rows // 2 > most_moved or rows * offset(high, low) ** 2 > 8 * limit
            found |= coarse[bucket]
    return found


@kernel()
def _rows_in(values: np.ndarray, grid: Grid, wanted: np.ndarray) -> np.ndarray:
    out = np.empty(len(values), np.int64)
    buckets = np.empty(BLOCK, np.uint32)
    kept = np.uint64(0)
    for start in range(0, len(values), BLOCK):
        block = values[start : start + BLOCK]
        locate(block, grid, buckets)
        for i in range(len(block)):
            out[kept] = start + i
            kept += np.uint64(wanted[buckets[i]])
    return out[:kept]

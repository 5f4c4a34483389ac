"""Weighted points from a batch, mostly without sorting it.

Values are counted into buckets that widen with the distance from a centre chosen for this
batch. A bucket is handed on as its least and greatest value, each with half the rows. Buckets
for which that is too coarse are sorted instead, so a poor choice of centre costs only time.
"""

from typing import Any, NamedTuple

import numpy as np

from dask_reduce.core.jit import kernel, offset
from dask_reduce.summaries.points import Points, allowed_error, spread_limit

_SORT_BELOW = 1 << 15  # values; under this, sorting is cheaper than preparing buckets
_PILOT = 1024
_WINDOW = 32  # pilot values over which density is measured
_BUCKET_SHARE = 0.0005  # of the rows, aimed at for the fullest bucket
_MARGIN = 3 << 52  # three doublings of distance beyond the pilot's ends
_MAX_BUCKETS = 1 << 16
_BLOCK = 1024


class Grid(NamedTuple):
    centre: Any
    scale: float
    shift: int
    first: int
    size: int


def summarize(values: np.ndarray, detail: int, exact_values: int) -> Points:
    """Points for some finite values: exact if at most `exact_values` are distinct."""
    grid = _choose_grid(values) if len(values) >= _SORT_BELOW else None
    if grid is None:
        return Points.of(values).thinned(detail, exact_values)
    table = _count(values, *grid)
    coarse = np.zeros(grid.size, np.bool_)
    points, weights, error = _ends(table, coarse)
    if error >= 0 and len(points) <= exact_values and not _exceeds(values, exact_values):
        most_moved, limit = -1, 0.0
    else:
        most_moved = int(0.8 * allowed_error(len(values)))
        limit = spread_limit(points, weights, detail)
    runs = []
    if _mark_coarse(table, most_moved, limit, coarse):
        runs.append(Points.of(_extract(values, coarse, *grid)))
        points, weights, error = _ends(table, coarse)
    runs.append(Points(points, weights, int(weights.sum()), max(error, 0), exact=error < 0))
    return Points.merged(runs).thinned(detail, exact_values)


def _exceeds(values: np.ndarray, distinct: int) -> bool:
    """Whether the first values already prove that there are more than `distinct`."""
    return len(Points.of(values[: distinct * 5 // 4]).values) > distinct


def _choose_grid(values: np.ndarray) -> Grid | None:
    pilot = Points.of(values[:: len(values) // _PILOT | 1]).values
    centre = pilot[len(pilot) // 2]
    scale = min(offset(pilot[3 * len(pilot) // 4], pilot[len(pilot) // 4]) / 2, 1e300) or 1.0
    shift, first, last = _fit_grid(pilot, centre, scale)
    size = last - first + 1
    return Grid(centre, scale, shift, first, size) if size <= _MAX_BUCKETS else None


@kernel()
def _key(value: Any, centre: Any, scale: float) -> Any:
    """Never falls as `value` rises: linear near the centre, logarithmic far from it."""
    distance = offset(value, centre)
    key = np.float64(abs(distance) + scale).view(np.int64) - np.float64(scale).view(np.int64)
    return key if distance >= 0 else -key


@kernel()
def _fit_grid(pilot: np.ndarray, centre: Any, scale: float) -> tuple[int, int, int]:
    narrowest = float(1 << 50)
    for i in range(len(pilot) - _WINDOW):
        span = float(_key(pilot[i + _WINDOW], centre, scale)) - _key(pilot[i], centre, scale)
        narrowest = min(narrowest, span)
    width = narrowest * _BUCKET_SHARE * _PILOT / _WINDOW
    shift = max(2, int(np.log2(max(width, 1.0)) + 0.5))
    first = (_key(pilot[0], centre, scale) >> shift) - (_MARGIN >> shift)
    last = (_key(pilot[-1], centre, scale) >> shift) + (_MARGIN >> shift)
    return shift, first, last


@kernel()
def _locate(
    values: np.ndarray, centre: Any, scale: float, shift: int, first: int, size: int, out: Any
) -> None:
    for i in range(len(values)):
        out[i] = min(max((_key(values[i], centre, scale) >> shift) - first, 0), size - 1)


@kernel()
def _count(
    values: np.ndarray, centre: Any, scale: float, shift: int, first: int, size: int
) -> np.ndarray:
    """For each bucket: its rows, and its least and greatest value."""
    table = np.zeros((size, 3), values.dtype)
    buckets = np.empty(_BLOCK, np.uint32)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        _locate(block, centre, scale, shift, first, size, buckets)
        for i in range(len(block)):
            bucket, value = buckets[i], block[i]
            rows, low, high = table[bucket, 0], table[bucket, 1], table[bucket, 2]
            if rows == 0:
                low = high = value
            table[bucket, 0] = rows + np.uint8(1)
            table[bucket, 1] = value if value < low else low
            table[bucket, 2] = value if value > high else high
    return table


@kernel()
def _ends(table: np.ndarray, coarse: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Points for the buckets that are not coarse, and their rank error (-1 if they are exact)."""
    points = np.empty(2 * len(table), table.dtype)
    weights = np.empty(2 * len(table), np.int64)
    used, error = 0, -1
    for bucket in range(len(table)):
        rows, low, high = np.int64(table[bucket, 0]), table[bucket, 1], table[bucket, 2]
        if rows == 0 or coarse[bucket]:
            continue
        upper = rows // 2 if low < high else 0
        points[used], weights[used] = low if low else 0, rows - upper
        points[used + 1], weights[used + 1] = high if high else 0, upper
        used += 1 + (upper > 0)
        if upper and rows > 2:
            error = max(error, upper)
    return points[:used].copy(), weights[:used].copy(), error


@kernel()
def _mark_coarse(table: np.ndarray, most_moved: int, limit: float, coarse: np.ndarray) -> bool:
    found = False
    for bucket in range(len(table)):
        rows, low, high = np.int64(table[bucket, 0]), table[bucket, 1], table[bucket, 2]
        if rows > 2 and low < high:
            coarse[bucket] = rows // 2 > most_moved or rows * offset(high, low) ** 2 > 8 * limit
            found |= coarse[bucket]
    return found


@kernel()
def _extract(
    values: np.ndarray,
    wanted: np.ndarray,
    centre: Any,
    scale: float,
    shift: int,
    first: int,
    size: int,
) -> np.ndarray:
    out = np.empty(len(values), values.dtype)
    buckets = np.empty(_BLOCK, np.uint32)
    kept = np.uint64(0)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        _locate(block, centre, scale, shift, first, size, buckets)
        for i in range(len(block)):
            out[kept] = block[i]
            kept += np.uint64(wanted[buckets[i]])
    return out[:kept]

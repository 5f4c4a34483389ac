"""Weighted points from a batch, mostly without sorting it.

Values are counted on a grid chosen for this batch. A bucket is handed on as its least and
greatest value, each with half the rows. Buckets for which that is too coarse are sorted instead,
so a poor grid costs only time.

Numbered buckets that are narrow near a centre and widen with the distance from it.

Finding a value's bucket takes a few vector instructions, and never puts a larger value in an
earlier bucket.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dask_reduce.core.grouping import count_codes
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.summaries.counts import cross_count
from dask_reduce.summaries.weighted_points import (
    Points,
    allowed_error,
    count_distinct,
    pooled,
    spread_limit,
    thinned_sorted,
)

#: A bucket's number takes 16 bits.
MAX_BUCKETS = 1 << 16
_BUCKETS_PER_MARK = 256


class Grid(NamedTuple):
    """Bucket `b` holds the values with `key >> shift == first + b`. The end ones are unbounded."""

    centre: Any
    scale: float
    shift: int
    first: int
    size: int

    @classmethod
    def around(cls, marks: np.ndarray) -> Self:
        """A grid on which few buckets hold any of some ascending `marks`."""
        centre, scale = centre_and_scale(marks)
        first, last = key_of(marks[0], centre, scale), key_of(marks[-1], centre, scale)
        most = min(_BUCKETS_PER_MARK * len(marks), MAX_BUCKETS - 4)
        shift = max(2, ((last - first) // most).bit_length())
        first, last = (first >> shift) - 1, (last >> shift) + 1
        return cls(centre, scale, shift, first, last - first + 1)

    def buckets(self, values: np.ndarray) -> np.ndarray:
        """The bucket of each of some frozen values."""
        out = np.empty(len(values), np.uint16)
        locate(values, self, out)
        return out


def centre_and_scale(ascending: np.ndarray) -> tuple[Any, float]:
    low, centre, high = (ascending[i * len(ascending) // 4] for i in (1, 2, 3))
    return centre, min(offset(high, low) / 2, 1e300) or 1.0


@kernel()
def key_of(value: Any, centre: Any, scale: float) -> Any:
    """The bits of a float are linear in it between powers of two, and logarithmic across them."""
    distance = offset(value, centre)
    key = np.float64(abs(distance) + scale).view(np.int64) - np.float64(scale).view(np.int64)
    return key if distance >= 0 else -key


@kernel()
def locate(values: np.ndarray, grid: Grid, out: np.ndarray) -> None:
    for i in range(len(values)):
        bucket = (key_of(values[i], grid.centre, grid.scale) >> grid.shift) - grid.first
        out[i] = min(max(bucket, 0), grid.size - 1)


_SORT_BELOW = 1 << 14  # values; under this, sorting is cheaper than preparing buckets
_NARROW = 4096
_FEW_CLASSES = 16  # more are counted in a second sweep, once the buckets are joined
_PILOT = 1024
_WINDOW = 32  # pilot values over which density is measured
_BUCKET_SHARE = 0.0005  # of the rows, aimed at for the fullest bucket
_MARGIN = 2 << 52  # two doublings of distance beyond the pilot's ends
_LIMITS = {
    "f": (-np.inf, np.inf),
    "i": (-(2**63), 2**63 - 1),
    "u": (np.uint64(0), np.uint64(2**64 - 1)),
}


@dataclass(frozen=True)
class Classes:
    """Each value's class, from 0 to `size`."""

    codes: np.ndarray
    size: int

    @classmethod
    def joined(cls, pieces: Sequence["Classes"]) -> "Classes | None":
        if not pieces:
            return None
        return cls(np.concatenate([p.codes for p in pieces]), max(p.size for p in pieces))

    def at(self, slots: np.ndarray) -> "Classes":
        """With class i renumbered as `slots[i]`."""
        slots = slots[: self.size].astype(np.int32)
        return Classes(slots.take(self.codes), int(slots.max()) + 1)

    def by(self, keys: np.ndarray, first: int, size: int) -> np.ndarray:
        """Counts by (key - first, class)."""
        table = np.zeros((size, self.size), np.int64)
        _cross(frozen(keys), first, frozen(self.codes), self.size, table.ravel())
        return table


def summarize(
    values: np.ndarray, detail: int, exact_values: int, classes: Classes | None = None
) -> Points:
    """Points for some finite values: exact if at most `exact_values` are distinct."""
    values = frozen(values)
    narrow = values.dtype.kind == "i" and len(values) > _NARROW
    if narrow and (counted := _count_each(values, classes)):
        return counted.thinned(detail, exact_values)
    if len(values) >= _SORT_BELOW and (grid := _choose_grid(values)):
        return _on_grid(values, grid, detail, exact_values, classes)
    if classes:
        return _by_sorting(values, classes, detail, exact_values)
    return thinned_sorted(np.sort(values), detail, exact_values)


def _by_sorting(values: np.ndarray, classes: Classes, detail: int, exact_values: int) -> Points:
    """Points that stand for runs of the sorted values, with their class counts."""
    order = values.argsort()
    points = thinned_sorted(values.take(order), detail, exact_values)
    owners = np.repeat(np.arange(len(points.values)), points.weights)
    ordered = Classes(classes.codes.take(order), classes.size)
    return replace(points, classes=ordered.by(owners, 0, len(points.values)))


def _count_each(values: np.ndarray, classes: Classes | None) -> Points | None:
    """Integers in a narrow range need no grid: each has a bucket of its own."""
    low, high = _extremes(values)
    if (size := high - low + 1) > _NARROW:
        return None
    table = None if classes is None else classes.by(values, low, size)
    counts = count_codes(values, size, low) if table is None else table.sum(axis=1)
    (seen,) = counts.nonzero()
    return Points(
        seen + low, counts[seen], len(values), classes=None if table is None else table[seen]
    )


def _on_grid(
    values: np.ndarray, grid: Grid, detail: int, exact_values: int, classes: Classes | None
) -> Points:
    """A cell is a bucket with rows, or a run of light ones."""
    buckets, cell_of = grid.buckets(values), np.empty(grid.size, np.int64)
    few = classes if classes and classes.size <= _FEW_CLASSES else None
    by_bucket = np.zeros((grid.size, few.size if few else 1), np.uint32)
    ends, codes = np.empty(2 * grid.size, values.dtype), few and frozen(few.codes)
    _count(values, buckets, codes, *_LIMITS[values.dtype.kind], by_bucket.ravel(), ends)
    counts = functools.reduce(np.add, by_bucket.T[1:], by_bucket[:, 0].copy())
    most_moved = int(0.8 * allowed_error(len(values)))
    many = np.count_nonzero(counts) > exact_values or _exceeds(values, exact_values)
    sparing = many and not detail
    counts = counts[: _join_light(counts, ends, len(values), 2 * most_moved * sparing, cell_of)]
    # Of two rows in a cell the values are known, but not which has which class.
    known, limit = 2 if classes is None else 1, np.inf
    coarse = np.zeros(len(counts), np.bool_)
    if not sparing:
        points = _points(counts, ends, coarse, known, False)[0]
        if many or len(points.values) > exact_values:
            limit = spread_limit(points.values, points.weights, detail)
        else:
            most_moved = -1
    runs = []
    if _mark_coarse(counts, ends, known, most_moved, limit, coarse):
        rows = np.empty(len(values) + 1, np.int64)
        rows = rows[: _rows_in(buckets, coarse.take(cell_of), rows)]
        taken, among = values.take(rows), classes and Classes(classes.codes[rows], classes.size)
        runs.append(_by_sorting(taken, among, 0, len(rows)) if among else Points.of(taken))
    # Both ends place a class's edge better. With many classes they take too much memory.
    sparing = sparing and not few
    points, lower = _points(counts, ends, coarse, known, sparing)
    if classes:
        if few:
            by_cell = pooled(by_bucket, np.arange(grid.size), counts)
        else:
            by_cell = np.zeros((len(counts), classes.size), np.int64)
            cross_count(buckets, cell_of, frozen(classes.codes), by_cell)
        halves = np.zeros((len(points.values) + 1, classes.size), np.int64)
        _halve(by_cell, ends, coarse, lower, halves)
        points = replace(points, classes=halves[:-1])
    if sparing and not runs:
        return points
    return Points.merged([*runs, points]).thinned(detail, exact_values)


def _points(
    counts: np.ndarray, ends: np.ndarray, coarse: np.ndarray, known: int, sparing: bool
) -> tuple[Points, np.ndarray]:
    """Points for the cells that are not coarse, and the place of each cell's lower point."""
    values, weights = np.empty(2 * len(counts), ends.dtype), np.empty(2 * len(counts), np.int64)
    lower = np.empty(len(counts), np.int64)
    size, rows, error = _ends(counts, ends, coarse, known, sparing, values, weights, lower)
    return Points(values[:size] + 0, weights[:size].copy(), rows, error, error == 0), lower


def _exceeds(values: np.ndarray, distinct: int) -> bool:
    """Whether the first values already prove that there are more than `distinct`."""
    return count_distinct(np.sort(values[: distinct * 5 // 4])) > distinct


def _choose_grid(values: np.ndarray) -> Grid | None:
    pilot = Points.of(values[:: len(values) // _PILOT | 1])
    centre, scale = centre_and_scale(pilot.values)
    # Where values repeat, finer buckets cost little and keep them apart.
    share = _BUCKET_SHARE if len(pilot.values) > 0.8 * pilot.count else _BUCKET_SHARE / 3
    first, last, narrowest = _key_spans(pilot.values, centre, scale)
    shift = max(2, round(math.log2(max(narrowest * share * _PILOT / _WINDOW, 1))))
    first, last = (first >> shift) - (_MARGIN >> shift), (last >> shift) + (_MARGIN >> shift)
    size = last - first + 1
    return (
        Grid(centre, scale, shift, first, size) if size <= min(MAX_BUCKETS, len(values)) else None
    )


@kernel()
def _extremes(values: np.ndarray) -> tuple[int, int]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high


@kernel()
def _cross(keys: np.ndarray, first: int, codes: np.ndarray, width: int, table: np.ndarray) -> None:
    for i in range(len(keys)):
        table[np.uint64((keys[i] - first) * width + codes[i])] += 1


@kernel()
def _key_spans(pilot: np.ndarray, centre: Any, scale: float) -> tuple[int, int, float]:
    """The first and last key, and the least distance between the keys of a window's ends."""
    narrowest = float(1 << 51)
    for i in range(len(pilot) - _WINDOW):
        span = float(key_of(pilot[i + _WINDOW], centre, scale)) - key_of(pilot[i], centre, scale)
        narrowest = min(narrowest, span)
    return key_of(pilot[0], centre, scale), key_of(pilot[-1], centre, scale), narrowest


@kernel()
def _count(
    values: np.ndarray,
    buckets: np.ndarray,
    codes: np.ndarray | None,
    least: Any,
    most: Any,
    counts: np.ndarray,
    ends: np.ndarray,
) -> None:
    """For each bucket: its rows of each class, and its least and then its greatest value."""
    width = np.uint64(2 * len(counts) // len(ends))
    for bucket in range(len(ends) >> 1):
        ends[2 * bucket], ends[2 * bucket + 1] = most, least
    for i in range(len(values)):
        at, value = np.uint64(buckets[i]), values[i]
        lower, upper = at + at, at + at + np.uint64(1)
        if codes is None:
            counts[at] += 1
        else:
            counts[at * width + np.uint64(codes[i])] += 1
        low, high = ends[lower], ends[upper]
        ends[lower] = value if value < low else low
        ends[upper] = value if value > high else high


@kernel()
def _join_light(
    counts: np.ndarray, ends: np.ndarray, rows: int, most: int, cell_of: np.ndarray
) -> int:
    """Turn buckets into cells, in place. Light ones join up to `most` rows, fewer in the tails.

    This costs no rank error beyond that of the fullest bucket, and spares thinning the points.
    """
    cell, room, before = -1, 0, 0
    for bucket in range(len(counts)):
        count: Any = np.int64(counts[bucket])
        if count:
            if count > room:
                cell, room = cell + 1, min(most, min(before >> 4, (rows - before) >> 5))
                counts[cell], ends[2 * cell] = 0, ends[2 * bucket]
            counts[cell] += count
            ends[2 * cell + 1] = ends[2 * bucket + 1]
            room, before = room - count, before + count
        cell_of[bucket] = max(cell, 0)
    return cell + 1


@kernel()
def _ends(
    counts: np.ndarray,
    ends: np.ndarray,
    coarse: np.ndarray,
    known: int,
    sparing: bool,
    values: np.ndarray,
    weights: np.ndarray,
    lower: np.ndarray,
) -> tuple[int, int, int]:
    """Returns the number of points, their rows, and their rank error.

    If `sparing`, a cell's upper half goes to the next cell's least value, which is no further
    off in rank. A tie takes none, so that it keeps its own count and its neighbour.
    """
    used = total = error = carried = 0
    for cell in range(len(counts)):
        if coarse[cell]:
            continue
        rows: Any = np.int64(counts[cell])
        low, high = ends[2 * cell], ends[2 * cell + 1]
        upper = rows >> 1 if low < high else 0
        values[used], weights[used], lower[cell] = low, carried + rows - upper, used
        used, total, carried, after = used + 1, total + rows, 0, cell + 1
        if upper and rows > known:
            error = max(error, upper)
            if sparing and after < len(counts) and not coarse[after]:
                carried = upper if ends[2 * after] < ends[2 * after + 1] else 0
        if upper > carried:
            values[used], weights[used] = high, upper
            used += 1
    return used, total, error


@kernel()
def _halve(
    by_cell: np.ndarray, ends: np.ndarray, coarse: np.ndarray, lower: np.ndarray, table: np.ndarray
) -> None:
    """Share each cell's class counts between the two points that `_ends` gave its rows to."""
    for cell in range(len(by_cell)):
        if not coarse[cell]:
            split, point, rows = ends[2 * cell] < ends[2 * cell + 1], np.uint64(lower[cell]), 0
            for k in range(by_cell.shape[1]):
                count = by_cell[cell, k]
                upper = (((rows + count) >> 1) - (rows >> 1)) * split
                table[point, k] += count - upper
                table[point + np.uint64(1), k] += upper
                rows += count


@kernel()
def _mark_coarse(
    counts: np.ndarray,
    ends: np.ndarray,
    known: int,
    most_moved: int,
    limit: float,
    coarse: np.ndarray,
) -> bool:
    found, scale = False, 1 / limit
    for cell in range(len(counts)):
        rows, low, high = np.int64(counts[cell]), ends[2 * cell], ends[2 * cell + 1]
        if rows > known and low < high:
            width = offset(high, low) * scale
            coarse[cell] = rows >> 1 > most_moved or rows * width * width > 8
            found |= coarse[cell]
    return found


@kernel()
def _rows_in(buckets: np.ndarray, wanted: np.ndarray, out: np.ndarray) -> int:
    kept = np.uint64(0)
    for i in range(len(buckets)):
        out[kept] = i
        kept += np.uint64(wanted[buckets[i]])
    return int(kept)

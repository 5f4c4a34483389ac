"""The values that stand for bins, as far as weighted points tell.

Cuts for bins of equal count. Ranking uses them too, without the estimator's imports.
"""

import math

import numpy as np

from dask_reduce.binning.splits import (
    Line,
    Positions,
    as_cuts,
    balanced_splits,
    cut_before,
    mode_of,
)
from dask_reduce.core.jit import frozen, kernel, offset
from dask_reduce.summaries.bin_totals import BinTotals, bin_codes
from dask_reduce.summaries.weighted_points import Points, water_level


def bin_edges(points: Points, cuts: np.ndarray) -> np.ndarray:
    """Bin i holds the points from `edges[i]` up to `edges[i + 1]`."""
    return bin_codes(points.values, cuts).searchsorted(np.arange(len(cuts) + 2))


def bin_middles(points: Points, cuts: np.ndarray) -> np.ndarray:
    """The end bins are taken to end at the least and the greatest value."""
    bounds = np.concatenate([points.values[:1], cuts, points.values[-1:]], dtype=np.float64)
    if len(cuts):  # a user's cuts may lie beyond all the values
        bounds[[0, -1]] = min(bounds[:2]), max(bounds[-2:])
    middles = bounds[:-1] / 2 + bounds[1:] / 2
    if len(cuts) and middles[0] >= cuts[0]:
        middles[0] = np.nextafter(bounds[1], -np.inf)
    return middles


def bin_means(points: Points, cuts: np.ndarray) -> np.ndarray:
    """An empty bin's is its middle."""
    if not points.count:
        return np.full(len(cuts) + 1, np.nan)
    means = bin_middles(points, cuts)
    _fill_means(points.values, points.weights, bin_edges(points, cuts), means)
    return means


@kernel()
def _fill_means(
    values: np.ndarray, weights: np.ndarray, edges: np.ndarray, means: np.ndarray
) -> None:
    for i in range(len(means)):
        first, rows, mean = edges[i], 0, 0.0
        for j in range(first, edges[i + 1]):
            rows += weights[j]
        if not rows:
            continue
        # Measured from its first value, a bin of one value has exactly that mean.
        # A bin too wide to measure is safe to sum from 0, since its values differ in sign.
        origin = values[first]
        if offset(values[edges[i + 1] - 1], origin) == np.inf:
            origin -= origin
        for j in range(first, edges[i + 1]):
            mean += offset(values[j], origin) * (weights[j] / rows)
        means[i] = origin + mean


def exact_means(totals: BinTotals, name: str, where_empty: np.ndarray) -> np.ndarray:
    bins = totals.state(name)
    return np.where(bins.counts.sum(axis=0) > 0, bins.means, where_empty)


def bin_medians(points: Points, cuts: np.ndarray) -> np.ndarray:
    ranks = np.cumsum([0, *points.weights])[bin_edges(points, cuts)]
    twice = ranks[:-1] + ranks[1:] - 1
    low, high = points.at_ranks(np.stack([twice // 2, (twice + 1) // 2])).astype(np.float64)
    return np.where(np.diff(ranks) > 0, low / 2 + high / 2, bin_middles(points, cuts))


def bin_modes(points: Points, cuts: np.ndarray) -> np.ndarray:
    line, edges = Line.of(points, by_mode=True), bin_edges(points, cuts)
    modes = _fillers(points, cuts)
    for i in np.flatnonzero(np.diff(edges)):
        modes[i] = points.values[mode_of(line, edges[i], edges[i + 1])[0]]
    return modes


def bin_ends(points: Points, cuts: np.ndarray) -> np.ndarray:
    edges = bin_edges(points, cuts)
    ends = points.values.take(np.stack([edges[:-1], edges[1:] - 1], axis=1), mode="clip")
    return np.where(np.diff(edges)[:, None] > 0, ends, _fillers(points, cuts)[:, None])


def _fillers(points: Points, cuts: np.ndarray) -> np.ndarray:
    """For bins that hold no value, one of the column's own type."""
    middles, axis = bin_middles(points, cuts), points.values.dtype
    if axis.kind == "f":
        return middles
    lows = [-math.inf, *map(math.ceil, cuts.tolist())]
    wholes = map(max, map(math.floor, middles.tolist()), lows)
    return np.array([min(max(w, np.iinfo(axis).min), np.iinfo(axis).max) for w in wholes], axis)


_CANDIDATES_PER_BIN = 32


def equal_count_cuts(points: Points, bins: int) -> np.ndarray:
    return as_cuts(equal_count_positions(points, bins), points)


def equal_count_positions(points: Points, bins: int) -> Positions:
    size = len(points.values)
    if size <= bins:
        return [cut_before(points, index) for index in range(1, size)]
    if points.weights.max() * bins <= points.count:
        positions = points.quantiles(np.arange(1, bins) / bins)
        edges = bin_edges(points, as_cuts(positions, points))
        if np.count_nonzero(np.diff(edges)) == bins:
            return positions
    return [cut_before(points, index) for index in even_splits(points.weights, bins)]


def even_splits(weights: np.ndarray, bins: int) -> np.ndarray:
    """The first point of each bin but the first, for counts as equal as the ties allow."""
    starts = _candidate_starts(weights, bins)
    return starts[balanced_splits(np.add.reduceat(weights, starts), bins)]


def _candidate_starts(weights: np.ndarray, bins: int) -> np.ndarray:
    """A few places for each bin to start: on both sides of ties, and evenly between them."""
    wanted = _CANDIDATES_PER_BIN * bins
    if len(weights) <= wanted:
        return np.arange(len(weights))
    level = water_level(frozen(weights.astype(np.float64)), wanted)
    steps = np.cumsum(np.minimum(weights, level)) // level
    heavy = weights >= level
    return np.flatnonzero(np.r_[True, (np.diff(steps) > 0) | heavy[1:] | heavy[:-1]])

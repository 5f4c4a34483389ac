"""Cuts for bins of equal count. Ranking uses them too, without the estimator's imports."""

import numpy as np

from dask_reduce.core.jit import frozen
from dask_reduce.summaries.points import Points, water_level
from dask_reduce.values.representatives import bin_edges
from dask_reduce.values.splits import Positions, as_cuts, balanced_splits, cut_before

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

"""Bins of equal count."""

import numpy as np

from dask_reduce.core.jit import frozen
from dask_reduce.summaries.points import Points, water_level
from dask_reduce.values.binner import Binner, Positions, as_cuts
from dask_reduce.values.representatives import bin_edges
from dask_reduce.values.splits import balanced_splits, cut_before

_CANDIDATES_PER_BIN = 32


class QuantileBinner(Binner):
    """Cut each number column into `n_bins` bins of about equal count.

    The cuts are the quantiles of :func:`quantiles`, from one pass and within 0.001 in rank. Where
    ties would leave a bin empty or overfull, the counts are made as equal as the ties allow: a
    common value gets a bin of its own, and the other values share the rest. So there are `n_bins`
    bins, unless there are fewer distinct values.

    Parameters, attributes and the rules for nulls are those of :class:`EqualWidthBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0] * 90 + list(range(1, 10))})
    >>> dr.QuantileBinner(n_bins=4).fit(frame).cuts_
    {'x': array([0.5, 3.5, 6.5])}
    """

    def _positions(self, points: Points, n_bins: int) -> Positions:
        size, bins = len(points.values), n_bins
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

"""Bins of least distance to their medians or modes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dask_reduce.binning.base import Binner
from dask_reduce.binning.methods.kmeans import coarsen, detail_for
from dask_reduce.binning.representatives import even_splits
from dask_reduce.binning.splits import (
    Positions,
    PrefixSums,
    cut_before,
    distance_to,
    least_distance_splits,
    mode_of,
)
from dask_reduce.core.jit import FINITE, finite_min, kernel
from dask_reduce.core.params import check_choice
from dask_reduce.summaries.weighted_points import WeightedPoints
from dask_reduce.typing import Columns


class OptimalBinner(Binner):
    """Choose the bins with the least summed distance from each value to its bin's centre.

    One pass. With at most 8,192 distinct values the "exact" algorithm finds the optimum; beyond
    that it works on some hundreds of weighted points. Equal values stay together, and each cut
    lies midway between two values.

    Parameters
    ----------
    centre : {"median", "mode"}, default="median"
        Of equally common values, the mode is the one nearest to the rest, so a bin without repeats
        has its median as its mode.
    algorithm : {"exact", "greedy"}, default="exact"
        "exact" is dynamic programming. "greedy" starts from near-equal counts, and makes the best
        move of a value across a boundary while the sum falls.

    The other parameters, attributes and rules for nulls are those of :class:`EqualWidthBinner`.

    See Also
    --------
    KMeansBinner : Least squared distance to the bin means.
    QuantileBinner : Bins of equal count.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [5, 1, 8, 2, 2, 9, 2, 1, 8, 6]})
    >>> dr.OptimalBinner(3, "mode", centre="mode").fit_transform(frame)["x"].tolist()
    [5, 2, 8, 2, 2, 8, 2, 2, 8, 5]
    """

    def __init__(
        self,
        n_bins: int | Mapping[Any, int] = 16,
        output: str = "code",
        *,
        centre: str = "median",
        algorithm: str = "exact",
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.centre = centre
        self.algorithm = algorithm

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("centre", self.centre, ("median", "mode"))
        check_choice("algorithm", self.algorithm, ("exact", "greedy"))

    def _positions(self, points: WeightedPoints, n_bins: int) -> Positions:
        points = coarsen(points, detail_for(n_bins))
        prefix, runs = (
            PrefixSums.from_points(points, self.centre == "mode"),
            min(n_bins, len(points.values)),
        )
        if self.algorithm == "greedy":
            bounds = np.r_[0, even_splits(points.weights, runs), len(points.values)]
            splits = _local_search(prefix, bounds)[1:-1]
        elif np.ptp(prefix.repeats):
            splits = _least_mode_distance_splits(prefix, runs)
        else:
            splits = least_distance_splits(prefix, runs)
        return [cut_before(points, index) for index in splits]


@kernel()
def _local_search(prefix: PrefixSums, bounds: np.ndarray) -> np.ndarray:
    """Move bin boundaries one point at a time, best move first, until no move lowers the cost.

    `gains[b]` holds the savings from moving boundary b one point down, and one point up.
    """
    gains, low, high = np.zeros((len(bounds), 2)), 1, len(bounds) - 1
    while True:
        for b in range(max(low, 1), min(high, len(bounds) - 1)):
            first, stop = bounds[b - 1], bounds[b + 1]
            current = mode_of(prefix, first, bounds[b])[1] + mode_of(prefix, bounds[b], stop)[1]
            for side, split in enumerate((bounds[b] - 1, bounds[b] + 1)):
                gains[b, side] = 0.0
                if first < split < stop:
                    moved = mode_of(prefix, first, split)[1] + mode_of(prefix, split, stop)[1]
                    gains[b, side] = current - moved if moved < current * (1 - 1e-12) else 0.0
        b, side = divmod(int(gains.argmax()), 2)
        if gains[b, side] <= 0:
            return bounds
        bounds[b] += 2 * side - 1
        low, high = b - 1, b + 2


@kernel()
def _costs_up_to(prefix: PrefixSums, stop: int, costs: np.ndarray, modes: np.ndarray) -> None:
    """Fill `costs[first]` with the distance to the mode of each run `first:stop`.

    `modes` is scratch space for the run's most frequent points, descending. As the run grows to the
    left, the best of those only moves left.
    """
    size = best = 0
    for first in range(stop - 1, -1, -1):
        if size and prefix.repeats[first] > prefix.repeats[modes[0]]:
            size = best = 0
        if not size or prefix.repeats[first] == prefix.repeats[modes[0]]:
            modes[size] = first
            size += 1
        costs[first] = distance_to(prefix, first, stop, modes[best])
        while best + 1 < size:
            cost = distance_to(prefix, first, stop, modes[best + 1])
            if cost > costs[first]:
                break
            costs[first], best = cost, best + 1


@kernel(FINITE)
def _least_sum(first: np.ndarray, second: np.ndarray) -> float:
    total = np.inf
    for i in range(len(first)):
        total = finite_min(total, first[i] + second[i])
    return total


@kernel()
def _least_mode_distance_splits(prefix: PrefixSums, runs: int) -> np.ndarray:
    """Return the splits of least total distance to the run modes, by dynamic programming.

    A mode can jump as its run grows. So every start must be tried, which medians do not need.
    """
    size = len(prefix.offsets)
    best, costs, modes = np.full((runs, size + 1), np.inf), np.empty(size), np.empty(size, np.int64)
    for stop in range(1, size + 1):
        _costs_up_to(prefix, stop, costs, modes)
        best[0, stop] = costs[0]
        for run in range(1, min(runs, stop)):
            best[run, stop] = _least_sum(best[run - 1, :stop], costs[:stop])
    splits, stop = np.empty(runs - 1, np.int64), size
    for run in range(runs - 1, 0, -1):
        _costs_up_to(prefix, stop, costs, modes)
        chosen = run
        for first in range(run, stop):
            if best[run - 1, first] + costs[first] < best[run - 1, chosen] + costs[chosen]:
                chosen = first
        stop = splits[run - 1] = chosen
    return splits

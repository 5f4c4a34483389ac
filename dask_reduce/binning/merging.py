"""Bottom-up merging of adjacent intervals of a class histogram, the most similar pair first.

`counts[cell, class]` is the histogram, and a split is the index of an interval's first cell.
"""

import math
import sys
from typing import NamedTuple, Self

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.stats.chi_square import critical_value, pearson_of_two_rows
from dask_reduce.stats.entropy import loss_of_merging

_OVERALL_LEVEL = 0.01


class _MergeRule(NamedTuple):
    """The cost that orders the merges, and the limits that force or forbid one."""

    #: Whether a pair's cost is its chi-square statistic. Otherwise it is the information lost.
    by_chi: bool = False
    #: Pairs up to this cost merge even when there are few enough bins.
    max_cost: float = -1.0
    #: If `slack` is given, a pair that passes `differ_significantly` is never merged.
    slack: np.ndarray = np.empty(0)
    threshold: float = 0.0


def merge_least_informative(counts: np.ndarray, splits: np.ndarray, bins: int) -> np.ndarray:
    """Merge the pairs that lose the least information until `bins` remain. Return the splits."""
    intervals = np.add.reduceat(counts, np.r_[0, splits])
    return splits[_merge_intervals(intervals, _MergeRule(), bins) - 1]


def chi_threshold(counts: np.ndarray, alpha: float | None = None) -> float:
    """Return the critical chi-square at level `alpha`.

    The default level is 0.01 with a Bonferroni correction for the number of possible intervals.
    """
    freedom = max(int(np.count_nonzero(counts.any(axis=0))) - 1, 1)
    return float(critical_value(freedom, alpha or _OVERALL_LEVEL / math.comb(len(counts) + 1, 2)))


def merge_insignificant(counts: np.ndarray, splits: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Drop the splits that chance, or `slack` misplaced rows of each class, could explain."""
    rule = _MergeRule(False, sys.float_info.max, slack, chi_threshold(counts))
    return splits[
        _merge_intervals(np.add.reduceat(counts, np.r_[0, splits]), rule, len(counts)) - 1
    ]


def chi_merge(counts: np.ndarray, threshold: float, max_bins: int) -> np.ndarray:
    """Run ChiMerge and return the splits. Adjacent bins then differ by more than `threshold`."""
    return _merge_intervals(counts.copy(), _MergeRule(True, threshold), max_bins)


@kernel()
def differ_significantly(
    left: np.ndarray, right: np.ndarray, slack: np.ndarray, threshold: float
) -> bool:
    """Whether two bins' class counts differ by a chi-square above `threshold`.

    Up to `slack` rows of each class are first moved so as to make the bins more alike.
    """
    above = rows = 0.0
    for k in range(len(left)):
        above, rows = above + left[k], rows + left[k] + right[k]
    nearer_left, nearer_right = np.empty(len(left)), np.empty(len(left))
    for k in range(len(left)):
        moved = min(max(left[k] - (left[k] + right[k]) * (above / rows), -slack[k]), slack[k])
        nearer_left[k], nearer_right[k] = left[k] - moved, right[k] + moved
    return pearson_of_two_rows(nearer_left, nearer_right) > threshold


class IntervalList(NamedTuple):
    """A doubly linked list of intervals, each with a cost, and a tournament tree of the costs."""

    before: np.ndarray
    after: np.ndarray
    costs: np.ndarray
    #: `tree[1]` is the interval of least cost. A tie goes to the leftmost.
    tree: np.ndarray
    #: Whether each interval has not yet been merged into another.
    alive: np.ndarray

    @classmethod
    def unmerged(cls, size: int) -> Self:
        leaves = 1 << size.bit_length()
        places, tree = np.arange(-1, size + 2), np.zeros(2 * leaves, np.int64)
        tree[leaves:] = np.arange(leaves)
        costs, alive = np.full(leaves, np.inf), np.ones(size, np.bool_)
        return cls(places[:-2].copy(), places[2:], costs, tree, alive)

    @property
    def splits(self) -> np.ndarray:
        return np.flatnonzero(self.alive)[1:]


@kernel()
def update_tournament(costs: np.ndarray, tree: np.ndarray, changed: int) -> None:
    """Update the tournament tree for a new cost at index `changed`. Given -1, rebuild it."""
    node = len(costs) - 1 if changed < 0 else (len(costs) + changed) >> 1
    while node:
        a, b = tree[2 * node], tree[2 * node + 1]
        tree[node] = a if costs[a] <= costs[b] else b
        node = node - 1 if changed < 0 else node >> 1


def _merge_intervals(counts: np.ndarray, rule: _MergeRule, max_bins: int) -> np.ndarray:
    chain = IntervalList.unmerged(len(counts))
    _merge(counts, rule, max_bins, chain)
    return chain.splits


@kernel()
def _merge_cost(left: np.ndarray, right: np.ndarray, rule: _MergeRule) -> float:
    if rule.by_chi:
        return pearson_of_two_rows(left, right)
    if len(rule.slack) and differ_significantly(left, right, rule.slack, rule.threshold):
        return np.inf
    return loss_of_merging(left, right)


@kernel()
def _merge(counts: np.ndarray, rule: _MergeRule, max_bins: int, chain: IntervalList) -> None:
    """Merge intervals in place. `costs[i]` is the cost of merging i into its predecessor."""
    before, after, costs, tree, alive = chain
    size = bins = len(counts)
    for i in range(1, size):
        costs[i] = _merge_cost(counts[i - 1], counts[i], rule)
    update_tournament(costs, tree, np.int64(-1))
    while bins > 1 and (bins > max_bins or costs[tree[1]] <= rule.max_cost):
        removed = tree[1]
        kept, bins, alive[removed] = before[removed], bins - 1, False
        for k in range(counts.shape[1]):
            counts[kept, k] += counts[removed, k]
        after[kept], before[after[removed]] = after[removed], kept
        for i in (removed, kept, after[removed]):
            costs[i] = np.inf
            if i != removed and 0 < i < size:
                costs[i] = _merge_cost(counts[before[i]], counts[i], rule)
            update_tournament(costs, tree, i)

"""Merging neighbouring intervals of a class histogram, the most alike first."""

import math
import sys
from typing import NamedTuple, Self

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.stats.chi_square import critical_value, pearson_of_two_rows
from dask_reduce.stats.entropy import loss_of_merging

_OVERALL_LEVEL = 0.01


class _Rule(NamedTuple):
    """Which neighbours merge first, and which merge however few bins are left."""

    #: Whether their cost is their chi-square, or else the information lost.
    by_chi: bool = False
    most_cost: float = -1.0
    #: If these are given, neighbours that `differ` stay apart.
    slack: np.ndarray = np.empty(0)
    threshold: float = 0.0


def least_informative_merged(counts: np.ndarray, splits: np.ndarray, bins: int) -> np.ndarray:
    """The `splits` that remain when merging stops at `bins` bins."""
    intervals = np.add.reduceat(counts, np.r_[0, splits])
    return splits[_merged(intervals, _Rule(), bins) - 1]


def chi_threshold(counts: np.ndarray, alpha: float | None = None) -> float:
    """The chi-square at level `alpha`; by default, one that allows for every possible interval."""
    freedom = max(int(np.count_nonzero(counts.any(axis=0))) - 1, 1)
    return float(critical_value(freedom, alpha or _OVERALL_LEVEL / math.comb(len(counts) + 1, 2)))


def doubtful_merged(counts: np.ndarray, splits: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """The `splits` that chance, and `slack` misplaced rows of each class, do not explain."""
    rule = _Rule(False, sys.float_info.max, slack, chi_threshold(counts))
    return splits[_merged(np.add.reduceat(counts, np.r_[0, splits]), rule, len(counts)) - 1]


def chi_merged(counts: np.ndarray, threshold: float, most_bins: int) -> np.ndarray:
    """The splits that remain when all neighbours differ by a chi-square above `threshold`."""
    return _merged(counts.copy(), _Rule(True, threshold), most_bins)


@kernel()
def differ(left: np.ndarray, right: np.ndarray, slack: np.ndarray, threshold: float) -> bool:
    """Whether two bins pass a chi-square test, though `slack` rows of each class be misplaced."""
    above = rows = 0.0
    for k in range(len(left)):
        above, rows = above + left[k], rows + left[k] + right[k]
    nearer_left, nearer_right = np.empty(len(left)), np.empty(len(left))
    for k in range(len(left)):
        moved = min(max(left[k] - (left[k] + right[k]) * (above / rows), -slack[k]), slack[k])
        nearer_left[k], nearer_right[k] = left[k] - moved, right[k] + moved
    return pearson_of_two_rows(nearer_left, nearer_right) > threshold


class Chain(NamedTuple):
    """The intervals that are left, each with a cost, and a tournament tree of those costs."""

    before: np.ndarray
    after: np.ndarray
    costs: np.ndarray
    #: `tree[1]` is the cheapest interval, and the leftmost of equals.
    tree: np.ndarray
    left: np.ndarray

    @classmethod
    def of(cls, size: int) -> Self:
        leaves = 1 << size.bit_length()
        places, tree = np.arange(-1, size + 2), np.zeros(2 * leaves, np.int64)
        tree[leaves:] = np.arange(leaves)
        costs, left = np.full(leaves, np.inf), np.ones(size, np.bool_)
        return cls(places[:-2].copy(), places[2:], costs, tree, left)

    @property
    def splits(self) -> np.ndarray:
        return np.flatnonzero(self.left)[1:]


@kernel()
def rank_costs(costs: np.ndarray, tree: np.ndarray, changed: int) -> None:
    """Mend the tree after one cost has `changed`; or given -1, after all have."""
    node = len(costs) - 1 if changed < 0 else (len(costs) + changed) >> 1
    while node:
        a, b = tree[2 * node], tree[2 * node + 1]
        tree[node] = a if costs[a] <= costs[b] else b
        node = node - 1 if changed < 0 else node >> 1


def _merged(counts: np.ndarray, rule: _Rule, most_bins: int) -> np.ndarray:
    chain = Chain.of(len(counts))
    _merge(counts, rule, most_bins, chain)
    return chain.splits


@kernel()
def _cost(left: np.ndarray, right: np.ndarray, rule: _Rule) -> float:
    if rule.by_chi:
        return pearson_of_two_rows(left, right)
    if len(rule.slack) and differ(left, right, rule.slack, rule.threshold):
        return np.inf
    return loss_of_merging(left, right)


@kernel()
def _merge(counts: np.ndarray, rule: _Rule, most_bins: int, chain: Chain) -> None:
    """An interval's cost is for merging it into the one before it."""
    before, after, costs, tree, left = chain
    size = bins = len(counts)
    for i in range(1, size):
        costs[i] = _cost(counts[i - 1], counts[i], rule)
    rank_costs(costs, tree, np.int64(-1))
    while bins > 1 and (bins > most_bins or costs[tree[1]] <= rule.most_cost):
        gone = tree[1]
        kept, bins, left[gone] = before[gone], bins - 1, False
        for k in range(counts.shape[1]):
            counts[kept, k] += counts[gone, k]
        after[kept], before[after[gone]] = after[gone], kept
        for i in (gone, kept, after[gone]):
            costs[i] = np.inf
            if i != gone and 0 < i < size:
                costs[i] = _cost(counts[before[i]], counts[i], rule)
            rank_costs(costs, tree, i)

"""Merging neighbouring intervals of a class histogram, the most alike first."""

import math

import numpy as np

from dask_reduce.core.jit import kernel, leading_zeros

_LEAST_EXPECTED = 0.5
_OVERALL_LEVEL = 0.01


def least_informative_merged(counts: np.ndarray, splits: np.ndarray, bins: int) -> np.ndarray:
    """The `splits` that remain when merging stops at `bins` bins."""
    intervals = np.add.reduceat(counts, np.r_[0, splits])
    return splits[_merge(intervals, False, -1.0, bins) - 1]


def chi_threshold(counts: np.ndarray, alpha: float | None = None) -> float:
    """The chi-square at level `alpha`; by default, one that allows for every possible interval."""
    from scipy.special import chdtri  # slow to import

    freedom = max(np.count_nonzero(counts.any(axis=0)) - 1, 1)
    return float(chdtri(freedom, alpha or _OVERALL_LEVEL / math.comb(len(counts) + 1, 2)))


def doubtful_merged(counts: np.ndarray, splits: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """The `splits` that chance, and `slack` misplaced rows of each class, do not explain."""
    bins, threshold = np.add.reduceat(counts, np.r_[0, splits]), chi_threshold(counts)

    def cost(i: int) -> float:
        left, right = bins[i], bins[i + 1]
        rows = left.sum() + right.sum()
        expected = (left + right) * (left.sum() / rows)
        moved = np.clip(left - expected, -slack, slack)
        sure = _chi_square(left - moved, right + moved) > threshold
        return math.inf if sure else loss_of_merging(left, right)

    costs = [cost(i) for i in range(len(splits))]
    while costs and min(costs) < math.inf:
        i = costs.index(min(costs))
        bins[i] += bins[i + 1]
        bins, splits = np.delete(bins, i + 1, axis=0), np.delete(splits, i)
        del costs[i]
        for near in range(max(i - 1, 0), min(i + 1, len(costs))):
            costs[near] = cost(near)
    return splits


def chi_merged(counts: np.ndarray, threshold: float, most_bins: int) -> np.ndarray:
    """The splits that remain when all neighbours differ by a chi-square above `threshold`."""
    return _merge(counts.copy(), True, threshold, most_bins)


@kernel()
def disorder(counts: np.ndarray) -> float:
    """The class entropy of some rows, in nats, times their number."""
    rows, total = 0, 0.0
    for count in counts:
        if count:
            rows += count
            total -= count * math.log(count)
    return total + rows * math.log(max(rows, 1))


@kernel()
def loss_of_merging(left: np.ndarray, right: np.ndarray) -> float:
    return disorder(left + right) - disorder(left) - disorder(right)


@kernel()
def _chi_square(left: np.ndarray, right: np.ndarray) -> float:
    """An expected count near 0 would let one row of a rare class look decisive, so it is raised."""
    above = below = 0.0
    for k in range(len(left)):
        above, below = above + left[k], below + right[k]
    total = 0.0
    for k in range(len(left)):
        share = (left[k] + right[k]) / (above + below)
        gap = (left[k] * below - right[k] * above) / (above + below)
        for rows in (above, below):
            total += gap * gap / max(rows * share, _LEAST_EXPECTED)
    return total


@kernel()
def _merge(counts: np.ndarray, by_chi: bool, threshold: float, most_bins: int) -> np.ndarray:
    """`costs[i]` is for merging interval i into the one before it.

    A tournament tree holds the cheapest, and the leftmost of equals.
    """
    size = len(counts)
    leaves = 1 << (64 - leading_zeros(size))
    costs, tree = np.full(leaves, np.inf), np.zeros(2 * leaves, np.int64)
    before, after = np.arange(-1, size), np.arange(1, size + 2)
    for i in range(leaves):
        tree[leaves + i] = i
        if 0 < i < size:
            pair = counts[i - 1], counts[i]
            costs[i] = _chi_square(*pair) if by_chi else loss_of_merging(*pair)
    for node in range(leaves - 1, 0, -1):
        a, b = tree[2 * node], tree[2 * node + 1]
        tree[node] = a if costs[a] <= costs[b] else b
    bins = size
    while bins > 1 and (bins > most_bins or costs[tree[1]] <= threshold):
        gone = tree[1]
        kept, bins = before[gone], bins - 1
        for k in range(counts.shape[1]):
            counts[kept, k] += counts[gone, k]
        after[kept], before[after[gone]] = after[gone], kept
        for i in (gone, kept, after[gone]):
            costs[i] = np.inf
            if i != gone and 0 < i < size:
                pair = counts[before[i]], counts[i]
                costs[i] = _chi_square(*pair) if by_chi else loss_of_merging(*pair)
            node = (leaves + i) // 2
            while node:
                a, b = tree[2 * node], tree[2 * node + 1]
                tree[node] = a if costs[a] <= costs[b] else b
                node //= 2
    splits, i = np.empty(bins - 1, np.int64), 0
    for place in range(bins - 1):
        i = splits[place] = after[i]
    return splits

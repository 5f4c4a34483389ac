"""Shannon's entropy of counts of rows, in nats unless a name says bits or log2.

A *total* entropy is an entropy times the number of rows. Totals add up over bins and branches, so
an information gain is a difference of totals.
"""

import math

import numpy as np

from dask_reduce.core.jit import kernel

_XLOGX = np.array([count * math.log(count or 1) for count in range(4096)])


def entropy(counts: np.ndarray) -> float:
    """The entropy of a distribution, given how many rows have each value."""
    counts = counts[counts > 0]
    return float(counts @ np.log(counts.sum() / counts) / counts.sum())


def conditional_entropy(group_sizes: np.ndarray, cell_sizes: np.ndarray) -> float:
    """The entropy of the class given the group. A cell is the rows of one group and one class.

    No size may be 0.
    """
    # A dot product would wake BLAS's threads.
    groups, cells = ((sizes * np.log(sizes)).sum() for sizes in (group_sizes, cell_sizes))
    return float(groups - cells) / group_sizes.sum()


def total_entropies_in_bits(counts: np.ndarray) -> np.ndarray:
    """The total entropy of each row of a matrix of class weights."""
    shares = np.where(counts > 0, counts / counts.sum(axis=1, keepdims=True), 1)
    return -(counts * np.log2(shares)).sum(axis=1)


def total_binary_entropy(p: np.ndarray) -> float:
    """The sum of -p log(p) - (1 - p) log(1 - p). `p` is overwritten, to save allocations."""
    total = np.clip(p, 1e-300, 1, out=p) @ np.log(p)
    np.maximum(np.subtract(1, p, out=p), 1e-300, out=p)
    return -float(total + p @ np.log(p))


def xlog2x_table(size: int) -> np.ndarray:
    """x log2(x) for the whole numbers up to `size`."""
    numbers = np.arange(size + 1.0)
    return numbers * np.log2(np.maximum(numbers, 1))


@kernel()
def xlog2x(x: float, table: np.ndarray) -> float:
    """x log2(x) of a weight. Whole numbers are looked up in `table`, from `xlog2x_table`."""
    if x <= 0:
        return 0.0
    if x < len(table) and int(x) == x:
        return table[np.uint64(x)]
    return x * math.log2(x)


def cumulative_counts(counts: np.ndarray) -> np.ndarray:
    """Cumulative class counts: row i has the sum of a histogram's cells before cell i."""
    running = np.zeros((len(counts) + 1, counts.shape[1]), np.int64)
    np.cumsum(counts, axis=0, out=running[1:])
    return running


@kernel()
def _xlogx(count: int) -> float:
    return _XLOGX[np.uint64(count)] if count < len(_XLOGX) else count * math.log(count)


@kernel()
def total_entropy(counts: np.ndarray) -> float:
    """The class entropy of some rows, in nats, times their number."""
    rows, total = np.int64(0), 0.0
    for k in range(len(counts)):
        rows, total = rows + counts[k], total - _xlogx(counts[k])
    return total + _xlogx(rows)


@kernel()
def total_conditional_entropy(counts: np.ndarray) -> float:
    """The total entropy of the class given the cell, for a histogram `counts[cell, class]`."""
    total = 0.0
    for cell in range(len(counts)):
        total += total_entropy(counts[cell])
    return total


@kernel()
def loss_of_merging(left: np.ndarray, right: np.ndarray) -> float:
    """How much the total entropy grows when two bins with these class counts become one."""
    rows, total = np.int64(0), 0.0
    for k in range(len(left)):
        rows, total = rows + left[k] + right[k], total - _xlogx(left[k] + right[k])
    return total + _xlogx(rows) - total_entropy(left) - total_entropy(right)


@kernel()
def total_entropy_between(running: np.ndarray, first: int, stop: int) -> float:
    """The `total_entropy` of the cells from `first` up to `stop`, given `cumulative_counts`."""
    rows, total = np.int64(0), 0.0
    for k in range(running.shape[1]):
        count = running[np.uint64(stop), k] - running[np.uint64(first), k]
        rows, total = rows + count, total - _xlogx(count)
    return total + _xlogx(rows)

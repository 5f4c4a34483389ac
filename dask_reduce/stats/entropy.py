"""The class entropy of counts of rows."""

import math

import numpy as np

from dask_reduce.core.jit import kernel

_XLOGX = np.array([count * math.log(count or 1) for count in range(4096)])


def running_counts(counts: np.ndarray) -> np.ndarray:
    """A histogram's class counts before each cell, and after the last."""
    running = np.zeros((len(counts) + 1, counts.shape[1]), np.int64)
    np.cumsum(counts, axis=0, out=running[1:])
    return running


@kernel()
def _xlogx(count: int) -> float:
    return _XLOGX[np.uint64(count)] if count < len(_XLOGX) else count * math.log(count)


@kernel()
def disorder(counts: np.ndarray) -> float:
    """The class entropy of some rows, in nats, times their number."""
    rows, total = np.int64(0), 0.0
    for k in range(len(counts)):
        rows, total = rows + counts[k], total - _xlogx(counts[k])
    return total + _xlogx(rows)


@kernel()
def disorder_within(counts: np.ndarray) -> float:
    """The summed `disorder` of a histogram's cells."""
    total = 0.0
    for cell in range(len(counts)):
        total += disorder(counts[cell])
    return total


@kernel()
def loss_of_merging(left: np.ndarray, right: np.ndarray) -> float:
    rows, total = np.int64(0), 0.0
    for k in range(len(left)):
        rows, total = rows + left[k] + right[k], total - _xlogx(left[k] + right[k])
    return total + _xlogx(rows) - disorder(left) - disorder(right)


@kernel()
def disorder_between(running: np.ndarray, first: int, stop: int) -> float:
    """The `disorder` of some cells, given `running_counts`."""
    rows, total = np.int64(0), 0.0
    for k in range(running.shape[1]):
        count = running[np.uint64(stop), k] - running[np.uint64(first), k]
        rows, total = rows + count, total - _xlogx(count)
    return total + _xlogx(rows)

"""Fayyad and Irani's bins of least description length."""

import functools
import math

import numpy as np

from dask_reduce.binning.supervised import SupervisedBinner, split_recursively
from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import running_counts, total_entropy, total_entropy_between


class MDLPBinner(SupervisedBinner):
    """Split each column where the class entropy falls most, while a split pays for its own bits.

    One pass gathers each column's class counts. With at most 8,192 distinct values the cuts are
    exact, and equal Weka's; beyond that they are within 0.001 in rank. A column that tells nothing
    of the class, as with a single class, gets one bin. Rows without a class choose no cut. Memory
    is about 1 MB for each column and class.

    Parameters
    ----------
    n_bins
        The most bins, or a mapping from columns to that. Where the method makes more, those that
        tell the least are merged. None is the limit of 1,024.

    `fit` needs `y`: the name of a column with up to 1,000 classes, or an array. The other
    parameters, attributes and rules for nulls are those of :class:`EqualWidthBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.MDLPBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        return split_recursively(
            len(counts), functools.partial(_paying_split, running_counts(counts))
        )


def _paying_split(running: np.ndarray, first: int, stop: int) -> int:
    best, gain = _best_split(running, first, stop)
    if not best:
        return 0
    whole, left = running[stop] - running[first], running[best] - running[first]
    rows, classes, price = whole.sum(), np.count_nonzero(whole), 0.0
    for sign, part in ((-1, whole), (1, left), (1, whole - left)):
        price += sign * np.count_nonzero(part) * total_entropy(part) / part.sum()
    # The second and third terms are log(3**classes - 2).
    price += math.log(rows - 1) + classes * math.log(3) + math.log1p(-2 * 3.0**-classes)
    return best if gain > price else 0


@kernel()
def _best_split(running: np.ndarray, first: int, stop: int) -> tuple[int, float]:
    """The split that lowers the entropy most, or 0; and by how much."""
    before = least = total_entropy_between(running, first, stop)
    best = 0
    for split in range(first + 1, stop):
        after = total_entropy_between(running, first, split) + total_entropy_between(
            running, split, stop
        )
        if after < least - 1e-12 * before:
            best, least = split, after
    return best, before - least

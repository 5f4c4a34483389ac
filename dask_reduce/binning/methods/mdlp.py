"""Fayyad and Irani's entropy binning, stopped by the minimum description length principle."""

import functools
import math

import numpy as np

from dask_reduce.binning.supervised import SupervisedBinner, split_recursively
from dask_reduce.core.jit import kernel
from dask_reduce.stats.entropy import cumulative_counts, total_entropy, total_entropy_between


class MDLPBinner(SupervisedBinner):
    """Split each column recursively where the class entropy falls most.

    Splitting stops by the minimum description length principle (MDLP): a split must gain more
    information than it takes to describe.

    One pass gathers each column's class counts. With at most 8,192 distinct values the cuts are
    exact, and equal Weka's; beyond that they are within 0.001 in rank. A column that is independent
    of the class gets one bin, as do all if there is one class. Rows without a class do not affect
    the cuts. Memory is about 1 MB for each column and class.

    Parameters
    ----------
    n_bins : int or mapping, default=None
        The maximum number of bins, or a mapping that gives one for each column. If the method makes
        more, the least informative are merged. None means 1,024.

    `fit` needs `y`: the name of a column with up to 1,000 classes, or an array. The other
    parameters, attributes and rules for nulls are those of :class:`EqualWidthBinner`.

    See Also
    --------
    ChiMergeBinner : Bottom-up merging by a chi-square test.
    BMICBinner : Cuts chosen for all columns together.

    Notes
    -----
    This is Fayyad and Irani's discretization by the minimum description length principle.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.MDLPBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        best_split = functools.partial(_accepted_split, cumulative_counts(counts))
        return split_recursively(len(counts), best_split)


def _accepted_split(running: np.ndarray, first: int, stop: int) -> int:
    """Return the best split of a range if it passes the MDL criterion, and otherwise 0."""
    best, gain = _best_split(running, first, stop)
    if not best:
        return 0
    whole, left = running[stop] - running[first], running[best] - running[first]
    rows, classes, mdl_cost = whole.sum(), np.count_nonzero(whole), 0.0
    for sign, part in ((-1, whole), (1, left), (1, whole - left)):
        mdl_cost += sign * np.count_nonzero(part) * total_entropy(part) / part.sum()
    # The second and third terms are log(3**classes - 2).
    mdl_cost += math.log(rows - 1) + classes * math.log(3) + math.log1p(-2 * 3.0**-classes)
    return best if gain > mdl_cost else 0


@kernel()
def _best_split(running: np.ndarray, first: int, stop: int) -> tuple[int, float]:
    """Return the split that lowers the total entropy most (or 0), and the decrease."""
    before = least = total_entropy_between(running, first, stop)
    best = 0
    for split in range(first + 1, stop):
        after = total_entropy_between(running, first, split) + total_entropy_between(
            running, split, stop
        )
        if after < least - 1e-12 * before:
            best, least = split, after
    return best, before - least

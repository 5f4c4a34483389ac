"""Fayyad and Irani's bins of least description length."""

import math

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.values.merging import disorder
from dask_reduce.values.recursive import split_recursively
from dask_reduce.values.supervised import SupervisedBinner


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
        return split_recursively(counts, _best_split)


@kernel()
def _best_split(counts: np.ndarray) -> int:
    whole, left = np.zeros(counts.shape[1], np.int64), np.zeros(counts.shape[1], np.int64)
    for row in counts:
        for k in range(len(row)):
            whole[k] += row[k]
    right, before = whole.copy(), disorder(whole)
    best, least, best_left = 0, before, left.copy()
    for i in range(len(counts) - 1):
        for k in range(len(left)):
            left[k] += counts[i, k]
            right[k] -= counts[i, k]
        after = disorder(left) + disorder(right)
        if after < least - 1e-12 * before:
            best, least = i + 1, after
            for k in range(len(left)):
                best_left[k] = left[k]
    if not best:
        return 0
    rows, classes, price = whole.sum(), np.count_nonzero(whole), 0.0
    for sign, part in ((-1, whole), (1, best_left), (1, whole - best_left)):
        price += sign * np.count_nonzero(part) * disorder(part) / part.sum()
    # The second and third terms are log(3**classes - 2).
    price += math.log(rows - 1) + classes * math.log(3) + math.log1p(-2 * 3.0**-classes)
    return best if before - least > price else 0

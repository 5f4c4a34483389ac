"""Splitting a class histogram in two, and each half again."""

from collections.abc import Callable

import numpy as np


def split_recursively(counts: np.ndarray, best_split: Callable[[np.ndarray], int]) -> np.ndarray:
    """`best_split` gives the first value of a histogram's right half, or 0 to leave it whole."""
    splits, waiting = [], [(0, len(counts))]
    while waiting:
        first, stop = waiting.pop()
        if stop - first > 1 and (index := best_split(counts[first:stop])):
            splits.append(first + index)
            waiting += [(first, first + index), (first + index, stop)]
    return np.array(sorted(splits), np.int64)

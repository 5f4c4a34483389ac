"""Splitting a class histogram in two, and each half again."""

from collections.abc import Callable

import numpy as np


def split_recursively(cells: int, best_split: Callable[[int, int], int]) -> np.ndarray:
    """`best_split` gives the first cell of a range's right half, or 0 to leave it whole."""
    splits, waiting = [], [(0, cells)]
    while waiting:
        first, stop = waiting.pop()
        if stop - first > 1 and (split := best_split(first, stop)):
            splits.append(split)
            waiting += [(first, split), (split, stop)]
    return np.array(sorted(splits), np.int64)

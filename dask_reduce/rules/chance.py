"""Checks that a test is better than chance, where C4.5's own penalties are too weak.

Without them, noise gives a node hundreds of branches, or peels a few rows off it at each of
thousands of levels.
"""

import math

import numpy as np

from dask_reduce.core.jit import kernel
from dask_reduce.rules.splitting import CHI_SQUARE, FREEDOM, GAIN, RATIO, USABLE

#: What a column is checked as.
FEW_CATEGORIES, MANY_CATEGORIES, ORDERED = range(3)
MOST_UNCHECKED_CATEGORIES = 20
_MOST_UNCHECKED_ROWS = 1000
_DEVIATIONS = 4


@kernel()
def drop_chance_tests(
    scores: np.ndarray, checks: np.ndarray, counts: np.ndarray, row_weight: float
) -> None:
    """`counts` are the node's, by class. `row_weight` is the weight of the average case's row.

    Heavy rows are no more evidence than light ones, so a large node is judged by its rows.
    """
    total, classes = 0.0, 0
    for weight in counts:
        total, classes = total + weight, classes + (weight > 0)
    large = total / row_weight > _MOST_UNCHECKED_ROWS
    unit = row_weight if large else 1.0
    for column in range(len(scores)):
        score = scores[column]
        if checks[column] == MANY_CATEGORIES:
            freedom = score[FREEDOM]
            if score[CHI_SQUARE] / unit < freedom + _DEVIATIONS * math.sqrt(2 * freedom):
                score[USABLE] = score[RATIO] = 0.0
        elif checks[column] == ORDERED and large:
            # Laurent and Massart's bound on a chi-square's tail, less what release 8 has charged
            # already. For two classes and unweighted rows, nothing is left.
            freedom, cuts = max(classes - 2.0, 0.0), math.log(total / unit)
            bar = freedom + 2 * math.sqrt(freedom * cuts) + 2 * cuts * (1 - 1 / unit)
            if math.log(4) * score[GAIN] * total / unit < bar:
                score[RATIO] = 0.0  # it still counts in the average gain, as in C4.5

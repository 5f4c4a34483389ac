"""Mutual information between a column and the class, from their table of counts."""

from typing import NamedTuple

import numpy as np

from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.points import Points
from dask_reduce.values.quantile import QuantileBinner

BINS = 32
_ROWS_PER_BIN = 20
_ROWS_PER_CELL = 5


class Information(NamedTuple):
    #: `information`, less what a column with as many values would gain by chance.
    score: float
    information: float


def ranking_cuts(points: Points, classes: int) -> np.ndarray:
    """Equal-count bins: one for each of a few repeated values, else as many as the rows fill."""
    repeated = len(points.values) <= min(BINS, points.count // 2)
    filled = points.count // max(_ROWS_PER_BIN, _ROWS_PER_CELL * classes)
    return QuantileBinner(BINS if repeated else min(max(filled, 2), BINS)).cuts_for(points)


def of_bins(counts: np.ndarray, class_rows: np.ndarray) -> Information:
    """For counts by (bin, class). The rows that they leave out are one more bin."""
    table = np.vstack([counts, class_rows - counts.sum(axis=0)])
    table = table[table.any(axis=1)]
    total, seen = float(class_rows.sum()), table > 0
    expected = np.outer(table.sum(axis=1) / total, class_rows)
    information = max(float(table[seen] @ np.log(table[seen] / expected[seen])) / total, 0.0)
    entropy = float(class_rows @ np.log(total / class_rows)) / total
    # Miller and Madow's bias, on that part of the class which the column leaves unexplained.
    chance = (len(table) - 1) * (len(class_rows) - 1) / (2 * total)
    unexplained = max(1 - information / entropy, 0) if entropy else 0
    return Information(max(information - chance * unexplained, 0.0), information)


def of_categories(column: ColumnCounts, class_rows: np.ndarray, classes: np.ndarray) -> Information:
    """For a category column; `classes` are the slots of the classes.

    Categories of a few rows each fit any labels. So, of more than `BINS`, the rare are pooled.
    """
    column.reserve(len(class_rows))
    counts = column.counts[:, classes]
    if np.count_nonzero(counts.any(axis=1)) > BINS or not column.exact:
        counts = counts[counts.sum(axis=1) >= max(_ROWS_PER_CELL, len(classes))]
    return of_bins(np.vstack([counts, column.nulls[classes]]), class_rows[classes])

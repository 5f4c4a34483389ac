"""Mutual information between a column and the class, from their table of counts."""

import numpy as np

from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.points import Points
from dask_reduce.values.quantile import QuantileBinner

BINS = 32
_ROWS_PER_BIN = 20
_RARE = 5


def ranking_cuts(points: Points) -> np.ndarray:
    """Equal-count bins: one for each of a few repeated values, else as many as the rows fill."""
    repeated = len(points.values) <= min(BINS, points.count // 2)
    bins = BINS if repeated else min(max(points.count // _ROWS_PER_BIN, 2), BINS)
    return QuantileBinner(bins).cuts_for(points)


def of_bins(counts: np.ndarray, class_rows: np.ndarray) -> float:
    """For counts by (bin, class). The rows that they leave out are one more bin."""
    return _information(np.vstack([counts, class_rows - counts.sum(axis=0)]))


def of_categories(column: ColumnCounts, class_rows: np.ndarray, classes: np.ndarray) -> float:
    """For a category column; `classes` are the slots of the classes.

    Many categories fit any labels by chance. So, of more than `BINS`, the rare ones are pooled,
    and each further one is charged what it would gain by chance.
    """
    column.reserve(len(class_rows))
    counts = column.counts[:, classes]
    counts = counts[counts.any(axis=1)]
    if len(counts) > BINS or not column.exact:
        counts = counts[counts.sum(axis=1) >= _RARE]
    chance = max(len(counts) - BINS, 0) * (len(classes) - 1) / (2 * class_rows[classes].sum())
    return max(of_bins(np.vstack([counts, column.nulls[classes]]), class_rows[classes]) - chance, 0)


def _information(table: np.ndarray) -> float:
    total = float(table.sum())
    expected = np.outer(table.sum(axis=1) / total, table.sum(axis=0))
    seen = table > 0
    return max(float(table[seen] @ np.log(table[seen] / expected[seen])) / total, 0.0)

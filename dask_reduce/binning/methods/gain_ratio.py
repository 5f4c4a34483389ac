"""Binning at the thresholds of a C4.5 tree on one column."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dask_reduce.binning.supervised import SupervisedBinner, split_recursively
from dask_reduce.core.params import check_integer
from dask_reduce.stats.entropy import cumulative_counts, xlog2x_table
from dask_reduce.tree.split import (
    ABOVE,
    ORDERED,
    RATIO,
    SortedCells,
    drop_chance_tests,
    score_threshold,
)
from dask_reduce.typing import Columns

_XLOGX = xlog2x_table(4096)


class GainRatioBinner(SupervisedBinner):
    """Cut each column where an unpruned C4.5 tree on that column alone would.

    A split must gain more information than C4.5 release 8's penalty for the thresholds tried. In a
    range of more than 1,000 rows it must also pass the chance check of :class:`C45Classifier`.
    Passes, memory, error bounds and the other parameters are those of :class:`MDLPBinner`.

    Parameters
    ----------
    min_cases : int, default=2
        The fewest rows that a split may leave on either side.

    See Also
    --------
    MDLPBinner : Entropy splits with a stricter stopping rule.
    C45Classifier : The tree on all columns.

    Notes
    -----
    The thresholds are those of Quinlan's C4.5, release 8.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.GainRatioBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def __init__(
        self,
        n_bins: int | Mapping[Any, int | None] | None = None,
        output: str = "code",
        *,
        min_cases: int = 2,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.min_cases = min_cases

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("min_cases", self.min_cases, 1)

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        cells, running = SortedCells.from_counts(counts), cumulative_counts(counts)
        bounds = cells.keys.searchsorted(np.arange(len(counts) + 1) << 32)
        checks = np.array([ORDERED])

        def best_split(first: int, stop: int) -> int:
            part = cells._replace(keys=cells.keys[bounds[first] : bounds[stop]])
            totals = (running[stop] - running[first]).astype(np.float64)
            scores = np.array([score_threshold(part, totals.sum(), float(self.min_cases), _XLOGX)])
            drop_chance_tests(scores, checks, totals, 1.0)
            return int(scores[0, ABOVE]) if scores[0, RATIO] else 0

        return split_recursively(len(counts), best_split)

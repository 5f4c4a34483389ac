"""Bins at C4.5's thresholds."""

from typing import Any

import numpy as np

from dask_reduce.core.checks import whole_number
from dask_reduce.rules.splitting import best_threshold
from dask_reduce.values.recursive import split_recursively
from dask_reduce.values.supervised import SupervisedBinner


class GainRatioBinner(SupervisedBinner):
    """Cut each column where an unpruned C4.5 tree on that column alone would.

    A split must gain more than release 8's penalty for the thresholds tried, and leave `min_cases`
    rows on each side. All else is as for :class:`MDLPBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.GainRatioBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def __init__(
        self,
        n_bins: Any = None,
        output: str = "code",
        *,
        min_cases: int = 2,
        columns: Any = None,
        special: Any = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.min_cases = min_cases

    def _check_parameters(self) -> None:
        super()._check_parameters()
        whole_number("min_cases", self.min_cases, 1)

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        cases = counts.astype(np.float64)
        return split_recursively(cases, lambda part: best_threshold(part, self.min_cases)[0])

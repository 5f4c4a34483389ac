"""Kerber's bins: neighbours merge until a chi-square test tells them apart."""

from typing import Any

import numpy as np

from dask_reduce.binning.merging import chi_merged, chi_threshold
from dask_reduce.binning.supervised import SupervisedBinner
from dask_reduce.core.params import fraction


class ChiMergeBinner(SupervisedBinner):
    """Merge the two most alike neighbouring intervals, until all differ significantly.

    An expected count below 0.5 counts as 0.5 in the statistic's denominator. Merging goes on until
    there are at most `n_bins`. All else is as for :class:`MDLPBinner`.

    Parameters
    ----------
    alpha
        The level of each test. By default it is 0.01 over the number of possible intervals, since
        at a fixed level a column of noise keeps more cuts the more values it has.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.ChiMergeBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def __init__(
        self,
        n_bins: Any = None,
        output: str = "code",
        *,
        alpha: float | None = None,
        columns: Any = None,
        special: Any = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.alpha = alpha

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.alpha is not None:
            fraction("alpha", self.alpha)

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        return chi_merged(counts, chi_threshold(counts, self.alpha), most_bins)

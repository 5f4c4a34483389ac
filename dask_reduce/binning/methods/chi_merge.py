"""ChiMerge: adjacent intervals merge until a chi-square test separates them."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from dask_reduce.binning.merging import chi_merge, chi_threshold
from dask_reduce.binning.supervised import SupervisedBinner
from dask_reduce.core.params import check_fraction
from dask_reduce.typing import Columns


class ChiMergeBinner(SupervisedBinner):
    """Merge the two most alike neighbouring intervals, until all differ significantly.

    An expected count below 0.5 counts as 0.5 in the statistic's denominator. Merging goes on until
    there are at most `n_bins`. Passes, memory, error bounds and the other parameters are those of
    :class:`MDLPBinner`.

    Parameters
    ----------
    alpha : float, default=None
        The level of each test. By default it is 0.01 over the number of possible intervals, since
        at a fixed level a column of noise keeps more cuts the more values it has.

    See Also
    --------
    MDLPBinner : Top-down splitting by entropy.
    CAIMBinner : Few bins, each dominated by one class.

    Notes
    -----
    This is Kerber's ChiMerge.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(60), "label": ["a"] * 20 + ["b"] * 25 + ["a"] * 15})
    >>> dr.ChiMergeBinner().fit(frame, "label").cuts_
    {'x': array([19.5, 44.5])}
    """

    def __init__(
        self,
        n_bins: int | Mapping[Any, int | None] | None = None,
        output: str = "code",
        *,
        alpha: float | None = None,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)
        self.alpha = alpha

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.alpha is not None:
            check_fraction("alpha", self.alpha)

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        return chi_merge(counts, chi_threshold(counts, self.alpha), max_bins)

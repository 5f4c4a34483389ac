"""Bins of equal width."""

from collections.abc import Sequence
from fractions import Fraction

from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.points import Points
from dask_reduce.values.binner import Binner


class EqualWidthBinner(Binner):
    """Cut the range of each number column into `n_bins` equal intervals.

    One pass with constant memory, and exact; bin means take a second. Bins are closed on the
    left, and the end bins are unbounded. Nulls stay null. Infinities are left out of the fit and
    go to the end bins. A constant column has one bin.

    Parameters
    ----------
    n_bins
        From 1 to 1,024.
    output
        "code" gives the bin's number, from 0; "mean" gives the mean of its fitted values.
    columns
        By default, every number column. Other columns pass through.

    Attributes
    ----------
    cuts_ : dict
        Each column's ascending inner cut points.
    means_ : dict or None
        Each column's bin means, if `output` is "mean".

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0.0, 2.5, 9.0, 10.0]})
    >>> dr.EqualWidthBinner(n_bins=4).fit_transform(frame)["x"].tolist()
    [0, 1, 3, 3]
    """

    def _summary(self, names: Sequence[str]) -> Moments:
        return Moments(names)

    def _positions(self, points: Points) -> Sequence[float | Fraction]:
        low, high = map(Fraction, points.values[[0, -1]].tolist())
        # Rounded once, so that a cut at 0.3 is the same float as the value 0.3.
        return [low + (high - low) * i / self.n_bins for i in range(1, self.n_bins)]

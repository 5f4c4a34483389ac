"""Equal-frequency binning."""

from dask_reduce.binning.base import Binner
from dask_reduce.binning.representatives import equal_count_positions
from dask_reduce.binning.splits import Positions
from dask_reduce.summaries.weighted_points import WeightedPoints


class QuantileBinner(Binner):
    """Cut each number column into `n_bins` bins of about equal count.

    The cuts are the quantiles of :func:`quantiles`, from one pass and within 0.001 in rank. Where
    ties would leave a bin empty or overfull, the counts are made as equal as the ties allow: a
    common value gets a bin of its own, and the other values share the rest. So there are `n_bins`
    bins, unless there are fewer distinct values.

    Parameters, attributes and the rules for nulls are those of :class:`EqualWidthBinner`.

    See Also
    --------
    EqualWidthBinner : Bins of equal width.
    KMeansBinner : Bins of least squared error.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [0] * 90 + list(range(1, 10))})
    >>> dr.QuantileBinner(n_bins=4).fit(frame).cuts_
    {'x': array([0.5, 3.5, 6.5])}
    """

    def _positions(self, points: WeightedPoints, n_bins: int) -> Positions:
        return equal_count_positions(points, n_bins)

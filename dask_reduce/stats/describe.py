"""Moments, covariance, correlation and profiles. Each is one pass, and returns a Delayed.

Spearman's correlation, from all rows and in bounded memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

import pandas as pd
from dask.delayed import Delayed

from dask_reduce.core.batch import Request
from dask_reduce.core.params import one_of
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import scan_one, summarize, summarize_later
from dask_reduce.engine.sources import read
from dask_reduce.summaries.covariance import Correlation, Covariance, CrossProducts
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.profile import Profile
from dask_reduce.summaries.quantile_sketch import Distributions
from dask_reduce.summaries.ranks import GappyPairs, RankProducts, Ranks


def spearman(dataset: Dataset, columns: Any) -> Delayed:
    """The third pass reads nothing unless a column has gaps."""
    (empty := CrossProducts(columns)).bind(dataset.schema)
    request = Request.whole(empty.columns)
    first = summarize(dataset, Distributions(empty.columns))
    ranked = call("rank", functools.partial(_ranked, empty), first)
    second = summarize_later(dataset, request, ranked, "summarize")
    third = summarize_later(dataset, request, call("rank", _reranked, second), "summarize")
    return call("finish", _matrix, second, third)


def _ranked(empty: CrossProducts, first: Sequence[Distributions]) -> tuple[RankProducts]:
    (seen,) = first
    ranks = [Ranks.of(name, seen.state(name).points()) for name in seen.names]
    return (RankProducts(empty, ranks, int(seen.groups.rows.sum())),)


def _reranked(second: Sequence[RankProducts]) -> tuple[GappyPairs]:
    return (GappyPairs(second[0]),)


def _matrix(second: Sequence[RankProducts], third: Sequence[GappyPairs]) -> pd.DataFrame:
    products = second[0].products
    matrix = products.correlation()
    third[0].correct(matrix)
    return pd.DataFrame(matrix, products.labels, products.labels)


def moments(data: Any, columns: Any = None, by: Any = None) -> Delayed:
    """Counts, moments and extremes of number columns: one pass, exact up to rounding.

    Null and NaN are counted in ``nulls`` and infinities in ``infinite``; ``count`` and the rest
    cover the finite values. Variance divides by n - 1; skew and excess kurtosis are corrected
    for bias, as in pandas. Memory is 72 bytes for each group and column.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    columns
        By default, every number column.
    by
        One or more columns to group by. Null is a group. At most 250,000 groups.

    Returns
    -------
    dask.delayed.Delayed
        Computes to a frame with a row for each column, or for each (group, column).

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"g": ["a", "a", "b"], "x": [1.0, 3.0, None]})
    >>> dr.moments(frame, by="g").compute()[["count", "nulls", "mean", "var"]]
              count  nulls  mean  var
    g column
    a x           2      0   2.0  2.0
    b x           0      1   NaN  NaN
    """
    return scan_one(data, Moments(columns, by))


def covariance(data: Any, columns: Any = None) -> Delayed:
    """The covariance matrix (n - 1) of number columns: one pass, exact up to rounding.

    Each entry uses the rows where both columns are finite, as pandas does. Memory grows with the
    square of the columns, of which there may be 6,000.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> dr.covariance(pd.DataFrame({"x": [1, 2, 3], "y": [2, 4, 6]})).compute()
         x    y
    x  1.0  2.0
    y  2.0  4.0
    """
    return scan_one(data, Covariance(columns))


def correlation(data: Any, columns: Any = None, method: str = "pearson") -> Delayed:
    """The correlation matrix of number columns, under the rules of :func:`covariance`.

    A column that is constant on a pair's rows gives NaN.

    Parameters
    ----------
    data
        Anything that :func:`read` takes.
    columns
        By default, every number column.
    method
        "pearson" takes one pass, and is exact up to rounding. "spearman" takes two passes over
        all rows, and a third if there are gaps, to rank each pair on its own rows as pandas does.
        It is exact for columns with at most 8,192 distinct values. Beyond that, each rank is
        within 0.25% of the column's values, so a coefficient is within 0.02 unless ties or gaps
        take up most of the rows. Each column with gaps takes up to 64 kB for every other column.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> dr.correlation(pd.DataFrame({"x": [1, 2, 3], "y": [6, 4, 2]})).compute().round(6)
         x    y
    x  1.0 -1.0
    y -1.0  1.0
    """
    if one_of("method", method, ["pearson", "spearman"]) == "spearman":
        return spearman(read(data), columns)
    return scan_one(data, Correlation(columns))


def profile(data: Any, columns: Any = None) -> Delayed:
    """Counts, moments, distinct count, quantiles and top values of every column, in one pass.

    All of it is exact for a column with at most 8,192 distinct values, and ``exact`` says so.
    Beyond that, quantiles are within 0.001 in rank; ``distinct`` has a standard error of 0.8%;
    and counts in ``top`` are within 0.2% of the rows. Nested columns have ``analysed`` false,
    and only their counts. Nulls and infinities are treated as in :func:`moments`. Memory is
    about 1 MB a column at most.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": [1, 2, 2], "city": ["Oslo", None, "Oslo"]})
    >>> dr.profile(frame).compute()[["nulls", "distinct", "50%", "top"]]
            nulls  distinct  50%               top
    column
    x           0         2  2.0  [(2, 2), (1, 1)]
    city        1         1  NaN       [(Oslo, 2)]
    """
    return scan_one(data, Profile(columns))

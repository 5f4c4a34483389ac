"""Bins of least squared error."""

import copy
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np

from dask_reduce.core.jit import kernel, offset
from dask_reduce.errors import ParameterError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.sources import read
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.distribution import Distributions
from dask_reduce.summaries.points import EXACT_VALUES, Points
from dask_reduce.values.binner import Binner
from dask_reduce.values.splits import cut_before, least_squares_splits

_DETAIL_PER_BIN = 24
_LEAST_DETAIL = 512


class KMeansBinner(Binner):
    """Cut each number column into the `n_bins` bins of least squared error.

    One pass gathers weighted points that keep the column's gaps and tails, and dynamic
    programming finds their best split, so nothing is random. With at most 8,192 distinct values
    that is the exact optimum. Beyond that the error is within 1% of it on every distribution in
    the tests. Each cut lies midway between two bin means. Memory is about 1 MB a column.

    Parameters, attributes and the rules for nulls are those of :class:`EqualWidthBinner`.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> binner = dr.KMeansBinner(n_bins=2)
    >>> for values in ([1.0, 2.0, 3.0], [11.0, 13.0]):
    ...     binner = binner.partial_fit(pd.DataFrame({"x": values}))
    >>> binner.cuts_
    {'x': array([7.])}
    """

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add more rows to those fitted so far, and choose the cuts anew.

        Earlier rows cannot be read again, so bin means come from the weighted points.
        """
        self._check_parameters()
        if not self.__sklearn_is_fitted__():
            dataset, names = self._open(X, y)
            (seen,) = summarize(dataset, self._summary(names)).compute()
        elif not hasattr(self, "_seen"):
            raise ParameterError("A loaded binner has only its cuts, and cannot go on fitting.")
        else:
            self._check_width(X, self._input_labels)
            dataset, seen = read(X), copy.deepcopy(self._seen)
            (more,) = summarize(dataset, self._summary(seen.names)).compute()
            _merge_into(seen, more)
        self._fit_summary(dataset, y, seen, refine=False)
        return self

    @property
    def _detail(self) -> int:
        return max(_LEAST_DETAIL, _DETAIL_PER_BIN * self.n_bins)

    def _summary(self, names: Sequence[str]) -> Distributions:
        return Distributions(names, detail=self._detail)

    def _fit_summary(self, dataset: Dataset, y: Any, summary: ColumnSummary, refine: bool) -> None:
        super()._fit_summary(dataset, y, summary, refine)
        self._seen = summary

    def _positions(self, points: Points) -> Sequence[float | Fraction]:
        if len(points.values) > EXACT_VALUES or not points.exact:
            points = points.coarsened(points.count // self._detail, self._detail)
        splits = least_squares_splits(points, min(self.n_bins, len(points.values)))
        shares = _shares_of_gaps(points.values, points.weights, splits)
        return [cut_before(points, *each) for each in zip(splits, shares.tolist(), strict=True)]


def _merge_into(seen: Any, more: Distributions) -> None:
    """Merge summaries of two inputs, in which a column may have had different types."""
    for name in seen.names:
        if seen.state(name).axis != more.state(name).axis:
            seen.state(name).widen(name)
            more.state(name).widen(name)
    seen.merge(more)


@kernel()
def _shares_of_gaps(values: np.ndarray, weights: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """How far across the gap at each split the midpoint of the two runs' means lies."""
    shares = np.empty(len(splits))
    for i, split in enumerate(splits):
        first = splits[i - 1] if i else 0
        stop = splits[i + 1] if i + 1 < len(splits) else len(values)
        midpoint = 0.0
        for start, end in ((first, split), (split, stop)):
            total = rows = 0.0
            for j in range(start, end):
                total += weights[j] * offset(values[j], values[split - 1])
                rows += weights[j]
            midpoint += total / rows / 2
        shares[i] = midpoint / offset(values[split], values[split - 1])
    return shares

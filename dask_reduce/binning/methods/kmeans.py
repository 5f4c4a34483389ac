"""Optimal one-dimensional k-means binning."""

import copy
import math
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import target_name
from dask_reduce.binning.base import Binner, Fitting
from dask_reduce.binning.splits import (
    Positions,
    cut_before,
    least_squares_splits,
    scaled_for_summing,
)
from dask_reduce.binning.transform import Bin
from dask_reduce.core.dtypes import as_names
from dask_reduce.core.jit import float_difference, kernel
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.errors import InputTypeError, ParameterError
from dask_reduce.summaries.quantile_sketch import QuantileSketches
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, WeightedPoints
from dask_reduce.typing import Data, TargetLike

_DETAIL_PER_BIN = 24
_MIN_DETAIL = 512
_MAX_AUTO_BINS = 16
#: A column has clusters if its error falls below this share of a smooth distribution's.
_CLUSTERED = 0.5


class KMeansBinner(Binner):
    """Cut each number column into the `n_bins` bins of least squared error.

    One pass gathers weighted points that keep the column's gaps and tails, and dynamic
    programming finds their best split, so nothing is random. With at most 8,192 distinct values
    that is the exact optimum. Beyond that the error is within 1% of it on every distribution in
    the tests. Each cut lies midway between two bin means. Memory is about 1 MB a column.

    Parameters, attributes and the rules for nulls are those of :class:`EqualWidthBinner`.
    With ``n_bins="auto"`` each column gets up to 16 bins, by the elbow of its error curve.

    See Also
    --------
    OptimalBinner : Least distance to the bin medians or modes.
    CloudBinner : Bins with soft edges, at the valleys of the density.

    Notes
    -----
    The cuts come from dynamic programming, as in Wang and Song's Ckmeans.1d.dp.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> binner = dr.KMeansBinner(n_bins=2)
    >>> for values in ([1.0, 2.0, 3.0], [11.0, 13.0]):
    ...     binner = binner.partial_fit(pd.DataFrame({"x": values}))
    >>> binner.cuts_
    {'x': array([7.])}
    """

    _other_n_bins = ("auto",)
    #: The columns that have held only None.
    _null_columns: set[str]

    def partial_fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Add more rows to those fitted so far, and choose the cuts anew.

        Earlier rows cannot be read again, so bin means come from the weighted points. A column
        that has held only None is binned from the call in which it holds numbers.
        """
        if not self.__sklearn_is_fitted__():
            fitting = self.begin_fit(X, y)
            (summary,) = summarize(fitting.without_special, self.summary_for(fitting)).compute()
            self.finish_fit(fitting, summary, refine=False)
        elif not hasattr(self, "_summary"):
            raise ParameterError("A loaded binner has only its cuts, and cannot go on fitting.")
        else:
            self._check_parameters()
            self._check_width(X, self._input_labels)
            X = self.as_in_fit(X)
            fitting, summary = self._next_fitting(read(X), y), copy.deepcopy(self._summary)
            (more,) = summarize(fitting.without_special, self.summary_for(fitting)).compute()
            _merge_into(summary, more, self._null_columns)
            typed = {field.name for field in fitting.schema} - _null_typed(fitting.schema)
            null_columns = self._null_columns - typed
            self.finish_fit(fitting, summary, refine=False)
            self._null_columns = null_columns
        return self

    def _next_fitting(self, dataset: Dataset, y: Any) -> Fitting:
        """Check that more data suits the fitted columns, and return the `Fitting` for it."""
        Bin(self.bins_, "code").check(dataset.schema)
        for name, bins in self.bins_.items():
            type_ = dataset.schema.field(name).type
            if bins.time is not None and type_ != bins.time:
                raise InputTypeError(f"Column {name!r} holds {type_}, but held {bins.time} so far.")
        arrived = self._null_columns.intersection(
            self._choose(dataset.schema, as_names(target_name(y)))
        )
        names = [name for name in dataset.schema.names if name in self.bins_ or name in arrived]
        return self._fitting(dataset, names if arrived else list(self.bins_), y)

    def summary_for(self, fitting: Fitting) -> QuantileSketches:
        max_bins = max(map(_bin_limit, fitting.n_bins.values()), default=1)
        return QuantileSketches(fitting.names, detail=detail_for(max_bins))

    def finish_fit(self, fitting: Fitting, summary: ColumnSummary, refine: bool = True) -> None:
        super().finish_fit(fitting, summary, refine)
        self._summary, self._null_columns = summary, _null_typed(fitting.schema)

    def _positions(self, points: WeightedPoints, n_bins: Any) -> Positions:
        max_bins = _bin_limit(n_bins)
        points = coarsen(points, detail_for(max_bins))
        max_bins = min(max_bins, len(points.values))
        best = least_squares_splits(points, max_bins)
        if n_bins == "auto":
            max_bins = _elbow(best.costs, points.count)
            best = least_squares_splits(points, max_bins)  # its unit depends on the number of bins
        splits = best.into(max_bins)
        shares = _shares_of_gaps(scaled_for_summing(points.values), points.weights, splits)
        return [cut_before(points, *each) for each in zip(splits, shares.tolist(), strict=True)]


def _null_typed(schema: pa.Schema) -> set[str]:
    return {field.name for field in schema if pa.types.is_null(field.type)}


def _bin_limit(n_bins: Any) -> int:
    return _MAX_AUTO_BINS if n_bins == "auto" else n_bins


def detail_for(n_bins: int) -> int:
    """Return the number of weighted points to keep for finding `n_bins` bins."""
    return max(_MIN_DETAIL, _DETAIL_PER_BIN * n_bins)


def coarsen(points: WeightedPoints, detail: int) -> WeightedPoints:
    """Coarsen the points for dynamic programming. Up to 8,192 exact values are all kept."""
    if points.exact and len(points.values) <= EXACT_VALUES:
        return points
    return points.coarsened(points.count // detail, detail)


def _elbow(errors: np.ndarray, rows: int) -> int:
    """The number of bins at the elbow of the errors for 1, 2, ... bins.

    A smooth distribution's error falls as 1 / bins**2, so a fall well below that marks clusters.
    Few rows always look clustered, which limits the bins to the rows' square root.
    """
    bins = np.arange(1, len(errors) + 1)
    shares = np.maximum(errors / errors[0], 0)
    excess = (shares * bins**2)[: max(2, math.isqrt(rows))]
    if excess.min() < _CLUSTERED:
        return int(excess.argmin()) + 1
    # Otherwise, it is the point of the curve that lies farthest below its chord.
    return int((np.linspace(1, shares[-1], len(bins)) - shares).argmax()) + 1


def _merge_into(summary: Any, more: QuantileSketches, null_columns: set[str]) -> None:
    """Merge the summary `more` into `summary`. A column's type may differ between them."""
    summary.names, summary.schema = more.names, more.schema
    summary.states = {
        name: state for name, state in summary.states.items() if name not in null_columns
    }
    for name in summary.names:
        if pa.types.is_null(more.schema.field(name).type):
            more.states.pop(name, None)
        elif summary.state(name).axis != more.state(name).axis:
            summary.state(name).widen(name)
            more.state(name).widen(name)
    summary.merge(more)


@kernel()
def _shares_of_gaps(values: np.ndarray, weights: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Return where the midpoint of adjacent run means lies, as a share of each split's gap."""
    shares = np.empty(len(splits))
    for i, split in enumerate(splits):
        first = splits[i - 1] if i else 0
        stop = splits[i + 1] if i + 1 < len(splits) else len(values)
        midpoint = 0.0
        for start, end in ((first, split), (split, stop)):
            total = rows = 0.0
            for j in range(start, end):
                total += weights[j] * float_difference(values[j], values[split - 1])
                rows += weights[j]
            midpoint += total / rows / 2
        shares[i] = midpoint / float_difference(values[split], values[split - 1])
    return shares

"""What all binners share. A method is only its rule for choosing cuts."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.estimator import Transformer
from dask_reduce.core.checks import one_of, require_rows, whole_number
from dask_reduce.core.columns import label_of
from dask_reduce.core.numbers import EXACT_IN_FLOAT
from dask_reduce.errors import ParameterError
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize
from dask_reduce.summaries.base import ColumnSummary
from dask_reduce.summaries.bins import BinTotals, bin_codes
from dask_reduce.summaries.distribution import Distributions
from dask_reduce.summaries.points import Points
from dask_reduce.values.bin_step import Bin

MAX_BINS = 1024


class Binner(Transformer):
    """Replaces each value of the number columns by its bin's code or mean."""

    def __init__(self, n_bins: int = 16, output: str = "code", *, columns: Any = None) -> None:
        self.n_bins = n_bins
        self.output = output
        self.columns = columns

    @abstractmethod
    def _positions(self, points: Points) -> Sequence[float | Fraction]:
        """The cuts for a column with at least two distinct values."""

    def _summary(self, names: Sequence[str]) -> ColumnSummary:
        return Distributions(names)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the cuts in one pass. Bin means take a second, unless the first was exact.

        A column named as `y` is left alone.
        """
        self._check_parameters()
        dataset, names = self._open(X, y)
        self._fit_summary(dataset, y, summarize(dataset, self._summary(names)).compute()[0], True)
        return self

    def _fit_summary(self, dataset: Dataset, y: Any, summary: ColumnSummary, refine: bool) -> None:
        require_rows(summary.groups.rows.sum())
        points = {name: summary.state(name).points() for name in summary.names}
        cuts = {name: self.cuts_for(column) for name, column in points.items()}
        means = None
        if self.output == "mean":
            means = {name: bin_means(points[name], cuts[name]) for name in cuts}
            if refine and (rough := {n: cuts[n] for n in cuts if not points[n].exact}):
                (totals,) = summarize(dataset, BinTotals(rough), label="refine").compute()
                means |= {name: exact_means(totals, name, means[name]) for name in rough}
        self.adopt(dataset.schema, y, cuts, means)

    def cuts_for(self, points: Points) -> np.ndarray:
        return as_cuts(self._positions(points) if len(points.values) > 1 else [], points)

    def adopt(
        self,
        schema: pa.Schema,
        y: Any,
        cuts: Mapping[str, np.ndarray],
        means: Mapping[str, np.ndarray] | None,
    ) -> None:
        """Become fitted, with cuts and means that were found elsewhere."""
        labels = {name: label_of(schema.field(name)) for name in cuts}
        self.cuts_ = {labels[name]: column for name, column in cuts.items()}
        self.means_ = None if means is None else {labels[name]: means[name] for name in cuts}
        self._mark_fitted(schema, y, list(cuts))

    def _check_parameters(self) -> None:
        whole_number("n_bins", self.n_bins, 1, MAX_BINS)
        one_of("output", self.output, ("code", "mean"))

    def _step(self) -> Bin:
        self._check_parameters()
        cuts = {str(label): column for label, column in self.cuts_.items()}
        if self.output == "code":
            return Bin(cuts, None)
        if self.means_ is None:
            raise ParameterError("This binner was fitted without its bin means. Fit it again.")
        return Bin(cuts, {str(label): column for label, column in self.means_.items()})

    def _fitted_state(self) -> dict[str, Any]:
        return {
            "cuts": list(self.cuts_.values()),
            "means": None if self.means_ is None else list(self.means_.values()),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        self.cuts_ = dict(zip(self._labels, map(_loaded_cuts, state["cuts"]), strict=True))
        self.means_ = None
        if state["means"] is not None:
            self.means_ = {
                label: np.array(means, np.float64).reshape(len(cuts) + 1)
                for (label, cuts), means in zip(self.cuts_.items(), state["means"], strict=True)
            }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] * (self.output == "mean")
        return tags


def _loaded_cuts(listed: list[Any]) -> np.ndarray:
    unsigned = listed and isinstance(listed[-1], int) and listed[-1] >= 2**63
    cuts = np.array(listed, np.uint64 if unsigned else None)
    if cuts.dtype.kind not in "iuf" or cuts.ndim != 1 or not np.all(cuts[1:] > cuts[:-1]):
        raise ValueError("cuts must be ascending numbers")
    return cuts


def as_cuts(positions: Sequence[float | Fraction], points: Points) -> np.ndarray:
    """Ascending cuts above the least value: floats, or integers where floats cannot be exact."""
    values = points.values
    if not positions:
        return np.empty(0)
    if values.dtype.kind != "f" and max(-int(values[0]), int(values[-1])) > EXACT_IN_FLOAT // 2:
        cuts = np.array([math.ceil(position) for position in positions], values.dtype)
    else:
        cuts = np.array(positions, np.float64)
    return np.unique(cuts[cuts > values[0]])


def bin_edges(points: Points, cuts: np.ndarray) -> np.ndarray:
    """Bin i holds the points from `edges[i]` up to `edges[i + 1]`."""
    return bin_codes(points.values, cuts).searchsorted(np.arange(len(cuts) + 2))


def bin_means(points: Points, cuts: np.ndarray) -> np.ndarray:
    """Each bin's mean, as far as the points tell. An empty bin's is its middle."""
    if not points.count:
        return np.array([np.nan])
    edges = bin_edges(points, cuts)
    values = points.values.astype(np.float64)
    bounds = np.concatenate([values[:1], cuts, values[-1:]])
    means = bounds[:-1] / 2 + bounds[1:] / 2
    for i in np.flatnonzero(np.diff(edges)):
        inside = slice(edges[i], edges[i + 1])
        shares = points.weights[inside] / points.weights[inside].sum()
        # Measured from its first value, a bin of one value has exactly that mean.
        means[i] = values[edges[i]] + (values[inside] - values[edges[i]]) @ shares
    return means


def exact_means(totals: BinTotals, name: str, where_empty: np.ndarray) -> np.ndarray:
    bins = totals.state(name)
    return np.where(bins.counts.sum(axis=0) > 0, bins.means, where_empty)

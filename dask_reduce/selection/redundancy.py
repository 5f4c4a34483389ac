"""`RedundancyFilter`: drop each column that is highly correlated with a more useful one."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from dask_reduce.base.plan import Fields, table
from dask_reduce.base.target import Labelled, with_target
from dask_reduce.core.dtypes import label_of
from dask_reduce.core.jit import as_readonly
from dask_reduce.core.params import check_real, require_rows
from dask_reduce.engine.scan import summarize
from dask_reduce.selection.scatter import scatter_matrices, scatter_summary
from dask_reduce.selection.selector import Selector
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.quantile_sketch import QuantileSketches
from dask_reduce.summaries.weighted_points import WeightedPoints, water_level
from dask_reduce.typing import Columns, Data, TargetLike

#: A survivor must have a value in this share of the rows in which the dropped column has one.
_MIN_COVERAGE = 0.99
#: Fewer shared rows can be collinear by chance. A smaller table needs all of its rows.
_MIN_SHARED_ROWS = 20
#: In the robust spread, a repeated value weighs at most 1 / this of its column.
_TIE_PARTS = 50
_ROUNDING = 1e-12


class RedundancyFilter(Selector):
    """Of number columns that are correlated, keep the most useful.

    The most useful is the one most correlated with the target or, without a target, the most
    complete and then the earliest. A column is dropped only if it is itself correlated with a kept
    column, its survivor, which must have a value in 99% of the dropped column's rows. It is kept
    if the correlation depends on a few extreme values, such as a shared code for "unknown".

    One pass. Correlations are exact, over the rows where both columns are finite and there is a
    target. Memory grows with the square of the columns, of which there may be 6,000.

    Parameters
    ----------
    threshold : float, default=0.95
        The least Pearson correlation, of either sign, at which a column is redundant.
    columns : column label or list of them, default=None
        By default, every number column. Other columns pass through.
    target_type : {"auto", "classes", "numbers"}, default="auto"
        As in :func:`rank_features`.

    Attributes
    ----------
    selected_ : list
        The columns that are kept, in the table's order.
    dropped_ : pandas.DataFrame
        For each dropped column, its ``survivor`` and their ``correlation``.

    See Also
    --------
    correlation : The correlation matrix of the columns.
    FeatureFilter : Keep the features that score highest on their own.
    PCA : Replace number columns by their principal components.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"c": [0, 10, 25, 30], "f": [32, 50, 77, 86], "wind": [3, 1, 4, 1]})
    >>> dr.RedundancyFilter().fit(frame).dropped_
            survivor  correlation
    feature
    f              c          1.0
    """

    dropped_: pd.DataFrame
    _saved: ClassVar[Fields] = {"dropped": table("feature", floats=["correlation"])}

    def __init__(
        self, threshold: float = 0.95, *, columns: Columns | None = None, target_type: str = "auto"
    ) -> None:
        self.threshold = threshold
        self.columns = columns
        self.target_type = target_type

    def _needs_target(self) -> bool:
        return False

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Find the redundant columns. `y`, a column's name or an array, ranks their usefulness."""
        check_real("threshold", self.threshold, above=0, most=1)
        source, names = self._candidates(X, y)
        if y is None:
            products, sketches = summarize(
                source, CrossProducts(names), QuantileSketches(names)
            ).compute()
            require_rows(products.rows)
            usefulness = products.expanded().counts.diagonal()
        else:
            dataset, target = with_target(X, source, y)
            more = {"shapes": Labelled(target, QuantileSketches(names))}
            summary = scatter_summary(dataset.schema, names, target, self.target_type, True, more)
            (filled,) = summary.summarize(dataset).compute()
            # Rounded, so that the earlier of two exact copies stays however the rows are split.
            usefulness = scatter_matrices(filled, ordered=True).correlations().round(9)
            (products,), (sketches,) = (
                filled.either[key].summaries for key in ("products", "shapes")
            )
        redundant = find_redundant(
            products,
            [names[i] for i in np.argsort(-usefulness, kind="stable")],
            {name: sketches.state(name).points() for name in names},
            min(float(self.threshold), 1 - _ROUNDING),
            max(min(_MIN_SHARED_ROWS, products.rows), 3),
        )
        labels = {name: label_of(source.schema.field(name)) for name in names}
        rows = [
            (labels[n], labels[redundant[n][0]], redundant[n][1]) for n in names if n in redundant
        ]
        table = pd.DataFrame(rows, columns=["feature", "survivor", "correlation"])
        self.dropped_ = table.astype({"correlation": float}).set_index("feature")
        self._select(source.schema, y, names, set(names) - set(redundant))
        return self


def find_redundant(
    products: CrossProducts,
    order: Sequence[str],
    points: Mapping[str, WeightedPoints],
    threshold: float,
    min_rows: int,
    same_gaps: bool = False,
) -> dict[str, tuple[str, float]]:
    """Map each redundant column to the surviving column that predicts it, and their correlation.

    Columns earlier in `order` survive first. A survivor has a value nearly wherever the dropped
    column does. With `same_gaps`, the reverse must hold too.
    """
    position = {name: i for i, name in enumerate(products.columns)}
    pairs, correlation = products.expanded(), products.correlation()
    counts, units = pairs.counts.diagonal(), products.units
    survivors = np.zeros(len(counts), np.bool_)
    redundant = {}
    for name in order:
        i = position[name]
        shared = pairs.counts[i]
        strength = np.nan_to_num(np.abs(correlation[i]))
        needed = _MIN_COVERAGE * np.maximum(counts[i], counts * same_gaps)
        candidates = survivors & (shared >= np.maximum(min_rows, needed)) & (strength >= threshold)
        if candidates.any():
            j = np.where(candidates, strength, 0).argmax()
            unexplained = (1 - strength[j] ** 2) * pairs.squares[i, j] / shared[j]
            if unexplained <= (1 - threshold**2) * _robust_spread(points[name], units[i]) ** 2:
                redundant[name] = products.columns[j], float(correlation[i, j])
                continue
        survivors[i] = True
    return redundant


def _robust_spread(points: WeightedPoints, unit: float) -> float:
    """A robust spread: twice the length of the shortest half (shorth), with ties down-weighted.

    Two unrelated columns that share a code such as 999999 correlate almost perfectly. Such a code
    cannot inflate this spread, however often it occurs, so their residuals still look large.
    """
    values, weights = points.values, points.weights.astype(np.float64)
    if len(values) < 2:
        return 0.0
    if values.dtype.kind in "iu":  # measured from the least, since floats lose digits past 2^53
        values = values.astype(np.uint64) - values[:1].astype(np.uint64)
    values = values.astype(np.float64) / unit
    level = water_level(as_readonly(weights), _TIE_PARTS) if len(values) > _TIE_PARTS else 1
    running = np.cumsum(np.minimum(weights, level))
    # The shortest range that holds half of the weight, and at least two values.
    ends = running.searchsorted(np.r_[0, running[:-1]] + running[-1] / 2)
    ends = np.maximum(ends, np.arange(len(ends)) + 1)
    starts = np.flatnonzero(ends < len(values))
    return 2 * float((values[ends[starts]] - values[starts]).min())

"""Scatter matrices: the covariance of the features, and the part that the target explains.

`scatter_summary` and `scatter_matrices` give `ScatterMatrices` for any target. `ClassProducts` and
`class_scatter` also give each class's own covariance, at the cost of a matrix for each class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import FEW_CLASSES, MAX_CLASSES, Labelled, class_slots
from dask_reduce.core.arrays import rescaling_factors, scales_for_magnitudes
from dask_reduce.core.dtypes import NUMBERS
from dask_reduce.core.jit import float_difference
from dask_reduce.errors import DataError, LimitError
from dask_reduce.selection.anova import ClassMoments, require_finite
from dask_reduce.selection.by_target import MAX_TARGET_GROUPS, ByTarget, possible_types
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.pooling import pooled_mean
from dask_reduce.summaries.summary import MAX_BYTES, PerGroup
from dask_reduce.summaries.target_sums import GroupSums

#: The maximum number of classes whose covariances are compared pairwise.
MAX_DENSITY_CLASSES = 100


@dataclass(frozen=True)
class ScatterMatrices:
    """The total and between-class scatter, divided by the number of rows.

    Missing values are imputed with their column's mean. Each column is rescaled to avoid overflow,
    which changes no criterion.
    """

    rows: int
    total: np.ndarray
    #: `factor @ factor.T` is Sb, the part of `total` that the target explains.
    factor: np.ndarray

    @property
    def freedom(self) -> int:
        """The target's degrees of freedom: 1 if it is numeric, else the classes less one."""
        return max(self.factor.shape[1] - 1, 1)

    @property
    def scale(self) -> np.ndarray:
        """Each feature's standard deviation, or 1 if it is constant."""
        return np.sqrt(np.where(self.total.diagonal() > 0, self.total.diagonal(), 1.0))

    def standardized(self) -> tuple[np.ndarray, np.ndarray]:
        """`total` and `factor` for features of unit variance."""
        return self.total / self.scale / self.scale[:, None], self.factor / self.scale[:, None]

    def correlations(self) -> np.ndarray:
        """Each feature's absolute correlation, or correlation ratio, with the target."""
        return np.minimum(np.linalg.norm(self.factor, axis=1) / self.scale, 1)


@dataclass(frozen=True)
class ClassScatter(ScatterMatrices):
    """Scatter matrices with the statistics of each class, in the order of the class labels."""

    counts: np.ndarray
    mean: np.ndarray
    #: By (class, feature), measured from `mean`.
    means: np.ndarray
    #: The sums of squares and products about each class's own mean.
    squares: np.ndarray
    #: The divisor of each column, in every field except `mean`.
    units: np.ndarray


def scatter_summary(
    schema: pa.Schema,
    names: Sequence[str],
    target: str,
    target_type: str,
    ordered: bool,
    more: Mapping[str, Any] | None = None,
) -> ByTarget:
    """The empty summary for `scatter_matrices`. It has one cross-product matrix for all classes.

    `ordered` is as in `ByTarget.is_numeric`. `more` holds other summaries for the same pass.
    """
    classes, numbers = possible_types(schema, target, target_type, NUMBERS)
    products = Labelled(target, CrossProducts([*names, target] if numbers else list(names)))
    return ByTarget(
        target,
        {"sums": GroupSums(list(names), target, MAX_TARGET_GROUPS)} if classes else None,
        {} if numbers else None,
        {"products": products, **(more or {})},
        FEW_CLASSES if ordered else MAX_CLASSES,
    )


def scatter_matrices(summary: ByTarget, ordered: bool) -> ScatterMatrices:
    """The matrices of a filled `scatter_summary`. Raises DataError if the target is constant."""
    scatter = scatter_if_varied(summary, summary.is_numeric(ordered))
    if scatter is None:
        raise DataError(f"The target {summary.name!r} does not vary. Choose another target.")
    return scatter


def scatter_if_varied(summary: ByTarget, numeric: bool) -> ScatterMatrices | None:
    """The matrices of a filled `scatter_summary`, or None if the target is constant."""
    (products,) = summary.either["products"].summaries
    if products.rows < 2:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        total = products.mean_imputed()[1] * ((products.rows - 1) / products.rows)
    require_finite(total.diagonal(), products.columns)
    if numeric:
        if not (spread := np.sqrt(total[-1, -1])):
            return None
        return ScatterMatrices(products.rows, total[:-1, :-1], total[:-1, -1:] / spread)
    (values,) = summary.groups.keys
    classes = summary.groups.order()[: len(values) - values.null_count]
    if len(classes) < 2:
        return None
    assert summary.classes
    by_class, rows = summary.classes["sums"], summary.groups.rows[classes]
    counts, sums = np.stack([by_class.state(name).totals[classes].T for name in by_class.names], 1)
    sums -= counts * (sums.sum(axis=1) / np.maximum(counts.sum(axis=1), 1))[:, None]
    size = len(sums)
    sums /= products.units[:size, None]
    return ScatterMatrices(products.rows, total[:size, :size], sums / np.sqrt(rows * rows.sum()))


class ClassProducts(PerGroup):
    """The cross products of each class, for `class_scatter`."""

    def __init__(self, names: Sequence[str], target: str) -> None:
        # With missing values, each class needs four float64 matrices.
        max_classes = min(MAX_DENSITY_CLASSES, MAX_BYTES // (32 * len(names) ** 2))
        if max_classes < 2:
            raise LimitError(
                f"Each class's covariance of {len(names):,} columns is too large to hold. "
                "Choose fewer columns."
            )
        super().__init__([target], CrossProducts(list(names)), max_classes + 1)


def class_kurtoses(summary: Moments) -> np.ndarray:
    """Each column's within-class kurtosis after mean imputation, weighted by class size."""
    classes = class_slots(summary.groups)
    rows = summary.groups.rows[classes]
    with np.errstate(all="ignore"):
        moments = ClassMoments.from_summary(summary, summary.names, classes)
        kurtoses = rows * moments.fourths / moments.squares**2
    known = np.isfinite(kurtoses)
    return np.where(known, kurtoses, 0) @ rows / np.maximum(known @ rows, 1)


def class_scatter(summary: PerGroup) -> ClassScatter:
    """The matrices of a filled `ClassProducts`."""
    classes = class_slots(summary.groups)
    parts, rows = [summary.parts[slot] for slot in classes], summary.groups.rows[classes]
    units = scales_for_magnitudes(np.max([part.sizes for part in parts], axis=0))
    pairs = [part.expanded().converted(rescaling_factors(part.sizes, units)) for part in parts]
    counts = np.array([p.counts.diagonal() for p in pairs])
    # Each column is measured from one of its values, so that a large offset costs no digits.
    origins = [parts[k].origins[i] for i, k in enumerate(counts.argmax(axis=0))]
    shifts = np.array([[*map(float_difference, part.origins, origins)] for part in parts])
    shifts = np.where(counts > 0, shifts, 0) / units
    with np.errstate(over="ignore", invalid="ignore"):
        means = shifts + [p.means.diagonal() for p in pairs]
        mean = pooled_mean(counts.T, means.T)
        means = (means - mean) * counts / rows[:, None]
        squares = np.empty((len(rows), len(mean), len(mean)))
        for k, p in enumerate(pairs):
            squares[k] = p.products
            if (counts[k] < rows[k]).any():
                drift = p.means + (shifts[k] - mean)[:, None]
                squares[k] += p.counts * drift * drift.T - rows[k] * np.outer(means[k], means[k])
        factor = means.T * np.sqrt(rows / rows.sum())
        total = squares.sum(axis=0) / rows.sum() + factor @ factor.T
    require_finite(total.diagonal(), parts[0].columns)
    mean = mean * units + np.array(origins, np.float64)
    return ClassScatter(int(rows.sum()), total, factor, rows, mean, means, squares, units)

"""The covariance of the features, and how much of it the target accounts for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import FEW_CLASSES, MAX_CLASSES, Labelled, class_slots
from dask_reduce.core.arrays import conversion, units_of
from dask_reduce.core.dtypes import NUMBERS
from dask_reduce.core.jit import offset
from dask_reduce.errors import DataError, LimitError
from dask_reduce.selection.anova import ClassMoments, require_finite
from dask_reduce.selection.by_target import MOST_GROUPS, ByTarget, possible_types
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.pooling import pooled_mean
from dask_reduce.summaries.summary import MAX_BYTES, PerGroup
from dask_reduce.summaries.target_sums import GroupSums

#: The most classes whose covariances are compared, each with each.
MOST_DENSITIES = 100


@dataclass(frozen=True)
class ScatterMatrices:
    """Scatter matrices divided by the rows. Each gap holds its column's mean.

    Each column is in a unit of its own, which no criterion depends on.
    """

    rows: int
    total: np.ndarray
    #: `factor @ factor.T` is the part of `total` that the target accounts for.
    factor: np.ndarray

    @property
    def freedom(self) -> int:
        """The target's: 1 for a measurement, else one less than the classes."""
        return max(self.factor.shape[1] - 1, 1)

    @property
    def scale(self) -> np.ndarray:
        return np.sqrt(np.where(self.total.diagonal() > 0, self.total.diagonal(), 1.0))

    def standardized(self) -> tuple[np.ndarray, np.ndarray]:
        """`total` and `factor` in standard scores."""
        return self.total / self.scale / self.scale[:, None], self.factor / self.scale[:, None]

    def correlations(self) -> np.ndarray:
        """Each feature's with the target, without a sign."""
        return np.minimum(np.linalg.norm(self.factor, axis=1) / self.scale, 1)


@dataclass(frozen=True)
class ClassScatter(ScatterMatrices):
    """The same with, for each class in the order of their values, its own statistics."""

    counts: np.ndarray
    mean: np.ndarray
    #: By (class, feature), measured from `mean`.
    means: np.ndarray
    #: The sums of squares and products about each class's own mean.
    squares: np.ndarray
    #: What each column was divided by, in all but `mean`.
    units: np.ndarray


def scatter_summary(
    schema: pa.Schema,
    names: Sequence[str],
    target: str,
    target_type: str,
    ordered: bool,
    more: Mapping[str, Any] | None = None,
) -> ByTarget:
    """What `scatter_of` needs. It takes one product of all columns, however many classes."""
    classes, numbers = possible_types(schema, target, target_type, NUMBERS)
    products = Labelled(target, CrossProducts([*names, target] if numbers else list(names)))
    return ByTarget(
        target,
        {"sums": GroupSums(list(names), target, MOST_GROUPS)} if classes else None,
        {} if numbers else None,
        {"products": products, **(more or {})},
        FEW_CLASSES if ordered else MAX_CLASSES,
    )


def scatter_of(seen: ByTarget, ordered: bool) -> ScatterMatrices:
    scatter = scatter_if_varied(seen, seen.is_measured(ordered))
    if scatter is None:
        raise DataError(f"The target {seen.name!r} does not vary. Choose another target.")
    return scatter


def scatter_if_varied(seen: ByTarget, measured: bool) -> ScatterMatrices | None:
    """None if the target has fewer than two values."""
    (products,) = seen.either["products"].summaries
    if products.rows < 2:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        total = products.mean_filled()[1] * ((products.rows - 1) / products.rows)
    require_finite(total.diagonal(), products.columns)
    if measured:
        if not (spread := np.sqrt(total[-1, -1])):
            return None
        return ScatterMatrices(products.rows, total[:-1, :-1], total[:-1, -1:] / spread)
    (values,) = seen.groups.keys
    classes = seen.groups.order()[: len(values) - values.null_count]
    if len(classes) < 2:
        return None
    assert seen.classes
    by_class, rows = seen.classes["sums"], seen.groups.rows[classes]
    counts, sums = np.stack([by_class.state(name).totals[classes].T for name in by_class.names], 1)
    sums -= counts * (sums.sum(axis=1) / np.maximum(counts.sum(axis=1), 1))[:, None]
    size = len(sums)
    sums /= products.units[:size, None]
    return ScatterMatrices(products.rows, total[:size, :size], sums / np.sqrt(rows * rows.sum()))


class ClassProducts(PerGroup):
    """What `class_scatter_of` needs: the cross products of each class."""

    def __init__(self, names: Sequence[str], target: str) -> None:
        # With gaps, a class takes four matrices of eight-byte numbers.
        most = min(MOST_DENSITIES, MAX_BYTES // (32 * len(names) ** 2))
        if most < 2:
            raise LimitError(
                f"Each class's covariance of {len(names):,} columns is too large to hold. "
                "Choose fewer columns."
            )
        super().__init__([target], CrossProducts(list(names)), most + 1)


def kurtoses_of(seen: Moments) -> np.ndarray:
    """Each column's kurtosis within a class, with gaps at the mean, averaged over the rows."""
    classes = class_slots(seen.groups)
    rows = seen.groups.rows[classes]
    with np.errstate(all="ignore"):
        moments = ClassMoments.of(seen, seen.names, classes)
        kurtoses = rows * moments.fourths / moments.squares**2
    known = np.isfinite(kurtoses)
    return np.where(known, kurtoses, 0) @ rows / np.maximum(known @ rows, 1)


def class_scatter_of(seen: PerGroup) -> ClassScatter:
    classes = class_slots(seen.groups)
    parts, rows = [seen.parts[slot] for slot in classes], seen.groups.rows[classes]
    units = units_of(np.max([part.sizes for part in parts], axis=0))
    pairs = [part.expanded().converted(conversion(part.sizes, units)) for part in parts]
    counts = np.array([p.counts.diagonal() for p in pairs])
    # Each column is measured from one of its values, so that a large offset costs no digits.
    origins = [parts[k].origins[i] for i, k in enumerate(counts.argmax(axis=0))]
    shifts = np.array([[*map(offset, part.origins, origins)] for part in parts])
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

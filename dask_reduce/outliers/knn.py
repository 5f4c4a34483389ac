"""Outlier scores from the classes or the targets of the k nearest reference rows.

`Neighbours` is the model. The search itself is in `knn_search`.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import kernel
from dask_reduce.core.matrix import NumericColumns
from dask_reduce.errors import DataError
from dask_reduce.outliers.reference import (
    NORMAL_MAD,
    ReferenceColumns,
    Residuals,
    noise_scale,
    spreads,
)

if TYPE_CHECKING:
    from dask_reduce.outliers.knn_search import NeighbourSearch

MAX_NEIGHBOURS = 50
#: Coordinates are clipped to this, so that sums of squares fit a float32.
_MAX_COORDINATE = 1e12


@dataclass(frozen=True)
class Neighbours:
    """A k-nearest-neighbour model, with k = `count`. The field names are keys of a saved plan.

    `places` holds the standardized reference rows, `(columns - origins) / spreads`.
    """

    names: list[str]
    origins: list[Any]
    spreads: np.ndarray
    places: np.ndarray
    targets: np.ndarray
    count: int
    #: The robust standard deviation of a target about its neighbours' median. None for classes.
    scale: float | None

    @classmethod
    def fit(cls, features: ReferenceColumns, target: np.ndarray, count: int, classes: bool) -> Self:
        """Standardize the reference rows. With `classes`, `target` holds class codes."""
        if len(target) <= count:
            raise DataError(
                f"{len(target):,} rows with a target are too few for {count} neighbours each. "
                "Lower n_neighbors."
            )
        spread = spreads(features.winsorized())
        places = _standardize(features.values.T.copy(), spread)
        filled = np.nan_to_num(places.T)
        fitted = cls(features.names, features.origins, spread, filled, target, count, None)
        if classes:
            return fitted
        median = _median(fitted.search.targets_near(places, target, count))
        return replace(fitted, scale=noise_scale(target - median, target))

    @classmethod
    def from_plan(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the model from a saved plan. Raises ValueError if the plan is inconsistent."""
        width, rows, count = len(state["names"]), len(state["targets"]), int(state["count"])
        spread, places, targets = (
            np.asarray_chkfinite(state[name], float).reshape(shape)
            for name, shape in (("spreads", width), ("places", (rows, width)), ("targets", rows))
        )
        if not 0 < count <= min(rows - 1, MAX_NEIGHBOURS) or not (spread > 0).all():
            raise ValueError("the neighbours do not fit the reference rows")
        scale = None if state["scale"] is None else float(state["scale"])
        places = np.clip(places, -_MAX_COORDINATE, _MAX_COORDINATE)
        return cls(state["names"], state["origins"], spread, places, targets, count, scale)

    @functools.cached_property
    def search(self) -> "NeighbourSearch":
        # Imported on first use, so that a change in numba's undocumented parts stops nothing else.
        from dask_reduce.outliers.knn_search import NeighbourSearch

        return NeighbourSearch(self.places, self.targets)

    def residuals(self, batch: Batch, target: np.ndarray) -> Residuals:
        """The share of the commonest other class, or the distance from the neighbours' median."""
        values, scale = np.empty(batch.num_rows), np.ones(batch.num_rows)
        for rows, places, all_missing in self._blocks(batch):
            near_targets = self.search.targets_near(places, target[rows], self.count)
            if self.scale is None:
                near_targets.sort(axis=1)
                values[rows] = _commonest_other(near_targets, target[rows]) / self.count
            else:
                median = _median(near_targets)
                local = _median(np.abs(near_targets - median[:, None])) / NORMAL_MAD
                values[rows], scale[rows] = target[rows] - median, np.maximum(local, self.scale)
            values[rows][all_missing] = np.nan
        return Residuals(values, np.zeros(batch.num_rows), scale)

    def _blocks(self, batch: Batch) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield slices of rows, their standardized columns, and which rows have only nulls."""
        columns = NumericColumns(batch, self.names)
        for rows, block in columns.centred_blocks(self.origins):
            all_missing = np.full(block.shape[1], len(columns.finite_masks) == len(block))
            for i, usable in columns.finite_masks.items():
                block[i, ~usable[rows]] = np.nan
                all_missing &= ~usable[rows]
            yield rows, _standardize(block, self.spreads), all_missing


def _standardize(offsets: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """Standardize in place. Fit and transform must round alike, so that a row can find itself."""
    with np.errstate(over="ignore"):
        offsets /= spread[:, None]
    return np.clip(offsets, -_MAX_COORDINATE, _MAX_COORDINATE, out=offsets)


def _median(rows: np.ndarray) -> np.ndarray:
    """The median of each row, by sorting in place. For short rows it beats `np.median` by far."""
    rows.sort(axis=1)
    return (rows[:, rows.shape[1] // 2] + rows[:, (rows.shape[1] - 1) // 2]) / 2


@kernel()
def _commonest_other(ordered: np.ndarray, own: np.ndarray) -> np.ndarray:
    """For each sorted row of classes, the count of its commonest class other than `own`."""
    counts = np.empty(len(own))
    for i in range(len(own)):
        run = longest = 0
        for j in range(ordered.shape[1]):
            run = run * (ordered[i, j] == ordered[i, max(j - 1, 0)]) + (ordered[i, j] != own[i])
            longest = max(longest, run)
        counts[i] = longest
    return counts

"""The reference sample as numbers, and the robust measures that every method takes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.matrix import Columns
from dask_reduce.errors import DataError

#: The median absolute value of normal noise, in standard deviations.
NORMAL_MEDIAN = 0.6744897501960817
#: Larger offsets are cut down to this, so that their squares can be summed.
_HUGE = 1e150
_ROUNDING = 1e-9
_TAIL = 0.01


class Residuals(NamedTuple):
    """How far each row's target is from a model's. For classes, the share of other neighbours."""

    values: np.ndarray
    #: How much of each value gaps and rounding could explain.
    slack: np.ndarray
    #: The noise at each row.
    scale: np.ndarray

    def take(self, rows: np.ndarray) -> "Residuals":
        return Residuals(*(part[rows] for part in self))

    def scores(self, centre: float = 0.0, spread: float = 0.0) -> np.ndarray:
        """Distances from `centre`, in units of the noise, or of `spread` where that is larger."""
        with np.errstate(over="ignore"):
            distances = np.abs(self.values - centre if centre else self.values)
            distances -= self.slack
            np.maximum(distances, 0, out=distances)
            distances /= np.maximum(self.scale, spread) if spread else self.scale
        return distances


def offsets(batch: Batch, names: Sequence[str], origins: Sequence[Any]) -> np.ndarray:
    """A matrix row for each column, measured from its origin, with NaN in the gaps."""
    columns = Columns(batch, names)
    matrix = np.empty((len(names), batch.num_rows))
    for rows, block in columns.centred_blocks(origins):
        matrix[:, rows] = block
    for i, usable in columns.gappy.items():
        matrix[i, ~usable] = np.nan
    return np.clip(matrix, -_HUGE, _HUGE, out=matrix)


@dataclass(frozen=True)
class Numbers:
    """Some columns of the reference. Each is measured from one of its own, typical, values."""

    names: list[str]
    origins: list[Any]
    #: By row and column, with NaN in the gaps.
    values: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table, names: Sequence[str]) -> Self:
        batch = Batch.of(rows, rows.schema)
        origins = [value.item() for value in Columns(batch, names).typical_values()]
        values = offsets(batch, names, origins).T
        huge = (np.abs(values) == _HUGE).mean(axis=0) > 0.25
        if huge.any():
            raise DataError(
                f"The variance of column {names[huge.argmax()]!r} overflows a float. Scale it down."
            )
        return cls(list(names), origins, values)

    def only(self, kept: np.ndarray) -> "Numbers":
        """The columns that a mask keeps."""
        at = np.flatnonzero(kept)
        return Numbers(
            [self.names[i] for i in at], [self.origins[i] for i in at], self.values[:, at]
        )

    def varying(self) -> "Numbers":
        """Without the columns that tell no two rows apart."""
        kept = (np.abs(self.values) > 0).any(axis=0)
        if not kept.any():
            raise DataError(
                "No number column varies in the reference sample, so rows cannot be compared. "
                "Choose other columns."
            )
        return self.only(kept)

    def tamed(self) -> np.ndarray:
        """The values, with each column's far tails cut back unless they are all that varies."""
        low = np.nanquantile(self.values, _TAIL, axis=0, method="higher")
        high = np.nanquantile(self.values, 1 - _TAIL, axis=0, method="lower")
        inner_low, inner_high = np.nanquantile(self.values, [0.1, 0.9], axis=0)
        # Wild values may be commoner than the tails allow for.
        fence = np.where(inner_high > inner_low, 10 * (inner_high - inner_low), np.inf)
        low, high = np.maximum(low, inner_low - fence), np.minimum(high, inner_high + fence)
        return np.where(low < high, np.clip(self.values, low, high), self.values)


def spreads(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 if it has none. Tiny values do not underflow."""
    size = np.nanmax(np.abs(values), axis=0)
    spread = size * np.nanstd(values / np.where(size > 0, size, 1), axis=0)
    return np.where(spread > 0, spread, 1)


def noise_scale(residuals: np.ndarray, target: np.ndarray) -> float:
    """A robust standard deviation of the residuals, which ties in the target do not shrink."""
    sizes = np.abs(residuals)
    typical = np.median(sizes)
    values, counts = np.unique(target, return_counts=True)
    others = target != values[counts.argmax()]
    # A target that is mostly one value, such as zero, is fitted exactly by that value.
    if 0 < others.mean() <= 0.75:
        typical = max(typical, np.median(sizes[others]))
    least = _ROUNDING * np.median(np.abs(values))
    if 1 < len(values) <= len(target) / 2:  # the target is rounded, which hides smaller noise
        least = max(least, np.diff(values).min() / 2)
    return float(max(typical / NORMAL_MEDIAN, least, np.finfo(float).tiny))

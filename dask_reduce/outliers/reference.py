"""What the outlier models share: the reference sample as a matrix, residuals and robust scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.matrix import NumericColumns
from dask_reduce.errors import DataError

#: The median absolute value of normal noise, in standard deviations.
NORMAL_MAD = 0.6744897501960817
#: Larger offsets are clipped to this, so that their squares can be summed.
_HUGE = 1e150
_ROUNDING = 1e-9
_TAIL = 0.01


class Residuals(NamedTuple):
    """Each row's target less the model's prediction.

    For classes, the value is the share of the row's neighbours that are in the commonest other
    class.
    """

    values: np.ndarray
    #: How much of each residual could be due to missing features or to rounding.
    slack: np.ndarray
    #: The standard deviation of the noise at each row.
    scale: np.ndarray

    def take(self, rows: np.ndarray) -> "Residuals":
        return Residuals(*(part[rows] for part in self))

    def scores(self, centre: float = 0.0, spread: float = 0.0) -> np.ndarray:
        """Distances from `centre` beyond the slack, over the larger of `scale` and `spread`."""
        with np.errstate(over="ignore"):
            distances = np.abs(self.values - centre if centre else self.values)
            distances -= self.slack
            np.maximum(distances, 0, out=distances)
            distances /= np.maximum(self.scale, spread) if spread else self.scale
        return distances


def offsets(batch: Batch, names: Sequence[str], origins: Sequence[Any]) -> np.ndarray:
    """The columns less their origins, by (column, row), with NaN for missing values."""
    columns = NumericColumns(batch, names)
    matrix = np.empty((len(names), batch.num_rows))
    for rows, block in columns.centred_blocks(origins):
        matrix[:, rows] = block
    for i, usable in columns.finite_masks.items():
        matrix[i, ~usable] = np.nan
    return np.clip(matrix, -_HUGE, _HUGE, out=matrix)


@dataclass(frozen=True)
class ReferenceColumns:
    """Number columns of the reference sample, each measured from one of its typical values."""

    names: list[str]
    origins: list[Any]
    #: By (row, column), with NaN for missing values.
    values: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table, names: Sequence[str]) -> Self:
        batch = Batch.of(rows, rows.schema)
        origins = [value.item() for value in NumericColumns(batch, names).typical_values()]
        values = offsets(batch, names, origins).T
        huge = (np.abs(values) == _HUGE).mean(axis=0) > 0.25
        if huge.any():
            raise DataError(
                f"The variance of column {names[huge.argmax()]!r} overflows a float. Scale it down."
            )
        return cls(list(names), origins, values)

    def select(self, kept: np.ndarray) -> "ReferenceColumns":
        """The columns at which the mask `kept` is true."""
        at = np.flatnonzero(kept)
        return ReferenceColumns(
            [self.names[i] for i in at], [self.origins[i] for i in at], self.values[:, at]
        )

    def without_constants(self) -> "ReferenceColumns":
        """Drop the constant columns. Raises DataError if all are constant."""
        kept = (np.abs(self.values) > 0).any(axis=0)
        if not kept.any():
            raise DataError(
                "No number column varies in the reference sample, so rows cannot be compared. "
                "Choose other columns."
            )
        return self.select(kept)

    def winsorized(self) -> np.ndarray:
        """The values with each column's tails clipped, unless that would make it constant."""
        low = np.nanquantile(self.values, _TAIL, axis=0, method="higher")
        high = np.nanquantile(self.values, 1 - _TAIL, axis=0, method="lower")
        inner_low, inner_high = np.nanquantile(self.values, [0.1, 0.9], axis=0)
        # Extreme values may fill more than the 1% tails, so also clip far outside the deciles.
        fence = np.where(inner_high > inner_low, 10 * (inner_high - inner_low), np.inf)
        low, high = np.maximum(low, inner_low - fence), np.minimum(high, inner_high + fence)
        return np.where(low < high, np.clip(self.values, low, high), self.values)


def spreads(values: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 if it is constant. Tiny values do not underflow."""
    size = np.nanmax(np.abs(values), axis=0)
    spread = size * np.nanstd(values / np.where(size > 0, size, 1), axis=0)
    return np.where(spread > 0, spread, 1)


def noise_scale(residuals: np.ndarray, target: np.ndarray) -> float:
    """A robust standard deviation of the residuals, which ties in the target do not shrink."""
    magnitudes = np.abs(residuals)
    typical = np.median(magnitudes)
    values, counts = np.unique(target, return_counts=True)
    others = target != values[counts.argmax()]
    # A target that is mostly one value, such as zero, is fitted exactly by that value.
    if 0 < others.mean() <= 0.75:
        typical = max(typical, np.median(magnitudes[others]))
    floor = _ROUNDING * np.median(np.abs(values))
    if 1 < len(values) <= len(target) / 2:  # the target is rounded, which hides smaller noise
        floor = max(floor, np.diff(values).min() / 2)
    return float(max(typical / NORMAL_MAD, floor, np.finfo(float).tiny))

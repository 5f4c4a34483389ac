"""Outliers by their distance from a robust linear fit.

Linear regression that outliers cannot steer, whether they lie in the target or the features.

This is an MM-estimate: of several fits, take the one with the least robust residual scale, then
refine it with Tukey's bisquare weights at that scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import numbers_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import kernel, offset
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.errors import DataError
from dask_reduce.extraction.pca import PCA
from dask_reduce.outliers.reference import NORMAL_MEDIAN, Numbers, Residuals, noise_scale, spreads

#: Bisquare widths: one that withstands half of the rows being wrong, and one that is 95% as
#: precise as least squares on normal noise.
_RESISTANT, _EFFICIENT = 1.5476, 4.685
_SEARCH_ROWS = 2000
_RANDOM_STARTS = 30
_FEW_TERMS = 12
_SETTLED = 1e-4
_TOO_MANY = 0.25
_ROWS_PER_TERM = 3
_AMPLE_ROWS_PER_TERM = 20
_PLAUSIBLE = (0.001, 0.999)
#: The rounding of float32 grows with the value, so an exact relation seems to fail in its tails.
_SINGLE = 2 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class RobustRegression:
    """The target is near `intercept + slopes @ (columns - origins)`, give or take `scale`."""

    names: list[str]
    origins: list[Any]
    slopes: np.ndarray
    intercept: float
    scale: float
    #: For each column, the least and greatest offset that a gap in it may hide.
    plausible: np.ndarray

    @classmethod
    def fit(cls, features: Numbers, target: np.ndarray, n_components: float | None) -> Self:
        """With `n_components`, only the leading principal components of the features count."""
        features = _mostly_complete(features)
        plausible = np.nanquantile(features.values, _PLAUSIBLE, axis=0).T
        complete = ~np.isnan(features.values).any(axis=1)
        values, tamed = features.values[complete], features.tamed()[complete]
        centre, spread = np.median(values, axis=0), spreads(tamed)
        axes = np.diag(1 / spread)
        if n_components is not None:
            kept = min(n_components, len(spread))  # columns may have been left out
            axes = axes @ PCA(kept).fit(tamed / spread).components_.T
        if len(values) < _ROWS_PER_TERM * (axes.shape[1] + 1):
            raise DataError(
                f"{len(values):,} complete rows are too few to tell outliers from a fit of "
                f"{axes.shape[1]:,} features, which needs {_ROWS_PER_TERM * (axes.shape[1] + 1):,}."
                " Choose fewer columns, or method='pca_regression' with fewer n_components."
            )
        target = target[complete]
        with one_blas_thread():  # more threads only slow products as small as these
            design = np.column_stack([np.ones(len(values)), (values - centre) @ axes])
            fit, scale = robust_fit(design, target, values - centre)
        # A fit lies closer to its own rows than to others.
        optimism = np.sqrt((len(design) + len(fit)) / (len(design) - len(fit)))
        scale = optimism * max(scale, noise_scale(target - design @ fit, target))
        slopes = axes @ fit[1:]
        intercept = float(fit[0] - slopes @ centre)
        return cls(features.names, features.origins, slopes, intercept, float(scale), plausible)

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        width = len(state["names"])
        slopes = np.asarray_chkfinite(state["slopes"], float).reshape(width)
        plausible = np.asarray_chkfinite(state["plausible"], float).reshape(width, 2)
        fit = float(state["intercept"]), float(state["scale"])
        return cls(state["names"], state["origins"], slopes, *fit, plausible)

    def residuals(self, batch: Batch, target: np.ndarray) -> Residuals:
        residuals, slack = target - self.intercept, np.zeros(len(target))
        for name, origin, slope, (low, high) in zip(
            self.names, self.origins, self.slopes, self.plausible, strict=True
        ):
            rounding = _SINGLE if batch.schema.field(name).type == pa.float32() else 0.0
            term = origin, slope, low, high, rounding
            _subtract(*numbers_of(batch, name), *term, residuals, slack)
        return Residuals(residuals, slack, np.broadcast_to(self.scale, len(target)))


def _mostly_complete(features: Numbers) -> Numbers:
    """Without the gappiest columns, if they leave too few complete rows to fit."""
    gaps = np.isnan(features.values)
    order = gaps.sum(axis=0).argsort(kind="stable")
    complete = (~np.logical_or.accumulate(gaps[:, order], axis=1)).sum(axis=0)
    ample = np.minimum(len(gaps) / 2, _AMPLE_ROWS_PER_TERM * np.arange(2, len(order) + 2))
    return features.only(order.argsort() < max(1, np.count_nonzero(complete >= ample)))


@kernel()
def _subtract(
    values: np.ndarray,
    valid: np.ndarray,
    finite: bool,
    origin: Any,
    slope: float,
    low: float,
    high: float,
    rounding: float,
    residuals: np.ndarray,
    slack: np.ndarray,
) -> None:
    if finite and len(valid) == 0 and rounding == 0:
        for i in range(len(values)):
            residuals[i] -= slope * offset(values[i], origin)
        return
    masked, middle, doubt = len(valid) > 0, (low + high) / 2, abs(slope) * (high - low) / 2
    # Both outcomes are computed for every row, so that the loop has no branch to mispredict.
    for i in range(len(values)):
        value = values[i]
        term, error = offset(value, origin), abs(rounding * slope * value)
        given = (value - value == 0) & (not masked or valid[i])
        residuals[i] -= slope * (term if given else middle)
        slack[i] += error if given else doubt


def robust_fit(
    design: np.ndarray, target: np.ndarray, centred: np.ndarray
) -> tuple[np.ndarray, float]:
    """The coefficients and the residual scale.

    `centred` holds the columns that the design was made of, in which far rows still stand out.
    """
    terms = design.shape[1]
    head = slice(max(_SEARCH_ROWS, 5 * terms))
    some = design[head], target[head]
    starts = _starts(design, target, _farness(centred), head)
    fits = [_reweighted(*some, start, 3) for start in starts]
    best = min(fits, key=lambda fit: _scale(some[1] - some[0] @ fit, terms))
    fit, scale, ignored = _refined(design, target, _reweighted(*some, best, 30))
    if ignored > _TOO_MANY:  # so many rows are rather a cluster, if one fit can serve them too
        broad, broad_scale, still_ignored = _refined(design, target, starts[0])
        if still_ignored < ignored / 2:
            return broad, broad_scale
    return fit, scale


def _refined(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """The efficient fit from a resistant one, its scale, and the share of rows that it ignores."""
    scale = _scale(target - design @ fit, len(fit))
    fit = _reweighted(design, target, fit, 30, scale)
    return fit, scale, float(np.mean(np.abs(target - design @ fit) > _EFFICIENT * scale))


def _farness(centred: np.ndarray) -> np.ndarray:
    """A column that is mostly one value, such as a flag, makes no row far."""
    usual = np.median(np.abs(centred), axis=0)
    return (np.abs(centred) / np.where(usual > 0, usual, np.inf)).max(axis=1)


def _starts(
    design: np.ndarray, target: np.ndarray, farness: np.ndarray, head: slice
) -> list[np.ndarray]:
    """Fits of least absolute error, with and without far rows; then fits of a few rows each."""
    masks = [farness <= np.quantile(farness, share) for share in (1, 0.9, 0.6)]
    starts = [_least_absolute(design[near], target[near]) for near in masks]
    design, target, terms = design[head], target[head], design.shape[1]
    if terms > _FEW_TERMS:
        return starts
    random = np.random.default_rng(0)
    for _ in range(_RANDOM_STARTS):
        rows = random.choice(len(target), terms + 1, replace=False)
        starts.append(_step(design[rows], target[rows], starts[1], np.ones(len(rows))))
    return starts


def _least_absolute(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    fit = np.zeros(design.shape[1])
    for _ in range(8):
        sizes = np.abs(target - design @ fit)
        usual = np.median(sizes) or np.median(sizes[sizes > 0] if sizes.any() else 1)
        fit = _step(design, target, fit, usual / np.maximum(sizes, usual))
    return fit


def _reweighted(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray, steps: int, scale: float | None = None
) -> np.ndarray:
    """Bisquare steps, at a fixed `scale` or else toward the least scale."""
    residuals = target - design @ fit
    for _ in range(steps):
        width = _RESISTANT * _scale(residuals, len(fit)) if scale is None else _EFFICIENT * scale
        if width == 0:
            break
        fit = _step(design, target, fit, _nearness(residuals, width) ** 2)
        before, residuals = residuals, target - design @ fit
        if np.median(np.abs(residuals - before)) <= _SETTLED * width:
            break
    return fit


def _step(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Weighted least squares. Whatever the weighted rows leave open stays as it is in `fit`."""
    roots = np.sqrt(weights)
    weighted = design * roots[:, None]
    gram, pull = weighted.T @ weighted, weighted.T @ (roots * (target - design @ fit))
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    damped = gram / size / size[:, None] + 1e-11 * np.eye(len(fit))
    return fit + np.linalg.solve(damped, pull / size) / size


def _nearness(residuals: np.ndarray, width: float) -> np.ndarray:
    return 1 - (np.minimum(np.abs(residuals), width) / width) ** 2


def _scale(residuals: np.ndarray, terms: int) -> float:
    """The scale at which the mean bisquare loss is a half, less what the fit itself explains."""
    scale, wanted = np.median(np.abs(residuals)) / NORMAL_MEDIAN, (1 - terms / len(residuals)) / 2
    if scale == 0:
        return 0.0
    for _ in range(20):
        nearness = _nearness(residuals, _RESISTANT * scale)
        change = np.sqrt((1 - np.mean(nearness * nearness * nearness)) / wanted)
        scale *= change
        if abs(change - 1) < 10 * _SETTLED:
            break
    return float(scale)

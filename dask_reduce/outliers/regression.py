"""Outlier scores from the residuals of a robust linear regression.

`RobustRegression` is the model. `robust_fit` computes its MM-estimate (Yohai): of several fits,
take the one with the smallest robust residual scale, then refine it with Tukey's bisquare weights
at that scale. It resists outliers in both the target and the features.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import cached_values_and_mask
from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import float_difference, kernel
from dask_reduce.core.matrix import one_blas_thread
from dask_reduce.errors import DataError
from dask_reduce.extraction.pca import PCA
from dask_reduce.outliers.reference import (
    NORMAL_MAD,
    ReferenceColumns,
    Residuals,
    noise_scale,
    spreads,
)

#: Bisquare tuning constants: for a 50% breakdown point, and for 95% efficiency on normal noise.
_BREAKDOWN_TUNING, _EFFICIENCY_TUNING = 1.5476, 4.685
#: The starting fits are compared on this many rows.
_SEARCH_ROWS = 2000
_RANDOM_STARTS = 30
#: Random starts are tried only up to this many coefficients.
_MAX_RANDOM_START_TERMS = 12
_TOLERANCE = 1e-4
#: A fit that gives no weight to more than this share of the rows may have missed a cluster.
_MAX_IGNORED_SHARE = 0.25
_ROWS_PER_TERM = 3
_AMPLE_ROWS_PER_TERM = 20
#: A missing feature is assumed to lie between these quantiles of its column.
_PLAUSIBLE_QUANTILES = (0.001, 0.999)
#: The relative slack for a float32 feature. Its rounding error grows with the value, which would
#: make the tails of an exact relation look like outliers.
_FLOAT32_SLACK = 2 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class RobustRegression:
    """The model `intercept + slopes @ (columns - origins)`, with noise of deviation `scale`.

    The field names are keys of a saved plan.
    """

    names: list[str]
    origins: list[Any]
    slopes: np.ndarray
    intercept: float
    scale: float
    #: For each column, the range of offsets that a missing value may have.
    plausible: np.ndarray

    @classmethod
    def fit(
        cls, features: ReferenceColumns, target: np.ndarray, n_components: float | None
    ) -> Self:
        """Fit to the complete rows. With `n_components`, regress on principal components."""
        features = _mostly_complete(features)
        plausible = np.nanquantile(features.values, _PLAUSIBLE_QUANTILES, axis=0).T
        complete = ~np.isnan(features.values).any(axis=1)
        values, winsorized = features.values[complete], features.winsorized()[complete]
        centre, spread = np.median(values, axis=0), spreads(winsorized)
        axes = np.diag(1 / spread)
        if n_components is not None:
            kept = min(n_components, len(spread))  # columns may have been left out
            axes = axes @ PCA(kept).fit(winsorized / spread).components_.T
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
        # Residuals on the fitted rows understate the error on new rows.
        optimism = np.sqrt((len(design) + len(fit)) / (len(design) - len(fit)))
        scale = optimism * max(scale, noise_scale(target - design @ fit, target))
        slopes = axes @ fit[1:]
        intercept = float(fit[0] - slopes @ centre)
        return cls(features.names, features.origins, slopes, intercept, float(scale), plausible)

    @classmethod
    def from_plan(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the model from a saved plan. Raises ValueError if the plan is inconsistent."""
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
            rounding = _FLOAT32_SLACK if batch.schema.field(name).type == pa.float32() else 0.0
            term = origin, slope, low, high, rounding
            _subtract_term(*cached_values_and_mask(batch, name), *term, residuals, slack)
        return Residuals(residuals, slack, np.broadcast_to(self.scale, len(target)))


def _mostly_complete(features: ReferenceColumns) -> ReferenceColumns:
    """Drop the columns with the most nulls, if they leave too few complete rows to fit."""
    missing = np.isnan(features.values)
    order = missing.sum(axis=0).argsort(kind="stable")
    complete = (~np.logical_or.accumulate(missing[:, order], axis=1)).sum(axis=0)
    ample = np.minimum(len(missing) / 2, _AMPLE_ROWS_PER_TERM * np.arange(2, len(order) + 2))
    return features.select(order.argsort() < max(1, np.count_nonzero(complete >= ample)))


@kernel()
def _subtract_term(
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
    """Subtract one column's term from `residuals`, and add its uncertainty to `slack`.

    A missing value counts as the middle of the range from `low` to `high`.
    """
    if finite and len(valid) == 0 and rounding == 0:
        for i in range(len(values)):
            residuals[i] -= slope * float_difference(values[i], origin)
        return
    masked, middle, uncertainty = len(valid) > 0, (low + high) / 2, abs(slope) * (high - low) / 2
    # Both outcomes are computed for every row, so that the loop has no branch to mispredict.
    for i in range(len(values)):
        value = values[i]
        term, error = float_difference(value, origin), abs(rounding * slope * value)
        present = (value - value == 0) & (not masked or valid[i])
        residuals[i] -= slope * (term if present else middle)
        slack[i] += error if present else uncertainty


def robust_fit(
    design: np.ndarray, target: np.ndarray, centred: np.ndarray
) -> tuple[np.ndarray, float]:
    """The MM-estimate of the coefficients, and the residual scale.

    `centred` holds the features before any projection, in which high-leverage rows still stand out.
    """
    terms = design.shape[1]
    head = slice(max(_SEARCH_ROWS, 5 * terms))
    head_rows = design[head], target[head]
    starts = _starting_fits(design, target, _remoteness(centred), head)
    fits = [_irls(*head_rows, start, 3) for start in starts]
    best = min(fits, key=lambda fit: _m_scale(head_rows[1] - head_rows[0] @ fit, terms))
    fit, scale, ignored = _m_step(design, target, _irls(*head_rows, best, 30))
    # The ignored rows are a cluster, and not outliers, if one fit can serve them too.
    if ignored > _MAX_IGNORED_SHARE:
        broad, broad_scale, still_ignored = _m_step(design, target, starts[0])
        if still_ignored < ignored / 2:
            return broad, broad_scale
    return fit, scale


def _m_step(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Refine a high-breakdown fit. Returns the fit, its scale, and the share of ignored rows."""
    scale = _m_scale(target - design @ fit, len(fit))
    fit = _irls(design, target, fit, 30, scale)
    return fit, scale, float(np.mean(np.abs(target - design @ fit) > _EFFICIENCY_TUNING * scale))


def _remoteness(centred: np.ndarray) -> np.ndarray:
    """Each row's largest distance from a column's median, in median absolute deviations.

    A column that is mostly one value, such as a boolean, does not count.
    """
    mad = np.median(np.abs(centred), axis=0)
    return (np.abs(centred) / np.where(mad > 0, mad, np.inf)).max(axis=1)


def _starting_fits(
    design: np.ndarray, target: np.ndarray, remoteness: np.ndarray, head: slice
) -> list[np.ndarray]:
    """Least-absolute-deviations fits with and without remote rows, then fits of random rows."""
    masks = [remoteness <= np.quantile(remoteness, share) for share in (1, 0.9, 0.6)]
    starts = [_least_absolute(design[near], target[near]) for near in masks]
    design, target, terms = design[head], target[head], design.shape[1]
    if terms > _MAX_RANDOM_START_TERMS:
        return starts
    random = np.random.default_rng(0)
    for _ in range(_RANDOM_STARTS):
        rows = random.choice(len(target), terms + 1, replace=False)
        starts.append(
            _weighted_least_squares(design[rows], target[rows], starts[1], np.ones(len(rows)))
        )
    return starts


def _least_absolute(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """An approximate least-absolute-deviations fit, by iteratively reweighted least squares."""
    fit = np.zeros(design.shape[1])
    for _ in range(8):
        magnitudes = np.abs(target - design @ fit)
        typical = np.median(magnitudes) or np.median(
            magnitudes[magnitudes > 0] if magnitudes.any() else 1
        )
        fit = _weighted_least_squares(
            design, target, fit, typical / np.maximum(magnitudes, typical)
        )
    return fit


def _irls(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray, steps: int, scale: float | None = None
) -> np.ndarray:
    """Iteratively reweighted least squares with bisquare weights.

    With a fixed `scale` this is an M-estimate. Without one it minimizes the scale: an S-estimate.
    """
    residuals = target - design @ fit
    for _ in range(steps):
        width = (
            _BREAKDOWN_TUNING * _m_scale(residuals, len(fit))
            if scale is None
            else _EFFICIENCY_TUNING * scale
        )
        if width == 0:
            break
        fit = _weighted_least_squares(design, target, fit, _root_weights(residuals, width) ** 2)
        before, residuals = residuals, target - design @ fit
        if np.median(np.abs(residuals - before)) <= _TOLERANCE * width:
            break
    return fit


def _weighted_least_squares(
    design: np.ndarray, target: np.ndarray, fit: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Update `fit`. It stays unchanged in directions that the weighted rows do not determine."""
    roots = np.sqrt(weights)
    weighted = design * roots[:, None]
    gram, gradient = weighted.T @ weighted, weighted.T @ (roots * (target - design @ fit))
    size = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    damped = gram / size / size[:, None] + 1e-11 * np.eye(len(fit))
    return fit + np.linalg.solve(damped, gradient / size) / size


def _root_weights(residuals: np.ndarray, width: float) -> np.ndarray:
    """The square root of the bisquare weight: 1 at a residual of 0, and 0 from `width` on."""
    return 1 - (np.minimum(np.abs(residuals), width) / width) ** 2


def _m_scale(residuals: np.ndarray, terms: int) -> float:
    """The M-scale: where the mean bisquare loss is a half, corrected for `terms` coefficients."""
    scale, wanted = np.median(np.abs(residuals)) / NORMAL_MAD, (1 - terms / len(residuals)) / 2
    if scale == 0:
        return 0.0
    for _ in range(20):
        roots = _root_weights(residuals, _BREAKDOWN_TUNING * scale)
        change = np.sqrt((1 - np.mean(roots * roots * roots)) / wanted)
        scale *= change
        if abs(change - 1) < 10 * _TOLERANCE:
            break
    return float(scale)

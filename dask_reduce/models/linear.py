"""Learners that take a matrix of floats: ridge and logistic regression, and the user's estimator.

`Encoder` builds the matrix. `Linear` and `BestColumn` fit a `LinearModel`, and
`UserEstimator` wraps a scikit-learn estimator.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dask_reduce.models.encoding import (
    TargetEncoding,
    TargetEncodingSums,
    quantile_codes,
    quantile_cuts,
)
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import (
    FitOptions,
    Learner,
    Model,
    Standardized,
    from_margins,
    mean_loss,
)
from dask_reduce.models.scikit_learn import as_data_errors, seeded_clone

#: A category with up to this many levels is one-hot encoded. A larger one is target encoded.
_MAX_ONE_HOT_LEVELS = 16
#: Numbers are winsorized at this many standard deviations, to limit a stray code like 999999.
_MAX_DEVIATIONS = 10
_MAX_ITERATIONS = 100
#: Weights that differ by less than this are ignored, since weights slow some estimators down.
_WEIGHT_TOLERANCE = 0.05


@dataclass(frozen=True)
class Encoder:
    """Passes numbers through, one-hot encodes small categories, and target encodes the others."""

    inputs: Sequence[Input]
    levels: Mapping[Input, TargetEncoding]
    #: The largest number of levels that are one-hot encoded.
    max_one_hot: int

    @classmethod
    def fit(cls, rows: Examples, classes: int, max_one_hot: int) -> tuple[Self, list[np.ndarray]]:
        """Fit to standardized rows. Returns the encoder, and the rows' out-of-fold encoding."""
        inputs, for_training, for_others = list(rows.columns), {}, {}
        for key in (key for key in inputs if key.is_category):
            totals = TargetEncodingSums(classes)
            totals.add(rows.columns[key], rows)
            for_training[key], for_others[key] = totals.levels()
        columns = cls(inputs, for_training, max_one_hot).columns(rows)
        return cls(inputs, for_others, max_one_hot), columns

    def columns(self, rows: Examples) -> list[np.ndarray]:
        columns: list[np.ndarray] = []
        for key in self.inputs:
            if (levels := self.levels.get(key)) is None:
                columns.append(rows.columns[key])
                continue
            indices = levels.level_indices(rows.columns[key])
            if len(levels.hashes) <= self.max_one_hot:
                columns += [(indices == i).astype(np.float32) for i in range(len(levels.hashes))]
            else:
                columns += [*levels.tables[:, levels.cells(indices, rows)]]
        return columns


@dataclass(frozen=True)
class LinearModel(Model):
    """A fitted linear or logistic model."""

    encoder: Encoder
    classes: int
    #: For each encoded column: its mean, its standard deviation, and 1 if it had nulls.
    scales: np.ndarray
    #: By (standardized column, output). A column with nulls is followed by a missing indicator.
    slopes: np.ndarray
    intercepts: np.ndarray

    @property
    def inputs(self) -> Sequence[Input]:
        return self.encoder.inputs

    def predict(self, rows: Examples) -> np.ndarray:
        matrix = _design_matrix(self.encoder.columns(rows), self.scales)
        return from_margins(matrix @ self.slopes + self.intercepts, self.classes)

    @property
    def size(self) -> int:
        return self.slopes.size + self.intercepts.size

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": [dataclasses.asdict(key) for key in self.inputs],
            "levels": [levels.to_json() for levels in self.encoder.levels.values()],
            "classes": self.classes,
            "scales": self.scales.tolist(),
            "slopes": self.slopes.tolist(),
            "intercepts": self.intercepts.tolist(),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        inputs = [Input(**key) for key in saved["inputs"]]
        categories = (key for key in inputs if key.is_category)
        levels = dict(zip(categories, map(TargetEncoding.from_json, saved["levels"]), strict=True))
        arrays = (np.array(saved[name], float) for name in ("scales", "slopes", "intercepts"))
        return cls(Encoder(inputs, levels, _MAX_ONE_HOT_LEVELS), saved["classes"], *arrays)


def _scale(values: np.ndarray) -> tuple[float, float, float]:
    """A column's winsorized mean and standard deviation, and whether it has nulls."""
    known = values[~np.isnan(values)].astype(np.float64)
    if not len(known):
        return 0, 1, 0
    inner = np.clip(known, *np.quantile(known[:: len(known) // 10_000 + 1], [0.002, 0.998]))
    return inner.mean(), inner.std() or known.std() or 1, len(known) < len(values)


def _design_matrix(columns: Sequence[np.ndarray], scales: np.ndarray) -> np.ndarray:
    """The design matrix: standardized columns with 0 for null, and their missing indicators."""
    matrix = np.empty((len(columns) + int(scales[:, 2].sum()), len(columns[0])), np.float32)
    lines = iter(matrix)
    for values, (mean, deviation, has_nulls) in zip(columns, scales, strict=True):
        line, missing = next(lines), np.isnan(values)
        line[:] = np.clip((values - mean) / deviation, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        line[missing] = 0
        if has_nulls:
            next(lines)[:] = missing
    return matrix.T


class Linear(Learner):
    """Ridge or logistic regression on standardized columns, with an L2 penalty of 1."""

    name = "a linear model"

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> LinearModel:
        standardized, classes = Standardized.of(chunks, training.classes), training.classes
        rows = Examples.joined([*standardized])
        encoder, columns = Encoder.fit(rows, classes, _MAX_ONE_HOT_LEVELS)
        scales = np.array([_scale(values) for values in columns], float)
        matrix = _design_matrix(columns, scales)
        del columns
        if classes:
            slopes, intercepts = _logistic(matrix, rows.target, rows.weights, training)
        else:
            slopes, intercepts = (standardized.unit * part for part in _ridge(matrix, rows))
        return LinearModel(encoder, classes, scales, slopes, intercepts + standardized.origin)


def _ridge(matrix: np.ndarray, rows: Examples) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and intercept of weighted ridge regression, from the normal equations."""
    roots = np.sqrt(rows.weights, dtype=np.float64)
    centres = rows.weights @ matrix / len(rows)
    centred = (matrix - centres) * roots[:, None]
    products = centred.T @ centred + np.eye(len(centres))
    slopes = np.linalg.solve(products, centred.T @ (rows.target * roots))[:, None]
    return slopes, -centres @ slopes


def _logistic(
    matrix: np.ndarray, target: np.ndarray, weights: np.ndarray, training: FitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and intercepts of logistic regression, by L-BFGS.

    scikit-learn's solver cannot be cancelled, and its warnings cannot be silenced in one thread.
    """
    classes, outputs, rows = training.classes, training.outputs, len(target)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        training.check()
        solution = flat.reshape(-1, outputs)
        slopes = solution[:-1]
        margins = matrix @ slopes.astype(np.float32) + solution[-1]
        residuals = from_margins(margins, classes)
        residuals[np.arange(rows), target] -= 1
        residuals = (residuals[:, -outputs:] * weights[:, None]).astype(np.float32)
        gradient = np.vstack([matrix.T @ residuals + slopes, residuals.sum(axis=0)])
        loss = mean_loss(margins, target, weights, classes) + np.square(slopes).sum() / (2 * rows)
        return loss / entropy, gradient.ravel() / (rows * entropy)

    shares = np.maximum(np.bincount(target, weights, classes) / rows, 1e-9)
    entropy = max(float(-shares @ np.log(shares)), 1e-6)
    start = np.zeros((matrix.shape[1] + 1, outputs))
    start[-1] = np.diff(np.log(shares)) if classes == 2 else np.log(shares)
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-6}
    optimum = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options).x
    return optimum.reshape(-1, outputs)[:-1], optimum[-outputs:]


class BestColumn(Linear):
    """A linear model of the one numeric column whose ranks correlate best with the target."""

    name = "the best single column"

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> LinearModel:
        rows = Examples.joined([*Standardized.of(chunks, training.classes)])
        centred_target = (
            rows.target - np.average(rows.target, weights=rows.weights)
        ) * rows.weights

        def strength(key: Input) -> float:
            if key.is_category:
                return -1
            values = rows.columns[key]
            ranks = quantile_codes(values, quantile_cuts(values[:: len(values) // 5000 + 1]))
            return abs(centred_target @ ranks) / (ranks.std() or np.inf)

        best = max(rows.columns, key=strength)
        return super().fit([chunk.only([best]) for chunk in chunks], training)


@dataclass(frozen=True)
class _EstimatorModel(Model):
    encoder: Encoder
    classes: int
    estimator: Any

    @property
    def inputs(self) -> Sequence[Input]:
        return self.encoder.inputs

    def predict(self, rows: Examples) -> np.ndarray:
        estimator = self.estimator
        matrix = np.stack(self.encoder.columns(rows), axis=1, dtype=np.float64)
        with as_data_errors(estimator):
            if not self.classes:
                return estimator.predict(matrix).reshape(-1, 1)
            if hasattr(estimator, "predict_proba"):
                probabilities = estimator.predict_proba(matrix)
            else:
                margins = estimator.decision_function(matrix).reshape(len(matrix), -1)
                probabilities = from_margins(margins, len(estimator.classes_))
        all_classes = np.zeros((len(matrix), self.classes))
        all_classes[:, estimator.classes_] = probabilities
        return all_classes


class UserEstimator(Learner):
    """The user's scikit-learn estimator. It gets NaN for null, and target-encoded categories."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        unweighted = "" if _weight_argument(estimator) else ", which takes no weights"
        self.name = type(estimator).__name__ + unweighted

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Model:
        rows = Examples.joined([*Standardized.of(chunks, training.classes)])
        encoder, columns = Encoder.fit(rows, training.classes, 0)
        matrix = np.stack(columns, axis=1, dtype=np.float64)
        target = np.concatenate([chunk.target for chunk in chunks])
        estimator = seeded_clone(self.estimator, [training.seed])
        argument, weights = _weight_argument(estimator), {}
        if argument and np.ptp(rows.weights) > _WEIGHT_TOLERANCE:
            weights[argument] = rows.weights.astype(np.float64)
        with as_data_errors(estimator):
            estimator.fit(matrix, target, **weights)
        return _EstimatorModel(encoder, training.classes, estimator)


def _weight_argument(estimator: Any) -> str | None:
    """The name of the sample weight parameter of the estimator's `fit`, or None."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        inner = _weight_argument(last)
        return None if inner is None else f"{step}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None

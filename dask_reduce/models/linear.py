"""Learners that take a matrix of floats: ridge and logistic regression, and the user's own."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from dask_reduce.models.encoding import Levels, LevelTotals, quantile_codes, quantile_cuts
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import (
    FitOptions,
    Learner,
    Model,
    Standardized,
    from_margins,
    mean_loss,
)
from dask_reduce.models.scikit_learn import running, seeded

#: A category with up to this many levels gets an indicator for each, and a larger one target means.
_INDICATED_LEVELS = 16
#: Numbers are winsorized at this many standard deviations, which tames a stray code like 999999.
_FARTHEST = 10
_MOST_ITERATIONS = 100
#: Weights that differ by less than this are not worth the time that they cost some learners.
_EVEN = 0.05


@dataclass(frozen=True)
class Encoder:
    """Gives numbers as they are, small categories as indicators, and others as target means."""

    inputs: Sequence[Input]
    levels: Mapping[Input, Levels]
    #: The most levels that get indicators.
    indicated: int

    @classmethod
    def fit(cls, rows: Examples, classes: int, indicated: int) -> tuple[Self, list[np.ndarray]]:
        """The encoder, and the columns of these standardized rows."""
        inputs, for_training, for_others = list(rows.columns), {}, {}
        for key in (key for key in inputs if key.is_category):
            totals = LevelTotals(classes)
            totals.add(rows.columns[key], rows)
            for_training[key], for_others[key] = totals.levels()
        columns = cls(inputs, for_training, indicated).columns(rows)
        return cls(inputs, for_others, indicated), columns

    def columns(self, rows: Examples) -> list[np.ndarray]:
        columns: list[np.ndarray] = []
        for key in self.inputs:
            if (levels := self.levels.get(key)) is None:
                columns.append(rows.columns[key])
                continue
            places = levels.places(rows.columns[key])
            if len(levels.hashes) <= self.indicated:
                columns += [(places == i).astype(np.float32) for i in range(len(levels.hashes))]
            else:
                columns += [*levels.tables[:, levels.cells(places, rows)]]
        return columns


@dataclass(frozen=True)
class Coefficients(Model):
    encoder: Encoder
    classes: int
    #: For each encoded column: its mean, its standard deviation, and 1 if it had nulls.
    scales: np.ndarray
    #: By (standardized column, output). A column with nulls is followed by their indicator.
    slopes: np.ndarray
    intercepts: np.ndarray

    @property
    def inputs(self) -> Sequence[Input]:
        return self.encoder.inputs

    def predict(self, rows: Examples) -> np.ndarray:
        matrix = _standardized(self.encoder.columns(rows), self.scales)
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
        levels = dict(zip(categories, map(Levels.from_json, saved["levels"]), strict=True))
        arrays = (np.array(saved[name], float) for name in ("scales", "slopes", "intercepts"))
        return cls(Encoder(inputs, levels, _INDICATED_LEVELS), saved["classes"], *arrays)


def _scale(values: np.ndarray) -> tuple[float, float, float]:
    known = values[~np.isnan(values)].astype(np.float64)
    if not len(known):
        return 0, 1, 0
    inner = np.clip(known, *np.quantile(known[:: len(known) // 10_000 + 1], [0.002, 0.998]))
    return inner.mean(), inner.std() or known.std() or 1, len(known) < len(values)


def _standardized(columns: Sequence[np.ndarray], scales: np.ndarray) -> np.ndarray:
    matrix = np.empty((len(columns) + int(scales[:, 2].sum()), len(columns[0])), np.float32)
    lines = iter(matrix)
    for values, (mean, deviation, has_nulls) in zip(columns, scales, strict=True):
        line, missing = next(lines), np.isnan(values)
        line[:] = np.clip((values - mean) / deviation, -_FARTHEST, _FARTHEST)
        line[missing] = 0
        if has_nulls:
            next(lines)[:] = missing
    return matrix.T


class Linear(Learner):
    """Ridge or logistic regression on standardized columns, with an L2 penalty of 1."""

    name = "a linear model"

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Coefficients:
        standard, classes = Standardized.of(chunks, training.classes), training.classes
        rows = Examples.joined([*standard])
        encoder, columns = Encoder.fit(rows, classes, _INDICATED_LEVELS)
        scales = np.array([_scale(values) for values in columns], float)
        matrix = _standardized(columns, scales)
        del columns
        if classes:
            slopes, intercepts = _logistic(matrix, rows.target, rows.weights, training)
        else:
            slopes, intercepts = (standard.unit * part for part in _ridge(matrix, rows))
        return Coefficients(encoder, classes, scales, slopes, intercepts + standard.origin)


def _ridge(matrix: np.ndarray, rows: Examples) -> tuple[np.ndarray, np.ndarray]:
    roots = np.sqrt(rows.weights, dtype=np.float64)
    centres = rows.weights @ matrix / len(rows)
    centred = (matrix - centres) * roots[:, None]
    products = centred.T @ centred + np.eye(len(centres))
    slopes = np.linalg.solve(products, centred.T @ (rows.target * roots))[:, None]
    return slopes, -centres @ slopes


def _logistic(
    matrix: np.ndarray, target: np.ndarray, weights: np.ndarray, training: FitOptions
) -> tuple[np.ndarray, np.ndarray]:
    """By L-BFGS. scikit-learn's own cannot be stopped, nor its warnings silenced in a thread."""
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
    options = {"maxiter": _MOST_ITERATIONS, "ftol": 1e-6}
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options).x
    return found.reshape(-1, outputs)[:-1], found[-outputs:]


class BestColumn(Linear):
    """A linear model of the one number column whose ranks follow the target best."""

    name = "the best single column"

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Coefficients:
        rows = Examples.joined([*Standardized.of(chunks, training.classes)])
        goal = (rows.target - np.average(rows.target, weights=rows.weights)) * rows.weights

        def strength(key: Input) -> float:
            if key.is_category:
                return -1
            values = rows.columns[key]
            ranks = quantile_codes(values, quantile_cuts(values[:: len(values) // 5000 + 1]))
            return abs(goal @ ranks) / (ranks.std() or np.inf)

        best = max(rows.columns, key=strength)
        return super().fit([chunk.only([best]) for chunk in chunks], training)


@dataclass(frozen=True)
class _GivenModel(Model):
    encoder: Encoder
    classes: int
    estimator: Any

    @property
    def inputs(self) -> Sequence[Input]:
        return self.encoder.inputs

    def predict(self, rows: Examples) -> np.ndarray:
        estimator = self.estimator
        matrix = np.stack(self.encoder.columns(rows), axis=1, dtype=np.float64)
        with running(estimator):
            if not self.classes:
                return estimator.predict(matrix).reshape(-1, 1)
            if hasattr(estimator, "predict_proba"):
                chances = estimator.predict_proba(matrix)
            else:
                margins = estimator.decision_function(matrix).reshape(len(matrix), -1)
                chances = from_margins(margins, len(estimator.classes_))
        every = np.zeros((len(matrix), self.classes))
        every[:, estimator.classes_] = chances
        return every


class Given(Learner):
    """A scikit-learn estimator. It gets numbers with NaN for null, and target means."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        unweighted = "" if _weight_argument(estimator) else ", which takes no weights"
        self.name = type(estimator).__name__ + unweighted

    def fit(self, chunks: Sequence[Examples], training: FitOptions) -> Model:
        rows = Examples.joined([*Standardized.of(chunks, training.classes)])
        encoder, columns = Encoder.fit(rows, training.classes, 0)
        matrix = np.stack(columns, axis=1, dtype=np.float64)
        target = np.concatenate([chunk.target for chunk in chunks])
        estimator = seeded(self.estimator, [training.seed])
        argument, weights = _weight_argument(estimator), {}
        if argument and np.ptp(rows.weights) > _EVEN:
            weights[argument] = rows.weights.astype(np.float64)
        with running(estimator):
            estimator.fit(matrix, target, **weights)
        return _GivenModel(encoder, training.classes, estimator)


def _weight_argument(estimator: Any) -> str | None:
    """What `fit` calls the rows' weights, if it takes any."""
    if isinstance(estimator, Pipeline):
        step, last = estimator.steps[-1]
        inner = _weight_argument(last)
        return None if inner is None else f"{step}__{inner}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None

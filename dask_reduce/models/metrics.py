"""Metrics with standard errors, from each row's influence on the score (the influence function).

Two models are scored on the same rows, so most of the sampling noise cancels in their difference.
`Metric.loss` gives that paired difference as a `Score`, with its confidence interval.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dask_reduce.models.scikit_learn import as_data_errors

#: A class with fewer rows is not scored. Its noise would dominate the mean over the classes, and
#: the interval would not show that.
MIN_SCORED_CLASS_ROWS = 10
#: A class below this share of the rows is a minority, for which AUC alone is too forgiving.
_MINORITY_SHARE = 0.1
_JACKKNIFE_BLOCKS, _CALIBRATION_BINS = 20, 10


@dataclass(frozen=True)
class Score:
    """A metric's value, with the influences that give its standard error."""

    value: float
    #: Each independent unit's contribution to the value's sampling error.
    influence: np.ndarray

    @property
    def error(self) -> float:
        """The standard error."""
        units = len(self.influence)
        return math.sqrt(self.influence.var() * units**2 / (units - 1)) if units > 1 else math.inf

    def reach(self, confidence: float = 0.975) -> float:
        """The margin of error at this one-sided confidence level, by Student's t."""
        return float(stdtrit(max(len(self.influence) - 1, 1), confidence)) * self.error

    @property
    def interval(self) -> tuple[float, float]:
        """The two-sided 95% confidence interval."""
        return self.value - self.reach(), self.value + self.reach()


@dataclass(frozen=True)
class Truth:
    """The targets and weights of the scored rows. `units` numbers their independent groups."""

    target: np.ndarray
    weights: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, target: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Self:
        """Renumber `groups`, which may be any numbers, as units from 0."""
        return cls(target, weights.astype(np.float64), np.unique(groups, return_inverse=True)[1])

    def take(self, rows: np.ndarray) -> Self:
        return self.of(self.target[rows], self.weights[rows], self.units[rows])

    @functools.cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @functools.cached_property
    def scored_classes(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.target) >= MIN_SCORED_CLASS_ROWS)

    @functools.cached_property
    def minorities(self) -> np.ndarray:
        """The scored classes that have under a tenth of the weight."""
        scored = self.scored_classes
        return scored[np.bincount(self.target, self.shares)[scored] < _MINORITY_SHARE]

    def score(self, value: float, influence: np.ndarray) -> Score:
        """A `Score` from a value and each row's influence, which is summed within units."""
        return Score(float(value), np.bincount(self.units, influence))

    def mean(self, values: np.ndarray) -> Score:
        """The weighted mean of a value per row."""
        mean = self.shares @ values
        return self.score(mean, self.shares * (values - mean))


@dataclass(frozen=True)
class Metric:
    """A scoring function, and how two of its scores are compared."""

    #: The name shown in reports.
    name: str
    score: Callable[[Truth, np.ndarray], Score]
    #: True for classification, False for regression, and None for either.
    classes: bool | None
    #: Whether a loss is a share of the baseline's score, rather than a difference.
    relative: bool = False
    higher_is_better: bool = True

    def loss(self, before: Score, after: Score) -> Score:
        """How much worse `after` is than `before`. A relative loss uses the delta method."""
        sign = 1 if self.higher_is_better else -1
        if not self.relative:
            influence = before.influence - after.influence
            return Score(sign * (before.value - after.value), sign * influence)
        base = max(before.value, 1e-300)
        ratio = after.value / base
        return Score(sign * (1 - ratio), sign * (ratio * before.influence - after.influence) / base)


def _macro_average(
    class_metric: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, np.ndarray]],
    classes: Sequence[int] | np.ndarray,
    truth: Truth,
    predicted: np.ndarray,
) -> Score:
    """The macro average of a one-against-rest metric over `classes`."""
    value, influence = 0.0, np.zeros(len(predicted))
    for k in classes:
        ranks = np.unique(predicted[:, k], return_inverse=True)[1]
        class_value, class_influence = class_metric(ranks, truth.target == k, truth.weights)
        value, influence = value + class_value, influence + class_influence
    return truth.score(value / len(classes), influence / len(classes))


def auc(truth: Truth, predicted: np.ndarray) -> Score:
    """The mean of each class's AUC against the rest, with DeLong's influences."""
    classes = [1] if predicted.shape[1] == 2 else truth.scored_classes
    return _macro_average(_auc_of_class, classes, truth, predicted)


def _auc_of_class(
    ranks: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    def share_below(side: np.ndarray) -> np.ndarray:
        totals = np.bincount(ranks, weights * side)
        return ((totals.cumsum() - totals / 2) / totals.sum())[ranks]

    # Placement values: the share of the other class that each row is correctly ordered against. A
    # tie counts half.
    placements = np.where(positive, share_below(~positive), 1 - share_below(positive))
    shares = weights / np.where(positive, weights[positive].sum(), weights[~positive].sum())
    area = shares[positive] @ placements[positive]
    return area, shares * (placements - area)


def average_precision(truth: Truth, predicted: np.ndarray) -> Score:
    """The average precision of the rarer of two classes.

    With more classes, it is the mean over the minority classes, or over all if there is no
    minority.
    """
    classes = truth.minorities if len(truth.minorities) else truth.scored_classes
    if predicted.shape[1] == 2:
        classes = np.bincount(truth.target, truth.weights).argsort()[:1]
    return _macro_average(_precision_of_class, classes, truth, predicted)


def _precision_of_class(
    ranks: np.ndarray, positive: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """A row's influence is its weight times the derivative of the value by that weight."""
    hits = np.bincount(ranks, weights * positive)
    at_or_above = np.bincount(ranks, weights)[::-1].cumsum()[::-1]
    precision, recall = hits[::-1].cumsum()[::-1] / at_or_above, hits / hits.sum()
    value = recall @ precision
    raises, dilutes = ((recall * part / at_or_above).cumsum()[ranks] for part in (1, precision))
    own = (precision[ranks] - value) / hits.sum()
    return value, weights * (positive * (own + raises) - dilutes)


def log_loss(truth: Truth, predicted: np.ndarray) -> Score:
    probabilities = predicted[np.arange(len(predicted)), truth.target].astype(np.float64)
    return truth.mean(-np.log(np.maximum(probabilities, 1e-15)))


def r2(truth: Truth, predicted: np.ndarray) -> Score:
    centred = truth.target - truth.shares @ truth.target
    unit = np.abs(centred).max() or 1  # so that no square overflows
    spread, errors = (centred / unit) ** 2, ((truth.target - predicted[:, 0]) / unit) ** 2
    variance = truth.shares @ spread or 1.0
    unexplained = truth.shares @ errors / variance
    return truth.score(1 - unexplained, truth.shares * (unexplained * spread - errors) / variance)


def rmse(truth: Truth, predicted: np.ndarray) -> Score:
    errors = truth.target - predicted[:, 0]
    unit = np.abs(errors).max() or 1
    squared = truth.mean((errors / unit) ** 2)
    root = math.sqrt(squared.value)
    return Score(float(unit * root), squared.influence * unit / (2 * root or 1))


def mae(truth: Truth, predicted: np.ndarray) -> Score:
    return truth.mean(np.abs(truth.target - predicted[:, 0]))


METRICS = {
    "auc": Metric("AUC", auc, classes=True),
    "average_precision": Metric("average precision", average_precision, True, relative=True),
    "log_loss": Metric("log loss", log_loss, True, relative=True, higher_is_better=False),
    "r2": Metric("R2", r2, classes=False),
    "rmse": Metric("RMSE", rmse, False, relative=True, higher_is_better=False),
    "mae": Metric("MAE", mae, False, relative=True, higher_is_better=False),
}


def default_metric(classes: int) -> Metric:
    return METRICS["auc" if classes else "r2"]


def calibration_error(truth: Truth, predicted: np.ndarray) -> float:
    """The expected calibration error, over ten equal-frequency bins of the prediction.

    With more than two classes, the prediction is the probability of the most likely class.
    """
    prediction, outcome = predicted[:, -1], truth.target
    if predicted.shape[1] > 2:
        prediction, outcome = predicted.max(axis=1), predicted.argmax(axis=1) == truth.target
    groups = np.quantile(prediction, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1]).searchsorted(
        prediction
    )
    return float(np.abs(np.bincount(groups, truth.shares * (prediction - outcome))).sum())


def scorer_metric(scorer: Callable[..., float], labels: np.ndarray | None) -> Metric:
    """A scikit-learn scorer as a `Metric`. `labels` are the classes, or None for regression."""
    return Metric("your scorer", functools.partial(_jackknife_score, scorer, labels), None)


def _jackknife_score(
    scorer: Callable[..., float], labels: np.ndarray | None, truth: Truth, predicted: np.ndarray
) -> Score:
    """A scorer's value, with influences from a jackknife over 20 blocks of units."""
    stored = _StoredRegressor(predicted) if labels is None else _StoredClassifier(predicted, labels)
    target = truth.target if labels is None else labels[truth.target]

    def score(chosen: np.ndarray) -> float:
        rows = np.flatnonzero(chosen)
        weights = {"sample_weight": truth.weights[rows]} if np.ptp(truth.weights) else {}
        with as_data_errors(scorer):
            return float(scorer(stored, rows[:, None], target[rows], **weights))

    blocks = min(_JACKKNIFE_BLOCKS, int(truth.units.max()) + 1)
    without = np.array([score(truth.units % blocks != block) for block in range(blocks)])
    return Score(score(truth.units >= 0), (without.mean() - without) * (blocks - 1) / blocks)


class _StoredRegressor(RegressorMixin, BaseEstimator):
    """A regressor that gives a scorer stored predictions. Its only feature is the row index."""

    def __init__(self, predicted: np.ndarray) -> None:
        self.predicted = predicted

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.predicted[rows[:, 0], 0]


class _StoredClassifier(ClassifierMixin, BaseEstimator):
    """The classifier counterpart of `_StoredRegressor`."""

    def __init__(self, predicted: np.ndarray, labels: Any) -> None:
        self.predicted, self.labels = predicted, labels
        self.classes_ = labels

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        probabilities = self.predicted[rows[:, 0]].astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.labels[self.predicted[rows[:, 0]].argmax(axis=1)]

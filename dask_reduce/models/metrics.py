"""Scores of predictions, each with every row's influence on it, so that losses get an interval.

Two models are scored on the same rows, so most of the rows' luck cancels in their difference.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from dask_reduce.models.scikit_learn import running

#: A class with fewer rows is not scored: its luck would rule the mean, unseen by the interval.
LEAST_OF_CLASS = 10
#: A class below this share of the rows is a minority, for which AUC alone is too forgiving.
MINORITY = 0.1
_JACKKNIFE_BLOCKS, _CALIBRATION_BINS = 20, 10


@dataclass(frozen=True)
class Score:
    value: float
    #: What each independent unit of rows adds to the value's error.
    influence: np.ndarray

    @property
    def error(self) -> float:
        """The standard error."""
        units = len(self.influence)
        return math.sqrt(self.influence.var() * units**2 / (units - 1)) if units > 1 else math.inf

    def reach(self, confidence: float = 0.975) -> float:
        """How far the truth may lie from the value, with this one-sided confidence."""
        return float(stdtrit(max(len(self.influence) - 1, 1), confidence)) * self.error

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%."""
        return self.value - self.reach(), self.value + self.reach()


@dataclass(frozen=True)
class Truth:
    """The rows that are scored. `units` numbers the independent groups among them, from 0."""

    target: np.ndarray
    weights: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, target: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Self:
        """`groups` may be any numbers."""
        return cls(target, weights.astype(np.float64), np.unique(groups, return_inverse=True)[1])

    def take(self, rows: np.ndarray) -> Self:
        return self.of(self.target[rows], self.weights[rows], self.units[rows])

    @functools.cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @functools.cached_property
    def scored_classes(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.target) >= LEAST_OF_CLASS)

    @functools.cached_property
    def minorities(self) -> np.ndarray:
        """The scored classes that have under a tenth of the weight."""
        scored = self.scored_classes
        return scored[np.bincount(self.target, self.shares)[scored] < MINORITY]

    def score(self, value: float, influence: np.ndarray) -> Score:
        return Score(float(value), np.bincount(self.units, influence))

    def mean(self, values: np.ndarray) -> Score:
        mean = self.shares @ values
        return self.score(mean, self.shares * (values - mean))


@dataclass(frozen=True)
class Metric:
    #: For people.
    name: str
    score: Callable[[Truth, np.ndarray], Score]
    #: Whether it scores classes or numbers; None for either.
    classes: bool | None
    #: Whether a loss is a share of the baseline's score, rather than a difference.
    relative: bool = False
    higher_is_better: bool = True

    def loss(self, before: Score, after: Score) -> Score:
        """Positive if `after` is worse. A relative loss gets its influences by the delta method."""
        sign = 1 if self.higher_is_better else -1
        if not self.relative:
            influence = before.influence - after.influence
            return Score(sign * (before.value - after.value), sign * influence)
        base = max(before.value, 1e-300)
        ratio = after.value / base
        return Score(sign * (1 - ratio), sign * (ratio * before.influence - after.influence) / base)


def _class_mean(
    of_class: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[float, np.ndarray]],
    classes: Sequence[int] | np.ndarray,
    truth: Truth,
    predicted: np.ndarray,
) -> Score:
    value, influence = 0.0, np.zeros(len(predicted))
    for k in classes:
        places = np.unique(predicted[:, k], return_inverse=True)[1]
        own, moved = of_class(places, truth.target == k, truth.weights)
        value, influence = value + own, influence + moved
    return truth.score(value / len(classes), influence / len(classes))


def auc(truth: Truth, predicted: np.ndarray) -> Score:
    """The mean of each class's AUC against the rest, with DeLong's influences."""
    classes = [1] if predicted.shape[1] == 2 else truth.scored_classes
    return _class_mean(_auc_of_class, classes, truth, predicted)


def _auc_of_class(
    places: np.ndarray, inside: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    def share_below(side: np.ndarray) -> np.ndarray:
        totals = np.bincount(places, weights * side)
        return ((totals.cumsum() - totals / 2) / totals.sum())[places]

    # The share of the other side that each row is rightly ordered with. A tie counts half.
    wins = np.where(inside, share_below(~inside), 1 - share_below(inside))
    shares = weights / np.where(inside, weights[inside].sum(), weights[~inside].sum())
    area = shares[inside] @ wins[inside]
    return area, shares * (wins - area)


def average_precision(truth: Truth, predicted: np.ndarray) -> Score:
    """Of the rarer of two classes. Of more, the mean for the minorities, or else for all."""
    classes = truth.minorities if len(truth.minorities) else truth.scored_classes
    if predicted.shape[1] == 2:
        classes = np.bincount(truth.target, truth.weights).argsort()[:1]
    return _class_mean(_precision_of_class, classes, truth, predicted)


def _precision_of_class(
    places: np.ndarray, inside: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """A row's influence is its weight times the derivative of the value by that weight."""
    hits = np.bincount(places, weights * inside)
    at_or_above = np.bincount(places, weights)[::-1].cumsum()[::-1]
    precision, recall = hits[::-1].cumsum()[::-1] / at_or_above, hits / hits.sum()
    value = recall @ precision
    raises, dilutes = ((recall * part / at_or_above).cumsum()[places] for part in (1, precision))
    own = (precision[places] - value) / hits.sum()
    return value, weights * (inside * (own + raises) - dilutes)


def log_loss(truth: Truth, predicted: np.ndarray) -> Score:
    chances = predicted[np.arange(len(predicted)), truth.target].astype(np.float64)
    return truth.mean(-np.log(np.maximum(chances, 1e-15)))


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
    """The mean gap between prediction and outcome, over ten equal groups by the prediction.

    With several classes, the prediction is the likeliest class's probability.
    """
    guess, outcome = predicted[:, -1], truth.target
    if predicted.shape[1] > 2:
        guess, outcome = predicted.max(axis=1), predicted.argmax(axis=1) == truth.target
    groups = np.quantile(guess, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1]).searchsorted(guess)
    return float(np.abs(np.bincount(groups, truth.shares * (guess - outcome))).sum())


def scorer_metric(scorer: Callable[..., float], labels: np.ndarray | None) -> Metric:
    """A scikit-learn scorer. `labels` are the classes' own values, if there are classes."""
    return Metric("your scorer", functools.partial(_jackknifed, scorer, labels), None)


def _jackknifed(
    scorer: Callable[..., float], labels: np.ndarray | None, truth: Truth, predicted: np.ndarray
) -> Score:
    """The influences come from leaving out each of 20 blocks of units in turn."""
    known = _KnownValues(predicted) if labels is None else _KnownProbabilities(predicted, labels)
    target = truth.target if labels is None else labels[truth.target]

    def score(chosen: np.ndarray) -> float:
        rows = np.flatnonzero(chosen)
        weights = {"sample_weight": truth.weights[rows]} if np.ptp(truth.weights) else {}
        with running(scorer):
            return float(scorer(known, rows[:, None], target[rows], **weights))

    blocks = min(_JACKKNIFE_BLOCKS, int(truth.units.max()) + 1)
    without = np.array([score(truth.units % blocks != block) for block in range(blocks)])
    return Score(score(truth.units >= 0), (without.mean() - without) * (blocks - 1) / blocks)


class _KnownValues(RegressorMixin, BaseEstimator):
    """Shows a scorer predictions that are already made. Its only feature is the row's number."""

    def __init__(self, predicted: np.ndarray) -> None:
        self.predicted = predicted

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.predicted[rows[:, 0], 0]


class _KnownProbabilities(ClassifierMixin, BaseEstimator):
    """As `_KnownValues`, for classes."""

    def __init__(self, predicted: np.ndarray, labels: Any) -> None:
        self.predicted, self.labels = predicted, labels
        self.classes_ = labels

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        chances = self.predicted[rows[:, 0]].astype(np.float64)
        return chances / chances.sum(axis=1, keepdims=True)

    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.labels[self.predicted[rows[:, 0]].argmax(axis=1)]

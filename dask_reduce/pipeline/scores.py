"""AUC and R2, each with every row's influence on it, so that differences get an interval."""

import math
from dataclasses import dataclass

import numpy as np

LEAST_OF_CLASS = 10


@dataclass(frozen=True)
class Score:
    value: float
    #: What each independent unit of rows adds to the value's error.
    influence: np.ndarray

    def __sub__(self, other: "Score") -> "Score":
        return Score(self.value - other.value, self.influence - other.influence)

    @property
    def error(self) -> float:
        """The standard error."""
        units = len(self.influence)
        return (
            math.sqrt(self.influence.var() * units * units / (units - 1)) if units > 1 else np.inf
        )

    def reach(self, confidence: float) -> float:
        """How far the truth may lie from the value, with this one-sided confidence."""
        from scipy.special import stdtrit  # slow to import

        return float(stdtrit(max(len(self.influence) - 1, 1), confidence)) * self.error

    @property
    def interval(self) -> tuple[float, float]:
        return self.value - self.reach(0.975), self.value + self.reach(0.975)


def of_units(value: float, influence: np.ndarray, units: np.ndarray | None) -> Score:
    """`units` numbers the groups of rows that are not independent of each other."""
    return Score(float(value), influence if units is None else np.bincount(units, influence))


def scored_classes(classes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Those with enough rows. The luck of fewer would rule the mean, unseen by its interval."""
    return np.flatnonzero(np.bincount(classes[weights > 0]) >= LEAST_OF_CLASS)


def auc(classes: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean of each class's AUC against the rest, with DeLong's influences.

    `scores` has a column for each class. Only the `scored_classes` count.
    """
    present = scored_classes(classes, weights)
    present = present[1:] if len(present) == scores.shape[1] == 2 else present
    value, influence = 0.0, np.zeros(len(classes))
    for k in present:
        inside = classes == k
        wins = _wins(scores[:, k], inside, weights)
        shares = weights / np.where(inside, weights[inside].sum(), weights[~inside].sum())
        area = shares[inside] @ wins[inside]
        value, influence = value + area, influence + shares * (wins - area)
    return value / len(present), influence / len(present)


def _wins(scores: np.ndarray, inside: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of the other side that each row is rightly ordered with. A tie counts half."""
    places = np.unique(scores, return_inverse=True)[1]

    def share_below(side: np.ndarray) -> np.ndarray:
        totals = np.bincount(places, weights * side)
        return ((totals.cumsum() - totals / 2) / totals.sum())[places]

    return np.where(inside, share_below(~inside), 1 - share_below(inside))


def r2(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    shares = weights / weights.sum()
    spread, errors = (truth - shares @ truth) ** 2, (truth - predicted) ** 2
    variance = shares @ spread or 1.0
    unexplained = shares @ errors / variance
    return 1 - unexplained, shares * (unexplained * spread - errors) / variance

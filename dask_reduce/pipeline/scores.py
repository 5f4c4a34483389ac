"""AUC and R2, each with every row's influence on it, so that differences get an interval."""

import math
from dataclasses import dataclass

import numpy as np

from dask_reduce.core.jit import kernel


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


def auc(classes: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean of each class's AUC against the rest, with DeLong's influences.

    `scores` has a column for each class. A class that is absent is left out.
    """
    present = np.flatnonzero(np.bincount(classes, weights))
    present = present[1:] if len(present) == scores.shape[1] == 2 else present
    value, influence = 0.0, np.zeros(len(classes))
    for k in present:
        order, inside = scores[:, k].argsort(), classes == k
        wins = _wins(scores[order, k], inside[order], weights[order])[order.argsort()]
        shares = weights / np.where(inside, weights[inside].sum(), weights[~inside].sum())
        area = shares[inside] @ wins[inside]
        value, influence = value + area, influence + shares * (wins - area)
    return value / len(present), influence / len(present)


@kernel()
def _wins(scores: np.ndarray, inside: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For ascending scores: the share of the other side that each row is rightly ordered with."""
    totals, below, wins = np.zeros(2), np.zeros(2), np.empty(len(scores))
    for i in range(len(scores)):
        totals[int(inside[i])] += weights[i]
    first = 0
    while first < len(scores):
        stop, others, own = first, 0.0, 0.0
        while stop == first or (stop < len(scores) and scores[stop] == scores[first]):
            others, own = others + weights[stop] * ~inside[stop], own + weights[stop] * inside[stop]
            stop += 1
        for i in range(first, stop):
            if inside[i]:
                wins[i] = (below[0] + others / 2) / totals[0]
            else:
                wins[i] = 1 - (below[1] + own / 2) / totals[1]
        below[0], below[1], first = below[0] + others, below[1] + own, stop
    return wins


def r2(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    shares = weights / weights.sum()
    spread, errors = (truth - shares @ truth) ** 2, (truth - predicted) ** 2
    variance = shares @ spread or 1.0
    unexplained = shares @ errors / variance
    return 1 - unexplained, shares * (unexplained * spread - errors) / variance

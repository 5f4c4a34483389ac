"""Without a target: drop and bin number columns as far as each can still be rebuilt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_reduce.pipeline import scores
from dask_reduce.pipeline.judging import LEAST_HELD_OUT
from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.recipes import RAW, VERY_LARGE, Features, Recipe
from dask_reduce.pipeline.scores import Score
from dask_reduce.pipeline.search import CONFIDENCE, Freedom
from dask_reduce.pipeline.working import Held, Holdout

_LADDER = (4, 8, 16, 32, 64, 128, 256)
_BINS_SHARE = 0.5  # of the allowed loss; the rest is room for the columns built on these
_SAFE_SHARE = 0.85
_MOST_ROWS = 100_000
_RIDGE = 1e-9


class Rebuilder:
    """Rebuilds a binned column as its bin means, and a dropped one by linear regression."""

    def __init__(self, features: Features, holdout: Holdout, names: Sequence[str]) -> None:
        self.features, self.holdout, self.names = features, holdout, names
        self.rows = holdout.training[:: len(holdout.training) // _MOST_ROWS + 1]
        self.fills: dict[str, float] = {}
        self.gappy = set()
        for name in names:
            values = features.numbers(name, RAW, self.rows)
            known = np.abs(values) < VERY_LARGE
            self.fills[name] = values[known].mean() if known.any() else 0.0
            if not known.all():
                self.gappy.add(name)

    def _of(self, name: str, level: int, rows: np.ndarray) -> np.ndarray:
        """With the mean in the gaps."""
        values = self.features.numbers(name, level, rows)
        return np.where(np.abs(values) < VERY_LARGE, values, self.fills[name])

    def _lost(self, name: str, rebuilt: np.ndarray, held: Held) -> Score:
        truth = self.features.numbers(name, RAW, held.rows)
        known = np.abs(truth) < VERY_LARGE
        if np.count_nonzero(known) < 2:
            return scores.of_units(0, np.zeros(len(truth)), held.units)
        influence = np.zeros(len(truth))
        value, influence[known] = scores.r2(truth[known], rebuilt[known], known[known] * 1.0)
        return scores.of_units(1 - value, -influence, held.units)

    def losses(self, recipe: Recipe, held: Held) -> dict[str, Score]:
        """The share of each changed column's variance that is lost."""
        levels = dict(recipe.levels)
        rebuilt = {n: self._of(n, levels[n], held.rows) for n in self.names if levels.get(n)}
        dropped, used = ([n for n in self.names if (n in levels) == stays] for stays in (0, 1))
        if dropped and used:
            fitted, given = (
                np.column_stack([self._of(n, levels[n], rows) for n in used])
                for rows in (self.rows, held.rows)
            )
            goals = np.column_stack([self._of(n, RAW, self.rows) for n in dropped])
            centre, scale, mean = fitted.mean(axis=0), _spreads(fitted), goals.mean(axis=0)
            slopes = np.linalg.lstsq((fitted - centre) / scale, goals - mean)[0]
            rebuilt |= dict(zip(dropped, ((given - centre) / scale @ slopes + mean).T, strict=True))
        return {name: self._lost(name, values, held) for name, values in rebuilt.items()}

    def fewest_bins(self, name: str, allowed: float) -> int:
        held = self.holdout.validation
        for bins in self.features.coarser(name, _LADDER):
            lost = self._lost(name, self._of(name, bins, held.rows), held)
            if lost.value + lost.reach(CONFIDENCE) <= allowed:
                return bins
        return RAW

    def droppable(self, recipe: Recipe, names: Sequence[str], allowed: float) -> list[str]:
        """Columns that the others explain, the best explained first, as far as training tells."""
        levels = dict(recipe.levels)
        if len(used := [name for name in self.names if name in levels]) < 2:
            return []
        raw = np.column_stack([self._of(n, RAW, self.rows) for n in used])
        kept = np.column_stack([self._of(n, levels[n], self.rows) for n in used])
        raw, kept = ((m - m.mean(axis=0)) / _spreads(m) / len(m) ** 0.5 for m in (raw, kept))
        inverse, cross = np.linalg.inv(kept.T @ kept + _RIDGE * np.eye(len(used))), kept.T @ raw
        slopes = inverse @ cross
        lost = 1 - (slopes * cross).sum(axis=0)
        waiting, dropped = np.isin(used, names), np.zeros(len(used), np.bool_)
        order: list[str] = []
        while waiting.any() and len(order) + 1 < len(used):
            # Removing predictor i adds slope**2 / inverse[i, i] to each column's error.
            i = np.where(
                waiting, lost + slopes.diagonal() ** 2 / inverse.diagonal(), np.inf
            ).argmin()
            waiting[i], after = False, lost + slopes[i] ** 2 / inverse[i, i]
            if max(after[i], after[dropped].max(initial=0)) <= allowed:
                step = inverse[:, i] / inverse[i, i]
                slopes, inverse = (
                    slopes - np.outer(step, slopes[i]),
                    inverse - np.outer(step, inverse[i]),
                )
                lost, dropped[i], inverse[i, i] = after, True, 1.0
                order.append(used[i])
        return order


def _spreads(matrix: np.ndarray) -> np.ndarray:
    return np.where((spreads := matrix.std(axis=0)) > 0, spreads, 1.0)


def reconstruct(
    rebuilder: Rebuilder, start: Recipe, free: Freedom, blank: Quality
) -> tuple[Recipe, Quality]:
    """The loss is the worst column's. Rows are never dropped, since nothing could rebuild them."""
    validation, test = rebuilder.holdout.validation, rebuilder.holdout.test
    if min(len(validation.rows), len(test.rows)) < LEAST_HELD_OUT:
        rows = len(rebuilder.features.sample.keys)
        return start, replace(blank, why=f"{rows:,} rows are too few to hold some out")
    allowed, levels = _SAFE_SHARE * blank.max_loss, dict(start.levels)
    for name in set(rebuilder.names) & set(free.binnable):
        levels[name] = rebuilder.fewest_bins(name, _BINS_SHARE * blank.max_loss)
    recipe = start.with_levels(levels)
    # Gaps cannot be rebuilt, unless a near copy has the same ones.
    spare = [n for n in free.droppable if n not in rebuilder.gappy or n in free.redundant]
    dropped = rebuilder.droppable(recipe, spare, allowed)
    while dropped:
        fewer = start.with_levels({n: level for n, level in levels.items() if n not in dropped})
        lost = rebuilder.losses(fewer, validation)
        safe = [n for n in dropped if lost[n].value + lost[n].reach(CONFIDENCE) <= allowed]
        if safe == dropped:
            recipe = fewer
            break
        dropped = safe
    worst = max(rebuilder.losses(recipe, test).values(), key=lambda s: s.value, default=None)
    if worst is None:
        why = "no number column could be binned or rebuilt within the loss"
        return start, replace(blank, verdict="within", why=why, baseline=1, loss=0, interval=(0, 0))
    missed = worst.value > blank.max_loss
    quality = replace(
        blank,
        verdict="missed" if missed else "within",
        baseline=1.0,
        loss=worst.value,
        interval=worst.interval,
        fell_back=missed and recipe != start,
    )
    return start if missed else recipe, quality

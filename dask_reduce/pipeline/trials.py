"""Training on the working sample under a recipe, and scoring the model."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dask_reduce.cases.allocation import allocate
from dask_reduce.pipeline import scores
from dask_reduce.pipeline.learner import MANY_CLASSES, Columns, Learner, Model
from dask_reduce.pipeline.recipes import RAW, Features, Recipe
from dask_reduce.pipeline.scores import Score
from dask_reduce.pipeline.working import Held, Holdout, least_per_class

MANY_COLUMNS = 200
_MOST_PROBED, _LEAST_PROBED = 2000, 200  # rows
_EVEN = 1.25  # weights within this ratio are not worth the learner's time


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    model: Model
    #: On the validation rows.
    score: Score


class Trials:
    """`target` holds class numbers or values, and `weights` the user's own for each row."""

    def __init__(
        self,
        features: Features,
        target: np.ndarray,
        weights: np.ndarray,
        holdout: Holdout,
        learner: Learner,
    ) -> None:
        self.features, self.target, self.weights = features, target, weights
        self.holdout, self.learner = holdout, learner
        self.done: dict[Recipe, Trial] = {}
        self._importance: dict[Recipe, dict[str, float]] = {}
        sample, rows = features.sample, holdout.training
        strata = target[rows] if learner.classes else np.zeros(len(rows), np.int64)
        self._sizes = np.bincount(strata)
        self._population = np.bincount(strata, sample.weights[rows])
        by_luck = rows[np.lexsort((sample.keys[rows], strata))]
        self._queues = np.split(by_luck, self._sizes.cumsum()[:-1])
        self.most_rows = min(len(rows), sample.baseline_rows)

    def _training(self, size: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Rows and weights, drawn as the output's are."""
        size = max(size, int(np.count_nonzero(self._sizes)))
        least = least_per_class(size, self.learner.classes)
        quotas = allocate(self._sizes, self._population, size, least)
        rows = np.concatenate([queue[:n] for queue, n in zip(self._queues, quotas, strict=True)])
        weights = (self._population / np.maximum(quotas, 1)).repeat(quotas) * self.weights[rows]
        order, even = rows.argsort(), weights.max() <= _EVEN * weights.min()
        return rows[order], None if even else weights[order] / weights.mean()

    def _columns(self, recipe: Recipe, rows: np.ndarray) -> Columns:
        return ((name, self.features.numbers(name, level, rows)) for name, level in recipe.levels)

    def run(self, recipe: Recipe) -> Trial:
        if recipe not in self.done:
            rows, weights = self._training(recipe.rows)
            columns = self._columns(recipe, rows)
            model = self.learner.fit(recipe.names, columns, self.target[rows], weights)
            score = self.score(recipe, model, self.holdout.validation)
            self.done[recipe] = Trial(recipe, model, score)
        return self.done[recipe]

    def score(self, recipe: Recipe, model: Model, held: Held) -> Score:
        matrix = model.matrix(self._columns(recipe, held.rows), len(held.rows))
        predicted = model.predict(matrix)
        truth = self.target[held.rows]
        weights = self.features.sample.weights[held.rows] * self.weights[held.rows]
        if self.learner.classes:
            return scores.of_units(*scores.auc(truth, predicted, weights), held.units)
        return scores.of_units(*scores.r2(truth, predicted[:, 0], weights), held.units)

    def importance(self, trial: Trial) -> dict[str, float]:
        """The harm of shuffling each column, the greatest first."""
        if (recipe := trial.recipe) not in self._importance:
            harms = self.harms(trial, [(name, None) for name in recipe.names])
            pairs = zip(recipe.names, harms, strict=True)
            self._importance[recipe] = dict(sorted(pairs, key=lambda pair: -pair[1]))
        return self._importance[recipe]

    def _probed(self, recipe: Recipe) -> np.ndarray:
        """Fewer rows for more columns, which are probed one by one; and for more classes."""
        effort = max(len(recipe.levels) / MANY_COLUMNS, 1) * max(
            self.learner.classes / MANY_CLASSES, 1
        )
        rows = np.random.default_rng(self.learner.seed).permutation(self.holdout.validation.rows)
        return rows[: max(round(_MOST_PROBED / effort), _LEAST_PROBED)]

    def harms(self, trial: Trial, changes: Iterable[tuple[str, int | None]]) -> list[float]:
        """How far each change moves the predictions, as a share of the target's variance.

        A change gives one column another level or, with None, shuffles it. Nothing is retrained,
        so this only suggests what to try; but it sees columns that matter only together.
        """
        model, rows = trial.model, self._probed(trial.recipe)
        columns = dict(self._columns(trial.recipe, rows))
        matrix, truth = model.matrix(columns.items(), len(rows)), self.target[rows]
        before, harms = model.predict(matrix), []
        spread = (
            1 - np.square(np.bincount(truth) / len(rows)).sum() if model.classes else truth.var()
        )
        for name, level in changes:
            if level is None:
                model.put(matrix, name, np.roll(columns[name], 1))
            else:
                model.put(matrix, name, self.features.numbers(name, level, rows))
            moved = np.square(model.predict(matrix) - before).sum() / len(rows) / (spread or 1)
            harms.append(moved / 2 if level is None else moved)  # a shuffle errs twice over
            model.put(matrix, name, columns[name])
        return harms

    def raw(self, names: Iterable[str], rows: int) -> Recipe:
        return Recipe(tuple((name, RAW) for name in names), rows)

"""What is shown beside a verdict: other measures before and after, costs, and possible leaks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from dask_reduce.models.metrics import METRICS, Score, calibration_error, default_metric
from dask_reduce.reducer.evaluation.baseline import Climb, Judge, Limit, Subgroup, linear_of
from dask_reduce.reducer.evaluation.features import Feature
from dask_reduce.reducer.evaluation.holdout import Fold
from dask_reduce.reducer.evaluation.trials import Recipe
from dask_reduce.reducer.quality import Check
from dask_reduce.reducer.search.proposals import Harms

#: Few honest tables are predicted almost without error, or almost wholly by one flag.
_DETERMINED, _SURELY_DETERMINED, _BY_ONE_FLAG = 0.998, 0.995, 0.98
_MOST_LEAKS, _LEAK_ROWS, _FLAG_VALUES = 3, 50_000, 8


def check_of(judge: Judge, recipe: Recipe, limit: Limit, folds: tuple[Fold, ...]) -> Check | None:
    before, after = (judge.score(each, limit, folds) for each in (judge.baseline, recipe))
    loss = judge.loss(recipe, limit, folds)
    if before is None or after is None or loss is None:
        return None
    subgroup = limit.subgroup.name if limit.subgroup else None
    return Check.of(limit.learner.name, limit.metric, subgroup, limit.allowed, before, after, loss)


def other_measures(
    judge: Judge, recipe: Recipe, folds: tuple[Fold, ...]
) -> Iterable[tuple[str, float, float]]:
    """Each other metric of the same models, and their calibration error."""
    trials, stated = judge.trials, judge.limits[0]
    for metric in METRICS.values():
        if metric.classes == bool(trials.training.classes):
            check = check_of(judge, recipe, replace(stated, metric=metric), folds)
            assert check is not None
            yield metric.name, check.before, check.after
    before, after = (
        calibration_error(trials.truth(folds), trials.predictions(each, stated.learner, folds))
        for each in (judge.baseline, recipe)
    )
    yield "calibration error", before, after


def linear_check(judge: Judge, recipe: Recipe, folds: tuple[Fold, ...]) -> Check | None:
    """It is held to no limit unless the user asks. This trains."""
    linear, folds = linear_of(judge), folds[:1] if judge.trials.folds.test else folds
    judge.trials.run([judge.baseline, recipe], [linear], folds)
    return check_of(judge, recipe, replace(judge.limits[0], learner=linear), folds)


def worst_subgroup(
    judge: Judge, recipe: Recipe, folds: tuple[Fold, ...], subgroups: Sequence[Subgroup]
) -> Check | None:
    """The one whose loss is surest to be large. By its estimate alone, luck would choose."""
    limits = (replace(judge.limits[0], subgroup=subgroup) for subgroup in subgroups)
    checks = filter(None, (check_of(judge, recipe, limit, folds) for limit in limits))
    return max(checks, key=lambda check: check.low, default=None)


def learning_curve(judge: Judge, climb: Climb) -> list[tuple[Recipe, Score]]:
    folds, steps = (
        judge.trials.folds.validation,
        [replace(judge.baseline, rows=n) for n in climb.sizes],
    )
    return [(step, score) for step in steps if (score := judge.score(step, judge.limits[0], folds))]


def shares_of_loss(
    judge: Judge, climb: Climb, recipe: Recipe, harms: Harms
) -> tuple[dict[str, float], dict[str, float]]:
    """The validation loss, shared out among the steps and among the dropped columns.

    The rows' share is read from the learning curve. The rest goes by each change's harm.
    """
    folds, stated = judge.trials.folds.validation, judge.limits[0]

    def loss(of: Recipe) -> float:
        found = judge.loss(of, stated, folds)
        return found.value if found else 0.0

    losses = [loss(replace(judge.baseline, rows=size)) for size in climb.sizes]
    of_rows = float(np.interp(-(recipe.rows**-0.25), -np.power(climb.sizes, -0.25), losses))
    of_rows *= recipe.rows < judge.trials.sampling.rows
    levels, rest = dict(recipe.levels), loss(recipe) - of_rows
    dropped = {
        feature.name: harms.of_change[feature, None] * harms.own_share.get(feature, 1)
        for feature in harms.ranking
        if feature not in levels
    }
    of_bins = sum(harms.of_change.get(change, 0) for change in recipe.levels)
    total = sum(dropped.values()) + of_bins
    of_columns = rest * sum(dropped.values()) / total if total else rest * bool(dropped)
    costs = {name: max(rest, 0) * harm / (total or 1) for name, harm in dropped.items()}
    return {"rows": of_rows, "columns": of_columns, "values": rest - of_columns}, costs


def may_leak(judge: Judge) -> bool:
    score = _plain_score(judge, judge.baseline)
    return score is not None and score.value >= _BY_ONE_FLAG


def leaks(judge: Judge, ranking: Sequence[Feature]) -> tuple[str, ...]:
    """Up to three columns that determine the target, or one flag that nearly does. This trains."""
    trials, rows = judge.trials, min(judge.baseline.rows, judge.trials.cached_rows, _LEAK_ROWS)

    def is_determined(recipe: Recipe) -> bool:
        trials.run([recipe], [judge.limits[0].learner], trials.folds.validation)
        score = _plain_score(judge, recipe)
        return bool(
            score and score.value >= _DETERMINED and score.interval[0] >= _SURELY_DETERMINED
        )

    if is_determined(judge.baseline) and is_determined(Recipe.of(ranking[:_MOST_LEAKS], rows)):
        for count in range(1, min(_MOST_LEAKS, len(ranking)) + 1):
            if is_determined(Recipe.of(ranking[:count], rows)):
                return tuple(feature.name for feature in ranking[:count])
    best = Recipe.of(ranking[:1], rows)
    if len(np.unique(trials.cache.examples.columns[best.inputs[0]])) > _FLAG_VALUES:
        return ()
    is_determined(best)
    score = _plain_score(judge, best)
    return (ranking[0].name,) if score and score.interval[0] >= _BY_ONE_FLAG else ()


def _plain_score(judge: Judge, recipe: Recipe) -> Score | None:
    """The AUC or R2, whatever the user's metric is."""
    limit = replace(judge.limits[0], metric=default_metric(judge.trials.training.classes))
    return judge.score(recipe, limit, judge.trials.folds.validation)

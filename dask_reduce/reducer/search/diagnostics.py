"""What is shown beside a verdict: other measures before and after, costs, and possible leaks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from dask_reduce.engine.dataset import Mapped, first_rows
from dask_reduce.engine.step import Select
from dask_reduce.models.metrics import METRICS, Score, calibration_error, default_metric
from dask_reduce.reducer.evaluation.baseline import BaselineCurve, linear_learner
from dask_reduce.reducer.evaluation.evaluator import Evaluator, Limit, Subgroup
from dask_reduce.reducer.evaluation.experiment import Experiment
from dask_reduce.reducer.evaluation.features import Feature, parquet_bytes
from dask_reduce.reducer.evaluation.holdout import Fold
from dask_reduce.reducer.evaluation.trials import Recipe
from dask_reduce.reducer.quality import Check, Quality
from dask_reduce.reducer.search.importance import Importances
from dask_reduce.reducer.search.verdict import Outcome

#: Few honest tables are predicted almost without error, or almost wholly by one flag.
_DETERMINED, _SURELY_DETERMINED, _BY_ONE_FLAG = 0.998, 0.995, 0.98
_MAX_LEAKS, _LEAK_ROWS, _FLAG_VALUES = 3, 50_000, 8
_WEIGHED_ROWS, _MAX_NAMED = 2000, 5


def check_limit(
    evaluator: Evaluator, recipe: Recipe, limit: Limit, folds: tuple[Fold, ...]
) -> Check | None:
    before, after = (evaluator.score(each, limit, folds) for each in (evaluator.baseline, recipe))
    loss = evaluator.loss(recipe, limit, folds)
    if before is None or after is None or loss is None:
        return None
    subgroup = limit.subgroup.name if limit.subgroup else None
    return Check.from_scores(
        limit.learner.name, limit.metric, subgroup, limit.allowed, before, after, loss
    )


def other_measures(
    evaluator: Evaluator, recipe: Recipe, folds: tuple[Fold, ...]
) -> Iterable[tuple[str, float, float]]:
    """Each other metric of the same models, and their calibration error."""
    trials, stated = evaluator.trials, evaluator.limits[0]
    for metric in METRICS.values():
        if metric.classes == bool(trials.training.classes):
            check = check_limit(evaluator, recipe, replace(stated, metric=metric), folds)
            assert check is not None
            yield metric.name, check.before, check.after
    before, after = (
        calibration_error(trials.truth(folds), trials.predictions(each, stated.learner, folds))
        for each in (evaluator.baseline, recipe)
    )
    yield "calibration error", before, after


def linear_check(evaluator: Evaluator, recipe: Recipe, folds: tuple[Fold, ...]) -> Check | None:
    """It is held to no limit unless the user asks. This trains."""
    linear, folds = linear_learner(evaluator), folds[:1] if evaluator.trials.folds.test else folds
    evaluator.trials.run([evaluator.baseline, recipe], [linear], folds)
    return check_limit(evaluator, recipe, replace(evaluator.limits[0], learner=linear), folds)


def worst_subgroup(
    evaluator: Evaluator, recipe: Recipe, folds: tuple[Fold, ...], subgroups: Sequence[Subgroup]
) -> Check | None:
    """The one whose loss is surest to be large. By its estimate alone, luck would choose."""
    limits = (replace(evaluator.limits[0], subgroup=subgroup) for subgroup in subgroups)
    checks = filter(None, (check_limit(evaluator, recipe, limit, folds) for limit in limits))
    return max(checks, key=lambda check: check.low, default=None)


def learning_curve(
    evaluator: Evaluator, baseline_curve: BaselineCurve
) -> list[tuple[Recipe, Score]]:
    folds, steps = (
        evaluator.trials.folds.validation,
        [replace(evaluator.baseline, rows=n) for n in baseline_curve.sizes],
    )
    return [
        (step, score)
        for step in steps
        if (score := evaluator.score(step, evaluator.limits[0], folds))
    ]


def attribute_loss(
    evaluator: Evaluator, baseline_curve: BaselineCurve, recipe: Recipe, importances: Importances
) -> tuple[dict[str, float], dict[str, float]]:
    """The validation loss, shared out among the steps and among the dropped columns.

    The rows' share is read from the learning curve. The rest goes by each change's harm.
    """
    folds, stated = evaluator.trials.folds.validation, evaluator.limits[0]

    def loss(each: Recipe) -> float:
        score = evaluator.loss(each, stated, folds)
        return score.value if score else 0.0

    losses = [loss(replace(evaluator.baseline, rows=size)) for size in baseline_curve.sizes]
    of_rows = float(
        np.interp(-(recipe.rows**-0.25), -np.power(baseline_curve.sizes, -0.25), losses)
    )
    of_rows *= recipe.rows < evaluator.trials.sampling.rows
    bin_counts, rest = dict(recipe.bin_counts), loss(recipe) - of_rows
    dropped = {
        feature.name: importances.by_change[feature, None]
        * importances.unique_share.get(feature, 1)
        for feature in importances.ranking
        if feature not in bin_counts
    }
    of_bins = sum(importances.by_change.get(change, 0) for change in recipe.bin_counts)
    total = sum(dropped.values()) + of_bins
    of_columns = rest * sum(dropped.values()) / total if total else rest * bool(dropped)
    costs = {name: max(rest, 0) * importance / (total or 1) for name, importance in dropped.items()}
    return {"rows": of_rows, "columns": of_columns, "values": rest - of_columns}, costs


def may_leak(evaluator: Evaluator) -> bool:
    score = _default_score(evaluator, evaluator.baseline)
    return score is not None and score.value >= _BY_ONE_FLAG


def find_leaks(evaluator: Evaluator, ranking: Sequence[Feature]) -> tuple[str, ...]:
    """Up to three columns that determine the target, or one flag that nearly does. This trains."""
    trials, rows = (
        evaluator.trials,
        min(evaluator.baseline.rows, evaluator.trials.cached_rows, _LEAK_ROWS),
    )

    def is_determined(recipe: Recipe) -> bool:
        trials.run([recipe], [evaluator.limits[0].learner], trials.folds.validation)
        score = _default_score(evaluator, recipe)
        return bool(
            score and score.value >= _DETERMINED and score.interval[0] >= _SURELY_DETERMINED
        )

    if is_determined(evaluator.baseline) and is_determined(
        Recipe.unbinned(ranking[:_MAX_LEAKS], rows)
    ):
        for count in range(1, min(_MAX_LEAKS, len(ranking)) + 1):
            if is_determined(Recipe.unbinned(ranking[:count], rows)):
                return tuple(feature.name for feature in ranking[:count])
    best = Recipe.unbinned(ranking[:1], rows)
    if len(np.unique(trials.cache.examples.columns[best.inputs[0]])) > _FLAG_VALUES:
        return ()
    is_determined(best)
    score = _default_score(evaluator, best)
    return (ranking[0].name,) if score and score.interval[0] >= _BY_ONE_FLAG else ()


def _default_score(evaluator: Evaluator, recipe: Recipe) -> Score | None:
    """The AUC or R2, whatever the user's metric is."""
    limit = replace(evaluator.limits[0], metric=default_metric(evaluator.trials.training.classes))
    return evaluator.score(recipe, limit, evaluator.trials.folds.validation)


def unreadable_columns(experiment: Experiment) -> tuple[tuple[str, int], ...]:
    """The columns that no model could read, each with about its bytes in the input."""
    context, sizes = experiment.context, dict(experiment.unusable)
    if nested := [
        n for n, fate in context.config.preset_fates.items() if fate.reason == "not analysed"
    ]:
        table = first_rows(Mapped(context.dataset, Select(nested)), _WEIGHED_ROWS)
        sizes |= {name: parquet_bytes(table[name]) for name in nested}
    return tuple((name, round(size * context.screening.rows)) for name, size in sizes.items())


def remarks(
    experiment: Experiment,
    outcome: Outcome,
    quality: Quality,
    rare_class_features: set[Feature],
    underfit_features: set[Feature],
) -> Iterator[str]:
    """`telling` may tell a class too rare to score, and `missed` are the baseline's blind spots."""
    config = experiment.context.config
    if outcome.tested is not None and outcome.folds == experiment.folds.validation:
        how = (
            "No time was left for a test"
            if experiment.folds.test
            else "All rows were cross-validated"
        )
        yield f"{how}, so the rows that were scored also guided the search."
    if experiment.has_classes and (
        rare := len(experiment.scorable) - experiment.reader.labels.classes
    ):
        lost = {f.name for f in rare_class_features} - {f.name for f in outcome.recipe.features}
        kept = f"but your settings remove what may tell them: {_join_names(lost)}"
        yield (
            f"Too rare to score: {rare:,} of the {len(experiment.scorable):,} classes. Their rows "
            f"are kept, {kept if lost else 'and so are the columns that tell them'}."
        )
    if underfit_features:
        names = _join_names(feature.name for feature in underfit_features)
        yield (
            f"The baseline did not learn all that {names} can tell, so "
            "the search left those columns and the rows alone."
        )
    clocks = [name for name, feature in experiment.features.items() if feature.is_temporal]
    if clocks and config.time is None:
        yield (
            f"Times ({_join_names(clocks)}) are never binned. The loss holds for rows of the same "
            "period. To test on the latest rows, name the time column (--time)."
        )
    worst = quality.worst_subgroup
    if worst and worst.low > worst.allowed and outcome.verdict == "within":
        yield (
            f"Where {worst.rows}, the loss is {worst.loss_text}. "
            "To hold a column's subgroups to the limit too, name it (--by)."
        )


def _join_names(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:_MAX_NAMED]) + (" and others" if len(listed) > _MAX_NAMED else "")

"""What becomes of the features and the rows when a search chooses, within `max_loss`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier

from dask_reduce.base.targets import target_name
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.batch import one_chunk
from dask_reduce.core.columns import ORDERED, Kind, kind_of
from dask_reduce.core.numbers import on_axis
from dask_reduce.errors import DataError
from dask_reduce.features.pca import PCA
from dask_reduce.graph.scanning import summarize
from dask_reduce.graph.sources import read
from dask_reduce.pipeline.choosing import Choice, Job, fitted_binner, pca_block, ranked
from dask_reduce.pipeline.fates import Fate
from dask_reduce.pipeline.fitting import measure
from dask_reduce.pipeline.judging import judge
from dask_reduce.pipeline.learner import Learner
from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.recipes import GIVEN, RAW, Features, Recipe
from dask_reduce.pipeline.reconstruction import Rebuilder, reconstruct
from dask_reduce.pipeline.search import Freedom
from dask_reduce.pipeline.trials import Trials
from dask_reduce.pipeline.working import (
    Holdout,
    WorkingSample,
    baseline_size,
    least_per_class,
)
from dask_reduce.summaries.bins import BinTotals
from dask_reduce.summaries.points import Points
from dask_reduce.values.binner import Binner
from dask_reduce.values.kmeans import KMeansBinner
from dask_reduce.values.quantile import QuantileBinner
from dask_reduce.values.representatives import exact_means

_MOST_NUMBERED_CLASSES = 20
_LOSSY_SETTINGS = ("n_rows", "n_features", "n_bins", "binner", "pca")
_LEAST_CORRELATION = 0.7


def searched(job: Job) -> Choice:
    settings, found, target = job.settings, job.found, job.target
    keys = [name for name, fate in job.settled.items() if fate.reason == "hive key"]
    class_rows = _class_rows(job)
    extra = [
        str(n) for n in (target, settings.weights, settings.group, settings.time) if n is not None
    ]
    drawing = WorkingSample(
        [*found.features, *keys, *extra],
        target,
        RandomKeys.of(job.dataset.schema, job.seed, "sample"),
        baseline_size(settings.baseline_rows, len(found.features), len(class_rows)),
        found.labelled,
        class_rows,
    )
    choice = ranked(job, measure(job.dataset, target, found, None, drawing))
    sample, rule = choice.measured.sample, KMeansBinner if target is None else QuantileBinner
    eligible = [*(name for name in found.features if name not in choice.measured.dropped), *keys]
    features = Features(sample, found.features, rule)
    goal = np.zeros(len(sample.keys)) if target is None else _goal(features, target, class_rows)
    strata = goal if class_rows else np.zeros(len(goal), np.int64)
    holdout = Holdout.of(
        sample, strata, target_name(settings.group), target_name(settings.time), job.seed
    )

    given = _apply_settings(job, choice, features, holdout)
    levels = {name: _level(job, features, name) for name in choice.features} | dict.fromkeys(
        keys, RAW
    )
    most_rows = min(len(holdout.training), sample.baseline_rows)
    # The held-out rows join the output, so a table taken whole keeps the same share of more rows.
    scale = max(min(found.labelled, sample.baseline_rows) / max(most_rows, 1), 1)
    rows = most_rows if settings.n_rows is None else min(round(settings.n_rows / scale), most_rows)
    start = Recipe(tuple(levels.items()), max(rows, 1))
    free = Freedom(
        rows=settings.n_rows is None,
        droppable=choice.features if settings.n_features is None else (),
        binnable=choice.features if settings.n_bins is None and given is None else (),
        redundant=found.redundant,
        fixed_bytes=0 if target is None else 1.5 * features.size(target, RAW),
    )
    learner = Learner(
        settings.learner,
        len(class_rows),
        {name: features.tally(name)[1] for name in eligible if not features.is_ordered(name)},
        job.seed,
    )
    blank = Quality(
        "undecided",
        "variance explained" if target is None else "AUC" if class_rows else "R2",
        float(settings.max_loss),
        "bin means and linear regression, for the worst column" if target is None else str(learner),
        holdout.described,
        most_rows,
        len(holdout.validation.rows),
        len(holdout.test.rows),
        tuple(name for name in _LOSSY_SETTINGS if getattr(settings, name) is not None),
    )
    if not levels:
        recipe, choice.quality = start, replace(blank, why="there is no feature to measure")
    elif target is None:
        schema = features.sample.table.schema
        numbers = [n for n in dict.fromkeys([*eligible, *levels]) if n not in keys]
        numbers = [name for name in numbers if kind_of(schema.field(name)) is Kind.NUMBER]
        recipe, choice.quality = reconstruct(
            Rebuilder(features, holdout, numbers), start, free, blank
        )
    else:
        trials = Trials(features, goal, _weights(features, settings.weights), holdout, learner)
        recipe, choice.quality = judge(trials, eligible, start, free, blank)

    for name in set(choice.features) - set(recipe.names):
        choice.fates[name] = _dropped(job, name, recipe)
    choice.bin(given or _binner(job, choice, features, recipe))
    if (
        free.rows
        and target is not None
        and recipe != start
        and (recipe.rows < most_rows or found.labelled > sample.baseline_rows)
    ):
        choice.n_rows = round(recipe.rows * scale)
    if choice.n_rows is not None and class_rows:
        choice.least_per_stratum = least_per_class(
            min(choice.n_rows, found.labelled), len(class_rows)
        )
    return choice


def _class_rows(job: Job) -> Mapping[Any, int]:
    """The rows of each class, or nothing if the target is a number."""
    settings, counts = job.settings, job.found.target_counts
    if job.target is None:
        return {}
    ordered = kind_of(field := job.dataset.schema.field(job.target)) in ORDERED
    if settings.learner is not None or settings.metric is not None:
        classes = is_classifier(settings.learner) if settings.learner else settings.metric == "auc"
    else:
        few = 0 < len(counts) <= _MOST_NUMBERED_CLASSES and kind_of(field) is Kind.NUMBER
        classes = not ordered or (few and (len(counts) == 2 or all(v % 1 == 0 for v in counts)))
    if classes and not counts:
        raise DataError(f"The target {job.target!r} looks continuous, so it has no AUC.")
    if not classes and not ordered:
        raise DataError(f"The target {job.target!r} holds {field.type}, so it has no R2.")
    return counts if classes else {}


def _goal(features: Features, target: str, class_rows: Mapping[Any, int]) -> np.ndarray:
    if class_rows:
        return features.tally(target)[0].astype(np.int64)
    values = on_axis(features.sample.column(target))[0].astype(np.float64)
    if not np.isfinite(values).all():
        raise DataError(f"The target {target!r} has infinite values, so it has no R2. Filter them.")
    # In its own spread, since the trees stop early at a gain that does not scale with it.
    values = values - np.median(values)
    values = values / (np.abs(values).max() or 1)
    return values / (values.std() or 1)


def _weights(features: Features, name: Any) -> np.ndarray:
    rows = np.arange(len(features.sample.keys))
    weights = np.ones(len(rows)) if name is None else features.numbers(str(name), RAW, rows)
    if not (np.all(weights >= 0) and weights.any()):
        raise DataError(f"The weights {name!r} must not be null, negative or all zero.")
    return weights


def _apply_settings(
    job: Job, choice: Choice, features: Features, holdout: Holdout
) -> Binner | None:
    """Fit the user's PCA and binner to the training rows, and give `features` their columns."""
    settings, table = job.settings, features.sample.table
    if block := pca_block(job, choice.features):
        share = 1 - min(settings.max_loss, 0.04) / 4
        pca = PCA(share, standardize=True, columns=block, random_state=job.seed)
        choice.compress(pca.fit(table.select(block).take(holdout.training)))
        pca._step().output(job.dataset.schema)
        made = pca.transform(table.select(block))
        for name, column in zip(made.column_names, map(one_chunk, made.columns), strict=True):
            table = table.append_column(name, column)
            points = Points.of(column.to_numpy()[holdout.training]).thinned(0)
            features.points[name] = replace(points, exact=False)
        features.sample = replace(features.sample, table=table)
    if settings.binner is None:
        return None
    training = read(table.take(holdout.training))
    binner = fitted_binner(settings.binner, training, job.target, choice.features)
    if names := list(binner._bins):
        binned = binner.transform(table.select(names))
        features.given = {name: one_chunk(binned.column(name)) for name in names}
    return binner


def _level(job: Job, features: Features, name: str) -> int:
    if name in features.given:
        return GIVEN
    floating = pa.types.is_floating(features.sample.table.field(name).type)
    return (job.settings.n_bins or RAW) if floating and job.settings.binner is None else RAW


def _dropped(job: Job, name: str, recipe: Recipe) -> Fate:
    found, stays = job.found, set(recipe.names)
    if name not in found.features:
        return Fate("dropped", "unused component")
    if name in found.redundant and found.redundant[name].substitute in stays:
        return found.redundant[name]
    reason = "rebuildable" if job.target is None else "not needed"
    if name in found.correlation:
        others = found.correlation[name].dropna()
        others = others[others.index.isin(stays) & (others.abs() >= _LEAST_CORRELATION)]
        if len(others):
            other = others.abs().idxmax()
            return Fate("dropped", reason, f"correlation {others[other]:.2f} with {other}", other)
    return Fate("dropped", reason)


def _binner(job: Job, choice: Choice, features: Features, recipe: Recipe) -> Binner:
    """The bins that were tested, with the exact means of all rows."""
    levels = {name: level for name, level in recipe.levels if level > 0}
    bins = {name: features.bins(name, level) for name, level in levels.items()}
    dataset = job.labelled if choice.pca is None else choice.pca.transform(job.labelled)
    exact = {name for name, points in features.points.items() if points and points.exact}
    if rough := {name: bins[name].cuts for name in bins if name not in exact}:
        (totals,) = summarize(dataset, BinTotals(rough), label="refine").compute()
        for name in rough:
            means = exact_means(totals, name, np.asarray(bins[name].values))
            bins[name] = replace(bins[name], values=means)
    binner = features.rule(levels, "mean", columns=list(levels))
    binner.adopt(dataset.schema, job.target, bins)
    return binner

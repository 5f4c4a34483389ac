"""What becomes of the features and the rows when a search chooses, within `max_loss`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_reduce.base.targets import target_name
from dask_reduce.cases.keys import RandomKeys
from dask_reduce.pipeline.adopting import adopt_columns
from dask_reduce.pipeline.choosing import Choice, Job, ranked
from dask_reduce.pipeline.fitting import Measurements, measure
from dask_reduce.pipeline.fixed import fit_fixed, fixed_level
from dask_reduce.pipeline.goals import goal_of, rows_by_class, weights_of
from dask_reduce.pipeline.judging import judge
from dask_reduce.pipeline.learner import Learner, described
from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.recipes import RAW, Features, Recipe
from dask_reduce.pipeline.reconstruction import Rebuilder, reconstruct
from dask_reduce.pipeline.search import Freedom
from dask_reduce.pipeline.survey import numbers_among
from dask_reduce.pipeline.trials import Trials
from dask_reduce.pipeline.working import Holdout, WorkingSample, least_per_class
from dask_reduce.values.kmeans import KMeansBinner
from dask_reduce.values.quantile import QuantileBinner

_LOSSY_SETTINGS = ("n_rows", "n_features", "n_bins", "binner", "pca")


def searched(job: Job) -> Choice:
    settings, target, class_rows = job.settings, job.target, rows_by_class(job)
    measured = measure(job.dataset, target, job.found, None, _drawing(job, class_rows))
    sample, rule = measured.sample, KMeansBinner if target is None else QuantileBinner
    features = Features(sample, job.found.features, rule)
    goal = np.zeros(len(sample.keys)) if target is None else goal_of(features, target, class_rows)
    strata = goal if class_rows else np.zeros(len(goal), np.int64)
    holdout = Holdout.of(
        sample, strata, target_name(settings.group), target_name(settings.time), job.seed
    )
    choice = ranked(job, measured)
    given = fit_fixed(job, choice, features, holdout)
    rows = _Rows(min(len(holdout.training), sample.baseline_rows), sample.baseline_rows, job)
    levels = {name: fixed_level(job, features, name) for name in choice.features}
    start = Recipe(tuple((levels | dict.fromkeys(job.hive_keys, RAW)).items()), rows.to_start())

    blank = _blank(job, holdout, rows.most, len(class_rows))
    if not start.levels:
        recipe, choice.quality = start, replace(blank, why="there is no feature to measure")
    elif target is None:
        rebuilder = Rebuilder(features, holdout, _numbers(job, choice, features))
        recipe, choice.quality = reconstruct(rebuilder, start, _free(job, choice, features), blank)
    else:
        eligible = [*_eligible(job, measured), *job.hive_keys]
        sizes = {n: features.tally(n)[1] for n in eligible if not features.is_ordered(n)}
        learner = Learner(settings.learner, len(class_rows), sizes, job.seed)
        trials = Trials(features, goal, weights_of(features, settings.weights), holdout, learner)
        recipe, choice.quality = judge(trials, eligible, start, _free(job, choice, features), blank)
        if settings.n_rows is None and recipe != start:
            choice.n_rows = rows.to_hand_over(recipe.rows)

    adopt_columns(job, choice, features, recipe, given)
    if choice.n_rows is not None and class_rows:
        size = min(choice.n_rows, job.found.labelled)
        choice.least_per_stratum = least_per_class(size, len(class_rows))
    return choice


@dataclass(frozen=True)
class _Rows:
    """Converts between the rows that a model trains on and those of the output."""

    #: The rows that the baseline has, and those that it would have from a large enough table.
    most: int
    wanted: int
    job: Job

    @property
    def scale(self) -> float:
        """Held-out rows join the output, so a table taken whole keeps that share of more rows."""
        return max(min(self.job.found.labelled, self.wanted) / max(self.most, 1), 1)

    def to_start(self) -> int:
        fixed = self.job.settings.n_rows
        return max(self.most if fixed is None else min(round(fixed / self.scale), self.most), 1)

    def to_hand_over(self, trained: int) -> int | None:
        """The sample's size, or None for every row."""
        if trained >= self.most and self.job.found.labelled <= self.wanted:
            return None
        # A number target has strata too, and the sample needs a row of each.
        return max(round(trained * self.scale), self.job.found.classes)


def _drawing(job: Job, class_rows: Mapping[Any, int]) -> WorkingSample:
    settings, found = job.settings, job.found
    beside = job.target, settings.weights, settings.group, settings.time
    return WorkingSample(
        [*found.features, *job.hive_keys, *(str(name) for name in beside if name is not None)],
        job.target,
        RandomKeys.of(job.dataset.schema, job.seed, "sample"),
        settings.baseline_rows,
        len(found.features),
        found.labelled,
        class_rows,
    )


def _eligible(job: Job, measured: Measurements) -> list[str]:
    """The features that the lossless steps leave."""
    return [name for name in job.found.features if name not in measured.dropped]


def _numbers(job: Job, choice: Choice, features: Features) -> list[str]:
    names = dict.fromkeys([*_eligible(job, choice.measured), *choice.features])
    return numbers_among(features.sample.table.schema, [*names])


def _free(job: Job, choice: Choice, features: Features) -> Freedom:
    settings = job.settings
    return Freedom(
        rows=settings.n_rows is None,
        droppable=choice.features if settings.n_features is None else (),
        binnable=choice.features if settings.n_bins is None and settings.binner is None else (),
        redundant=job.found.redundant,
        fixed_bytes=0 if job.target is None else 1.5 * features.size(job.target, RAW),
    )


def _blank(job: Job, holdout: Holdout, baseline_rows: int, classes: int) -> Quality:
    """What is known of the outcome before anything is trained."""
    settings = job.settings
    metric, learner = "AUC" if classes else "R2", described(settings.learner)
    if job.target is None:
        metric = "variance explained"
        learner = "bin means and linear regression, for the worst column"
    return Quality(
        "undecided",
        metric,
        float(settings.max_loss),
        learner,
        holdout.described,
        baseline_rows,
        len(holdout.validation.rows),
        len(holdout.test.rows),
        tuple(name for name in _LOSSY_SETTINGS if getattr(settings, name) is not None),
    )

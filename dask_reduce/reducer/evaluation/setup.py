"""What the judge settles from a pilot sample, before any training: features, classes and folds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dask_reduce.base.target import KeepLabelled, Target
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.grouping import Tally
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.runtime import StopFlag
from dask_reduce.errors import DataError
from dask_reduce.models.boosting import Boosting, Forest
from dask_reduce.models.inputs import Examples, Input, Rank, category_hashes
from dask_reduce.models.learner import Learner
from dask_reduce.models.linear import Given, Linear
from dask_reduce.models.metrics import (
    LEAST_OF_CLASS,
    METRICS,
    Metric,
    default_metric,
    scorer_metric,
)
from dask_reduce.reducer.choice import Choice, Job
from dask_reduce.reducer.drift_baseline import names_of
from dask_reduce.reducer.evaluation.baseline import LARGE_SHARE, Limit, Subgroup, large_levels
from dask_reduce.reducer.evaluation.features import Column, Feature, feature_of, with_codes
from dask_reduce.reducer.evaluation.holdout import Folds, Holdout, share_of
from dask_reduce.reducer.evaluation.rows import Labels, OutsidePlaces, Reader
from dask_reduce.reducer.evaluation.trials import Trials, rows_that_fit
from dask_reduce.reducer.strata import ClassSampling
from dask_reduce.sampling.random_keys import RandomKeys
from dask_reduce.summaries.bin_totals import ByBins
from dask_reduce.summaries.weighted_points import Points

_NAMED_LEARNERS = {"boosting": Boosting(), "forest": Forest(), "linear": Linear()}
_MOST_CROSSED_ROWS = 500_000
#: A class is scored if it is expected to have so many validation rows.
_SCORED_CLASS_ROWS = 30
#: With a minority class, its average precision may fall by so many times `max_loss`, relatively.
_PRECISION_FACTOR = 5


class Setup:
    def __init__(self, job: Job) -> None:
        config, target = job.config, job.found.target
        assert target is not None
        self.job, self.target, self.has_classes = job, target, _has_classes(job, target)
        columns = {name: self._column(name) for name in [*job.found.features, *config.hive_keys]}
        described = [
            feature_of(column, name in config.categorical, name in config.exact)
            for name, column in columns.items()
        ]
        #: The columns that no model here can read, with the bytes of a row of each.
        self.unusable = {f.name: f.row_bytes for f in described if not f.inputs}
        features = [feature for feature in described if feature.inputs]

        counts = target.counts if self.has_classes else np.array([target.rows])
        width = sum(len(feature.inputs) for feature in features) * (2 if config.fixed else 1)
        self.folds = Folds.fixed(target.rows)
        # A binner that uses the target is fitted once, so the rows that it saw cannot be scored.
        crossable = config.time is None and not config.binner_uses_target
        if crossable and target.rows <= min(_MOST_CROSSED_ROWS, rows_that_fit(width)):
            self.folds = Folds.crossed(counts)
        #: Which classes have enough rows to be learnt and scored.
        self.scored = _scored(counts, share_of(self.folds.validation))
        self.sampling = ClassSampling(counts, int(counts[~self.scored].max(initial=1)))
        labels = Labels(target.name, config.weights)
        if self.has_classes:
            numbers = np.where(self.scored, self.scored.cumsum() - 1, -1).tolist()
            hashes = category_hashes(target.values).tolist()
            labels = replace(labels, hashes=tuple(hashes), numbers=tuple(numbers))

        keys = RandomKeys.of(job.dataset.schema, config.seed, "sample")
        unit = 1.0 if config.weights is None else float(job.pilot[config.weights].to_numpy().mean())
        alone = Holdout((), config.seed)
        self.reader = Reader((), labels, alone, keys, tuple(job.columns), weight_unit=unit)
        self.reader = replace(self.reader, holdout=self._holdout(features))
        goal = self._goal()
        #: The raw features, by name.
        self.features = {f.name: with_codes(f, columns[f.name], goal) for f in features}

    def _column(self, name: str) -> Column:
        job, sample = self.job, one_chunk(self.job.pilot[name])
        if name not in job.found.features:  # a hive key
            return Column(name, sample, None, 0)
        points = job.found.features[name]
        sizes = job.found.profiles[name].sizes(job.found.labelled, points)
        return Column(name, sample, points, sizes["distinct"] / max(sizes["count"], 1))

    def _pilot_rows(self, inputs: Sequence[Input]) -> Examples:
        batch = Batch.of(self.job.pilot, self.job.pilot.schema)
        return replace(self.reader, inputs=tuple(inputs)).read(batch).examples

    def _holdout(self, features: Sequence[Feature]) -> Holdout:
        config = self.job.config
        if config.group is not None:
            group = Input(config.group, "category")
            return Holdout.by_group(group, self._pilot_rows([group]), config.seed)
        identity = [key for feature in features if not feature.unique for key in feature.inputs]
        holdout = Holdout.by_rows(
            identity, self._pilot_rows(identity), self.target.rows, config.seed
        )
        if config.time is None:
            return holdout
        column = Column(config.time, one_chunk(self.job.pilot[config.time]), None, 0)
        if order := self.job.dataset.origin.ordered_keys.get(config.time):
            time: Input = Rank(config.time, "number", order=order)
        else:
            time = feature_of(column, False, True).inputs[0]
        return holdout.by_time(time, self._pilot_rows([time]))

    def _goal(self) -> np.ndarray:
        """One number for each pilot row's target. Only the first row of each unit has one."""
        rows = self._pilot_rows([])
        if self.has_classes:
            values = np.random.default_rng(0).permutation(len(self.scored) + 1)[rows.target] * 1.0
        else:
            values = np.unique(rows.target, return_inverse=True)[1] * 1.0
        goal = np.full(len(rows), np.nan)
        firsts = np.unique(rows.units, return_index=True)[1]
        goal[firsts] = values[firsts]
        return goal

    def training_rows(self) -> Dataset:
        """The labelled rows that are never scored."""
        job, withheld = self.job, self.folds.validation[0].withheld
        rows = Mapped(job.dataset, OutsidePlaces(self.reader, withheld), job.found.starts)
        return Mapped(rows, KeepLabelled(self.target.name))

    def fixed_features(self, choice: Choice) -> list[Feature]:
        """The features as the user's own settings leave them."""
        table = self.job.pilot
        if choice.pca is not None:
            table = choice.pca.transform(table)
        if binned := choice.binned:
            table = choice.binner.transform(table)

        def derived(name: str) -> Feature:
            sample, points = one_chunk(table[name]), None
            if name not in binned:
                points = replace(Points.of(sample.to_numpy()).thinned(0), exact=False)
            return feature_of(Column(name, sample, points, 0, derived=True), False, name in binned)

        return [
            self.features[name] if name in self.features and name not in binned else derived(name)
            for name in [*choice.features, *self.job.config.hive_keys]
            if name not in self.unusable
        ]

    def trials(self, fixed: Sequence[Feature], choice: Choice, flag: StopFlag) -> Trials:
        """This reads the rows that trials need."""
        config = self.job.config
        inputs = [key for feature in [*self.features.values(), *fixed] for key in feature.inputs]
        inputs += [Input(name, "category") for name in config.by]
        reader = replace(self.reader, inputs=tuple(dict.fromkeys(inputs)), steps=choice.steps)
        return Trials(self.job.numbered, reader, self.sampling, self.folds, config.seed, flag)

    @property
    def learners(self) -> list[Learner]:
        given = self.job.config.learners
        return [_NAMED_LEARNERS[each] if isinstance(each, str) else Given(each) for each in given]

    @property
    def metric(self) -> Metric:
        given = self.job.config.metric
        if given is None or isinstance(given, str):
            return default_metric(self.has_classes) if given is None else METRICS[given]
        labels = (
            self.target.values.filter(self.scored).to_numpy(False) if self.has_classes else None
        )
        return scorer_metric(given, labels)

    def limits(self, trials: Trials) -> list[Limit]:
        config, metric = self.job.config, self.metric
        assert config.max_loss is not None
        wanted: list[tuple[Metric, float, Subgroup | None]] = [(metric, config.max_loss, None)]
        by_default = config.metric is None and self.has_classes
        if by_default and len(trials.truth(self.folds.validation).minorities):
            allowed = min(_PRECISION_FACTOR * config.max_loss, 1)
            wanted.append((METRICS["average_precision"], allowed, None))
        for name in config.by:
            if not (found := self.subgroups(trials, Input(name, "category"))):
                raise DataError(
                    f"Column {name!r} has no large subgroup: none of its values has "
                    f"{LARGE_SHARE:.0%} of the rows, and 100 scored rows. Choose another."
                )
            wanted += [(metric, config.max_loss, subgroup) for subgroup in found]
        return [Limit(learner, *each) for learner in self.learners for each in wanted]

    def subgroups(self, trials: Trials, key: Input) -> list[Subgroup]:
        """The large ones of a category."""
        folds = self.folds.validation
        if not (large := large_levels(trials.held(folds).columns[key], trials.truth(folds))):
            return []
        values = Tally.of([one_chunk(self.job.pilot[key.column])]).keys[0].drop_null()
        hashes = category_hashes(values)
        chosen = np.isin(hashes, large)
        names: Mapping[int, str] = dict(
            zip(hashes[chosen].tolist(), names_of(values.filter(pa.array(chosen))), strict=True)
        )
        return [Subgroup(key, each, f"{key.column} = {names.get(each, 'null')}") for each in large]


def _has_classes(job: Job, target: Target) -> bool:
    classes = target.has_classes if job.config.classes is None else job.config.classes
    if classes and isinstance(job.found.strata, ByBins):
        raise DataError(
            f"The target {target.name!r} looks continuous, so it has no classes to score."
        )
    if not classes and not target.is_ordered:
        type_ = job.dataset.schema.field(target.name).type
        raise DataError(
            f"The target {target.name!r} holds {type_}, so it cannot be scored as a number."
        )
    return classes


def _scored(counts: np.ndarray, validation_share: float) -> np.ndarray:
    """Where most classes are small, the bar is lowered rather than leaving them all out."""
    expected = counts * validation_share
    scored = expected >= _SCORED_CLASS_ROWS
    if np.count_nonzero(scored) < min(len(counts), 2) or counts[scored].sum() < 0.8 * counts.sum():
        return expected >= LEAST_OF_CLASS
    return scored

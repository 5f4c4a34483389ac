"""The fit with a target: train the baseline, search, test, and adopt what was proven."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.core.batch import one_chunk
from dask_reduce.engine.runtime import StopFlag, StoppedError, stop_flag, trim_heaps
from dask_reduce.reducer.choice import Choice, Job
from dask_reduce.reducer.decisions import Fate
from dask_reduce.reducer.evaluation.baseline import Climb, Judge, climb
from dask_reduce.reducer.evaluation.features import Feature, parquet_bytes
from dask_reduce.reducer.evaluation.saved import SavedJudge
from dask_reduce.reducer.evaluation.setup import Setup
from dask_reduce.reducer.evaluation.trials import RAW, Recipe, logger
from dask_reduce.reducer.quality import Quality
from dask_reduce.reducer.search import evidence
from dask_reduce.reducer.search.blind_spots import (
    blind_spots,
    describing_categories,
    telling_rare_classes,
)
from dask_reduce.reducer.search.proposals import Harms, probe
from dask_reduce.reducer.search.rounds import Freedom, Search
from dask_reduce.reducer.search.verdict import (
    Outcome,
    decide,
    kept_unread,
    proven_so_far,
    remarks,
    shortage,
    weakness,
)

_LEAST_CORRELATION = 0.7
_MOST_SUBGROUPED = 20  # columns
#: A last step that gains less than this share of the limits leaves the learning curve level.
_LEVEL = 0.1


def search_and_test(setup: Setup, choice: Choice) -> None:
    """Complete `choice`, which holds what the user fixed."""
    if saved := _searched(setup, choice):
        trim_heaps()  # the trials are freed by now, and models take much memory as JSON
        choice.models = saved.to_json()


def _searched(setup: Setup, choice: Choice) -> SavedJudge | None:
    run = _Run(setup, choice)
    with run.stoppable() as flag:
        run.search(flag)
    outcome = run.outcome or (run.searching and proven_so_far(run.searching))
    if not outcome:
        cause = "the search was interrupted" if run.stopped == "interrupt" else "the time ran out"
        outcome = Outcome("undecided", run.start, f"{cause} before a smaller table was proven")
    choice.quality = run.quality(outcome)
    saved = run.judge and run.climb and SavedJudge.of(run.judge, outcome.recipe, outcome.folds)
    spared = dict.fromkeys(run.missed, "tells more than the baseline learnt")
    spared |= dict.fromkeys(run.telling, "may tell a class too rare to score")
    _adopt(setup, choice, outcome.recipe, {each.name: why for each, why in spared.items()})
    return saved or None


class _Run:
    """Each part is kept as it is made, since the work may be stopped at any point."""

    def __init__(self, setup: Setup, choice: Choice) -> None:
        self.setup, self.choice, self.config = setup, choice, setup.job.config
        assert self.config.max_loss is not None
        self.max_loss, rows = self.config.max_loss, setup.target.rows
        self.start = Recipe.of(setup.fixed_features(choice), min(self.config.n_rows or rows, rows))
        self.judge: Judge | None = None
        self.climb: Climb | None = None
        self.harms: Harms | None = None
        self.searching: Search | None = None
        self.outcome: Outcome | None = None
        #: The features that tell a class too rare to score, and those that the baseline missed.
        self.telling: set[Feature] = set()
        self.missed: set[Feature] = set()
        self.leaks: tuple[str, ...] = ()
        self.linear: evidence.Check | None = None
        self.stopped = ""

    @contextmanager
    def stoppable(self) -> Iterator[StopFlag]:
        seconds = self.config.time_budget
        if seconds is not None:
            seconds -= time.monotonic() - self.setup.job.started
        try:
            with stop_flag(seconds) as flag:
                yield flag
        except (StoppedError, KeyboardInterrupt) as stop:
            self.stopped = "time_budget" if isinstance(stop, StoppedError) else "interrupt"
            logger.info("Stopped. Keeping the best result that is proven so far.")

    def search(self, flag: StopFlag) -> None:
        setup, start = self.setup, self.start
        if why := self._unmeasurable():
            self.outcome = Outcome("undecided", start, why)
            return
        trials = setup.trials(start.features, self.choice, flag)
        if why := shortage(trials):
            self.outcome = Outcome("undecided", start, why)
            return
        whole = Recipe.of(setup.features.values(), setup.target.rows)
        judge = self.judge = Judge(trials, setup.limits(trials), whole)
        self.climb = climb(judge, self.config.baseline_rows)
        if why := weakness(judge, self.max_loss):
            self.outcome = Outcome("undecided", start, why)
            return
        self.telling = telling_rare_classes(trials.cache, whole.features)
        if not {*start.features} <= {*whole.features}:
            self.telling |= telling_rare_classes(trials.cache, start.features)
        free = [f for f in start.features if f not in self.telling and f.name in self.choice.fates]
        binnable = () if {"n_bins", "binner"} & {*self.config.fixed} else free
        probed = replace(start, rows=setup.target.rows)
        judge.run([probed])
        self.harms = probe(judge, probed, [feature for feature in binnable if feature.points])
        if evidence.may_leak(judge):
            raw = self.harms if probed.levels == whole.levels else probe(judge, judge.baseline, ())
            self.leaks = evidence.leaks(judge, raw.ranking)
        trim_heaps()  # the probes ran in other threads
        self.missed = blind_spots(judge, probed, self.harms.of_dropping, self.max_loss / 2)
        free = [feature for feature in free if feature not in self.missed]
        self.searching = Search(judge, self.climb, start, self._freedom(free))
        self.searching.run(self.harms.without_bins_of(self.missed))
        self.outcome = decide(self.searching)
        if self.outcome.tested is not None:
            self.linear = evidence.linear_check(judge, self.outcome.tested, self.outcome.folds)

    def _unmeasurable(self) -> str:
        setup, counts = self.setup, self.setup.sampling.counts
        if not self.start.levels:
            return "there is no feature to measure"
        if not setup.has_classes:
            return ""
        if setup.reader.labels.classes < 2:
            return "the rarer class has too few rows to be scored"
        if 2 * counts[setup.scored].sum() < counts.sum():
            return "most rows are of classes too rare to score"
        return ""

    def _freedom(self, free: Sequence[Feature]) -> Freedom:
        assert self.judge is not None
        setup, config = self.setup, self.config
        beside = filter(None, (config.target, config.weights, config.group, config.time))
        fixed_bytes = sum(parquet_bytes(one_chunk(setup.job.pilot[name])) for name in beside)
        return Freedom(
            rows=config.n_rows is None and not self.missed,
            droppable=set(free) if config.n_features is None else (),
            dropped_after=describing_categories(self.judge.trials.cache, self.start.features),
            fixed_bytes=fixed_bytes + sum(setup.unusable.values()),
        )

    def quality(self, outcome: Outcome) -> Quality:
        setup, judge = self.setup, self.judge
        metric, learner = setup.metric, judge.limits[0].learner if judge else setup.learners[0]
        quality = Quality(
            outcome.verdict,
            metric.name,
            self.max_loss,
            learner.name,
            setup.reader.holdout.described,
            baseline_rows=0,
            validation_rows=len(judge.trials.held(setup.folds.validation)) if judge else 0,
            test_rows=0,
            settings=self.config.fixed,
            why=outcome.why,
            fell_back=outcome.tested not in (None, outcome.recipe),
            near_perfect=bool(self.leaks),
            leaks=self.leaks,
            relative=metric.relative,
            input_rows=setup.target.rows,
            decidable_loss=_rounded_up(outcome.decidable * self.max_loss),
            stopped=self.stopped,
            unread=kept_unread(setup),
        )
        if judge and self.climb:
            quality = self._with_baseline(quality, judge, self.climb)
            if outcome.tested is not None:
                quality = self._with_loss(quality, judge, self.climb, outcome.tested, outcome)
        return replace(
            quality, remarks=tuple(remarks(setup, outcome, quality, self.telling, self.missed))
        )

    def _with_baseline(self, quality: Quality, judge: Judge, climbed: Climb) -> Quality:
        share, curve = self.setup.folds.training_share, evidence.learning_curve(judge, climbed)
        trial = judge.trials.trial(
            judge.baseline, judge.limits[0].learner, self.setup.folds.validation[0]
        )
        return replace(
            quality,
            baseline=curve[-1][1].value,
            baseline_rows=round(judge.baseline.rows * share),
            capped=climbed.stopped_by if climbed.stopped_by != "level" else "",
            charged=judge.charge * self.max_loss,
            rising=bool(climbed.losses[-2] > _LEVEL) if len(curve) > 1 else None,
            curve=tuple((round(step.rows * share), score.value) for step, score in curve),
            training_seconds=(trial.seconds,),
        )

    def _with_loss(
        self, quality: Quality, judge: Judge, climbed: Climb, recipe: Recipe, outcome: Outcome
    ) -> Quality:
        trials, folds = judge.trials, outcome.folds
        found = [evidence.check_of(judge, recipe, limit, folds) for limit in judge.limits]
        if (stated := found[0]) is None:
            return quality
        keys = [key for key in judge.baseline.inputs if key.form == "category"][:_MOST_SUBGROUPED]
        subgroups = [limit.subgroup for limit in judge.limits if limit.subgroup]
        subgroups += [each for key in keys for each in self.setup.subgroups(trials, key)]
        fold = self.setup.folds.validation[0]
        judge_learner = judge.limits[0].learner
        pair = [trials.trial(each, judge_learner, folds[0]) for each in (judge.baseline, recipe)]
        quality = replace(
            quality,
            test_rows=len(trials.held(folds)),
            baseline=stated.before,
            loss=stated.loss,
            interval=(stated.low, stated.high),
            limits=tuple(filter(None, found)),
            measures=tuple(evidence.other_measures(judge, recipe, folds)),
            linear=self.linear,
            worst_subgroup=evidence.worst_subgroup(judge, recipe, folds, subgroups),
            model_sizes=tuple(size for trial in pair if (size := trial.model.size) is not None),
            training_seconds=tuple(trial.seconds for trial in pair),
        )
        if self.harms is None or not all(
            trials.has_run(recipe, each, fold) for each in judge.learners
        ):
            return quality
        steps, costs = evidence.shares_of_loss(judge, climbed, recipe, self.harms)
        totals = zip(steps, itertools.accumulate(steps.values()), strict=True)
        return replace(quality, step_losses=tuple(totals), column_costs=tuple(costs.items()))


def _rounded_up(loss: float) -> float:
    """To one digit, after a quarter is added for the luck of another search. NaN from 1 on."""
    if not 0 < 1.25 * loss < 0.9:
        return math.nan
    digit = 10.0 ** math.floor(math.log10(1.25 * loss))
    return round(math.ceil(1.25 * loss / digit) * digit, 12)


def _adopt(setup: Setup, choice: Choice, recipe: Recipe, spared: Mapping[str, str]) -> None:
    """Drop, bin and sample as `recipe` does. `spared` says why some features were left alone."""
    job, stays = setup.job, {feature.name for feature in recipe.features}
    for name in set(choice.features) - stays:
        choice.fates[name] = _dropped(job, name, stays)
    for name in spared.keys() & set(choice.features) - set(choice.binned):
        choice.fates[name] = replace(choice.fates[name], detail=spared[name])
    if choice.pca is not None and stays.isdisjoint(choice.pca.variances_.index):
        block = [name for name, fate in choice.fates.items() if fate.action == "compressed"]
        choice.fates |= {name: _dropped(job, name, stays) for name in block}
        choice.pca = None
    bins = {f.name: f.bins(level, QuantileBinner) for f, level in recipe.levels if level != RAW}
    if bins:
        choice.smooth(job, QuantileBinner, bins)
    if choice.n_rows is None and recipe.rows < setup.target.rows:
        # A number target has strata too, and the sample needs a row of each.
        choice.n_rows = max(recipe.rows, job.found.classes)
    if choice.n_rows is not None and setup.has_classes:
        choice.least_per_stratum = setup.sampling.least(min(choice.n_rows, setup.target.rows))


def _dropped(job: Job, name: str, stays: set[str]) -> Fate:
    """The plainest true reason why the model could spare a column."""
    found = job.found
    if name not in found.features:
        return Fate("dropped", "unused component")
    for fate in filter(None, (job.measured.equivalent.get(name), found.suspected.get(name))):
        if fate.substitute is None or fate.substitute in stays:
            return fate
    if name in found.correlation:
        others = found.correlation[name]
        others = others[others.abs() >= _LEAST_CORRELATION]
        others = others[[other in stays for other in others.index.tolist()]]
        if len(others):
            other = others.abs().idxmax()
            return Fate(
                "dropped", "not needed", f"correlation {others[other]:.2f} with {other}", other
            )
    return Fate("dropped", "not needed")

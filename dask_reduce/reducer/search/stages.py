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
from dask_reduce.reducer.evaluation.baseline import BaselineCurve, train_baseline
from dask_reduce.reducer.evaluation.evaluator import Evaluator
from dask_reduce.reducer.evaluation.experiment import Experiment
from dask_reduce.reducer.evaluation.features import Feature, parquet_bytes
from dask_reduce.reducer.evaluation.saved_models import SavedEvaluator
from dask_reduce.reducer.evaluation.trials import RAW, Recipe, logger
from dask_reduce.reducer.fates import Fate
from dask_reduce.reducer.fit_state import FitContext, Reduction
from dask_reduce.reducer.quality import Check, Quality
from dask_reduce.reducer.search import diagnostics
from dask_reduce.reducer.search.blind_spots import (
    determined_by_category,
    find_blind_spots,
    rare_class_predictors,
)
from dask_reduce.reducer.search.importance import Importances, measure_importances
from dask_reduce.reducer.search.rounds import Search, SearchSpace
from dask_reduce.reducer.search.verdict import (
    Outcome,
    best_proven,
    choose_and_test,
    why_too_few_rows,
    why_too_weak,
)

_MIN_CORRELATION = 0.7
_MAX_SUBGROUPED = 20  # columns
#: A last step that gains less than this share of the limits leaves the learning curve level.
_LEVEL = 0.1


def search_and_test(experiment: Experiment, reduction: Reduction) -> None:
    """Complete `choice`, which holds what the user fixed."""
    if saved := _search(experiment, reduction):
        trim_heaps()  # the trials are freed by now, and models take much memory as JSON
        reduction.models = saved.to_json()


def _search(experiment: Experiment, reduction: Reduction) -> SavedEvaluator | None:
    run = _SearchRun(experiment, reduction)
    with run.stoppable() as flag:
        run.search(flag)
    outcome = run.outcome or (run.rounds and best_proven(run.rounds))
    if not outcome:
        cause = "the search was interrupted" if run.stopped == "interrupt" else "the time ran out"
        outcome = Outcome("undecided", run.start, f"{cause} before a smaller table was proven")
    reduction.quality = run.quality(outcome)
    saved = (
        run.evaluator
        and run.baseline_curve
        and SavedEvaluator.from_evaluator(run.evaluator, outcome.recipe, outcome.folds)
    )
    protected = dict.fromkeys(run.underfit_features, "tells more than the baseline learnt")
    protected |= dict.fromkeys(run.rare_class_features, "may tell a class too rare to score")
    _apply_recipe(
        experiment, reduction, outcome.recipe, {each.name: why for each, why in protected.items()}
    )
    return saved or None


class _SearchRun:
    """Each part is kept as it is made, since the work may be stopped at any point."""

    def __init__(self, experiment: Experiment, reduction: Reduction) -> None:
        self.experiment, self.reduction, self.config = (
            experiment,
            reduction,
            experiment.context.config,
        )
        assert self.config.max_loss is not None
        self.max_loss, rows = self.config.max_loss, experiment.target.rows
        self.start = Recipe.unbinned(
            experiment.fixed_features(reduction), min(self.config.n_rows or rows, rows)
        )
        self.evaluator: Evaluator | None = None
        self.baseline_curve: BaselineCurve | None = None
        self.importances: Importances | None = None
        self.rounds: Search | None = None
        self.outcome: Outcome | None = None
        #: The features that tell a class too rare to score, and those that the baseline missed.
        self.rare_class_features: set[Feature] = set()
        self.underfit_features: set[Feature] = set()
        self.leaks: tuple[str, ...] = ()
        self.linear: Check | None = None
        self.stopped = ""

    @contextmanager
    def stoppable(self) -> Iterator[StopFlag]:
        seconds = self.config.time_budget
        if seconds is not None:
            seconds -= time.monotonic() - self.experiment.context.started
        try:
            with stop_flag(seconds) as flag:
                yield flag
        except (StoppedError, KeyboardInterrupt) as stop:
            self.stopped = "time_budget" if isinstance(stop, StoppedError) else "interrupt"
            logger.info("Stopped. Keeping the best result that is proven so far.")

    def search(self, flag: StopFlag) -> None:
        experiment, start = self.experiment, self.start
        if why := self._why_unmeasurable():
            self.outcome = Outcome("undecided", start, why)
            return
        trials = experiment.start_trials(start.features, self.reduction, flag)
        if why := why_too_few_rows(trials):
            self.outcome = Outcome("undecided", start, why)
            return
        unreduced = Recipe.unbinned(experiment.features.values(), experiment.target.rows)
        evaluator = self.evaluator = Evaluator(trials, experiment.limits(trials), unreduced)
        self.baseline_curve = train_baseline(evaluator, self.config.baseline_rows)
        if why := why_too_weak(evaluator, self.max_loss):
            self.outcome = Outcome("undecided", start, why)
            return
        self.rare_class_features = rare_class_predictors(trials.cache, unreduced.features)
        if not {*start.features} <= {*unreduced.features}:
            self.rare_class_features |= rare_class_predictors(trials.cache, start.features)
        free = [
            f
            for f in start.features
            if f not in self.rare_class_features and f.name in self.reduction.fates
        ]
        binnable = () if {"n_bins", "binner"} & {*self.config.fixed} else free
        probed = replace(start, rows=experiment.target.rows)
        evaluator.run([probed])
        self.importances = measure_importances(
            evaluator, probed, [feature for feature in binnable if feature.points]
        )
        if diagnostics.may_leak(evaluator):
            raw = (
                self.importances
                if probed.bin_counts == unreduced.bin_counts
                else measure_importances(evaluator, evaluator.baseline, ())
            )
            self.leaks = diagnostics.find_leaks(evaluator, raw.ranking)
        trim_heaps()  # the probes ran in other threads
        self.underfit_features = find_blind_spots(
            evaluator, probed, self.importances.by_feature, self.max_loss / 2
        )
        free = [feature for feature in free if feature not in self.underfit_features]
        self.rounds = Search(evaluator, self.baseline_curve, start, self._search_space(free))
        self.rounds.run(self.importances.without_bins_of(self.underfit_features))
        self.outcome = choose_and_test(self.rounds)
        if self.outcome.tested is not None:
            self.linear = diagnostics.linear_check(
                evaluator, self.outcome.tested, self.outcome.folds
            )

    def _why_unmeasurable(self) -> str:
        experiment, counts = self.experiment, self.experiment.sampling.counts
        if not self.start.bin_counts:
            return "there is no feature to measure"
        if not experiment.has_classes:
            return ""
        if experiment.reader.labels.classes < 2:
            return "the rarer class has too few rows to be scored"
        if 2 * counts[experiment.scorable].sum() < counts.sum():
            return "most rows are of classes too rare to score"
        return ""

    def _search_space(self, free: Sequence[Feature]) -> SearchSpace:
        assert self.evaluator is not None
        experiment, config = self.experiment, self.config
        role_columns = filter(None, (config.target, config.weights, config.group, config.time))
        fixed_bytes = sum(
            parquet_bytes(one_chunk(experiment.context.pilot[name])) for name in role_columns
        )
        return SearchSpace(
            rows=config.n_rows is None and not self.underfit_features,
            droppable=set(free) if config.n_features is None else (),
            dropped_after=determined_by_category(self.evaluator.trials.cache, self.start.features),
            fixed_bytes=fixed_bytes + sum(experiment.unusable.values()),
        )

    def quality(self, outcome: Outcome) -> Quality:
        experiment, evaluator = self.experiment, self.evaluator
        metric, learner = (
            experiment.metric,
            evaluator.limits[0].learner if evaluator else experiment.learners[0],
        )
        quality = Quality(
            outcome.verdict,
            metric.name,
            self.max_loss,
            learner.name,
            experiment.reader.holdout.described,
            baseline_rows=0,
            validation_rows=len(evaluator.trials.held_out(experiment.folds.validation))
            if evaluator
            else 0,
            test_rows=0,
            settings=self.config.fixed,
            why=outcome.why,
            fell_back=outcome.tested not in (None, outcome.recipe),
            near_perfect=bool(self.leaks),
            leaks=self.leaks,
            relative=metric.relative,
            input_rows=experiment.target.rows,
            decidable_loss=_round_up(outcome.decidable * self.max_loss),
            stopped=self.stopped,
            unread=diagnostics.unreadable_columns(experiment),
        )
        if evaluator and self.baseline_curve:
            quality = self._with_baseline(quality, evaluator, self.baseline_curve)
            if outcome.tested is not None:
                quality = self._with_loss(
                    quality, evaluator, self.baseline_curve, outcome.tested, outcome
                )
        return replace(
            quality,
            remarks=tuple(
                diagnostics.remarks(
                    experiment, outcome, quality, self.rare_class_features, self.underfit_features
                )
            ),
        )

    def _with_baseline(
        self, quality: Quality, evaluator: Evaluator, baseline_curve: BaselineCurve
    ) -> Quality:
        share, curve = (
            self.experiment.folds.training_share,
            diagnostics.learning_curve(evaluator, baseline_curve),
        )
        trial = evaluator.trials.trial(
            evaluator.baseline, evaluator.limits[0].learner, self.experiment.folds.validation[0]
        )
        return replace(
            quality,
            baseline=curve[-1][1].value,
            baseline_rows=round(evaluator.baseline.rows * share),
            capped=baseline_curve.stopped_by if baseline_curve.stopped_by != "level" else "",
            charged=evaluator.charge * self.max_loss,
            rising=bool(baseline_curve.losses[-2] > _LEVEL) if len(curve) > 1 else None,
            curve=tuple((round(step.rows * share), score.value) for step, score in curve),
            training_seconds=(trial.seconds,),
        )

    def _with_loss(
        self,
        quality: Quality,
        evaluator: Evaluator,
        baseline_curve: BaselineCurve,
        recipe: Recipe,
        outcome: Outcome,
    ) -> Quality:
        trials, folds = evaluator.trials, outcome.folds
        checks = [
            diagnostics.check_limit(evaluator, recipe, limit, folds) for limit in evaluator.limits
        ]
        if (stated := checks[0]) is None:
            return quality
        keys = [key for key in evaluator.baseline.inputs if key.form == "category"][
            :_MAX_SUBGROUPED
        ]
        subgroups = [limit.subgroup for limit in evaluator.limits if limit.subgroup]
        subgroups += [each for key in keys for each in self.experiment.subgroups(trials, key)]
        fold = self.experiment.folds.validation[0]
        learner = evaluator.limits[0].learner
        pair = [trials.trial(each, learner, folds[0]) for each in (evaluator.baseline, recipe)]
        quality = replace(
            quality,
            test_rows=len(trials.held_out(folds)),
            baseline=stated.before,
            loss=stated.loss,
            interval=(stated.low, stated.high),
            limits=tuple(filter(None, checks)),
            measures=tuple(diagnostics.other_measures(evaluator, recipe, folds)),
            linear=self.linear,
            worst_subgroup=diagnostics.worst_subgroup(evaluator, recipe, folds, subgroups),
            model_sizes=tuple(size for trial in pair if (size := trial.model.size) is not None),
            training_seconds=tuple(trial.seconds for trial in pair),
        )
        if self.importances is None or not all(
            trials.has_run(recipe, each, fold) for each in evaluator.learners
        ):
            return quality
        steps, costs = diagnostics.attribute_loss(
            evaluator, baseline_curve, recipe, self.importances
        )
        totals = zip(steps, itertools.accumulate(steps.values()), strict=True)
        return replace(quality, step_losses=tuple(totals), column_costs=tuple(costs.items()))


def _round_up(loss: float) -> float:
    """To one digit, after a quarter is added for the luck of another search. NaN from 1 on."""
    if not 0 < 1.25 * loss < 0.9:
        return math.nan
    digit = 10.0 ** math.floor(math.log10(1.25 * loss))
    return round(math.ceil(1.25 * loss / digit) * digit, 12)


def _apply_recipe(
    experiment: Experiment, reduction: Reduction, recipe: Recipe, protected: Mapping[str, str]
) -> None:
    """Drop, bin and sample as `recipe` does. `spared` says why some features were left alone."""
    context, kept = experiment.context, {feature.name for feature in recipe.features}
    for name in set(reduction.features) - kept:
        reduction.fates[name] = _drop_reason(context, name, kept)
    for name in protected.keys() & set(reduction.features) - set(reduction.binned):
        reduction.fates[name] = replace(reduction.fates[name], detail=protected[name])
    if reduction.pca is not None and kept.isdisjoint(reduction.pca.variances_.index):
        block = [name for name, fate in reduction.fates.items() if fate.action == "compressed"]
        reduction.fates |= {name: _drop_reason(context, name, kept) for name in block}
        reduction.pca = None
    bins = {
        f.name: f.bins(n_bins, QuantileBinner) for f, n_bins in recipe.bin_counts if n_bins != RAW
    }
    if bins:
        reduction.bin_to_exact_means(context, QuantileBinner, bins)
    if reduction.n_rows is None and recipe.rows < experiment.target.rows:
        # A number target has strata too, and the sample needs a row of each.
        reduction.n_rows = max(recipe.rows, context.screening.classes)
    if reduction.n_rows is not None and experiment.has_classes:
        reduction.min_per_stratum = experiment.sampling.min_quota(
            min(reduction.n_rows, experiment.target.rows)
        )


def _drop_reason(context: FitContext, name: str, kept: set[str]) -> Fate:
    """The plainest true reason why the model could spare a column."""
    screening = context.screening
    if name not in screening.features:
        return Fate("dropped", "unused component")
    for fate in filter(
        None, (context.measurements.equivalent.get(name), screening.provisional_fates.get(name))
    ):
        if fate.substitute is None or fate.substitute in kept:
            return fate
    if name in screening.correlation:
        others = screening.correlation[name]
        others = others[others.abs() >= _MIN_CORRELATION]
        others = others[[other in kept for other in others.index.tolist()]]
        if len(others):
            other = others.abs().idxmax()
            return Fate(
                "dropped", "not needed", f"correlation {others[other]:.2f} with {other}", other
            )
    return Fate("dropped", "not needed")

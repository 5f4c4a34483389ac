"""From the recipes that passed the search to a verdict, on rows that played no part in it.

What a reader must know of one fit to weigh its verdict, in sentences.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from dask_reduce.engine.dataset import Mapped, first_rows
from dask_reduce.engine.step import Select
from dask_reduce.models.metrics import default_metric
from dask_reduce.reducer.evaluation.baseline import Judge, Limit, can_score
from dask_reduce.reducer.evaluation.features import Feature, parquet_bytes
from dask_reduce.reducer.evaluation.holdout import Fold
from dask_reduce.reducer.evaluation.setup import Setup
from dask_reduce.reducer.evaluation.trials import Recipe, Trials, logger
from dask_reduce.reducer.quality import Quality
from dask_reduce.reducer.search.rounds import CERTAIN, RESERVE, Search

#: A recipe is within the limits if the whole of each 95% interval is.
_CONFIDENCE = 0.975
_FEW_UNITS = 10
#: A second choice is tested only if its usage is below this share of the first's.
_SAFER = 0.85


@dataclass(frozen=True)
class Outcome:
    verdict: str
    #: What is handed over.
    recipe: Recipe
    why: str = ""
    #: The recipe whose loss is reported, and the folds that it is measured on.
    tested: Recipe | None = None
    folds: tuple[Fold, ...] = ()
    #: A share of `max_loss` at which a smaller table could have been proven.
    decidable: float = math.nan


def shortage(trials: Trials) -> str:
    """Why the held-out rows cannot measure a loss, if they cannot."""
    folds, holdout = trials.folds, trials.reader.holdout
    for part in filter(None, (folds.validation, folds.test)):
        truth = trials.truth(part)
        if holdout.group is not None and (units := len(set(truth.units.tolist()))) < _FEW_UNITS:
            return f"too few groups can be held out: {units}"
        if holdout.time is not None and not len(truth.target):
            return f"too few times can be held out by {holdout.time[0].column}"
        if not can_score(truth):
            rows = len(truth.target)
            if trials.training.classes and rows >= 100:
                return f"the rarer class has too few of the {rows:,} rows that can be scored"
            return f"the rows are too few: only {rows:,} can be scored"
    return ""


def weakness(judge: Judge, max_loss: float) -> str:
    """Why the baseline cannot show a loss, if it cannot."""
    classes = judge.trials.training.classes
    metric = default_metric(classes)
    limit = Limit(judge.limits[0].learner, metric, max_loss)
    score = judge.score(judge.baseline, limit, judge.trials.folds.validation)
    assert score is not None
    # A relative limit says nothing of how far the score must be from chance.
    least = (0.5 if classes else 0) + (max_loss if judge.limits[0].metric is metric else 0)
    if score.interval[0] > least:
        return ""
    return f"with all columns the {metric.name} is {score.value:.3f}, too close to chance"


def decide(search: Search) -> Outcome:
    """Test the smallest passing recipe and, if it fails, one safer recipe."""
    judge, start, passing = search.judge, search.start, search.passing
    if not passing:
        return _unreduced(search)
    first = passing[0]
    outcome = _tested(judge, first.recipe)
    safer = [each for each in passing if each.usage < _SAFER * first.usage]
    if outcome.verdict != "within" and safer:
        outcome = _tested(judge, safer[0].recipe)
    if outcome.verdict == "within":
        return outcome
    return _tested(judge, start) if _starts_reduced(search) else replace(outcome, recipe=start)


def _starts_reduced(search: Search) -> bool:
    """Whether the user's own settings lose something, which must then be measured."""
    start, judge = search.start, search.judge
    return start.levels != judge.baseline.levels or start.rows < judge.trials.sampling.rows


def proven_so_far(search: Search) -> Outcome | None:
    """The smallest recipe that the validation rows prove on their own. Nothing is trained."""
    folds = search.judge.trials.folds.validation
    for candidate in search.passing:
        if search.usage(candidate.recipe, CERTAIN) <= 1:
            return Outcome("within", candidate.recipe, tested=candidate.recipe, folds=folds)
    return None


def _unreduced(search: Search) -> Outcome:
    judge, start, folds = search.judge, search.start, search.judge.trials.folds.validation
    if _starts_reduced(search):
        return _tested(judge, start)
    cannot_shrink = Outcome("within", start, "no smaller table stayed safely within the loss")
    if not search.tried:
        return cannot_shrink
    best = min(search.tried, key=lambda each: each.usage)
    if judge.usage(best.recipe, folds) > 1 - RESERVE:
        return cannot_shrink
    why = f"{len(judge.trials.held(folds)):,} scored rows are too few for so small a loss"
    return Outcome("undecided", start, why, decidable=best.usage / (1 - RESERVE))


def _tested(judge: Judge, recipe: Recipe) -> Outcome:
    """Add test folds until the intervals decide. A small table has only its validation folds."""
    every = judge.trials.folds
    stages = [every.test[:count] for count in range(1, len(every.test) + 1)] or [every.validation]
    for folds in stages:
        logger.info("Testing the choice on %s rows.", f"{len(judge.trials.held(folds)):,}")
        judge.run([judge.baseline, recipe], folds)
        if (usage := judge.usage(recipe, folds, _CONFIDENCE)) <= 1:
            return Outcome("within", recipe, tested=recipe, folds=folds)
        if judge.usage(recipe, folds) > 1 and (len(folds) > 1 or folds == stages[-1]):
            return Outcome("missed", recipe, tested=recipe, folds=folds)
    why = f"{len(judge.trials.held(folds)):,} test rows are too few for so small a loss"
    return Outcome("undecided", recipe, why, recipe, folds, usage / (1 - RESERVE))


_WEIGHED_ROWS, _MOST_NAMED = 2000, 5


def kept_unread(setup: Setup) -> tuple[tuple[str, int], ...]:
    """The columns that no model could read, each with about its bytes in the input."""
    job, sizes = setup.job, dict(setup.unusable)
    if nested := [n for n, fate in job.config.settled.items() if fate.reason == "not analysed"]:
        table = first_rows(Mapped(job.dataset, Select(nested)), _WEIGHED_ROWS)
        sizes |= {name: parquet_bytes(table[name]) for name in nested}
    return tuple((name, round(size * job.found.rows)) for name, size in sizes.items())


def remarks(
    setup: Setup, outcome: Outcome, quality: Quality, telling: set[Feature], missed: set[Feature]
) -> Iterator[str]:
    """`telling` may tell a class too rare to score, and `missed` are the baseline's blind spots."""
    config = setup.job.config
    if outcome.tested is not None and outcome.folds == setup.folds.validation:
        how = "No time was left for a test" if setup.folds.test else "All rows were cross-validated"
        yield f"{how}, so the rows that were scored also guided the search."
    if setup.has_classes and (rare := len(setup.scored) - setup.reader.labels.classes):
        lost = {f.name for f in telling} - {f.name for f in outcome.recipe.features}
        kept = f"but your settings remove what may tell them: {_named(lost)}"
        yield (
            f"Too rare to score: {rare:,} of the {len(setup.scored):,} classes. Their rows are "
            f"kept, {kept if lost else 'and so are the columns that tell them'}."
        )
    if missed:
        yield (
            f"The baseline did not learn all that {_named(f.name for f in missed)} can tell, so "
            "the search left those columns and the rows alone."
        )
    clocks = [name for name, feature in setup.features.items() if feature.clock]
    if clocks and config.time is None:
        yield (
            f"Times ({_named(clocks)}) are never binned. The loss holds for rows of the same "
            "period. To test on the latest rows, name the time column (--time)."
        )
    worst = quality.worst_subgroup
    if worst and worst.low > worst.allowed and outcome.verdict == "within":
        yield (
            f"Where {worst.rows}, the loss is {worst.loss_text}. "
            "To hold a column's subgroups to the limit too, name it (--by)."
        )


def _named(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:_MOST_NAMED]) + (" and others" if len(listed) > _MOST_NAMED else "")

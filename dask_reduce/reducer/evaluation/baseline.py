"""The baseline: a model on all rows and raw columns, reached in steps of four times the rows.

What must hold of a reduced table: a limit for each learner, metric and subgroup.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dask_reduce.models.boosting import Boosting
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import Learner
from dask_reduce.models.linear import BestColumn, Linear
from dask_reduce.models.metrics import Metric, Score, Truth
from dask_reduce.reducer.evaluation.holdout import Fold
from dask_reduce.reducer.evaluation.trials import Recipe, Trials, logger

#: A subgroup is large if it has this share of the weight, and so many scored rows.
LARGE_SHARE, _LARGE_ROWS = 0.05, 100
_LEAST_SCORED = 30  # rows


@dataclass(frozen=True)
class Subgroup:
    key: Input
    hash: int
    #: For people, as in "city = Oslo".
    name: str

    def rows(self, examples: Examples) -> np.ndarray:
        return np.flatnonzero(examples.columns[self.key] == self.hash)


def large_levels(values: np.ndarray, truth: Truth) -> list[int]:
    """The hashes of a category's large subgroups."""
    hashes, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    large = (np.bincount(codes, truth.shares) >= LARGE_SHARE) & (counts >= _LARGE_ROWS)
    return hashes[large].tolist()


def can_score(truth: Truth) -> bool:
    if len(truth.target) < _LEAST_SCORED:
        return False
    is_classes = truth.target.dtype.kind == "i"
    return len(truth.scored_classes) >= 2 if is_classes else bool(np.ptp(truth.target))


@dataclass(frozen=True)
class Limit:
    learner: Learner
    metric: Metric
    allowed: float
    subgroup: Subgroup | None = None


def score_of(
    metric: Metric, subgroup: Subgroup | None, held: Examples, truth: Truth, predicted: np.ndarray
) -> Score | None:
    """None if the rows are too few, or all alike."""
    if subgroup is not None:
        rows = subgroup.rows(held)
        truth, predicted = truth.take(rows), predicted[rows]
    return metric.score(truth, predicted) if can_score(truth) else None


@dataclass
class Judge:
    """Compares recipes with the baseline. Its first limit is the one that a verdict states."""

    trials: Trials
    limits: list[Limit]
    baseline: Recipe
    #: What more rows than the baseline's might still gain, as a share of each limit.
    charge: float = 0.0
    _scores: dict[tuple[Recipe, Limit, tuple[Fold, ...]], Score | None] = field(
        default_factory=dict
    )

    @property
    def learners(self) -> list[Learner]:
        return list(dict.fromkeys(limit.learner for limit in self.limits))

    def run(self, recipes: Sequence[Recipe], folds: Sequence[Fold] | None = None) -> None:
        self.trials.run(recipes, self.learners, folds or self.trials.folds.validation)

    def score(self, recipe: Recipe, limit: Limit, folds: tuple[Fold, ...]) -> Score | None:
        if (key := (recipe, limit, folds)) not in self._scores:
            trials = self.trials
            predicted = trials.predictions(recipe, limit.learner, folds)
            held = trials.held(folds), trials.truth(folds)
            self._scores[key] = score_of(limit.metric, limit.subgroup, *held, predicted)
        return self._scores[key]

    def loss(self, recipe: Recipe, limit: Limit, folds: tuple[Fold, ...]) -> Score | None:
        """A recipe that gives up rows is also charged for those that the baseline lacks."""
        before, after = (self.score(each, limit, folds) for each in (self.baseline, recipe))
        if before is None or after is None:
            return None
        loss = limit.metric.loss(before, after)
        if recipe.rows < self.trials.sampling.rows:
            return Score(loss.value + self.charge * limit.allowed, loss.influence)
        return loss

    def usage(self, recipe: Recipe, folds: tuple[Fold, ...], confidence: float = 0.5) -> float:
        """The largest share of any limit that the loss may be, with this one-sided confidence."""
        shares = [
            (loss.value + (loss.reach(confidence) if confidence > 0.5 else 0)) / limit.allowed
            for limit in self.limits
            if (loss := self.loss(recipe, limit, folds))
        ]
        return math.inf if not shares or np.isnan(shares).any() else max(shares)


_STEP = 4
#: No sample is made smaller than this, unless the user fixes its size.
LEAST_ROWS = 1000
#: A step that gains less than this share of every limit shows that little is left.
_LITTLE = 0.15
#: A curve is never taken for level before this size: interactions often show only late.
_LEAST_LEVEL_ROWS = 1_000_000
_RIVAL_ROWS = 250_000
#: The whole search takes about so many times the baseline's last training.
_SEARCH_TIME = 3


@dataclass(frozen=True)
class Climb:
    """The learning curve of the raw columns."""

    #: Ascending. The last is the baseline's size.
    sizes: tuple[int, ...]
    #: Each size's loss against the last, as a share of the limit that it strains most.
    losses: tuple[float, ...]
    #: What kept the baseline from all rows: "", "level", "baseline_rows" or "memory".
    stopped_by: str

    def loss_at(self, rows: int) -> float:
        """Interpolated. Losses fall about as a small power of the rows."""
        sizes = np.array(self.sizes[::-1], float)
        losses = np.maximum.accumulate(np.maximum(self.losses[::-1], 0))
        return float(np.interp(rows**-0.25, sizes**-0.25, losses, right=math.inf))


def climb(judge: Judge, cap: int | None) -> Climb:
    """Train the baseline, and make it `judge`'s. `cap` is the user's limit on training rows."""
    trials, whole, folds = judge.trials, judge.baseline, judge.trials.folds.validation
    ceilings = {
        "": whole.rows,
        "baseline_rows": whole.rows if cap is None else round(cap / trials.folds.training_share),
        "memory": min(trials.rows_in_memory(each, len(whole.inputs)) for each in judge.learners),
    }
    stopped_by = min(ceilings, key=ceilings.__getitem__)
    sizes = [ceilings[stopped_by]]
    while sizes[0] // _STEP >= LEAST_ROWS // _STEP:
        sizes.insert(0, sizes[0] // _STEP)
    steps = [replace(whole, rows=size) for size in sizes]
    done = [step for step in steps if step.rows <= trials.cached_rows] or steps[:1]
    logger.info("Baseline: training on up to %s rows.", f"{done[-1].rows:,}")
    judge.run(done[::-1])
    for step in steps[len(done) :]:
        if done[-1].rows >= _LEAST_LEVEL_ROWS and max(_last_gains(judge, done)) < _LITTLE:
            stopped_by = "level"
            break
        _announce(judge, done[-1], step, steps[-1])
        judge.run([step])
        done.append(step)
    left = _left(judge, done, whole.rows) if stopped_by in ("level", "memory") else 0.0
    judge.baseline = done[-1]
    trials.most_rows = dict.fromkeys(judge.learners, done[-1].rows)
    if isinstance(judge.limits[0].learner, Boosting):
        _try_rivals(judge, done)
    losses = tuple(judge.usage(step, folds) for step in done)
    judge.charge = left
    return Climb(tuple(step.rows for step in done), losses, stopped_by)


def _last_gains(judge: Judge, steps: Sequence[Recipe]) -> tuple[float, float]:
    """What the last two steps gained, plus a standard error, as shares of the limits."""
    if len(steps) < 3:
        return math.inf, math.inf
    earlier, last = (
        replace(judge, baseline=steps[i]).usage(steps[i - 1], judge.trials.folds.validation, 0.84)
        for i in (-2, -1)
    )
    return max(earlier, 0), max(last, 0)


def _left(judge: Judge, steps: Sequence[Recipe], rows: int) -> float:
    """What the steps that were not taken would gain, if the gains go on shrinking as they did."""
    earlier, last = _last_gains(judge, steps)
    ratio = min(max(last / (earlier or math.inf), 0.5), 0.9) if last < math.inf else 0.9
    missing = math.log(rows / steps[-1].rows, _STEP)
    return last * ratio * (1 - ratio**missing) / (1 - ratio)


def _announce(judge: Judge, last: Recipe, step: Recipe, top: Recipe) -> None:
    fold = judge.trials.folds.validation[0]
    seconds = sum(judge.trials.trial(last, learner, fold).seconds for learner in judge.learners)
    logger.info(
        "Baseline: training on %s rows, in about %s. The search may take %s in all.",
        f"{step.rows:,}",
        _duration(seconds * step.rows / last.rows),
        _duration(_SEARCH_TIME * seconds * top.rows / last.rows),
    )


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _try_rivals(judge: Judge, steps: Sequence[Recipe]) -> None:
    """If a simpler model beats the trees, the verdict is about it. The trees must still hold."""
    trials, stated = judge.trials, judge.limits[0]
    rivals: list[Learner] = [linear_of(judge)]
    # Components mix the best column with others, so it would lose what no real learner does.
    if trials.training.classes <= 2 and not any(key.derived for key in trials.reader.inputs):
        rivals.append(BestColumn())
        trials.most_rows[rivals[-1]] = trials.most_rows[rivals[0]]
    trials.run([judge.baseline], rivals, trials.folds.validation)

    def merit(learner: Learner) -> float:
        score = judge.score(
            judge.baseline, replace(stated, learner=learner), trials.folds.validation
        )
        assert score is not None
        return score.value if stated.metric.higher_is_better else -score.value

    if (best := max([stated.learner, *rivals], key=merit)) != stated.learner:
        own = [
            replace(each, learner=best) for each in judge.limits if each.learner == stated.learner
        ]
        judge.limits = list(dict.fromkeys([*own, *judge.limits]))
        judge.run(steps)


def linear_of(judge: Judge) -> Learner:
    """The linear learner. Unless the user asked for it, it trains on a bounded sample."""
    trials, linear = judge.trials, Linear()
    trials.most_rows.setdefault(linear, min(judge.baseline.rows, trials.cached_rows, _RIVAL_ROWS))
    return linear

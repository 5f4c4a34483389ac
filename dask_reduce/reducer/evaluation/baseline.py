"""The baseline: a model on all rows and raw columns, reached in steps of four times the rows.

What must hold of a reduced table: a limit for each learner, metric and subgroup.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dask_reduce.models.boosting import Boosting
from dask_reduce.models.learner import Learner
from dask_reduce.models.linear import BestColumn, Linear
from dask_reduce.reducer.evaluation.evaluator import Evaluator
from dask_reduce.reducer.evaluation.trials import Recipe, logger

_GROWTH = 4
#: No sample is made smaller than this, unless the user fixes its size.
MIN_SAMPLE_ROWS = 1000
#: A step that gains less than this share of every limit shows that little is left.
_PLATEAU_GAIN = 0.15
#: A curve is never taken for level before this size: interactions often show only late.
_MIN_PLATEAU_ROWS = 1_000_000
_MAX_LINEAR_ROWS = 250_000
#: The whole search takes about so many times the baseline's last training.
_SEARCH_TIME = 3


@dataclass(frozen=True)
class BaselineCurve:
    """The learning curve of the raw columns."""

    #: Ascending. The last is the baseline's size.
    sizes: tuple[int, ...]
    #: Each size's loss against the last, as a share of the limit that it strains most.
    losses: tuple[float, ...]
    #: What kept the baseline from all rows: "", "plateau", "baseline_rows" or "memory".
    stopped_by: str

    def loss_at(self, rows: int) -> float:
        """Interpolated. Losses fall about as a small power of the rows."""
        sizes = np.array(self.sizes[::-1], float)
        losses = np.maximum.accumulate(np.maximum(self.losses[::-1], 0))
        return float(np.interp(rows**-0.25, sizes**-0.25, losses, right=math.inf))


def train_baseline(evaluator: Evaluator, cap: int | None) -> BaselineCurve:
    """Train the baseline, and make it `judge`'s. `cap` is the user's limit on training rows."""
    trials, unreduced, folds = (
        evaluator.trials,
        evaluator.baseline,
        evaluator.validation,
    )
    ceilings = {
        "": unreduced.rows,
        "baseline_rows": unreduced.rows
        if cap is None
        else round(cap / trials.folds.training_share),
        "memory": min(
            trials.rows_in_memory(each, len(unreduced.inputs)) for each in evaluator.learners
        ),
    }
    stopped_by = min(ceilings, key=ceilings.__getitem__)
    sizes = [ceilings[stopped_by]]
    while sizes[0] // _GROWTH >= MIN_SAMPLE_ROWS // _GROWTH:
        sizes.insert(0, sizes[0] // _GROWTH)
    steps = [replace(unreduced, rows=size) for size in sizes]
    trained = [step for step in steps if step.rows <= trials.cached_rows] or steps[:1]
    logger.info("Baseline: training on up to %s rows.", f"{trained[-1].rows:,}")
    evaluator.run(trained[::-1])
    for step in steps[len(trained) :]:
        if (
            trained[-1].rows >= _MIN_PLATEAU_ROWS
            and max(_last_gains(evaluator, trained)) < _PLATEAU_GAIN
        ):
            stopped_by = "plateau"
            break
        _log_time_estimate(evaluator, trained[-1], step, steps[-1])
        evaluator.run([step])
        trained.append(step)
    remaining_gain = (
        _remaining_gain(evaluator, trained, unreduced.rows)
        if stopped_by in ("plateau", "memory")
        else 0.0
    )
    evaluator.baseline = trained[-1]
    trials.max_rows = dict.fromkeys(evaluator.learners, trained[-1].rows)
    if isinstance(evaluator.primary.learner, Boosting):
        _try_simpler_learners(evaluator, trained)
    losses = tuple(evaluator.loss_ratio(step, folds) for step in trained)
    evaluator.charge = remaining_gain
    return BaselineCurve(tuple(step.rows for step in trained), losses, stopped_by)


def _last_gains(evaluator: Evaluator, steps: Sequence[Recipe]) -> tuple[float, float]:
    """What the last two steps gained, plus a standard error, as shares of the limits."""
    if len(steps) < 3:
        return math.inf, math.inf
    earlier, last = (
        replace(evaluator, baseline=steps[i]).loss_ratio(steps[i - 1], evaluator.validation, 0.84)
        for i in (-2, -1)
    )
    return max(earlier, 0), max(last, 0)


def _remaining_gain(evaluator: Evaluator, steps: Sequence[Recipe], rows: int) -> float:
    """What the steps that were not taken would gain, if the gains go on shrinking as they did."""
    earlier, last = _last_gains(evaluator, steps)
    ratio = min(max(last / (earlier or math.inf), 0.5), 0.9) if last < math.inf else 0.9
    missing = math.log(rows / steps[-1].rows, _GROWTH)
    return last * ratio * (1 - ratio**missing) / (1 - ratio)


def _log_time_estimate(evaluator: Evaluator, last: Recipe, step: Recipe, top: Recipe) -> None:
    fold = evaluator.validation[0]
    seconds = sum(
        evaluator.trials.trial(last, learner, fold).seconds for learner in evaluator.learners
    )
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


def _try_simpler_learners(evaluator: Evaluator, steps: Sequence[Recipe]) -> None:
    """If a simpler model beats the trees, the verdict is about it. The trees must still hold."""
    trials, primary = evaluator.trials, evaluator.primary
    simpler: list[Learner] = [linear_learner(evaluator)]
    # Components mix the best column with others, so it would lose what no real learner does.
    if trials.training.classes <= 2 and not any(key.derived for key in trials.reader.inputs):
        simpler.append(BestColumn())
        trials.max_rows[simpler[-1]] = trials.max_rows[simpler[0]]
    trials.run([evaluator.baseline], simpler, trials.folds.validation)

    def merit(learner: Learner) -> float:
        score = evaluator.score(
            evaluator.baseline, replace(primary, learner=learner), trials.folds.validation
        )
        assert score is not None
        return score.value if primary.metric.higher_is_better else -score.value

    if (best := max([primary.learner, *simpler], key=merit)) != primary.learner:
        own = [
            replace(each, learner=best)
            for each in evaluator.limits
            if each.learner == primary.learner
        ]
        evaluator.limits = list(dict.fromkeys([*own, *evaluator.limits]))
        evaluator.run(steps)


def linear_learner(evaluator: Evaluator) -> Learner:
    """The linear learner. Unless the user asked for it, it trains on a bounded sample."""
    trials, linear = evaluator.trials, Linear()
    trials.max_rows.setdefault(
        linear, min(evaluator.baseline.rows, trials.cached_rows, _MAX_LINEAR_ROWS)
    )
    return linear

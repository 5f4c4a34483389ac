"""From a search to a verdict: the baseline, one look at the test rows, and the evidence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.recipes import Recipe
from dask_reduce.pipeline.search import Freedom, Search
from dask_reduce.pipeline.trials import Trial, Trials

LEAST_HELD_OUT, _LEAST_OF_CLASS = 100, 10
_NEAR_PERFECT = {"AUC": 0.97, "R2": 0.95}
_CHANCE = {"AUC": 0.5, "R2": 0.0}
_MOST_LEAKS, _LEAK_ROWS, _NEARLY = 8, 100_000, 0.015
_LEVEL = 0.001  # a gain from four times the rows that is not worth a remark


def judge(
    trials: Trials, eligible: Sequence[str], start: Recipe, free: Freedom, blank: Quality
) -> tuple[Recipe, Quality]:
    """The recipe to hand over. `start` has the lossless steps and the user's settings alone."""
    if why := _too_small(trials):
        return start, replace(blank, why=why)
    baseline = trials.run(trials.raw(eligible, trials.most_rows))
    if baseline.score.interval[0] <= _CHANCE[blank.metric] + blank.max_loss:
        why = f"with all columns the {blank.metric} is {baseline.score.value:.3f}, close to chance"
        return start, replace(blank, why=why)
    search = Search(trials, baseline, blank.max_loss, free)
    recipe = search.best(start)
    quality = _tested(search, recipe, blank)
    if recipe == baseline.recipe:
        margins = [search.margin(tried) for tried in trials.done if tried != recipe]
        if margins and np.median(margins) > blank.max_loss / 2:
            why = f"{blank.validation_rows:,} validation rows are too few for so small a loss"
            quality = replace(quality, verdict="undecided", why=why)
        else:
            quality = replace(quality, why="no smaller table stayed safely within the loss")
    quality = replace(
        quality,
        fell_back=quality.verdict == "missed" and recipe != start,
        step_losses=_step_losses(search, recipe),
    )
    quality = _with_curve(search, quality)
    if baseline.score.value >= _NEAR_PERFECT[blank.metric]:
        quality = replace(quality, near_perfect=True, leaks=_leaks(trials, baseline))
    return start if quality.fell_back else recipe, quality


def _too_small(trials: Trials) -> str:
    holdout = trials.holdout
    parts = holdout.training, holdout.validation.rows, holdout.test.rows
    if min(map(len, parts)) < LEAST_HELD_OUT:
        return f"{len(trials.target):,} rows are too few to hold some out"
    if trials.learner.classes and any(
        np.count_nonzero(np.bincount(trials.target[rows]) >= _LEAST_OF_CLASS) < 2 for rows in parts
    ):
        return "the rarer class has too few rows to hold some out"
    return ""


def _tested(search: Search, recipe: Recipe, blank: Quality) -> Quality:
    """The only use of the test rows."""
    trials = search.trials
    before, after = (
        trials.score(trial.recipe, trial.model, trials.holdout.test)
        for trial in (search.baseline, trials.run(recipe))
    )
    loss = before - after
    verdict = "within" if loss.value <= blank.max_loss else "missed"
    return replace(
        blank, verdict=verdict, baseline=before.value, loss=loss.value, interval=loss.interval
    )


def _step_losses(search: Search, recipe: Recipe) -> tuple[tuple[str, float], ...]:
    steps = {
        "rows": replace(search.baseline.recipe, rows=recipe.rows),
        "columns": search.trials.raw(recipe.names, recipe.rows),
        "values": recipe,
    }
    return tuple((step, search.loss(so_far).value) for step, so_far in steps.items())


def _with_curve(search: Search, quality: Quality) -> Quality:
    whole = search.baseline.recipe
    gain = search.loss(replace(whole, rows=whole.rows // 2 // 2))
    done = search.trials.done.values()
    curve = [(t.recipe.rows, t.score.value) for t in done if t.recipe.levels == whole.levels]
    rising = gain.value > max(gain.reach(0.975), _LEVEL)
    return replace(quality, rising=bool(rising), curve=tuple(sorted(curve)))


def _leaks(trials: Trials, baseline: Trial) -> tuple[str, ...]:
    """Few columns that nearly reach the baseline's score, of which none can be spared."""
    names, rows = baseline.recipe.names, min(trials.most_rows, _LEAK_ROWS)

    def reach(some: Sequence[str]) -> bool:
        return trials.run(trials.raw(some, rows)).score.value >= baseline.score.value - _NEARLY

    harms = trials.harms(baseline, [(name, None) for name in names])
    ranked = [names[i] for i in np.argsort(harms)[::-1][:_MOST_LEAKS]]
    leaks = next((ranked[:n] for n in range(1, len(ranked) + 1) if reach(ranked[:n])), [])
    for name in leaks[-2::-1]:
        if reach(fewer := [other for other in leaks if other != name]):
            leaks = fewer
    return tuple(leaks)

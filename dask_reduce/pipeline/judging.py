"""From a search to a verdict: the baseline, one look at the test rows, and the evidence."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_reduce.pipeline.quality import Quality
from dask_reduce.pipeline.recipes import Recipe
from dask_reduce.pipeline.scores import Score, scored_classes
from dask_reduce.pipeline.search import Freedom, Search
from dask_reduce.pipeline.trials import Trial, Trials

_FEW_UNITS = 10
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
    if why := _too_weak(baseline.score, blank):
        recipe, quality = start, replace(blank, why=why)
    else:
        recipe, quality = _chosen(Search(trials, baseline, blank.max_loss, free), start, blank)
    if baseline.score.value >= _NEAR_PERFECT[blank.metric]:
        quality = replace(quality, near_perfect=True, leaks=_leaks(trials, baseline))
    return recipe, quality


def _chosen(search: Search, start: Recipe, blank: Quality) -> tuple[Recipe, Quality]:
    recipe = search.best(start)
    quality = _tested(search, recipe, blank)
    if recipe == search.baseline.recipe:
        margins = [search.margin(tried) for tried in search.trials.done if tried != recipe]
        if margins and np.median(margins) > blank.max_loss / 2:
            why = f"{blank.validation_rows:,} validation rows are too few for so small a loss"
            quality = replace(quality, verdict="undecided", why=why)
        else:
            quality = replace(quality, why="no smaller table stayed safely within the loss")
    elif quality.verdict == "within" and _is_vague(quality):
        why = f"{blank.test_rows:,} test rows are too few for so small a loss"
        quality = replace(quality, verdict="undecided", why=why)
    quality = replace(
        quality,
        fell_back=quality.verdict != "within" and recipe != start,
        step_losses=_step_losses(search, recipe),
    )
    return start if quality.fell_back else recipe, _with_curve(search, quality)


def _is_vague(quality: Quality) -> bool:
    """Whether the test rows could not have told no loss from the most that is allowed."""
    high = quality.interval[1]
    return high > quality.max_loss and high - quality.loss > quality.max_loss


def _too_small(trials: Trials) -> str:
    holdout = trials.holdout
    if why := holdout.shortage:
        return why
    if trials.learner.classes and any(
        len(scored_classes(trials.target[rows], trials.weights[rows])) < 2
        for rows in (holdout.training, holdout.validation.rows, holdout.test.rows)
    ):
        return "the rarer class has too few rows to hold some out"
    return ""


def _too_weak(baseline: Score, blank: Quality) -> str:
    """Why the baseline cannot show a loss, if it cannot."""
    least = _CHANCE[blank.metric] + blank.max_loss
    if baseline.interval[0] > least:
        return ""
    if baseline.value > least and (units := len(baseline.influence)) < _FEW_UNITS:
        return f"too few groups or times are held out: {units} for validation"
    return f"with all columns the {blank.metric} is {baseline.value:.3f}, too close to chance"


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
        blank,
        verdict=verdict,
        baseline=before.value,
        loss=loss.value,
        interval=loss.interval,
        holdout=blank.holdout + _unscored(trials),
    )


def _unscored(trials: Trials) -> str:
    if not (classes := trials.learner.classes):
        return ""
    rows = trials.holdout.test.rows
    rare = classes - len(scored_classes(trials.target[rows], trials.weights[rows]))
    return f", with too few to score {rare:,} of the {classes:,} classes" if rare else ""


def _step_losses(search: Search, recipe: Recipe) -> tuple[tuple[str, float], ...]:
    whole, raw = search.baseline.recipe, search.trials.raw(recipe.names, recipe.rows)
    steps = {"rows": replace(whole, rows=recipe.rows), "columns": raw, "values": recipe}
    if search.shortlist != whole:
        steps = {"columns": replace(raw, rows=whole.rows), "rows": raw, "values": recipe}
    return tuple((step, search.loss(so_far).value) for step, so_far in steps.items())


def _with_curve(search: Search, quality: Quality) -> Quality:
    whole = search.shortlist
    gain = search.loss(replace(whole, rows=whole.rows // 4)) - search.loss(whole)
    done = search.trials.done.values()
    curve = [(t.recipe.rows, t.score.value) for t in done if t.recipe.levels == whole.levels]
    rising = bool(gain.value > max(gain.reach(0.975), _LEVEL))
    # Fewer columns need fewer rows, so their level curve says nothing of the baseline's.
    known = rising or whole == search.baseline.recipe
    return replace(quality, rising=rising if known else None, curve=tuple(sorted(curve)))


def _leaks(trials: Trials, baseline: Trial) -> tuple[str, ...]:
    """Few columns that nearly reach the baseline's score, of which none can be spared."""
    rows = min(trials.most_rows, _LEAK_ROWS)

    def reach(some: Sequence[str]) -> bool:
        return trials.run(trials.raw(some, rows)).score.value >= baseline.score.value - _NEARLY

    ranked = [*trials.importance(baseline)][:_MOST_LEAKS]
    leaks = next((ranked[:n] for n in range(1, len(ranked) + 1) if reach(ranked[:n])), [])
    for name in leaks[-2::-1]:
        if reach(fewer := [other for other in leaks if other != name]):
            leaks = fewer
    return tuple(leaks)

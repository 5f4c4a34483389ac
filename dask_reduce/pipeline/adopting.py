"""From the recipe that a search chose to the fates and bins of the whole table."""

from dask_reduce.pipeline.choosing import Choice, Job
from dask_reduce.pipeline.fates import Fate
from dask_reduce.pipeline.recipes import Features, Recipe
from dask_reduce.values.binner import Binner, with_exact_means

_LEAST_CORRELATION = 0.7


def adopt_columns(
    job: Job, choice: Choice, features: Features, recipe: Recipe, given: Binner | None
) -> None:
    """Drop and bin as `recipe` does. `given` is the user's binner, fitted."""
    stays = set(recipe.names)
    for name in set(choice.features) - stays:
        choice.fates[name] = _dropped(job, name, stays)
    if choice.pca is not None and stays.isdisjoint(choice.pca.variances_.index):
        block = [name for name, fate in choice.fates.items() if fate.action == "compressed"]
        choice.fates |= {name: _dropped(job, name, stays) for name in block}
        choice.pca = None
    choice.bin(given or _binner(job, choice, features, recipe))


def _dropped(job: Job, name: str, stays: set[str]) -> Fate:
    found = job.found
    if name not in found.features:
        return Fate("dropped", "unused component")
    if name in found.redundant and found.redundant[name].substitute in stays:
        return found.redundant[name]
    reason = "rebuildable" if job.target is None else "not needed"
    if name in found.correlation:
        others = found.correlation[name]
        others = others[others.abs() >= _LEAST_CORRELATION]
        others = others[[other in stays for other in others.index.tolist()]]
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
    if rough := {name: bins[name] for name in bins if name not in exact}:
        bins |= with_exact_means(dataset, rough)
    binner = features.rule(levels, "mean", columns=list(levels))
    binner.adopt(dataset.schema, job.target, bins)
    return binner

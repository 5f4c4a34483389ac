"""The one path that fits a `Reducer`: screen, apply what the user fixed, then search the rest."""

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
from sklearn.base import clone

from dask_reduce.binning.base import Binner
from dask_reduce.binning.bins import Bins
from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.core.dtypes import Kind, kind_of
from dask_reduce.engine.dataset import Dataset
from dask_reduce.errors import ParameterError
from dask_reduce.extraction.pca import PCA
from dask_reduce.reducer.choice import Choice, Job
from dask_reduce.reducer.config import Config
from dask_reduce.reducer.decisions import Fate
from dask_reduce.reducer.screen import measure, screen
from dask_reduce.reducer.storage import is_measurement, round_floats

if TYPE_CHECKING:
    from dask_reduce.reducer.evaluation.setup import Setup

#: What is done where no loss is measured.
_DEFAULT_BINS, _PCA_SHARE = 32, 0.95


def fit(dataset: Dataset, config: Config) -> tuple[Job, Choice]:
    started, found = time.monotonic(), screen(dataset, config)
    n_bins = config.n_bins or (_DEFAULT_BINS if config.max_loss is None else None)
    # Without components or a binner of the user's, the second pass also takes the bins' means.
    in_same_pass = config.binner is None and not config.pca
    measured = measure(dataset, config, found, n_bins if in_same_pass else None)
    job, setup = Job(config, dataset, found, measured, started), None
    if config.trains:
        from dask_reduce.reducer.evaluation.setup import Setup  # slow to import

        setup = Setup(job)
    choice = _ranked(job, setup.unusable if setup else ())
    _compress(job, choice)
    if in_same_pass:
        cuts, means = measured.cuts, measured.means
        bins = {
            name: Bins(cuts[name], means[name]) for name in _binnable(job, choice) if name in cuts
        }
        binner = QuantileBinner(n_bins or _DEFAULT_BINS, "mean")
        binner.adopt(dataset.schema, config.target, bins)
        choice.bin(binner)
    else:
        choice.bin(_fitted_binner(job, choice, n_bins, setup))
    if setup is not None:
        from dask_reduce.reducer.search.run import search_and_test  # slow to import

        search_and_test(setup, choice)
    elif config.max_loss is not None:
        round_floats(job, choice)
    return job, choice


def _ranked(job: Job, unusable: Collection[str]) -> Choice:
    """Drop the features beyond `n_features` and, if nothing is measured, the equivalent ones."""
    config, measured = job.config, job.measured
    fates = dict.fromkeys(job.found.features, Fate("kept", "feature"))
    fates |= dict.fromkeys(unusable, Fate("kept", "not analysed"))
    if config.max_loss is None and config.target is not None:
        fates |= measured.equivalent
    choice = Choice(fates, config.n_rows)
    # Of two equivalent columns, the second would only take the place of one that tells more.
    names = sorted(
        choice.features, key=lambda n: (n in measured.equivalent, -measured.scores.get(n, 0))
    )
    for rank, name in enumerate(names, 1):
        if config.n_features is not None and rank > config.n_features:
            fates[name] = Fate("dropped", "low rank", f"ranked {rank} of {len(names)}")
    return choice


def _binnable(job: Job, choice: Choice) -> list[str]:
    """Without a target, the bins that nobody asked for are only for measurements."""
    config = job.config
    if config.target is not None or config.n_bins is not None or config.binner is not None:
        return choice.features
    return [n for n in choice.features if n not in job.found.features or is_measurement(job, n)]


def _compress(job: Job, choice: Choice) -> None:
    config, found = job.config, job.found
    if not config.pca:
        return
    redundant = (name for name, fate in found.dropped.items() if fate.reason == "redundant")
    chosen = config.pca & {*choice.features, *redundant} - config.categorical
    block = [f.name for f in job.dataset.schema if f.name in chosen and kind_of(f) is Kind.NUMBER]
    if len(block) < 2:
        raise ParameterError(
            f"pca must match at least two number features, not {sorted(config.pca)}."
        )
    share = _PCA_SHARE if config.max_loss is None else 1 - min(config.max_loss or 1e-9, 0.04) / 4
    pca = PCA(share, standardize=True, columns=block, random_state=config.seed)
    choice.compress(pca.fit(job.labelled))


def _fitted_binner(job: Job, choice: Choice, n_bins: int | None, setup: "Setup | None") -> Binner:
    """A copy of the user's binner, fitted to the float features or to those that it names."""
    config, dataset = job.config, job.labelled
    binner = clone(config.binner or QuantileBinner(n_bins or _DEFAULT_BINS, "mean"))
    if setup is not None and config.binner_uses_target:
        dataset = setup.training_rows()
    if choice.pca is not None:
        dataset = choice.pca.transform(dataset)
    names: Sequence[str] = []
    if (named := binner.named_columns(dataset.schema)) is not None:
        names = [name for name in named if name in choice.features]
    elif config.binner or n_bins:
        names = [
            n for n in _binnable(job, choice) if pa.types.is_floating(dataset.schema.field(n).type)
        ]
    if names := list(filter(config.may_bin, names)):
        return binner.set_params(columns=names).fit(dataset, config.target)
    binner.adopt(dataset.schema, config.target, {})
    return binner

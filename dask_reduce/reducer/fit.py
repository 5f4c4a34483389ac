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
from dask_reduce.reducer.config import Config
from dask_reduce.reducer.fates import Fate
from dask_reduce.reducer.fit_state import FitContext, Reduction
from dask_reduce.reducer.screening import measure, screen
from dask_reduce.reducer.storage import is_measurement, round_floats

if TYPE_CHECKING:
    from dask_reduce.reducer.evaluation.experiment import Experiment

#: What is done where no loss is measured.
_DEFAULT_BINS, _PCA_SHARE = 32, 0.95


def fit(dataset: Dataset, config: Config) -> tuple[FitContext, Reduction]:
    started, screening = time.monotonic(), screen(dataset, config)
    n_bins = config.n_bins or (_DEFAULT_BINS if config.max_loss is None else None)
    # Without components or a binner of the user's, the second pass also takes the bins' means.
    in_same_pass = config.binner is None and not config.pca
    measurements = measure(dataset, config, screening, n_bins if in_same_pass else None)
    context, experiment = FitContext(config, dataset, screening, measurements, started), None
    if config.trains:
        from dask_reduce.reducer.evaluation.experiment import Experiment  # slow to import

        experiment = Experiment(context)
    reduction = _ranked(context, experiment.unusable if experiment else ())
    _compress(context, reduction)
    if in_same_pass:
        cuts, means = measurements.cuts, measurements.means
        bins = {
            name: Bins(cuts[name], means[name])
            for name in _binnable(context, reduction)
            if name in cuts
        }
        binner = QuantileBinner(n_bins or _DEFAULT_BINS, "mean")
        binner.adopt(dataset.schema, config.target, bins)
        reduction.set_binner(binner)
    else:
        reduction.set_binner(_fitted_binner(context, reduction, n_bins, experiment))
    if experiment is not None:
        from dask_reduce.reducer.search.stages import search_and_test  # slow to import

        search_and_test(experiment, reduction)
    elif config.max_loss is not None:
        round_floats(context, reduction)
    return context, reduction


def _ranked(context: FitContext, unusable: Collection[str]) -> Reduction:
    """Drop the features beyond `n_features` and, if nothing is measured, the equivalent ones."""
    config, measurements = context.config, context.measurements
    fates = dict.fromkeys(context.screening.features, Fate("kept", "feature"))
    fates |= dict.fromkeys(unusable, Fate("kept", "not analysed"))
    if config.max_loss is None and config.target is not None:
        fates |= measurements.equivalent
    reduction = Reduction(fates, config.n_rows)
    # Of two equivalent columns, the second would only take the place of one that tells more.
    names = sorted(
        reduction.features,
        key=lambda n: (n in measurements.equivalent, -measurements.scores.get(n, 0)),
    )
    for rank, name in enumerate(names, 1):
        if config.n_features is not None and rank > config.n_features:
            fates[name] = Fate("dropped", "low rank", f"ranked {rank} of {len(names)}")
    return reduction


def _binnable(context: FitContext, reduction: Reduction) -> list[str]:
    """Without a target, the bins that nobody asked for are only for measurements."""
    config = context.config
    if config.target is not None or config.n_bins is not None or config.binner is not None:
        return reduction.features
    return [
        n
        for n in reduction.features
        if n not in context.screening.features or is_measurement(context, n)
    ]


def _compress(context: FitContext, reduction: Reduction) -> None:
    config, screening = context.config, context.screening
    if not config.pca:
        return
    redundant = (name for name, fate in screening.dropped.items() if fate.reason == "redundant")
    chosen = config.pca & {*reduction.features, *redundant} - config.categorical
    block = [
        f.name for f in context.dataset.schema if f.name in chosen and kind_of(f) is Kind.NUMBER
    ]
    if len(block) < 2:
        raise ParameterError(
            f"pca must match at least two number features, not {sorted(config.pca)}."
        )
    share = _PCA_SHARE if config.max_loss is None else 1 - min(config.max_loss or 1e-9, 0.04) / 4
    pca = PCA(share, standardize=True, columns=block, random_state=config.seed)
    reduction.set_pca(pca.fit(context.labelled))


def _fitted_binner(
    context: FitContext, reduction: Reduction, n_bins: int | None, experiment: "Experiment | None"
) -> Binner:
    """A copy of the user's binner, fitted to the float features or to those that it names."""
    config, dataset = context.config, context.labelled
    binner = clone(config.binner or QuantileBinner(n_bins or _DEFAULT_BINS, "mean"))
    if experiment is not None and config.binner_uses_target:
        dataset = experiment.training_rows()
    if reduction.pca is not None:
        dataset = reduction.pca.transform(dataset)
    names: Sequence[str] = []
    if (named := binner.named_columns(dataset.schema)) is not None:
        names = [name for name in named if name in reduction.features]
    elif config.binner or n_bins:
        names = [
            n
            for n in _binnable(context, reduction)
            if pa.types.is_floating(dataset.schema.field(n).type)
        ]
    if names := list(filter(config.may_bin, names)):
        return binner.set_params(columns=names).fit(dataset, config.target)
    binner.adopt(dataset.schema, config.target, {})
    return binner

"""What becomes of the features when the settings are applied as they were given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from sklearn.base import clone

from dask_reduce.base.labelled import KeepLabelled
from dask_reduce.core.columns import Kind, kind_of
from dask_reduce.errors import ParameterError
from dask_reduce.features.pca import PCA
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.pipeline.fates import Fate, matching
from dask_reduce.pipeline.fitting import Measurements, Screening, measure
from dask_reduce.pipeline.quality import Quality
from dask_reduce.values.binner import Binner
from dask_reduce.values.bins import Bins
from dask_reduce.values.quantile import QuantileBinner

_DEFAULT_BINS = 32
_PCA_SHARE = 0.95


@dataclass(frozen=True)
class Job:
    """One fit, after its first pass. `settings` is the `Reducer`."""

    settings: Any
    dataset: Dataset
    target: str | None
    seed: int
    #: The fates that needed no look at the rows.
    settled: dict[str, Fate]
    found: Screening

    @property
    def hive_keys(self) -> list[str]:
        """A learner sees these, but they are never changed."""
        return [name for name, fate in self.settled.items() if fate.reason == "hive key"]

    @property
    def labelled(self) -> Dataset:
        if self.target is None or self.found.labelled == self.found.rows:
            return self.dataset
        return Mapped(self.dataset, KeepLabelled(self.target))


@dataclass
class Choice:
    """`fates` has the features and any components, and `binner` at least those that are binned."""

    measured: Measurements
    fates: dict[str, Fate] = field(default_factory=dict)
    binner: Binner = field(default_factory=QuantileBinner)
    pca: PCA | None = None
    n_rows: int | None = None
    least_per_stratum: int = 1
    quality: Quality | None = None

    @property
    def features(self) -> list[str]:
        return [
            name for name, fate in self.fates.items() if fate.reason in ("feature", "component")
        ]

    def compress(self, pca: PCA) -> None:
        self.pca, (block, components) = pca, pca.loadings_.axes
        self.fates |= dict.fromkeys(
            map(str, block), Fate("compressed", "pca", f"one of {len(block)} columns")
        )
        self.fates |= dict.fromkeys(components, Fate("kept", "component"))

    def bin(self, binner: Binner) -> None:
        self.binner = binner
        for name in set(binner._bins) & set(self.features):
            self.fates[name] = Fate("binned", self.fates[name].reason, binner._describe(name))


def as_given(job: Job) -> Choice:
    settings, dataset = job.settings, job.labelled
    n_bins = settings.n_bins or _DEFAULT_BINS
    binner = settings.binner or QuantileBinner(n_bins, "mean")
    shares_passes = settings.binner is None and settings.pca is None
    choice = ranked(
        job, measure(job.dataset, job.target, job.found, n_bins if shares_passes else None)
    )
    if block := pca_block(job, [*choice.features, *job.found.redundant]):
        pca = PCA(_PCA_SHARE, standardize=True, columns=block, random_state=job.seed).fit(dataset)
        choice.compress(pca)
        dataset = pca.transform(dataset)
    if shares_passes:
        cuts, means = choice.measured.cuts, choice.measured.means
        bins = {name: Bins(cuts[name], means[name]) for name in choice.features if name in cuts}
        binner.adopt(dataset.schema, job.target, bins)
    else:
        binner = fitted_binner(binner, dataset, job.target, choice.features)
    choice.bin(binner)
    return choice


def ranked(job: Job, measured: Measurements) -> Choice:
    """Every feature stays, but for the twins and those beyond `n_features`."""
    choice, most = Choice(measured, n_rows=job.settings.n_rows), job.settings.n_features
    names = [name for name in job.found.features if name not in measured.dropped]
    choice.fates = dict.fromkeys(names, Fate("kept", "feature")) | measured.dropped
    for rank, name in enumerate(sorted(names, key=lambda n: -measured.scores.get(n, 0)), 1):
        if most is not None and rank > most:
            choice.fates[name] = Fate("dropped", "low rank", f"ranked {rank} of {len(names)}")
    return choice


def pca_block(job: Job, features: Sequence[str]) -> list[str]:
    schema, patterns = job.dataset.schema, job.settings.pca
    named = matching(schema, patterns)
    chosen = named & set(features)
    block = [f.name for f in schema if f.name in chosen and kind_of(f) is Kind.NUMBER]
    if named and len(block) < 2:
        raise ParameterError(f"pca={patterns!r} must match at least two number features.")
    return block


def fitted_binner(given: Binner, dataset: Dataset, target: Any, features: Sequence[str]) -> Binner:
    """A copy, fitted to the float features or to those that it names."""
    binner, schema = clone(given), dataset.schema
    if binner._names_columns:
        names = [name for name in binner._choose(schema, ()) if name in features]
    else:
        names = [name for name in features if pa.types.is_floating(schema.field(name).type)]
    if names:
        return binner.set_params(columns=names).fit(dataset, target)
    binner.adopt(schema, target, {})
    return binner

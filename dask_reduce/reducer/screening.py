"""The two passes that fit the main job.

Which columns of a very wide table may be redundant, as far as a few rows tell.

Columns that determine each other, such as a code and its name.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import Labelled, Target
from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.binning.representatives import bin_means, exact_means
from dask_reduce.core.grouping import By
from dask_reduce.core.params import require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.reducer.config import Config
from dask_reduce.reducer.fates import Fate, redundant_fates, uninformative_fate
from dask_reduce.reducer.one_to_one import OneToOneColumns, one_to_one_candidates
from dask_reduce.reducer.profiling import (
    TableProfile,
    number_columns,
    possibly_redundant,
    profile_table,
)
from dask_reduce.reducer.strata import strata_of, target_from_profile
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts
from dask_reduce.selection import information
from dask_reduce.summaries.bin_totals import BinTotals
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import Summary
from dask_reduce.summaries.weighted_points import Points


@dataclass
class Screening:
    """What the first pass finds."""

    rows: int
    labelled: int
    target: Target | None
    strata: By
    #: How many strata there are.
    n_strata: int
    starts: np.ndarray
    profiles: Mapping[str, ColumnProfile]
    correlation: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Columns that look like identifiers, or that another nearly equals. Where the loss is
    #: measured they stay features, and these fates only explain why one was dropped.
    provisional_fates: dict[str, Fate] = field(default_factory=dict)
    dropped: dict[str, Fate] = field(default_factory=dict)
    #: The candidates that remain, with points for the ordered ones.
    features: dict[str, Points | None] = field(default_factory=dict)
    #: Pairs of features that may determine each other.
    pairs: list[list[str]] = field(default_factory=list)


@dataclass
class Measurements:
    """What the second pass finds."""

    stratum_counts: StratumCounts
    cuts: dict[str, np.ndarray]
    means: dict[str, np.ndarray]
    scores: dict[str, float]
    #: Columns that are one to one with an earlier one.
    equivalent: dict[str, Fate]


def screen(dataset: Dataset, config: Config) -> Screening:
    """Describe each candidate, and drop those that need no model to judge them.

    A constant column tells a model nothing. Identifiers and near copies go only where the user has
    asked for no measurement. Without a target, nothing goes.
    """
    name, is_searching = config.target, config.max_loss is not None
    profiled = profile_table(dataset, name, config.candidates)
    require_rows(rows := int(profiled.starts[-1]))
    labelled, profiles = profiled.labelled, profiled.profiles
    target = None if name is None else target_from_profile(profiles[name])
    strata, n_strata = strata_of(target, profiles[target.name]) if target else (By(), 1)
    screening = Screening(rows, labelled, target, strata, n_strata, profiled.starts, profiles)
    for candidate in config.candidates:
        column = profiles[candidate]
        points = column.distribution.points() if column.distribution else None
        fate = uninformative_fate(column, points, labelled)
        if fate and fate.reason == "identifier" and candidate in config.categorical:
            fate = None
        if fate and target and (not is_searching or fate.reason == "constant"):
            screening.dropped[candidate] = fate
        else:
            screening.features[candidate] = points
            if fate:
                screening.provisional_fates[candidate] = fate
    if target is None:
        return screening
    ordered = {n: p for n, p in screening.features.items() if p and n not in config.categorical}
    if products := profiled.products or _wide_cross_products(
        dataset, name, profiled, ordered, is_searching
    ):
        screening.provisional_fates |= redundant_fates(products, ordered)
        if is_searching:
            screening.correlation = pd.DataFrame(products.correlation(), *[products.columns] * 2)
        else:
            screening.dropped |= screening.provisional_fates
    screening.features = {n: p for n, p in screening.features.items() if n not in screening.dropped}
    screening.pairs = one_to_one_candidates(
        [(profiles[n], p) for n, p in screening.features.items()], labelled
    )
    return screening


def _wide_cross_products(
    dataset: Dataset,
    target: str | None,
    profiled: TableProfile,
    names: Iterable[str],
    is_searching: bool,
) -> CrossProducts | None:
    """A search takes redundancy only as a hint, so it needs no pass to confirm it."""
    if profiled.row_sample is None:
        return None
    if (
        len(
            chosen := possibly_redundant(
                profiled.row_sample, number_columns(dataset.schema, [*names])
            )
        )
        < 2
    ):
        return None
    rows = read(profiled.row_sample) if is_searching else dataset
    (labelled,) = summarize(rows, Labelled(target, CrossProducts(chosen)), label="refine").compute()
    return labelled.summaries[0]


def measure(
    dataset: Dataset, config: Config, screening: Screening, n_bins: int | None
) -> Measurements:
    """With the cuts known, count bins by class, take exact bin means, and check the pairs.

    Floats get `n_bins` of equal count, if it is given.
    """
    target = config.target
    ordered = {name: points for name, points in screening.features.items() if points}
    floats = [name for name in ordered if pa.types.is_floating(dataset.schema.field(name).type)]
    floats = list(filter(config.may_bin, floats))
    ranked = {} if target is None else screening.features
    ranking = {
        name: information.ranking_cuts(ordered[name], screening.n_strata)
        for name in ranked
        if name in ordered
    }
    # Mostly the two sets of cuts are the same, and one count serves both.
    shared = {n for n, cuts in ranking.items() if len(cuts) + 1 == n_bins == information.BINS}
    cuts = {
        name: ranking[name] if name in shared else QuantileBinner(n_bins).cuts_for(ordered[name])
        for name in floats
        if n_bins
    }
    apart = {n: c for n, c in cuts.items() if not np.array_equal(c, ranking.get(n, [np.nan]))}
    by = screening.strata
    categories = [name for name in ranked if name not in ordered]
    counting: list[Summary] = [BinTotals(ranking, by), BinTotals(apart), Counts(categories, by)]
    if (
        partly_labelled := screening.labelled < screening.rows
    ):  # the wrapper makes a read hold every column
        counting = [Labelled(target, *counting)]
    stratum_counts, one_to_one, *counted = summarize(
        dataset, StratumCounts(by), OneToOneColumns(screening.pairs), *counting, label="measure"
    ).compute()
    totals, totals_apart, counts = counted[0].summaries if partly_labelled else counted
    means = {
        name: exact_means(
            totals_apart if name in apart else totals, name, bin_means(ordered[name], cuts[name])
        )
        for name in cuts
    }
    return Measurements(
        stratum_counts, cuts, means, _scores(ranked, totals, counts), one_to_one.fates()
    )


def _scores(names: Mapping[str, object], totals: BinTotals, counts: Counts) -> dict[str, float]:
    rows = counts.groups.rows
    return {
        name: information.of_bins(totals.state(name).counts.T, totals.groups.rows).score
        if name in totals.cuts
        else information.of_categories(counts.state(name), rows, np.arange(len(rows))).score
        for name in names
    }

"""The two passes that fit the main job."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.labelled import Labelled
from dask_reduce.cases.drawing import Census
from dask_reduce.core.checks import require_rows
from dask_reduce.core.groups import By
from dask_reduce.features import information
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.scanning import summarize, summarize_and_gather
from dask_reduce.graph.sources import read
from dask_reduce.graph.steps import Select
from dask_reduce.pipeline.fates import Fate, may_be_an_amount, redundant, uninformative
from dask_reduce.pipeline.strata import strata_of
from dask_reduce.pipeline.survey import Surveyed, numbers_among, survey
from dask_reduce.pipeline.suspects import suspects
from dask_reduce.pipeline.twins import Twins, possible_twins
from dask_reduce.summaries.base import Summary
from dask_reduce.summaries.bins import BinTotals, ByBins
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.points import Points
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.values.quantile import QuantileBinner
from dask_reduce.values.representatives import bin_means, exact_means


@dataclass
class Screening:
    """What the first pass finds."""

    rows: int
    labelled: int
    strata: By
    classes: int
    starts: np.ndarray
    profiles: Mapping[str, ColumnProfile]
    #: The rows with each value of the target, unless it is a measurement.
    target_counts: dict[Any, int] = field(default_factory=dict)
    correlation: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Features that another nearly equals. Without a search, they are among the `dropped`.
    redundant: dict[str, Fate] = field(default_factory=dict)
    dropped: dict[str, Fate] = field(default_factory=dict)
    #: The candidates that remain, with points for the ordered ones.
    features: dict[str, Points | None] = field(default_factory=dict)
    #: Pairs of features that may determine each other.
    pairs: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Measurements:
    """What the second pass finds."""

    census: Census
    cuts: dict[str, np.ndarray]
    means: dict[str, np.ndarray]
    scores: dict[str, float]
    dropped: dict[str, Fate]
    sample: Any = None


def screen(
    dataset: Dataset, target: str | None, candidates: Sequence[str], searching: bool
) -> Screening:
    """Drop the constant, the identifier-like and the redundant candidates, in that order.

    A search is left to judge those of which only a model can tell.
    """
    seen = survey(dataset, target, candidates)
    require_rows(rows := int(seen.starts[-1]))
    labelled, profiles = seen.labelled, seen.profiles
    strata, classes = (By(), 1) if target is None else strata_of(profiles[target], labelled)
    result = Screening(rows, labelled, strata, classes, seen.starts, profiles)
    if target is not None and not isinstance(strata, ByBins):
        result.target_counts = _value_counts(profiles[target])
    for name in candidates:
        column = profiles[name]
        points = column.distribution.points() if column.distribution else None
        fate = uninformative(column, points, labelled)
        if not fate or (searching and may_be_an_amount(points)):
            result.features[name] = points
        else:
            result.dropped[name] = fate
    ordered = {n: p for n, p in result.features.items() if p}
    if products := seen.products or _suspects_products(dataset, target, seen, ordered, searching):
        result.redundant = redundant(products, ordered)
        if searching:
            result.correlation = pd.DataFrame(products.correlation(), *[products.columns] * 2)
        else:
            result.dropped |= result.redundant
    result.features = {n: p for n, p in result.features.items() if n not in result.dropped}
    result.pairs = possible_twins([(profiles[n], p) for n, p in result.features.items()], labelled)
    return result


def _suspects_products(
    dataset: Dataset, target: str | None, seen: Surveyed, names: Iterable[str], searching: bool
) -> CrossProducts | None:
    """A search takes redundancy only as a hint, so it needs no pass to confirm it."""
    if seen.glance is None:
        return None
    if len(chosen := suspects(seen.glance, numbers_among(dataset.schema, [*names]))) < 2:
        return None
    rows = read(seen.glance) if searching else dataset
    (found,) = summarize(rows, Labelled(target, CrossProducts(chosen)), label="refine").compute()
    return found.summaries[0]


def _value_counts(column: ColumnProfile) -> dict[Any, int]:
    if column.counts:
        return dict(zip(column.counts.keys[0].to_pylist(), column.counts.counts[:, 0], strict=True))
    assert column.distribution is not None
    points = column.distribution.points()
    return dict(zip(points.values.tolist(), points.weights, strict=True))


def measure(
    dataset: Dataset,
    target: str | None,
    found: Screening,
    n_bins: int | None,
    *sampling: Summary,
) -> Measurements:
    """With the cuts known, count bins by class, take exact bin means, and check the pairs.

    Floats get `n_bins` of equal count, if it is given. The same read may draw a sample.
    """
    if sampling:
        dataset = Mapped(dataset, Select(dataset.schema.names), found.starts)
    ordered = {name: points for name, points in found.features.items() if points}
    floats = [name for name in ordered if pa.types.is_floating(dataset.schema.field(name).type)]
    ranked = {} if target is None else found.features
    ranking = {
        name: information.ranking_cuts(ordered[name], found.classes)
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
    by = found.strata
    categories = [name for name in ranked if name not in ordered]
    counting: list[Summary] = [BinTotals(ranking, by), BinTotals(apart), Counts(categories, by)]
    if partly_labelled := found.labelled < found.rows:  # the wrapper makes a read hold every column
        counting = [Labelled(target, *counting)]
    census, twins, *seen = summarize_and_gather(
        dataset, Census(by), Twins(found.pairs), *counting, *sampling, label="measure"
    )
    counted, drawn = seen[: len(counting)], seen[len(counting) :]
    totals, totals_apart, counts = counted[0].summaries if partly_labelled else counted
    means = {
        name: exact_means(
            totals_apart if name in apart else totals, name, bin_means(ordered[name], cuts[name])
        )
        for name in cuts
    }
    scores, samples = _scores(ranked, totals, counts), [each.result() for each in drawn]
    return Measurements(census, cuts, means, scores, twins.fates(), *samples)


def _scores(names: Mapping[str, object], totals: BinTotals, counts: Counts) -> dict[str, float]:
    rows = counts.groups.rows
    return {
        name: information.of_bins(totals.state(name).counts.T, totals.groups.rows).score
        if name in totals.cuts
        else information.of_categories(counts.state(name), rows, np.arange(len(rows))).score
        for name in names
    }

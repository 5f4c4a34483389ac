"""The two passes that fit the main job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dask_reduce.base.labelled import Labelled
from dask_reduce.cases.drawing import Census
from dask_reduce.core.checks import require_rows
from dask_reduce.core.columns import Kind, kind_of
from dask_reduce.core.groups import By
from dask_reduce.features import information
from dask_reduce.graph.dataset import Dataset
from dask_reduce.graph.scanning import summarize
from dask_reduce.pipeline.fates import Fate, redundant, uninformative
from dask_reduce.pipeline.strata import strata_of
from dask_reduce.pipeline.survey import Survey
from dask_reduce.pipeline.twins import Twins, possible_twins
from dask_reduce.summaries.base import Summary
from dask_reduce.summaries.bins import BinTotals
from dask_reduce.summaries.counts import Counts
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.points import Points
from dask_reduce.values.binner import Binner
from dask_reduce.values.representatives import bin_means, exact_means


@dataclass
class Screening:
    """What the first pass finds."""

    rows: int
    labelled: int
    strata: By
    classes: int
    dropped: dict[str, Fate] = field(default_factory=dict)
    #: The candidates that remain, with points for the ordered ones.
    features: dict[str, Points | None] = field(default_factory=dict)
    #: Pairs of those that may determine each other.
    pairs: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class Measurements:
    """What the second pass finds."""

    census: Census
    cuts: dict[str, np.ndarray]
    means: dict[str, np.ndarray]
    scores: dict[str, float]
    dropped: dict[str, Fate]


def screen(dataset: Dataset, target: str | None, candidates: Sequence[str]) -> Screening:
    """Drop the constant, the identifier-like and the redundant candidates, in that order."""
    numbers = [name for name in candidates if kind_of(dataset.schema.field(name)) is Kind.NUMBER]
    summaries: list[Summary] = [Survey([*candidates] if target is None else [*candidates, target])]
    summaries += [CrossProducts(numbers)] * (len(numbers) > 1)
    (seen,) = summarize(dataset, Labelled(target, *summaries), label="survey").compute()
    require_rows(seen.rows)
    survey, *products = seen.summaries
    labelled = int(survey.groups.rows.sum())
    strata, classes = (By(), 1) if target is None else strata_of(survey.state(target), labelled)
    result = Screening(seen.rows, labelled, strata, classes)
    for name in candidates:
        column = survey.state(name)
        points = column.distribution.points() if column.distribution else None
        if fate := uninformative(column, points, labelled):
            result.dropped[name] = fate
        else:
            result.features[name] = points
    if products:
        ordered = {name: points for name, points in result.features.items() if points}
        result.dropped |= redundant(products[0], list(ordered), ordered)
    result.features = {n: p for n, p in result.features.items() if n not in result.dropped}
    columns = [(survey.state(name), points) for name, points in result.features.items()]
    result.pairs = possible_twins(columns, labelled)
    return result


def measure(
    dataset: Dataset, target: str | None, found: Screening, binner: Binner | None
) -> Measurements:
    """With the cuts known, count bins by class, take exact bin means, and check the pairs."""
    ordered = {name: points for name, points in found.features.items() if points}
    floats = [name for name in ordered if pa.types.is_floating(dataset.schema.field(name).type)]
    cuts = {name: binner.cuts_for(ordered[name]) for name in floats} if binner else {}
    ranked = {} if target is None else found.features
    ranking = {
        name: information.ranking_cuts(ordered[name], found.classes)
        for name in ranked
        if name in ordered
    }
    # Mostly the two sets of cuts are the same, and one count serves both.
    apart = {n: c for n, c in cuts.items() if not np.array_equal(c, ranking.get(n, [np.nan]))}
    by = found.strata
    categories = [name for name in ranked if name not in ordered]
    summaries = Labelled(target, BinTotals(ranking, by), BinTotals(apart), Counts(categories, by))
    census, twins, seen = summarize(
        dataset, Census(by), Twins(found.pairs), summaries, label="measure"
    ).compute()
    totals, totals_apart, counts = seen.summaries
    means = {
        name: exact_means(
            totals_apart if name in apart else totals, name, bin_means(ordered[name], cuts[name])
        )
        for name in cuts
    }
    return Measurements(census, cuts, means, _scores(ranked, totals, counts), twins.fates())


def _scores(names: Mapping[str, object], totals: BinTotals, counts: Counts) -> dict[str, float]:
    rows = counts.groups.rows
    return {
        name: information.of_bins(totals.state(name).counts.T, totals.groups.rows).score
        if name in totals.cuts
        else information.of_categories(counts.state(name), rows, np.arange(len(rows))).score
        for name in names
    }

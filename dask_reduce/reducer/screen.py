"""The two passes that fit the main job.

Which columns of a very wide table may be redundant, as far as a few rows tell.

Columns that determine each other, such as a code and its name.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.base.target import Labelled, Target
from dask_reduce.binning.methods.quantile import QuantileBinner
from dask_reduce.binning.representatives import bin_means, exact_means
from dask_reduce.core.batch import Batch
from dask_reduce.core.grouping import By, Keys, Tally, canonical, unite
from dask_reduce.core.matrix import Columns
from dask_reduce.core.params import require_rows
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.reducer.config import Config
from dask_reduce.reducer.decisions import Fate, redundant, uninformative
from dask_reduce.reducer.strata import strata_of, target_of
from dask_reduce.reducer.survey import Surveyed, numbers_among, survey
from dask_reduce.sampling.bottom_k_out_of_core import StratumCounts
from dask_reduce.selection import information
from dask_reduce.summaries.bin_totals import BinTotals
from dask_reduce.summaries.counts import EXACT_BYTES, Counts
from dask_reduce.summaries.covariance import CrossProducts
from dask_reduce.summaries.profile import ColumnProfile
from dask_reduce.summaries.summary import MAX_GROUPS, Summary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, Points

#: Far below the correlation of a redundant pair, to allow for the luck of a few rows.
_LEAST_CORRELATION = 0.9
#: A column with fewer values off its median cannot be cleared by the rows at hand.
_LEAST_EVIDENCE = 30
_BLOCK = 500  # columns


def suspects(glance: pa.Table, names: Sequence[str]) -> list[str]:
    """Those of some number columns that move with another, or hardly move at all.

    Values miss a pair in which one has a stray outlier, and ranks one with noise on its ties.
    """
    if len(names) < 2 or glance.num_rows < _LEAST_EVIDENCE:
        return list(names)
    columns = Columns(Batch.of(glance, glance.schema), names)
    values = np.empty((len(names), glance.num_rows))
    columns.centre(slice(None), columns.typical_values(), None, values)
    suspect = np.count_nonzero(values, axis=1) < _LEAST_EVIDENCE
    for form in (np.nan_to_num(values), pd.DataFrame(values.T).rank().to_numpy().T):
        units = _of_length_one(form)
        for start in range(0, len(units), _BLOCK):
            products = np.triu(units[start : start + _BLOCK] @ units[start:].T, 1)
            close = np.abs(products) >= _LEAST_CORRELATION
            suspect[start : start + _BLOCK] |= close.any(axis=1)
            suspect[start:] |= close.any(axis=0)
    return [name for name, chosen in zip(names, suspect, strict=True) if chosen]


def _of_length_one(rows: np.ndarray) -> np.ndarray:
    """Centred too, so that their products are correlations."""
    tiny = np.finfo(float).tiny
    rows = (rows / np.abs(rows).max(axis=1, keepdims=True, initial=tiny)).astype(np.float32)
    rows -= rows.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


#: Any two all-distinct columns determine each other, so values must repeat this much.
_ROWS_PER_VALUE = 10
_ESTIMATES_AGREE = 1.06

#: Columns that are one to one so far, each with its distinct values in the same order.
_Class = dict[str, pa.Array]


def possible_twins(
    columns: Sequence[tuple[ColumnProfile, Points | None]], rows: int
) -> list[list[str]]:
    """Sets of columns, in order, whose values occur equally often, as far as the survey knows."""
    alike: dict[Any, list[tuple[str, int]]] = defaultdict(list)
    for column, points in columns:
        sizes = column.sizes(rows, points)
        distinct = sizes["distinct"] + (sizes["nulls"] > 0)
        if pa.types.is_floating(column.field.type) or distinct * _ROWS_PER_VALUE > rows:
            continue
        counts = None
        if sizes["exact"] and distinct < EXACT_VALUES:
            each: Any = column.counts.counts if column.counts else points and points.weights
            counts = (
                np.sort(np.append(each, [sizes["nulls"]] * (sizes["nulls"] > 0)))
                .astype(int)
                .tobytes()
            )
        alike[counts].append((column.field.name, distinct))
    return [names for group in alike.values() for names in _agreeing(group) if len(names) > 1]


def _agreeing(columns: Sequence[tuple[str, int]]) -> Iterator[list[str]]:
    """The columns, parted wherever their sorted counts of distinct values leave a gap."""
    counts = np.array([distinct for _, distinct in columns])
    order = counts.argsort()
    gaps = np.flatnonzero(counts[order[1:]] > _ESTIMATES_AGREE * counts[order[:-1]]) + 1
    for run in np.split(order, gaps):
        yield [columns[i][0] for i in np.sort(run)]


class Twins(Summary):
    """Classes of columns that are one to one, found by partition refinement.

    Number each column's values in order of appearance. Two columns are one to one exactly if they
    get the same numbers, so no pair of columns is ever compared.
    """

    def __init__(self, candidates: Sequence[Sequence[str]]) -> None:
        self.columns = list(itertools.chain(*candidates))
        self.classes: list[_Class] = [dict.fromkeys(names, pa.nulls(0)) for names in candidates]

    def update(self, batch: Batch) -> None:
        found: list[_Class] = []
        for known in self.classes:
            found += _refined((name, *_numbered(batch.stored(name))) for name in known)
        self._include(found)

    def merge(self, other: Self) -> None:
        self._include(other.classes)

    def _include(self, classes: Sequence[_Class]) -> None:
        """Keep together the columns that are so on both sides, and stay so over both."""
        theirs = {name: number for number, other in enumerate(classes) for name in other}
        refined: list[_Class] = []
        for known in self.classes:
            shared: dict[int, list[str]] = defaultdict(list)
            for name in filter(theirs.__contains__, known):
                shared[theirs[name]].append(name)
            for number, names in shared.items():
                refined += _refined(
                    (name, *unite((known[name],), (classes[number][name],))) for name in names
                )
        self.classes = refined

    def fates(self) -> dict[str, Fate]:
        """Of each set of twins, all but the first."""
        return {
            name: Fate("dropped", "equivalent", f"one to one with {first}", first)
            for first, *others in self.classes
            for name in others
        }


def _numbered(array: pa.Array) -> tuple[Keys, np.ndarray]:
    """The distinct values in order of appearance, and each row's place among them."""
    tally = Tally.of([array])
    firsts = np.full(len(tally.counts), len(array))
    np.minimum.at(firsts, tally.codes, np.arange(len(array)))
    order = firsts.argsort()
    places = order.argsort().astype(np.min_scalar_type(len(order)))
    return (canonical(tally.keys[0].take(order)),), places.take(tally.codes)


def _refined(columns: Iterator[tuple[str, Keys, np.ndarray]]) -> list[_Class]:
    """The classes of columns with the same numbers. A column too large to check is in none."""
    classes: dict[bytes, _Class] = defaultdict(dict)
    for name, (values,), numbers in columns:
        if len(values) <= MAX_GROUPS and values.nbytes <= EXACT_BYTES:
            classes[numbers.tobytes()][name] = values
    return [members for members in classes.values() if len(members) > 1]


@dataclass
class Screening:
    """What the first pass finds."""

    rows: int
    labelled: int
    target: Target | None
    strata: By
    #: How many strata there are.
    classes: int
    starts: np.ndarray
    profiles: Mapping[str, ColumnProfile]
    correlation: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Columns that look like identifiers, or that another nearly equals. Where the loss is
    #: measured they stay features, and these fates only explain why one was dropped.
    suspected: dict[str, Fate] = field(default_factory=dict)
    dropped: dict[str, Fate] = field(default_factory=dict)
    #: The candidates that remain, with points for the ordered ones.
    features: dict[str, Points | None] = field(default_factory=dict)
    #: Pairs of features that may determine each other.
    pairs: list[list[str]] = field(default_factory=list)


@dataclass
class Measurements:
    """What the second pass finds."""

    census: StratumCounts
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
    name, measured = config.target, config.max_loss is not None
    seen = survey(dataset, name, config.candidates)
    require_rows(rows := int(seen.starts[-1]))
    labelled, profiles = seen.labelled, seen.profiles
    target = None if name is None else target_of(profiles[name])
    strata, classes = strata_of(target, profiles[target.name]) if target else (By(), 1)
    result = Screening(rows, labelled, target, strata, classes, seen.starts, profiles)
    for candidate in config.candidates:
        column = profiles[candidate]
        points = column.distribution.points() if column.distribution else None
        fate = uninformative(column, points, labelled)
        if fate and fate.reason == "identifier" and candidate in config.categorical:
            fate = None
        if fate and target and (not measured or fate.reason == "constant"):
            result.dropped[candidate] = fate
        else:
            result.features[candidate] = points
            result.suspected |= {candidate: fate} if fate else {}
    if target is None:
        return result
    ordered = {n: p for n, p in result.features.items() if p and n not in config.categorical}
    if products := seen.products or _suspects_products(dataset, name, seen, ordered, measured):
        result.suspected |= redundant(products, ordered)
        if measured:
            result.correlation = pd.DataFrame(products.correlation(), *[products.columns] * 2)
        else:
            result.dropped |= result.suspected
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


def measure(dataset: Dataset, config: Config, found: Screening, n_bins: int | None) -> Measurements:
    """With the cuts known, count bins by class, take exact bin means, and check the pairs.

    Floats get `n_bins` of equal count, if it is given.
    """
    target = config.target
    ordered = {name: points for name, points in found.features.items() if points}
    floats = [name for name in ordered if pa.types.is_floating(dataset.schema.field(name).type)]
    floats = list(filter(config.may_bin, floats))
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
    census, twins, *counted = summarize(
        dataset, StratumCounts(by), Twins(found.pairs), *counting, label="measure"
    ).compute()
    totals, totals_apart, counts = counted[0].summaries if partly_labelled else counted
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

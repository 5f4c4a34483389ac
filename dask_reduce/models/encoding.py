"""Encodings that a learner fits to its training rows: quantile bins, and target encoding.

`fit_codings` combines the two into the matrix of bytes that XGBoost is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.engine.runtime import trim_heaps
from dask_reduce.models.inputs import Examples, Input
from dask_reduce.models.learner import Standardized
from dask_reduce.summaries.bin_totals import bin_codes
from dask_reduce.summaries.summary import grown

_QUANTILES, _SORTED_ROWS = 244, 100_000
#: Extra cuts near both ends, where a rare class often lies.
_TAILS = np.array([2.0**-9, 2.0**-10, 2.0**-12, 2.0**-14])
_MOST_GOALS, _MOST_LEVELS = 8, 250_000
FOLDS = 5
#: A level with fewer rows gets out-of-fold means, since a row's own label would show in its mean.
_FREQUENT = 1000
#: A category with up to this many levels needs no target means.
_FEW_LEVELS = 16
#: Of a larger category, the commonest levels with so many rows get codes of their own.
_LEVEL_ROWS, _MOST_CODES = 50, 255
#: How many of a column's values, from all chunks together, are kept to find its quantiles.
_SKETCHED_CELLS, _MOST_SKETCHED = 8_000_000, 100_000
#: With many inputs, searching their histograms takes most of the time, so each gets fewer bins.
_WIDE_INPUTS, _WIDE_CUTS = 200, 48


def quantile_cuts(values: np.ndarray) -> np.ndarray:
    """At most 254 cuts, midway between values. A very common value takes only one bin."""
    some = values[:: len(values) // _SORTED_ROWS + 1]
    ends = [np.fmin.reduce(values), np.fmax.reduce(values)] if len(values) else []
    distinct, counts = np.unique(np.append(some, ends), return_counts=True)
    known = ~np.isnan(distinct)
    distinct, counts = distinct[known].astype(np.float64), counts[known]
    if len(distinct) > _QUANTILES:
        running = np.minimum(counts, counts.sum() / _QUANTILES).cumsum()
        shares = np.r_[_TAILS, np.arange(1, _QUANTILES) / _QUANTILES, 1 - _TAILS]
        lower = np.unique(running[:-2].searchsorted(shares * running[-1]))
        return (distinct[lower] + distinct[lower + 1]) / 2
    return (distinct[:-1] + distinct[1:]) / 2


def quantile_codes(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Each value's bin, from 1. Null is 0: XGBoost is much slower on a matrix with gaps."""
    codes = bin_codes(values.astype(np.float64), cuts).astype(np.uint8)
    codes += 1
    codes[np.isnan(values)] = 0
    return codes


def goal_table(classes: int) -> np.ndarray:
    """For each class, the numbers that are averaged to encode a category.

    Few classes get indicators. Many get a fixed random code, so that every class still counts.
    """
    if classes <= _MOST_GOALS + 1:
        return np.eye(classes, dtype=np.float32)[:, 1:]
    return (np.random.default_rng(0).random((classes, _MOST_GOALS)) < 0.5).astype(np.float32)


@dataclass(frozen=True)
class Levels:
    """One category column's target encoding: each level's mean target, shrunk to the overall mean.

    The strength of the shrinkage is the ratio of the variance within levels to that between them,
    estimated by the method of moments.
    """

    #: The levels' hashes, the commonest first. One more place, the last, takes unseen levels.
    hashes: np.ndarray
    #: By (level, fold, goal), measured from the overall mean. Only training rows have folds.
    means: np.ndarray

    def places(self, values: np.ndarray) -> np.ndarray:
        found = pc.index_in(pa.array(values), pa.array(self.hashes))
        return found.fill_null(len(self.hashes)).to_numpy()

    def cells(self, places: np.ndarray, rows: Examples) -> np.ndarray:
        """Each row's place in each of the `tables`."""
        folds = self.means.shape[1]
        return places if folds == 1 else places * folds + (rows.units % folds).astype(np.int32)

    @property
    def tables(self) -> np.ndarray:
        """For each goal, the means of all cells."""
        return self.means.reshape(-1, self.means.shape[2]).T

    def to_json(self) -> dict[str, Any]:
        return {"hashes": self.hashes.tolist(), "means": self.means.tolist()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(np.array(saved["hashes"], np.uint32), np.array(saved["means"], np.float32))


class LevelTotals:
    """Gathers what `Levels` are made from, a chunk of rows at a time."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.hashes = np.empty(0, np.uint32)
        #: By (level, fold): the weight, then the weighted sum of each goal.
        self.totals = np.zeros((0, FOLDS, 1 + (goal_table(classes).shape[1] if classes else 1)))
        self.squares = np.zeros(self.totals.shape[2] - 1)

    def add(self, values: np.ndarray, rows: Examples) -> None:
        """The weights should average 1, and a number target should be standardized."""
        coded = pa.array(np.r_[self.hashes, values]).dictionary_encode()
        cells = coded.indices.to_numpy()[len(self.hashes) :] * FOLDS + rows.units % FOLDS
        self.hashes = coded.dictionary.to_numpy()
        self.totals = grown(self.totals, len(self.hashes))
        goals = (
            [g[rows.target] for g in goal_table(self.classes).T] if self.classes else [rows.target]
        )
        for i, amounts in enumerate([rows.weights, *(goal * rows.weights for goal in goals)]):
            sums = np.bincount(cells, amounts, len(self.hashes) * FOLDS)
            self.totals[:, :, i] += sums.reshape(-1, FOLDS)
        self.squares += [np.square(goal, dtype=np.float64) @ rows.weights for goal in goals]
        if len(self.hashes) > 2 * _MOST_LEVELS:
            self._keep_commonest()

    def _keep_commonest(self) -> None:
        order = np.lexsort((self.hashes, -self.counts))[:_MOST_LEVELS]
        self.hashes, self.totals = self.hashes[order], self.totals[order]

    @property
    def counts(self) -> np.ndarray:
        return self.totals[:, :, 0].sum(axis=1)

    def levels(self) -> tuple[Levels, Levels]:
        """The encoding for the training rows, and that for all other rows."""
        self._keep_commonest()
        totals = grown(self.totals, len(self.hashes) + 1)
        fold_counts, weight = totals[:, :, :1], totals[:, :, 0].sum()
        mean = totals[:, :, 1:].sum(axis=(0, 1)) / weight
        fold_sums = totals[:, :, 1:] - fold_counts * mean
        counts, sums = (part.sum(axis=1, keepdims=True) for part in (fold_counts, fold_sums))
        variance = self.squares / weight - mean**2
        between = (sums**2 / np.maximum(counts, 1e-30)).sum(axis=(0, 1)) - len(counts) * variance
        shrinkage = np.clip(variance * weight / np.maximum(between, 1e-30), 1, 1000)
        rare = counts < _FREQUENT
        out_of_fold = (sums - rare * fold_sums) / (counts - rare * fold_counts + shrinkage)
        return (
            Levels(self.hashes, out_of_fold.astype(np.float32)),
            Levels(self.hashes, (sums / (counts + shrinkage)).astype(np.float32)),
        )


@dataclass(frozen=True)
class InputCoding:
    """One input as columns of bytes.

    A number becomes its quantile bin. A small category becomes its level. A large one becomes the
    quantile bins of its target means, and then its level.
    """

    key: Input
    #: The cuts of each ordered column.
    cuts: Sequence[np.ndarray]
    levels: Levels | None = None
    #: How many levels have codes of their own. The others share one.
    named: int = 0

    def columns(self, rows: Examples) -> list[np.ndarray]:
        values = rows.columns[self.key]
        if self.levels is None:
            return [quantile_codes(values, self.cuts[0])]
        places = self.levels.places(values)
        cells = self.levels.cells(places, rows)
        pairs = zip(self.levels.tables, self.cuts, strict=False)
        columns = [quantile_codes(means, cuts)[cells] for means, cuts in pairs]
        if self.named:
            columns.append(np.minimum(places, self.named).astype(np.uint8))
        return columns

    @property
    def layout(self) -> list["Slot"]:
        slots = [Slot("q", len(cuts) + 1, False) for cuts in self.cuts]
        return [*slots, Slot("c", self.named, bool(slots))] if self.named else slots


@dataclass(frozen=True)
class Slot:
    """One column of the matrix."""

    #: XGBoost's name for ordered or categorical.
    feature_type: str
    greatest_code: int
    #: Whether it holds the levels of a large category.
    large: bool


def fit_codings(chunks: Standardized) -> tuple[list[InputCoding], list[InputCoding]]:
    """The codings for these training rows, and those for all other rows. It takes one pass."""
    inputs = list(chunks[0].columns)
    totals = {key: LevelTotals(len(chunks.shares)) for key in inputs if key.is_category}
    samples: dict[Input, list[np.ndarray]] = {key: [] for key in inputs}
    stride = chunks.rows // min(_SKETCHED_CELLS // len(inputs) + 1000, _MOST_SKETCHED) + 1
    ends, start = dict.fromkeys(inputs, np.array([np.nan, np.nan], np.float32)), 0
    for chunk in chunks:
        for key, values in chunk.columns.items():
            samples[key].append(values[start::stride].copy())
            if key.is_category:
                totals[key].add(values, chunk)
            else:  # the least and greatest values may be too rare to be sampled
                both = np.append(values, ends[key])
                ends[key] = np.array([np.fmin.reduce(both), np.fmax.reduce(both)])
        start = (start - len(chunk)) % stride
        del chunk, values  # or they would be held beside the next chunk
    if len(chunks) > 1:
        trim_heaps()
    for_training, for_others = [], []
    for key in inputs:
        sample = np.concatenate(samples.pop(key))
        if not key.is_category:
            fine = quantile_cuts(np.append(sample, ends[key]))
            step = len(fine) // _WIDE_CUTS + 1 if len(inputs) > _WIDE_INPUTS else 1
            for_training.append(InputCoding(key, [fine[step // 2 :: step]]))
            for_others.append(for_training[-1])
            continue
        out_of_fold, levels = totals[key].levels()
        cuts, named = [], len(levels.hashes)
        if named > _FEW_LEVELS:
            means = out_of_fold.means[levels.places(sample), np.arange(len(sample)) % FOLDS]
            cuts = [quantile_cuts(goal) for goal in means.T]
            named = min(int(np.count_nonzero(totals[key].counts >= _LEVEL_ROWS)), _MOST_CODES)
        for_training.append(InputCoding(key, cuts, out_of_fold, named))
        for_others.append(InputCoding(key, cuts, levels, named))
    return for_training, for_others


def matrix_of(codings: Sequence[InputCoding], rows: Examples) -> np.ndarray:
    return np.stack([column for coding in codings for column in coding.columns(rows)], axis=1)

"""What the binners that use a class share.

What the binners that judge all columns together share.

Splitting a class histogram in two, and each half again.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from dask_reduce.base.plan import Field, Fields, record
from dask_reduce.base.target import MAX_CLASSES, class_slots, with_target
from dask_reduce.binning.base import MAX_BINS, Binner, Fitting
from dask_reduce.binning.merging import doubtful_merged, least_informative_merged
from dask_reduce.binning.splits import midpoints
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import whole_number
from dask_reduce.errors import ParameterError
from dask_reduce.roughsets.consistency import Consistency, Granules, View, fingerprints
from dask_reduce.sampling.bottom_k_in_memory import BottomK, bounded_sample
from dask_reduce.sampling.random_keys import seed_of
from dask_reduce.stats.entropy import loss_of_merging
from dask_reduce.summaries.histograms import ClassPoints
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, RANK_ERROR, Points


class Histogram(NamedTuple):
    """The rows that have a class, in cells: one for each value, or for a run of values."""

    #: By (cell, class), the cells ascending.
    counts: np.ndarray
    #: The cut between each cell and the next.
    cuts: np.ndarray
    #: How many rows the ranks may be off by.
    error: int
    #: How many rows of each class that error may have moved, if more than chance moves them.
    slack: np.ndarray | None = None

    @classmethod
    def of(cls, points: Points, classes: np.ndarray) -> Self:
        """`classes` are the slots to count."""
        if not points.count:
            return cls(np.zeros((0, len(classes)), np.int64), np.empty(0), 0)
        cuts, fine = midpoints(points.values), points.weights
        if not points.exact or len(fine) > EXACT_VALUES:
            points = points.coarsened((int(RANK_ERROR * points.count) - points.error) // 2, 0)
            cuts = cuts[fine.cumsum().searchsorted(points.weights.cumsum()[:-1])]
        assert points.classes is not None
        counts = points.classes
        if unmet := max(classes.max() + 1 - counts.shape[1], 0):
            counts = np.pad(counts, ((0, 0), (0, unmet)))
        counts = counts.take(classes, axis=1)
        (kept,) = np.nonzero(counts @ np.ones(len(classes), np.int64))
        if len(kept) < len(counts):  # some values have only rows without a class
            cuts = midpoints(points.values[kept]) if points.exact else cuts[kept[:-1]]
            counts = counts[kept]
        return cls(counts, cuts, points.error)

    def trusted(self, splits: np.ndarray) -> np.ndarray:
        """Without the splits that files of unlike class shares could have made."""
        if self.slack is None or not len(splits):
            return splits
        return doubtful_merged(self.counts, splits, self.slack)


def histograms_of(
    summary: ColumnSummary, points: Mapping[str, Points]
) -> Iterator[tuple[str, Histogram]]:
    assert isinstance(summary, ClassPoints)
    classes = class_slots(summary.groups, allow_one=True)
    unevenness, rows = summary.unevenness()[classes], summary.groups.rows[classes]
    for name, column in points.items():
        histogram = Histogram.of(column, classes)
        slack = histogram.error * unevenness
        # Below the chance variation of a cell, the method's own test is enough.
        doubtful = histogram.error and np.any(slack**2 * len(histogram.counts) > rows)
        yield name, histogram._replace(slack=slack) if doubtful else histogram


class SupervisedBinner(Binner):
    """A method is its rule for splitting a histogram: `counts[value, class]`, values ascending."""

    _default_bins: ClassVar[Any] = None
    _other_bins: ClassVar[tuple[Any, ...]] = (None,)
    #: Whether a cut claims a real difference, so that the summary's error must not make one.
    _tests_cuts: ClassVar[bool] = True

    def __init__(
        self, n_bins: Any = None, output: str = "code", *, columns: Any = None, special: Any = None
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)

    def _splits(self, counts: np.ndarray, most_bins: int) -> np.ndarray:
        """The first value of each bin but the first. Bins beyond `most_bins` are merged later."""
        raise NotImplementedError

    def check_fit(self, y: Any) -> None:
        super().check_fit(y)
        if y is None:
            raise ParameterError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Give the class column's name, or an array."
            )

    def begin_fit(self, X: Any, y: Any) -> Fitting:
        fitting = super().begin_fit(X, y)
        dataset, target = with_target(X, fitting.dataset, y)
        return replace(fitting, dataset=dataset, target=target)

    def summary_for(self, fitting: Fitting) -> ColumnSummary:
        return ClassPoints(fitting.names, fitting.target, MAX_CLASSES + 1)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, Points]
    ) -> dict[str, np.ndarray]:
        cuts = {}
        for name, histogram in histograms_of(summary, points):
            counts, most = histogram.counts, fitting.n_bins[name] or MAX_BINS
            splits = self._splits(counts, most) if len(counts) > 1 else np.empty(0, np.int64)
            if histogram.error and self._tests_cuts:
                splits = _without_blur(counts, histogram.trusted(splits), 3 * histogram.error)
            cuts[name] = histogram.cuts[limited(counts, splits, most) - 1]
        return cuts

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def limited(counts: np.ndarray, splits: np.ndarray, most_bins: int) -> np.ndarray:
    """At most `most_bins` bins, by merging the neighbours that lose the least information."""
    return (
        least_informative_merged(counts, splits, most_bins) if len(splits) >= most_bins else splits
    )


def _without_blur(counts: np.ndarray, splits: np.ndarray, blur: int) -> np.ndarray:
    """Pooled points mix the rows on both sides of a sharp edge, which must not make a bin.

    Such a bin has under `blur` rows, and class shares between those of its neighbours.
    """
    while len(splits) > 1:
        bins = np.add.reduceat(counts, np.r_[0, splits])
        rows = bins.sum(axis=1, keepdims=True)
        shares, chance = bins / rows, 1.5 / np.sqrt(rows[1:-1])
        low, high = np.minimum(shares[:-2], shares[2:]), np.maximum(shares[:-2], shares[2:])
        between = np.all((shares[1:-1] > low - chance) & (shares[1:-1] < high + chance), axis=1)
        (blurred,) = np.nonzero(between & (rows[1:-1, 0] < blur))
        if not len(blurred):
            break
        edges = np.union1d(blurred, blurred + 1)
        splits = np.delete(splits, min(edges, key=lambda i: loss_of_merging(bins[i], bins[i + 1])))
    return splits


#: For each column, the first cell of each bin but the first.
Splits = dict[str, np.ndarray]
MAX_SAMPLE_ROWS = 1_000_000


@dataclass(frozen=True)
class Rows:
    """A sample. Each value is the number of its histogram's cell, or else a negative code."""

    points: dict[str, np.ndarray]
    classes: np.ndarray
    #: The consistency of the values before binning.
    raw: Consistency
    #: Whether these are all the rows that have a class.
    whole: bool

    @classmethod
    def of(cls, sample: BottomK, fitting: Fitting, histograms: Mapping[str, Histogram]) -> Self:
        table = sample.result()
        points = {
            name: replace(blank, cuts=histograms[name].cuts).keys(one_chunk(table.column(name)))
            for name, blank in fitting.blank.items()
        }
        classes = Tally.of([one_chunk(table.column(fitting.target))]).codes
        (words,) = fingerprints(Batch.of(table, table.schema), [dict.fromkeys(fitting.names)])
        return cls(points, classes, Granules(words, classes).consistency, len(words) == sample.rows)

    def codes(self, name: str, splits: np.ndarray) -> np.ndarray:
        points = self.points[name]
        bins = splits.searchsorted(np.arange(max(points.max(), 0) + 1), "right")
        return np.where(points < 0, points, bins.take(points, mode="clip"))

    def granules(self, splits: Splits) -> Granules:
        return Granules.of((self.codes(name, splits[name]) for name in splits), self.classes)


class WholeTableBinner(SupervisedBinner):
    """Searches on a bounded sample, and measures the outcome on all rows."""

    sample_rows: int
    random_state: int | None
    _saved: ClassVar[Fields] = {
        "consistency": record(Consistency),
        "sample": Field(attribute="sample_rows_"),
    }

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: Rows, seed: int
    ) -> tuple[Splits, Consistency]:
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        whole_number("sample_rows", self.sample_rows, 1, MAX_SAMPLE_ROWS)
        seed_of(self.random_state)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, Points]
    ) -> dict[str, np.ndarray]:
        histograms, seed = dict(histograms_of(summary, points)), seed_of(self.random_state)
        sample = bounded_sample(
            fitting.dataset, fitting.names, self.sample_rows, seed, fitting.target
        )
        rows = Rows.of(sample, fitting, histograms)
        splits, self.consistency_ = self._search(fitting, histograms, rows, seed)
        self.sample_rows_ = len(rows.classes)
        return {name: histograms[name].cuts[splits[name] - 1] for name in splits}


def binned_view(fitting: Fitting, histograms: Mapping[str, Histogram], splits: Splits) -> View:
    return {
        name: fitting.bins(name, histograms[name].cuts[splits[name] - 1]).keys for name in splits
    }


def split_recursively(cells: int, best_split: Callable[[int, int], int]) -> np.ndarray:
    """`best_split` gives the first cell of a range's right half, or 0 to leave it whole."""
    splits, waiting = [], [(0, cells)]
    while waiting:
        first, stop = waiting.pop()
        if stop - first > 1 and (split := best_split(first, stop)):
            splits.append(split)
            waiting += [(first, split), (split, stop)]
    return np.array(sorted(splits), np.int64)

"""The base classes of the binners that use a class label.

`SupervisedBinner` cuts each column on its own, from that column's class `Histogram`.
`WholeTableBinner` chooses the cuts of all columns together, for the consistency of the table.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from dask_reduce.base.plan import Field, Fields, record
from dask_reduce.base.target import MAX_CLASSES, class_slots, with_target
from dask_reduce.binning.base import MAX_BINS, Binner, Fitting
from dask_reduce.binning.merging import merge_insignificant, merge_least_informative
from dask_reduce.binning.splits import midpoints
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.grouping import Tally
from dask_reduce.core.params import check_integer
from dask_reduce.errors import ParameterError
from dask_reduce.roughsets.consistency import Consistency, Granules, View, fingerprints
from dask_reduce.sampling.bottom_k_in_memory import BottomK, bounded_sample
from dask_reduce.sampling.random_keys import resolve_seed
from dask_reduce.stats.entropy import loss_of_merging
from dask_reduce.summaries.histograms import ClassPoints
from dask_reduce.summaries.summary import ColumnSummary
from dask_reduce.summaries.weighted_points import EXACT_VALUES, RANK_ERROR, WeightedPoints
from dask_reduce.typing import Columns, Data, Seed, TargetLike


class Histogram(NamedTuple):
    """One column's class counts. A cell is one distinct value, or a range of adjacent values."""

    #: `counts[cell, class]`, with the cells ascending. Rows without a class are left out.
    counts: np.ndarray
    #: The cut between each cell and the next.
    cuts: np.ndarray
    #: The sketch's rank error, in rows.
    error: int
    #: The rows of each class that the rank error may have misplaced. None if that is less than
    #: sampling noise.
    slack: np.ndarray | None = None

    @classmethod
    def from_points(cls, points: WeightedPoints, classes: np.ndarray) -> Self:
        """Build the histogram. `classes` are the columns of `points.classes` to count."""
        if not points.count:
            return cls(np.zeros((0, len(classes)), np.int64), np.empty(0), 0)
        cuts, fine = midpoints(points.values), points.weights
        if not points.exact or len(fine) > EXACT_VALUES:
            points = points.coarsened((int(RANK_ERROR * points.count) - points.error) // 2, 0)
            cuts = cuts[fine.cumsum().searchsorted(points.weights.cumsum()[:-1])]
        assert points.classes is not None
        counts = points.classes
        if absent := max(classes.max() + 1 - counts.shape[1], 0):
            counts = np.pad(counts, ((0, 0), (0, absent)))
        counts = counts.take(classes, axis=1)
        (kept,) = np.nonzero(counts @ np.ones(len(classes), np.int64))
        if len(kept) < len(counts):  # some values have only rows without a class
            cuts = midpoints(points.values[kept]) if points.exact else cuts[kept[:-1]]
            counts = counts[kept]
        return cls(counts, cuts, points.error)

    def significant(self, splits: np.ndarray) -> np.ndarray:
        """Drop the splits that may be artefacts of merging partitions of unlike class shares."""
        if self.slack is None or not len(splits):
            return splits
        return merge_insignificant(self.counts, splits, self.slack)


def class_histograms(
    summary: ColumnSummary, points: Mapping[str, WeightedPoints]
) -> Iterator[tuple[str, Histogram]]:
    """Yield each column's name and class histogram."""
    assert isinstance(summary, ClassPoints)
    classes = class_slots(summary.groups, allow_one=True)
    unevenness, rows = summary.unevenness()[classes], summary.groups.rows[classes]
    for name, column in points.items():
        histogram = Histogram.from_points(column, classes)
        slack = histogram.error * unevenness
        # A slack below a cell's sampling noise is covered by the method's own test.
        doubtful = histogram.error and np.any(slack**2 * len(histogram.counts) > rows)
        yield name, histogram._replace(slack=slack) if doubtful else histogram


class SupervisedBinner(Binner):
    """Base class of the binners that choose each column's cuts from its class counts.

    To add a method, subclass this and write ``_splits(counts, max_bins)``. Fitting takes one pass
    and needs `y`. Everything else, including how to add parameters, is as in :class:`Binner`.

    Parameters
    ----------
    n_bins : int or mapping, default=None
        The most bins for a column. None is the limit of 1,024.
    output : str, default="code"
    columns : column label or list of them, default=None
    special : value, list or mapping, default=None
        These three are described in :class:`EqualWidthBinner`.

    See Also
    --------
    Binner : The base class for methods that need no class label.
    MDLPBinner : A short subclass to read.

    Notes
    -----
    `_splits` is called once for each column that has at least two cells. ``counts[cell, class]``
    is an integer array of row counts. A cell is one distinct value, in ascending order. Beyond
    8,192 distinct values a cell is a narrow range of them, accurate to 0.001 in rank. No cell is
    empty. Nulls, special values and rows without a class are not counted.

    Return an ascending integer array with the first cell of every bin but the first, so that each
    entry is from 1 to ``len(counts) - 1``. A split at i cuts midway between cells i - 1 and i. If
    that makes more than `max_bins` bins, the pairs that lose the least information are merged.

    If the counts are approximate, splits that the approximation alone could have caused are
    dropped. Set the class attribute ``_tests_cuts = False`` to keep them.

    Examples
    --------
    Cut wherever the majority class changes:

    >>> import numpy as np, pandas as pd, dask_reduce as dr
    >>> class MajorityBinner(dr.SupervisedBinner):
    ...     def _splits(self, counts, max_bins):
    ...         return np.flatnonzero(np.diff(counts.argmax(axis=1))) + 1
    >>> frame = pd.DataFrame({"x": range(6), "label": list("aabbba")})
    >>> MajorityBinner().fit(frame, "label").cuts_
    {'x': array([1.5, 4.5])}
    """

    _default_n_bins: ClassVar[Any] = None
    _other_n_bins: ClassVar[tuple[Any, ...]] = (None,)
    #: Whether a cut claims a significant difference, which the sketch's error must not cause.
    _tests_cuts: ClassVar[bool] = True

    def __init__(
        self,
        n_bins: int | Mapping[Any, int | None] | None = None,
        output: str = "code",
        *,
        columns: Columns | None = None,
        special: float | Collection[Any] | None = None,
    ) -> None:
        super().__init__(n_bins, output, columns=columns, special=special)

    def _splits(self, counts: np.ndarray, max_bins: int) -> np.ndarray:
        """Return the first cell of each bin but the first. See the class docstring."""
        raise NotImplementedError

    def check_fit(self, y: TargetLike | None) -> None:
        super().check_fit(y)
        if y is None:
            raise ParameterError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Give the class column's name, or an array."
            )

    def begin_fit(self, X: Data, y: TargetLike | None) -> Fitting:
        fitting = super().begin_fit(X, y)
        dataset, target = with_target(X, fitting.dataset, y)
        return replace(fitting, dataset=dataset, target=target)

    def summary_for(self, fitting: Fitting) -> ColumnSummary:
        return ClassPoints(fitting.names, fitting.target, MAX_CLASSES + 1)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, WeightedPoints]
    ) -> dict[str, np.ndarray]:
        cuts = {}
        for name, histogram in class_histograms(summary, points):
            counts, max_bins = histogram.counts, fitting.n_bins[name] or MAX_BINS
            splits = self._splits(counts, max_bins) if len(counts) > 1 else np.empty(0, np.int64)
            if histogram.error and self._tests_cuts:
                splits = _drop_blurred_bins(
                    counts, histogram.significant(splits), 3 * histogram.error
                )
            cuts[name] = histogram.cuts[limit_bins(counts, splits, max_bins) - 1]
        return cuts

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def split_recursively(cells: int, best_split: Callable[[int, int], int]) -> np.ndarray:
    """Split a range of cells in two, then each half, and return all the splits, ascending.

    `best_split(first, stop)` returns the first cell of the right half, or 0 to leave a range whole.
    """
    splits, stack = [], [(0, cells)]
    while stack:
        first, stop = stack.pop()
        if stop - first > 1 and (split := best_split(first, stop)):
            splits.append(split)
            stack += [(first, split), (split, stop)]
    return np.array(sorted(splits), np.int64)


def limit_bins(counts: np.ndarray, splits: np.ndarray, max_bins: int) -> np.ndarray:
    """Return splits for at most `max_bins` bins, merging those that lose least information."""
    return merge_least_informative(counts, splits, max_bins) if len(splits) >= max_bins else splits


def _drop_blurred_bins(counts: np.ndarray, splits: np.ndarray, blur: int) -> np.ndarray:
    """Drop the thin bins that a sketch creates by mixing rows from both sides of a sharp edge.

    Such a bin has fewer than `blur` rows, and class shares between those of its neighbours.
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
class CellSample:
    """A sample of rows, with each value replaced by the index of its histogram cell."""

    #: By column, each row's cell. Nulls and special values have negative codes.
    cells: dict[str, np.ndarray]
    classes: np.ndarray
    #: The consistency of the values before binning.
    raw: Consistency
    #: Whether the sample holds every row that has a class.
    is_complete: bool

    @classmethod
    def from_sample(
        cls, sample: BottomK, fitting: Fitting, histograms: Mapping[str, Histogram]
    ) -> Self:
        table = sample.result()
        cells = {
            name: replace(uncut, cuts=histograms[name].cuts).keys(one_chunk(table.column(name)))
            for name, uncut in fitting.uncut.items()
        }
        classes = Tally.of([one_chunk(table.column(fitting.target))]).codes
        (words,) = fingerprints(Batch.of(table, table.schema), [dict.fromkeys(fitting.names)])
        return cls(cells, classes, Granules(words, classes).consistency, len(words) == sample.rows)

    def _bin_codes(self, name: str, splits: np.ndarray) -> np.ndarray:
        """Return each row's bin in one column. Negative codes are kept."""
        cells = self.cells[name]
        bins = splits.searchsorted(np.arange(max(cells.max(), 0) + 1), "right")
        return np.where(cells < 0, cells, bins.take(cells, mode="clip"))

    def granules(self, splits: Splits) -> Granules:
        """Group the rows that are in the same bin in every column."""
        return Granules.of((self._bin_codes(name, splits[name]) for name in splits), self.classes)


class WholeTableBinner(SupervisedBinner):
    """A binner that searches all columns' cuts on a sample, and measures them on all rows."""

    sample_rows: int
    random_state: Seed
    _saved: ClassVar[Fields] = {
        "consistency": record(Consistency),
        "sample": Field(attribute="sample_rows_"),
    }

    def _search(
        self, fitting: Fitting, histograms: Mapping[str, Histogram], rows: CellSample, seed: int
    ) -> tuple[Splits, Consistency]:
        """Return every column's splits, and the consistency of the whole table under them."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("sample_rows", self.sample_rows, 1, MAX_SAMPLE_ROWS)
        resolve_seed(self.random_state)

    def _cuts(
        self, fitting: Fitting, summary: ColumnSummary, points: Mapping[str, WeightedPoints]
    ) -> dict[str, np.ndarray]:
        histograms, seed = dict(class_histograms(summary, points)), resolve_seed(self.random_state)
        sample = bounded_sample(
            fitting.dataset, fitting.names, self.sample_rows, seed, fitting.target
        )
        rows = CellSample.from_sample(sample, fitting, histograms)
        splits, self.consistency_ = self._search(fitting, histograms, rows, seed)
        self.sample_rows_ = len(rows.classes)
        return {name: histograms[name].cuts[splits[name] - 1] for name in splits}


def binned_view(fitting: Fitting, histograms: Mapping[str, Histogram], splits: Splits) -> View:
    """Return the view under which `roughsets` compares rows by their bins."""
    return {
        name: fitting.bins(name, histograms[name].cuts[splits[name] - 1]).keys for name in splits
    }

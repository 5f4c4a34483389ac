"""What a column tells of the class, from their table of counts."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from dask_reduce.binning.representatives import equal_count_cuts
from dask_reduce.stats import chi_square
from dask_reduce.stats.entropy import entropy
from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.histograms import ColumnHistogram
from dask_reduce.summaries.weighted_points import Points

BINS = 32
_ROWS_PER_BIN = 20
_ROWS_PER_CELL = 5
_FULL_CELL = 20  # expected rows
_MOST_POOLED = 1 << 16  # points
#: Up to this many degrees of freedom, chance adds little, and a score is the textbook's.
_FREE = 20
#: In nats. Over a smaller split information, one stray row would have a high gain ratio.
_LEAST_SPLIT = 0.1


def chance(freedom: float) -> float:
    """How much a table's size alone can add to a chi-square: the mean and two deviations."""
    excess = max(freedom - _FREE, 0)
    return excess + 2 * math.sqrt(2 * excess)


@dataclass(frozen=True)
class Table:
    """Counts by (value, class), without empty rows."""

    counts: np.ndarray
    #: The variance of the counts, over what it would be if they were exact.
    inflation: float = 1.0

    @functools.cached_property
    def rows(self) -> float:
        return float(self.counts.sum())

    @property
    def freedom(self) -> int:
        return (self.counts.shape[0] - 1) * (self.counts.shape[1] - 1)

    @functools.cached_property
    def information(self) -> float:
        return max(chi_square.g_statistic(self.counts) / (2 * self.rows), 0.0)

    def _information_beyond(self, by_chance: float) -> float:
        """`information`, less a chance gain on that part of the class which it leaves open."""
        information, of_class = self.information, entropy(self.counts.sum(axis=0))
        luck, room = by_chance / (2 * self.rows), of_class
        if len(self.counts) > BINS + 2:  # the nulls and the pooled come on top
            # Many categories of a few rows each gain more than a chi-square would.
            luck = (self._expected_g() + 2 * math.sqrt(2 * self.freedom)) / (2 * self.rows)
            room = of_class - luck
        unexplained = max(of_class - information, 0) / room if room > 0 else 1
        return max(information - luck * unexplained, 0.0)

    def _expected_g(self) -> float:
        """The mean of 2 * rows * `information` if values and classes were independent."""
        sizes, repeats = np.unique(self.counts.sum(axis=1), return_counts=True)
        shares = self.counts.sum(axis=0) / self.rows
        terms = np.tile(1 - shares, (len(sizes), 1))  # what a full cell adds
        sparse = np.nonzero(np.outer(sizes, shares) < _FULL_CELL)
        n, p = sizes[sparse[0]], shares[sparse[1]]
        binomial, terms[sparse] = (1 - p) ** n, 0
        for k in range(1, 3 * _FULL_CELL):
            binomial = binomial * (n - k + 1) / k * p / (1 - p)
            terms[sparse] += 2 * binomial * k * np.log(k / (n * p))
        return float(repeats @ terms.sum(axis=1)) - (len(shares) - 1)

    @property
    def score(self) -> float:
        """`information`, less Miller and Madow's bias."""
        return self._information_beyond(self.freedom)

    def mutual_info(self) -> dict[str, float]:
        return {"score": self.score, "information": self.information}

    def gain_ratio(self) -> dict[str, float]:
        split = entropy(self.counts.sum(axis=1))
        least = min(_LEAST_SPLIT, entropy(self.counts.sum(axis=0)))
        return {
            "score": self._information_beyond(chance(self.freedom)) / max(split, least),
            "ratio": self.information / split if split else 0.0,
        }

    def chi2(self) -> dict[str, float]:
        if self.freedom == 0:
            return {"score": 0.0, "statistic": 0.0, "p_value": 1.0}
        statistic = chi_square.pearson(self.counts, chi_square.expected_counts(self.counts))
        unexplained = 1 - statistic / self._greatest_chi_square()
        return {
            "score": max(statistic - chance(self.freedom) * unexplained, 0.0),
            "statistic": statistic,
            "p_value": chi_square.p_value(self.freedom, statistic / self.inflation),
        }

    def _greatest_chi_square(self) -> float:
        return self.rows * max(min(self.counts.shape) - 1, 1)

    def cramers_v(self) -> dict[str, float]:
        test, most = self.chi2(), self._greatest_chi_square()
        return {
            "score": math.sqrt(test["score"] / most),
            "correlation": math.sqrt(test["statistic"] / most),
            "p_value": test["p_value"],
        }


def few_repeated(points: Points) -> bool:
    return len(points.values) <= min(BINS, points.count // 2)


def ranking_cuts(points: Points, classes: int) -> np.ndarray:
    """Equal-count bins: one for each of a few repeated values, else as many as the rows fill."""
    filled = points.count // max(_ROWS_PER_BIN, _ROWS_PER_CELL * classes)
    bins = BINS if few_repeated(points) else min(max(filled, 2), BINS)
    return equal_count_cuts(points, bins)


def of_bins(counts: np.ndarray, class_rows: np.ndarray) -> Table:
    """For counts by (bin, class). The rows that they leave out are one more bin."""
    table = np.vstack([counts, class_rows - counts.sum(axis=0)])
    return Table(table[table.any(axis=1)])


def of_codes(first: np.ndarray, second: np.ndarray) -> Table:
    """For two columns of small non-negative integers."""
    height, width = int(first.max()) + 1, int(second.max()) + 1
    counts = np.bincount(first.astype(np.int64) * width + second, minlength=height * width)
    counts = counts.reshape(height, width)
    return Table(counts[counts.any(axis=1)][:, counts.any(axis=0)])


def common(rows: np.ndarray, classes: int, exact: bool = True) -> np.ndarray:
    """Which categories, given their rows, are kept apart.

    Categories of a few rows each fit any labels. So, of more than `BINS`, the rare are pooled.
    """
    many = np.count_nonzero(rows) > BINS or not exact
    return rows >= (max(_ROWS_PER_CELL, classes) if many else 1)


def of_categories(column: ColumnCounts, class_rows: np.ndarray, classes: np.ndarray) -> Table:
    """For a category column; `classes` are the slots of the classes."""
    column.reserve(len(class_rows))
    counts = column.counts[:, classes]
    counts = counts[common(counts.sum(axis=1), len(classes), column.exact)]
    return of_bins(np.vstack([counts, column.nulls[classes]]), class_rows[classes])


def of_histogram(column: ColumnHistogram, class_rows: np.ndarray, classes: np.ndarray) -> Table:
    """For an ordered column, in the bins of `ranking_cuts`."""
    pooled = column.runs(classes)
    if sum(len(run.values) for run in pooled) > _MOST_POOLED:
        # Merging every point of many classes is slow, and the cuts need no such precision.
        pooled = [run.coarsened(run.count // (4 * BINS), 0) for run in pooled]
    cuts = ranking_cuts(Points.merged(pooled), len(classes))
    rows = class_rows[classes]
    table = of_bins(column.counts(cuts, len(class_rows))[:, classes], rows)
    # In a run of one class, each end of a bin is off by up to the run's error, about uniformly.
    runs = (column.apart.sketch(slot).runs for slot in classes.tolist())
    variances = np.array([sum(run.error**2 for run in own) * 2 / 3 for own in runs])
    # Shared points move all classes alike, but for batches whose class shares differ.
    moved = sum(run.error**2 for run in column.shared.sketch.runs) * 2 / 3
    others = 1 - rows / rows.sum()
    variances = variances * others + moved * column.shared.unevenness(class_rows)[classes] ** 2
    added = (variances * len(table.counts) / rows).sum() / (len(rows) - 1)
    return Table(table.counts, 1 + float(added))

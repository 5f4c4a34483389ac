"""Feature scores from a contingency table: mutual information, gain ratio and chi-square.

`ContingencyTable` computes the scores, and the functions after it build one from each kind of
summary. Scores are corrected for chance, so that a column does not win by having many values.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from dask_reduce.binning.representatives import equal_count_cuts
from dask_reduce.stats import chi_square
from dask_reduce.stats.entropy import entropy
from dask_reduce.summaries.counts import ColumnCounts
from dask_reduce.summaries.histograms import ColumnHistogram
from dask_reduce.summaries.weighted_points import WeightedPoints

#: The most bins that a numeric column is cut into.
BINS = 32
_ROWS_PER_BIN = 20
_ROWS_PER_CELL = 5
#: A cell that expects this many rows follows the chi-square approximation.
_DENSE_CELL_ROWS = 20
#: Beyond this many sketch points over all classes, the sketches are coarsened before merging.
_MAX_MERGED_POINTS = 1 << 16
#: Up to this many degrees of freedom, chance adds little and is not subtracted.
_UNCORRECTED_FREEDOM = 20
#: A floor on the split information, in nats. Without it, one stray row has a high gain ratio.
_MIN_SPLIT_INFORMATION = 0.1


def chance_chi_square(freedom: float) -> float:
    """How much chance may add to a large table's chi-square: its mean plus two deviations."""
    excess = max(freedom - _UNCORRECTED_FREEDOM, 0)
    return excess + 2 * math.sqrt(2 * excess)


@dataclass(frozen=True)
class ContingencyTable:
    """A contingency table: counts by (value, class), without empty rows."""

    counts: np.ndarray
    #: The variance of counts estimated from a sketch, divided by the variance of exact counts.
    inflation: float = 1.0

    @functools.cached_property
    def rows(self) -> float:
        return float(self.counts.sum())

    @property
    def freedom(self) -> int:
        return (self.counts.shape[0] - 1) * (self.counts.shape[1] - 1)

    @functools.cached_property
    def information(self) -> float:
        """The plug-in estimate of the mutual information, in nats."""
        return max(chi_square.g_statistic(self.counts) / (2 * self.rows), 0.0)

    def _corrected_information(self, by_chance: float) -> float:
        """`information`, less a chance gain in proportion to the class entropy left unexplained.

        `by_chance` is on the scale of the G statistic.
        """
        information, class_entropy = self.information, entropy(self.counts.sum(axis=0))
        bias, explainable = by_chance / (2 * self.rows), class_entropy
        # Beside the bins, there is one row for nulls and one for pooled rare categories.
        if len(self.counts) > BINS + 2:
            # In a sparse table, G is larger than the chi-square distribution predicts.
            bias = (self._expected_g() + 2 * math.sqrt(2 * self.freedom)) / (2 * self.rows)
            explainable = class_entropy - bias
        unexplained = max(class_entropy - information, 0) / explainable if explainable > 0 else 1
        return max(information - bias * unexplained, 0.0)

    def _expected_g(self) -> float:
        """The mean of the G statistic if values and classes were independent."""
        sizes, repeats = np.unique(self.counts.sum(axis=1), return_counts=True)
        shares = self.counts.sum(axis=0) / self.rows
        terms = np.tile(1 - shares, (len(sizes), 1))  # what a full cell adds
        sparse = np.nonzero(np.outer(sizes, shares) < _DENSE_CELL_ROWS)
        n, p = sizes[sparse[0]], shares[sparse[1]]
        binomial, terms[sparse] = (1 - p) ** n, 0
        for k in range(1, 3 * _DENSE_CELL_ROWS):
            binomial = binomial * (n - k + 1) / k * p / (1 - p)
            terms[sparse] += 2 * binomial * k * np.log(k / (n * p))
        return float(repeats @ terms.sum(axis=1)) - (len(shares) - 1)

    @property
    def score(self) -> float:
        """The mutual information with the Miller-Madow bias correction."""
        return self._corrected_information(self.freedom)

    def mutual_info(self) -> dict[str, float]:
        return {"score": self.score, "information": self.information}

    def gain_ratio(self) -> dict[str, float]:
        split = entropy(self.counts.sum(axis=1))
        floor = min(_MIN_SPLIT_INFORMATION, entropy(self.counts.sum(axis=0)))
        return {
            "score": self._corrected_information(chance_chi_square(self.freedom))
            / max(split, floor),
            "ratio": self.information / split if split else 0.0,
        }

    def chi2(self) -> dict[str, float]:
        if self.freedom == 0:
            return {"score": 0.0, "statistic": 0.0, "p_value": 1.0}
        statistic = chi_square.pearson(self.counts, chi_square.expected_counts(self.counts))
        unexplained = 1 - statistic / self._max_chi_square()
        return {
            "score": max(statistic - chance_chi_square(self.freedom) * unexplained, 0.0),
            "statistic": statistic,
            "p_value": chi_square.p_value(self.freedom, statistic / self.inflation),
        }

    def _max_chi_square(self) -> float:
        return self.rows * max(min(self.counts.shape) - 1, 1)

    def cramers_v(self) -> dict[str, float]:
        test, maximum = self.chi2(), self._max_chi_square()
        return {
            "score": math.sqrt(test["score"] / maximum),
            "correlation": math.sqrt(test["statistic"] / maximum),
            "p_value": test["p_value"],
        }


def has_few_values(points: WeightedPoints) -> bool:
    """Whether a column has so few distinct values that each can have its own bin."""
    return len(points.values) <= min(BINS, points.count // 2)


def ranking_cuts(points: WeightedPoints, classes: int) -> np.ndarray:
    """Cuts for equal-count bins, with fewer bins where there are few rows for each class."""
    filled = points.count // max(_ROWS_PER_BIN, _ROWS_PER_CELL * classes)
    bins = BINS if has_few_values(points) else min(max(filled, 2), BINS)
    return equal_count_cuts(points, bins)


def table_from_bins(counts: np.ndarray, class_rows: np.ndarray) -> ContingencyTable:
    """The table of counts by (bin, class). Rows missing from `counts` form one more bin."""
    table = np.vstack([counts, class_rows - counts.sum(axis=0)])
    return ContingencyTable(table[table.any(axis=1)])


def table_from_codes(first: np.ndarray, second: np.ndarray) -> ContingencyTable:
    """The table of two columns of small non-negative integers."""
    height, width = int(first.max()) + 1, int(second.max()) + 1
    counts = np.bincount(first.astype(np.int64) * width + second, minlength=height * width)
    counts = counts.reshape(height, width)
    return ContingencyTable(counts[counts.any(axis=1)][:, counts.any(axis=0)])


def frequent_categories(rows: np.ndarray, classes: int, exact: bool = True) -> np.ndarray:
    """A mask of the categories that have enough rows not to be pooled.

    Categories of a few rows each fit any labels by chance. The rare ones are therefore pooled if
    there are more than `BINS` categories, or if the counts are not exact.
    """
    many = np.count_nonzero(rows) > BINS or not exact
    return rows >= (max(_ROWS_PER_CELL, classes) if many else 1)


def table_from_categories(
    column: ColumnCounts, class_rows: np.ndarray, classes: np.ndarray
) -> ContingencyTable:
    """The table of a category column. `classes` are the group slots of the classes."""
    column.reserve(len(class_rows))
    counts = column.counts[:, classes]
    counts = counts[frequent_categories(counts.sum(axis=1), len(classes), column.exact)]
    return table_from_bins(np.vstack([counts, column.nulls[classes]]), class_rows[classes])


def table_from_histogram(
    column: ColumnHistogram, class_rows: np.ndarray, classes: np.ndarray
) -> ContingencyTable:
    """The table of an ordered column, estimated from its sketches in the bins of `ranking_cuts`."""
    pooled = column.runs(classes)
    if sum(len(run.values) for run in pooled) > _MAX_MERGED_POINTS:
        # Merging every point of many classes is slow, and the cuts need no such precision.
        pooled = [run.coarsened(run.count // (4 * BINS), 0) for run in pooled]
    cuts = ranking_cuts(WeightedPoints.merged(pooled), len(classes))
    rows = class_rows[classes]
    table = table_from_bins(column.counts(cuts, len(class_rows))[:, classes], rows)
    # In one class's sorted run, each bin edge has a rank error that is about uniform within the
    # run's error bound.
    runs = (column.apart.sketch(slot).runs for slot in classes.tolist())
    variances = np.array([sum(run.error**2 for run in own) * 2 / 3 for own in runs])
    # The sketch that classes share errs alike for all, except where batches differ in their class
    # shares.
    shared_variance = sum(run.error**2 for run in column.shared.sketch.runs) * 2 / 3
    others = 1 - rows / rows.sum()
    variances = (
        variances * others + shared_variance * column.shared.unevenness(class_rows)[classes] ** 2
    )
    added = (variances * len(table.counts) / rows).sum() / (len(rows) - 1)
    return ContingencyTable(table.counts, 1 + float(added))

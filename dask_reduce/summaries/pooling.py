"""Formulas that merge the means and centred sums of disjoint sets of rows.

Adding raw sums of squares would lose most digits when a column's mean is large beside its spread.
So each part keeps sums about its own mean, and a merge adds a term for the difference of the means.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_reduce.core.arrays import scale_for_range
from dask_reduce.core.jit import float_difference, kernel


def pooled_mean(counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The mean of all the groups along the last axis, or 0 if they have no rows."""
    return (counts * means).sum(axis=-1) / np.maximum(counts.sum(axis=-1), 1)


def squares_between(counts: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The between-group sum of squares of the groups along the last axis."""
    return (counts * np.square(means - pooled_mean(counts, means)[..., None])).sum(axis=-1)


def pairwise_update(
    counts: np.ndarray | float, more_counts: np.ndarray | float, gaps: np.ndarray | float
) -> tuple[Any, Any]:
    """The two terms of Chan, Golub and LeVeque's pairwise update, which merges two parts.

    `gaps` are the second part's means minus the first part's. The first term is the change in each
    mean. The second term, times a column's gap, is what the merge adds to the two parts' centred
    sums of products with that column.
    """
    total = counts + more_counts  # the counts may be weights below 1
    share = more_counts / (total + (total == 0))
    return gaps * share, gaps * (counts * share)


def merge_means(
    counts: np.ndarray, means: np.ndarray, more_counts: np.ndarray, more_means: np.ndarray
) -> np.ndarray:
    """The mean of two parts, element by element. Two equal means give exactly that mean."""
    share = more_counts / np.maximum(counts + more_counts, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        moved = means + (more_means - means) * share
        # The gap between two huge means may overflow, where their weighted sum does not.
        return np.where(np.isfinite(moved), moved, means * (1 - share) + more_means * share)


@dataclass(frozen=True)
class PairwiseSums:
    """Centred sums over pairwise complete rows: those where columns i and j are both finite.

    `means[i, j]` and `squares[i, j]` describe column i on those rows. If no value is missing,
    `means` and `squares` have one column and `counts` has one entry, and they broadcast.
    """

    counts: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    products: np.ndarray

    def converted(self, factors: np.ndarray) -> "PairwiseSums":
        """The sums that the columns would have if each were multiplied by its factor."""
        if (factors == 1).all():
            return self
        row_factors = factors[:, None]
        squares = self.squares * row_factors * row_factors
        products = self.products * row_factors * factors
        return PairwiseSums(self.counts, self.means * row_factors, squares, products)

    def joined(self, other: "PairwiseSums", shift: np.ndarray) -> "PairwiseSums":
        """The sums over both sets of rows.

        `shift` is, for each column, the origin of `other.means` minus the origin of `self.means`.
        """
        gaps = other.means + shift[:, None] - self.means
        mean_change, weighted = pairwise_update(self.counts, other.counts, gaps)
        return PairwiseSums(
            self.counts + other.counts,
            self.means + mean_change,
            self.squares + other.squares + weighted * gaps,
            self.products + other.products + weighted * gaps.T,
        )


@kernel()
def merge_moments(
    more_marks: np.ndarray, more: np.ndarray, slots: np.ndarray, marks: np.ndarray, sums: np.ndarray
) -> None:
    """Merge row i of `more_marks` and `more` into row `slots[i]` of `marks` and `sums`.

    This is Pébay's extension of the pairwise update to the third and fourth moments. The rows are
    laid out as in `ColumnMoments.marks` and `ColumnMoments.scaled`.
    """
    for i in range(len(slots)):
        slot = np.uint64(slots[i])
        a, b = sums[slot, 0], more[i, 0]
        if a == 0:
            for k in range(3):
                marks[slot, k] = more_marks[i, k]
            for k in range(5):
                sums[slot, k] = more[i, k]
        elif b:
            scale_a = scale_for_range(marks[slot, 1], marks[slot, 2])
            scale_b = scale_for_range(more_marks[i, 1], more_marks[i, 2])
            marks[slot, 1] = min(marks[slot, 1], more_marks[i, 1])
            marks[slot, 2] = max(marks[slot, 2], more_marks[i, 2])
            b1, b2, b3, b4 = more[i, 1], more[i, 2], more[i, 3], more[i, 4]
            shift = float_difference(more_marks[i, 0], marks[slot, 0])
            if scale_a != 1 or scale_b != 1:
                unit = scale_for_range(marks[slot, 1], marks[slot, 2])
                shift = more_marks[i, 0] / unit - marks[slot, 0] / unit
                # Only a group of zeros can have a larger unit than the union, and its sums are 0.
                scale_a, scale_b = min(scale_a / unit, 1.0), min(scale_b / unit, 1.0)
                for k in range(1, 5):
                    sums[slot, k] *= scale_a**k
                b1, b2, b3, b4 = b1 * scale_b, b2 * scale_b**2, b3 * scale_b**3, b4 * scale_b**4
            a2, a3, n = sums[slot, 2], sums[slot, 3], a + b
            step = (shift + b1 - sums[slot, 1]) / n
            spread = step * step * n * a * b
            sums[slot, 4] += (
                b4
                + spread * step * step * (a * a - a * b + b * b)
                + 6 * step * step * (a * a * b2 + b * b * a2)
                + 4 * step * (a * b3 - b * a3)
            )
            sums[slot, 3] += b3 + spread * step * (a - b) + 3 * step * (a * b2 - b * a2)
            sums[slot, 2] += b2 + spread
            sums[slot, 1] += step * b
            sums[slot, 0] = n

"""Chi-square tests of counts: Pearson's statistic, the G statistic, and their distribution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dask_reduce.core.jit import kernel

_MIN_EXPECTED = 0.5


def p_value(df: ArrayLike, statistic: ArrayLike) -> Any:
    """The chance that a chi-square with these degrees of freedom exceeds `statistic`."""
    from scipy.special import chdtrc  # slow to import

    return chdtrc(df, statistic)


def critical_value(df: ArrayLike, alpha: ArrayLike) -> Any:
    """The value that a chi-square with these degrees of freedom exceeds with chance `alpha`."""
    from scipy.special import chdtri  # slow to import

    return chdtri(df, alpha)


def expected_counts(table: np.ndarray) -> np.ndarray:
    """The counts of a contingency table with the same margins and independent rows and columns."""
    return np.outer(table.sum(axis=1) / table.sum(), table.sum(axis=0))


def pearson(observed: np.ndarray, expected: np.ndarray) -> float:
    """Pearson's statistic. No expected count may be 0."""
    return float((np.square(observed - expected) / expected).sum())


def g_statistic(table: np.ndarray) -> float:
    """The likelihood-ratio statistic for independence in a contingency table.

    It equals the mutual information in nats, times twice the number of rows counted.
    """
    nonzero = table > 0
    return 2 * float(table[nonzero] @ np.log(table[nonzero] / expected_counts(table)[nonzero]))


@kernel()
def pearson_of_two_rows(left: np.ndarray, right: np.ndarray) -> float:
    """Pearson's statistic for two bins' class counts, as ChiMerge uses it.

    An expected count near 0 would let one row of a rare class look decisive, so the denominator is
    at least 0.5.
    """
    left_rows = right_rows = 0.0
    for k in range(len(left)):
        left_rows, right_rows = left_rows + left[k], right_rows + right[k]
    total = 0.0
    for k in range(len(left)):
        share = (left[k] + right[k]) / (left_rows + right_rows)
        residual = (left[k] * right_rows - right[k] * left_rows) / (left_rows + right_rows)
        for rows in (left_rows, right_rows):
            total += residual * residual / max(rows * share, _MIN_EXPECTED)
    return total

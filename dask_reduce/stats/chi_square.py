"""Chi-square tests of counts: Pearson's statistic, the G statistic, and their distribution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dask_reduce.core.jit import kernel

_LEAST_EXPECTED = 0.5


def p_value(freedom: ArrayLike, statistic: ArrayLike) -> Any:
    """The chance that a chi-square with these degrees of freedom exceeds `statistic`."""
    from scipy.special import chdtrc  # slow to import

    return chdtrc(freedom, statistic)


def critical_value(freedom: ArrayLike, alpha: ArrayLike) -> Any:
    """The value that a chi-square with these degrees of freedom exceeds with chance `alpha`."""
    from scipy.special import chdtri  # slow to import

    return chdtri(freedom, alpha)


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
    seen = table > 0
    return 2 * float(table[seen] @ np.log(table[seen] / expected_counts(table)[seen]))


@kernel()
def pearson_of_two_rows(left: np.ndarray, right: np.ndarray) -> float:
    """Pearson's statistic for two bins' class counts, as ChiMerge uses it.

    An expected count near 0 would let one row of a rare class look decisive, so it is raised.
    """
    above = below = 0.0
    for k in range(len(left)):
        above, below = above + left[k], below + right[k]
    total = 0.0
    for k in range(len(left)):
        share = (left[k] + right[k]) / (above + below)
        gap = (left[k] * below - right[k] * above) / (above + below)
        for rows in (above, below):
            total += gap * gap / max(rows * share, _LEAST_EXPECTED)
    return total

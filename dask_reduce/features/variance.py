"""Scores that come from sums of squares: Welch's test, the analysis of variance, correlation."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dask_reduce.core.jit import offset
from dask_reduce.errors import DataError
from dask_reduce.features.information import chance, common
from dask_reduce.summaries.moments import Moments
from dask_reduce.summaries.paired import CategoryPair, NumberPair

_FEWEST_VALUES = 20  # in a column that is mostly null; fewer can part the classes by chance
_VALUES_PER_KURTOSIS = 10  # so many give a variance to within about a third


def require_finite(squares: ArrayLike, names: Sequence[str]) -> None:
    """`squares` has a sum of squares for each of the named columns."""
    if not (finite := np.isfinite(squares)).all():
        name = names[int(finite.argmin())]
        raise DataError(f"The variance of column {name!r} overflows a float. Scale it down.")


def class_moments(summary: Moments, name: str, classes: np.ndarray) -> np.ndarray:
    """Each class's count, mean from a shared origin, and sums of squares and of fourth powers."""
    column = summary.state(name)
    column.reserve(classes.max() + 1)
    moments, origins = column.sums[classes].T[[0, 1, 2, 4]], column.marks[classes, 0]
    seen = np.flatnonzero(moments[0])
    moments[1, seen] += [offset(origins[i], origins[seen[0]]) for i in seen]
    require_finite(moments[2].sum() + _between(*moments[:2]), [name])
    return moments


def _testable(moments: np.ndarray, rows: float) -> bool:
    return bool(moments[0].sum() >= min(_FEWEST_VALUES, rows / 2))


def _variances(counts: np.ndarray, squares: np.ndarray, fourths: np.ndarray) -> np.ndarray:
    """Each class's own; but at least the pooled one for a small class that cannot show its own.

    A rare class often has none of a column's rare values, and would then seem to have no error.
    """
    variances, pooled = squares / (counts - 1), squares.sum() / (counts - 1).sum()
    kurtosis = counts.sum() * fourths.sum() / squares.sum() ** 2
    unsure = (counts < _VALUES_PER_KURTOSIS * kurtosis) & (2 * counts < counts.max())
    return np.maximum(variances, pooled * unsure)


def t_test(moments: np.ndarray, rows: float) -> dict[str, float]:
    """The greatest Welch statistic of any two classes."""
    from scipy.special import stdtr  # slow to import

    counts, means, squares, fourths = moments[:, moments[0] > 1]
    if len(counts) < 2 or not _testable(moments, rows):
        return {"score": 0.0, "p_value": 1.0}
    errors = _variances(counts, squares, fourths) / counts
    gaps = np.abs(means - means[:, None])
    scores = np.where(gaps > 0, gaps / np.sqrt(errors + errors[:, None]), 0.0)
    pair = list(np.unravel_index(scores.argmax(), scores.shape))
    shares = errors[pair] / errors[pair].sum()
    freedom = np.nan_to_num(1 / (shares**2 / (counts[pair] - 1)).sum(), nan=1.0)
    return {"score": scores.max(), "p_value": 2 * stdtr(freedom, -scores.max())}


def f_test(between: float, within: float, groups: float, rows: float) -> tuple[float, float]:
    """The F statistic and its p-value."""
    from scipy.special import fdtrc  # slow to import

    if between == 0 or not 1 < groups < rows:
        return 0.0, 1.0
    statistic = np.float64(between) / (groups - 1) / (max(within, 0) / (rows - groups))
    return statistic, fdtrc(groups - 1, rows - groups, statistic)


def _between(counts: np.ndarray, means: np.ndarray) -> float:
    return counts @ np.square(means - counts @ means / max(counts.sum(), 1))


def _parts(moments: np.ndarray) -> tuple[float, float, float, float]:
    counts, means, squares = moments[:3, moments[0] > 0]
    return _between(counts, means), squares.sum(), len(counts), counts.sum()


def anova(moments: np.ndarray, rows: float) -> dict[str, float]:
    score, p_value = f_test(*_parts(moments)) if _testable(moments, rows) else (0.0, 1.0)
    return {"score": score, "p_value": p_value}


def _correlation(r: float, p_value: float, coverage: float) -> dict[str, float]:
    """Chance gives few values a high correlation, so those of under half of the rows count less."""
    score = abs(r) * math.sqrt(min(2 * coverage, 1))
    return {"score": score, "correlation": r, "p_value": p_value}


def correlation_ratio(moments: np.ndarray, rows: float) -> dict[str, float]:
    """Numbers against classes. With two classes it is Pearson's, and has a sign."""
    between, within, groups, values = _parts(moments)
    ratio = math.sqrt(between / (between + within)) if between and groups < values else 0.0
    falls = moments.shape[1] == 2 and moments[1, 1] < moments[1, 0]
    p_value = f_test(between, within, groups, values)[1]
    return _correlation(-ratio if falls else ratio, p_value, values / rows)


def pearson(pair: NumberPair, rows: float) -> dict[str, float]:
    spreads = np.sqrt(np.maximum(pair.products.diagonal(), 0))
    defined = spreads.all() and pair.count > 2  # any two points lie on a line
    r = np.clip(pair.products[0, 1] / spreads[0] / spreads[1], -1, 1) if defined else 0.0
    return _correlation(r, f_test(r * r, 1 - r * r, 2, pair.count)[1], pair.count / rows)


def category_ratio(column: CategoryPair, target: NumberPair) -> dict[str, float]:
    """The correlation ratio of a number target, with the categories as its classes."""
    totals = np.vstack([column.counts[common(column.counts[:, 0], 2, column.exact)], column.nulls])
    mean = target.means[1] + offset(target.origins[1], column.origin)
    rest = np.array([1, mean]) * target.count - totals.sum(axis=0)
    totals = np.vstack([totals, rest])
    rows, sums = totals[totals[:, 0] > 0].T
    total = target.products[1, 1]
    share = min(_between(rows, sums / rows) / total, 1) if 1 < len(rows) < target.count else 0.0
    lucky = chance(len(rows) - 1) / max(target.count - len(rows), 1) * (1 - share)
    return {
        "score": math.sqrt(max(share - lucky, 0)),
        "correlation": math.sqrt(share),
        "p_value": f_test(share, 1 - share, len(rows), target.count)[1],
    }

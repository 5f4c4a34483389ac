"""Maximum-likelihood fits from merged sums, and Pearson's chi-square test of them.

`ColumnFit` fits each `Family` to one column, and `JointFit` fits the multivariate normal. Each
chooses cuts that its fit makes equally likely, and tests the counts of a second pass between them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import special

from dask_reduce.core.arrays import scale_for_range
from dask_reduce.core.matrix import Centres
from dask_reduce.errors import SourceChangedError
from dask_reduce.stats import chi_square
from dask_reduce.stats.eigen import correlation_axes
from dask_reduce.summaries.covariance import CrossProducts, unscaled
from dask_reduce.summaries.likelihood import ColumnLikelihood, Shells

_LARGE_SHAPE = 1e3  # from here on, Stirling's series is more exact than a difference of logarithms
TEST_COLUMNS = ("chi2", "df", "p_value", "effect_size", "max_gap")

_MIN_EXPECTED = 5
_MAX_DEFAULT_INTERVALS = 64
_MAX_BARS = 40
#: If range / mean is below this, subtracting logarithms loses too many digits, so a series is used.
_NARROW_RANGE = 1e-3
_TOO_FEW = "too few rows or distinct values to test"


@dataclass(frozen=True)
class SufficientStatistics:
    """The sufficient statistics of some values, for all families. Variances divide by n."""

    minimum: float
    mean: float
    std: float
    #: Of the values' logarithms; meaningless unless all values are positive.
    log_mean: float
    log_variance: float
    #: `log(mean) - log_mean`
    log_gap: float


class Family(ABC):
    """A family of distributions. The constructor fits it by maximum likelihood."""

    #: How many parameters are fitted.
    n_parameters: ClassVar[int] = 2
    # The parameters are named as in `scipy.stats`. `loc` is 0 unless it is fitted.
    shape, loc, scale = math.nan, 0.0, math.nan
    #: The mean log density of the values that it was fitted to.
    log_density: float

    @abstractmethod
    def __init__(self, stats: SufficientStatistics) -> None: ...

    @staticmethod
    def unsupported_reason(stats: SufficientStatistics) -> str:
        """Why the values cannot come from this family, or "" if they can."""
        return "has values of 0 or less" if stats.minimum <= 0 else ""

    @abstractmethod
    def cdf(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def quantile(self, q: np.ndarray) -> np.ndarray: ...


def _normal_log_density(std: float) -> float:
    return -(2 * math.log(std) + math.log(2 * math.pi) + 1) / 2


class Normal(Family):
    def __init__(self, stats: SufficientStatistics) -> None:
        self.loc, self.scale = stats.mean, stats.std
        self.log_density = _normal_log_density(stats.std)

    @staticmethod
    def unsupported_reason(stats: SufficientStatistics) -> str:
        return ""

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return special.ndtr((x - self.loc) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.loc + self.scale * special.ndtri(q)


class Lognormal(Family):
    def __init__(self, stats: SufficientStatistics) -> None:
        self.shape = math.sqrt(stats.log_variance)
        self.scale = stats.mean * math.exp(-stats.log_gap)
        self.log_density = _normal_log_density(self.shape) - stats.log_mean

    def cdf(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return special.ndtr(np.log(np.maximum(x, 0) / self.scale) / self.shape)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.scale * np.exp(self.shape * special.ndtri(q))


class Exponential(Family):
    n_parameters = 1

    def __init__(self, stats: SufficientStatistics) -> None:
        self.scale, self.log_density = stats.mean, -math.log(stats.mean) - 1

    @staticmethod
    def unsupported_reason(stats: SufficientStatistics) -> str:
        return "has negative values" if stats.minimum < 0 else ""

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return -np.expm1(-np.maximum(x, 0) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return -self.scale * np.log1p(-q)


class Gamma(Family):
    def __init__(self, stats: SufficientStatistics) -> None:
        self.shape = k = _gamma_shape(stats.log_gap)
        self.scale = stats.mean / k
        if k < _LARGE_SHAPE:
            stirling = k * math.log(k) - k - math.lgamma(k)
        else:
            stirling = math.log(k / (2 * math.pi)) / 2 - 1 / (12 * k)
        self.log_density = stirling - k * stats.log_gap - stats.log_mean

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return special.gammainc(self.shape, np.maximum(x, 0) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.scale * special.gammaincinv(self.shape, q)


def _gamma_shape(gap: float) -> float:
    """The k at which `log(k) - digamma(k) = gap`, by Newton's method on 1 / k."""
    k = (3 + math.sqrt(9 + 12 * gap)) / (12 * gap)  # solves the series' first two terms
    if k >= _LARGE_SHAPE:
        return float(k)
    for _ in range(8):
        excess, slope = math.log(k) - special.digamma(k) - gap, 1 / k - special.zeta(2, k)
        k = 1 / (1 / k + excess / (k * k * slope))
    return float(k)


FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "lognormal": Lognormal,
    "exponential": Exponential,
    "gamma": Gamma,
}


def _equal_shares(count: int, intervals: int | None) -> np.ndarray:
    """The cumulative probabilities between equally likely intervals of at least five rows."""
    wanted = intervals or min(math.ceil(2 * count**0.4), _MAX_DEFAULT_INTERVALS)
    return np.linspace(0, 1, max(min(wanted, count // _MIN_EXPECTED), 1) + 1)[1:-1]


def _per_interval(below: np.ndarray, total: float) -> np.ndarray:
    """The amount in each interval, from the cumulative amount `below` each cut."""
    edges = np.concatenate([[0], below, [total]])
    return edges[1:] - edges[:-1]  # np.diff takes several times as long on so few


def _pearson_test(
    below: np.ndarray, shares: np.ndarray, count: int, n_parameters: int
) -> dict[str, float]:
    """Pearson's test, from the rows `below` each cut and the `shares` expected there."""
    observed, expected = _per_interval(below, count), count * _per_interval(shares, 1)
    chi2, df = chi_square.pearson(observed, expected), len(observed) - n_parameters - 1
    # Cohen's w, minus the part expected by chance, so that it is comparable across row counts.
    effect = math.sqrt(max(chi2 - df, 0) / count)
    values = chi2, df, chi_square.p_value(df, chi2), effect, np.abs(below / count - shares).max()
    return dict(zip(TEST_COLUMNS, values, strict=True))


def _likelihood(count: int, log_density: float, n_parameters: int) -> dict[str, float]:
    return {"log_likelihood": count * log_density, "aic": 2 * (n_parameters - count * log_density)}


def _sufficient_statistics(state: ColumnLikelihood, slot: int) -> SufficientStatistics:
    origin, minimum, maximum = state.values.marks[slot].astype(np.float64)
    count, shift, *powers = state.values.scaled[slot]
    unit, (m2, m3, m4) = scale_for_range(minimum, maximum), np.divide(powers, count)
    scaled_mean = origin / unit + shift
    mean, std = scaled_mean * unit, math.sqrt(m2) * unit
    if minimum <= 0:
        return SufficientStatistics(minimum, mean, std, math.nan, math.nan, math.nan)
    if maximum - minimum < _NARROW_RANGE * mean and 0 < m4 < math.inf:
        # The series of log(1 + d), for the values' relative distance d from their mean.
        d2, d3, d4 = m2 / scaled_mean**2, m3 / scaled_mean**3, m4 / scaled_mean**4
        gap = d2 / 2 - d3 / 3 + d4 / 4
        return SufficientStatistics(
            minimum, mean, std, math.log(mean) - gap, d2 - d3 + d4 * 11 / 12 - gap**2, gap
        )
    log_mean = state.logs.marks[slot, 0] + state.logs.scaled[slot, 1]
    log_variance = state.logs.scaled[slot, 2] / count
    return SufficientStatistics(
        minimum, mean, std, log_mean, log_variance, math.log(mean) - log_mean
    )


class ColumnFit:
    """Every family, fitted to one column of one group.

    `test_cuts` has each family's cuts for its test, and `bars` the edges of a histogram to plot.
    `cuts` is their union, between which the second pass counts the values.
    """

    def __init__(
        self, state: ColumnLikelihood, slot: int, families: Sequence[str], intervals: int | None
    ) -> None:
        self.count, self.rounding = int(state.values.scaled[slot, 0]), state.rounding
        self.models: dict[str, Family] = {}
        self.test_cuts: dict[str, np.ndarray] = {}
        self.bars = self.cuts = np.empty(0)
        self.notes = dict.fromkeys(families, "has fewer than 2 distinct values")
        minimum, maximum = state.values.marks[slot, 1:]
        if minimum == maximum:
            return
        stats, shares = _sufficient_statistics(state, slot), _equal_shares(self.count, intervals)
        for name in families:
            self.notes[name] = self._fit(name, stats, shares)
        if self.models:
            self.bars = self._bars(stats, float(maximum))
            self.cuts = np.unique(np.concatenate([self.bars, *self.test_cuts.values()]))

    def _fit(self, name: str, stats: SufficientStatistics, shares: np.ndarray) -> str:
        """Fit one family and choose its test's cuts. Return why that failed, or ""."""
        if unsupported_reason := FAMILIES[name].unsupported_reason(stats):
            return unsupported_reason
        spreads = [stats.std]
        if name in ("lognormal", "gamma"):
            spreads += [stats.log_variance, stats.log_gap]
        if not all(0 < spread < math.inf for spread in spreads):
            return "its spread does not fit in a float"
        model = self.models[name] = FAMILIES[name](stats)
        if np.spacing(abs(stats.mean)) > stats.std / math.sqrt(self.count):
            return "too far from zero, for its spread, to test"
        # A rounded value represents an interval, so a cut must lie halfway between two values.
        cuts = self.rounding.halfway(model.quantile(shares))
        cuts = cuts[_cuts_with_enough_rows(self.count * model.cdf(cuts), self.count)]
        if len(cuts) <= model.n_parameters:
            return _TOO_FEW
        self.test_cuts[name] = cuts
        return ""

    def _bars(self, stats: SufficientStatistics, maximum: float) -> np.ndarray:
        """The edges of a histogram to draw."""
        reach, bars = 5 * stats.std, min(_MAX_BARS, math.ceil(2 * self.count**0.4))
        low, high = max(stats.minimum, stats.mean - reach), min(maximum, stats.mean + reach)
        if step := self.rounding.spacing:
            first, last = self.rounding.halfway(np.array([low - step / 2, high + step / 2]))
            steps = max(round((last - first) / step), 1)
            steps_per_bar = math.ceil(steps / bars)
            return np.unique(
                first + step * steps_per_bar * np.arange(math.ceil(steps / steps_per_bar) + 1)
            )
        return np.unique(np.linspace(low, np.nextafter(high, math.inf), bars + 1))

    def below(self, cuts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The rows below each of `cuts`, a subset of `self.cuts`, from the second pass."""
        if counts.sum() != self.count:
            raise SourceChangedError.on_second_read()
        return counts.cumsum()[self.cuts.searchsorted(cuts)]

    def record(self, name: str, counts: np.ndarray) -> dict[str, Any]:
        """One family's row of `DistributionFits.fits`."""
        record = {"count": self.count, "note": self.notes[name]}
        if model := self.models.get(name):
            record |= {"shape": model.shape, "loc": model.loc, "scale": model.scale}
            record |= _likelihood(self.count, model.log_density, model.n_parameters)
            if (cuts := self.test_cuts.get(name)) is not None:
                below = self.below(cuts, counts)
                record |= _pearson_test(below, model.cdf(cuts), self.count, model.n_parameters)
        return record


def _cuts_with_enough_rows(expected_below: np.ndarray, count: int) -> list[int]:
    """The cuts to keep, so that every interval expects enough rows."""
    kept, last, enough = [], 0.0, _MIN_EXPECTED - 1e-3  # rounding must not lose a cut
    for i, rows in enumerate(expected_below.tolist()):
        if rows - last >= enough and count - rows >= enough:
            kept.append(i)
            last = rows
    return kept


class JointFit:
    """The multivariate normal of one group. Its test is on the rows' Mahalanobis distances."""

    def __init__(self, products: CrossProducts, intervals: int | None) -> None:
        self.count, width = products.rows, len(products.columns)
        self.mean, self.covariance = np.full(width, np.nan), np.full((width, width), np.nan)
        self.correlation = self.covariance
        self.measures: dict[str, Any] = {"count": self.count, "rank": 0}
        self.shells: Shells | None = None
        self.note = "has fewer than 2 complete rows"
        if self.count >= 2:
            self.mean, covariance = products.mean_imputed()
            covariance *= (self.count - 1) / self.count
            self.covariance = unscaled(covariance, products.units)
            self.correlation = products.correlation()
            self.note = self._fit(products, covariance, intervals)

    def _fit(self, products: CrossProducts, covariance: np.ndarray, intervals: int | None) -> str:
        """Compute the likelihood and choose the test's shells. Return the result's note."""
        spread, values, axes = correlation_axes(covariance)
        spread = spread * products.units
        count, width = self.count, len(values)
        rank = self.measures["rank"] = int(np.count_nonzero(values))
        if rank == width:
            log_det = np.log(values).sum() + 2 * np.log(spread).sum()
            log_density = -(log_det + width * (math.log(2 * math.pi) + 1)) / 2
            self.measures |= _likelihood(count, log_density, width * (width + 3) // 2)
        self.shares = _equal_shares(count, intervals)
        if rank == 0 or count < rank + 2 or len(self.shares) < 2:
            return _TOO_FEW
        # Squared distances from the sample's own mean and covariance are exactly beta distributed.
        cuts = (count - 1) * special.betaincinv(rank / 2, (count - rank - 1) / 2, self.shares)
        whitening = axes[:rank] / np.sqrt(values[:rank, None]) / np.where(spread > 0, spread, 1)
        shifts = products.expanded().means.diagonal() * products.units
        self.shells = Shells(Centres(products.columns, products.origins, shifts), whitening, cuts)
        return "" if rank == width else f"singular; tested in the {rank} dimensions that it spans"

    def record(self, counts: np.ndarray | None) -> dict[str, Any]:
        """This group's row of `DistributionFits.multivariate`."""
        record = self.measures | {"note": self.note}
        if counts is None:
            return record
        if counts.sum() != self.count:
            raise SourceChangedError.on_second_read()
        # The test counts one fitted parameter: only the overall scale affects the distances.
        return record | _pearson_test(counts.cumsum()[:-1], self.shares, self.count, 1)


def confidence_limits(table: pd.DataFrame, confidence: float) -> dict[str, Any]:
    """Confidence limits for the mean and the variance, from the result of `Moments`.

    The mean's are Student's. The variance's are chi-square limits: `normal_var` assumes normal
    data, and `var` lowers the degrees of freedom for excess kurtosis.
    """
    count, variance, tail = table["count"].to_numpy(), table["var"], (1 - confidence) / 2
    free = np.where(count > 1, count - 1, np.nan)
    margin = -special.stdtrit(free, tail) * table["std"] / np.sqrt(free + 1)
    # The variance of a sample variance is var**2 * (2 / (n - 1) + excess kurtosis / n).
    excess = np.nan_to_num(table["kurtosis"].to_numpy()).clip(0)
    limits = {"mean_low": table["mean"] - margin, "mean_high": table["mean"] + margin}
    for name, df in (("var", 2 / (2 / free + excess / (free + 1))), ("normal_var", free)):
        limits[f"{name}_low"] = variance * df / chi_square.critical_value(df, tail)
        limits[f"{name}_high"] = variance * df / chi_square.critical_value(df, 1 - tail)
    return limits

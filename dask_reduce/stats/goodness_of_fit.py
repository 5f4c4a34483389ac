"""Fits from merged sums, the intervals that test them, and the chi-square test itself.

Four families of distribution, each fitted by maximum likelihood from a few sums.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from dask_reduce.core.arrays import unit_between
from dask_reduce.core.matrix import Centres
from dask_reduce.errors import SourceChangedError
from dask_reduce.stats import chi_square
from dask_reduce.stats.eigen import correlation_axes
from dask_reduce.summaries.covariance import CrossProducts, unscaled
from dask_reduce.summaries.likelihood import ColumnLikelihood, Shells

_LARGE_SHAPE = 1e3  # from here on, Stirling's series is more exact than a difference of logarithms


@dataclass(frozen=True)
class Sums:
    """What the fits need to know of some values. Variances divide by their count."""

    least: float
    mean: float
    std: float
    #: Of the values' logarithms; meaningless unless all values are positive.
    log_mean: float
    log_variance: float
    #: `log(mean) - log_mean`
    log_gap: float


class Family(ABC):
    #: The fitted parameters. These are named as in `scipy.stats`, with `loc` 0 unless fitted.
    fitted: ClassVar[int] = 2
    shape, loc, scale = math.nan, 0.0, math.nan
    #: The mean log density of the values that it was fitted to.
    log_density: float

    @abstractmethod
    def __init__(self, sums: Sums) -> None: ...

    @staticmethod
    def objection(sums: Sums) -> str:
        """Why the values cannot come from this family, if they cannot."""
        return "has values of 0 or less" if sums.least <= 0 else ""

    @abstractmethod
    def cdf(self, x: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def quantile(self, q: np.ndarray) -> np.ndarray: ...


def _normal_log_density(std: float) -> float:
    return -(2 * math.log(std) + math.log(2 * math.pi) + 1) / 2


class Normal(Family):
    def __init__(self, sums: Sums) -> None:
        self.loc, self.scale = sums.mean, sums.std
        self.log_density = _normal_log_density(sums.std)

    @staticmethod
    def objection(sums: Sums) -> str:
        return ""

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return special.ndtr((x - self.loc) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.loc + self.scale * special.ndtri(q)


class Lognormal(Family):
    def __init__(self, sums: Sums) -> None:
        self.shape, self.scale = math.sqrt(sums.log_variance), sums.mean * math.exp(-sums.log_gap)
        self.log_density = _normal_log_density(self.shape) - sums.log_mean

    def cdf(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return special.ndtr(np.log(np.maximum(x, 0) / self.scale) / self.shape)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.scale * np.exp(self.shape * special.ndtri(q))


class Exponential(Family):
    fitted = 1

    def __init__(self, sums: Sums) -> None:
        self.scale, self.log_density = sums.mean, -math.log(sums.mean) - 1

    @staticmethod
    def objection(sums: Sums) -> str:
        return "has negative values" if sums.least < 0 else ""

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return -np.expm1(-np.maximum(x, 0) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return -self.scale * np.log1p(-q)


class Gamma(Family):
    def __init__(self, sums: Sums) -> None:
        self.shape = k = _gamma_shape(sums.log_gap)
        self.scale = sums.mean / k
        if k < _LARGE_SHAPE:
            stirling = k * math.log(k) - k - math.lgamma(k)
        else:
            stirling = math.log(k / (2 * math.pi)) / 2 - 1 / (12 * k)
        self.log_density = stirling - k * sums.log_gap - sums.log_mean

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return special.gammainc(self.shape, np.maximum(x, 0) / self.scale)

    def quantile(self, q: np.ndarray) -> np.ndarray:
        return self.scale * special.gammaincinv(self.shape, q)


def _gamma_shape(gap: float) -> float:
    """The k at which `log(k) - digamma(k) = gap`, by Newton's method on 1 / k."""
    k = (3 + math.sqrt(9 + 12 * gap)) / (12 * gap)  # solves the series' first two terms
    for _ in range(8 if k < _LARGE_SHAPE else 0):
        excess, slope = math.log(k) - special.digamma(k) - gap, 1 / k - special.zeta(2, k)
        k = 1 / (1 / k + excess / (k * k * slope))
    return float(k)


FAMILIES: dict[str, type[Family]] = {
    "normal": Normal,
    "lognormal": Lognormal,
    "exponential": Exponential,
    "gamma": Gamma,
}


TEST_COLUMNS = ("chi2", "df", "p_value", "effect_size", "max_gap")

_LEAST_EXPECTED = 5
_MOST_INTERVALS = 64
_BARS = 40
#: Values whose range is a smaller share of their mean have logarithms too alike to subtract.
_NARROW = 1e-3
_TOO_FEW = "too few rows or distinct values to test"


def _equal_shares(count: int, intervals: int | None) -> np.ndarray:
    """The inner quantiles of intervals that each expect at least five rows."""
    wanted = intervals or min(math.ceil(2 * count**0.4), _MOST_INTERVALS)
    return np.linspace(0, 1, max(min(wanted, count // _LEAST_EXPECTED), 1) + 1)[1:-1]


def _between(below: np.ndarray, total: float) -> np.ndarray:
    edges = np.concatenate([[0], below, [total]])
    return edges[1:] - edges[:-1]  # np.diff takes several times as long on so few


def _pearson_test(
    below: np.ndarray, shares: np.ndarray, count: int, fitted: int
) -> dict[str, float]:
    """Pearson's test, from the rows `below` each cut and the `shares` expected there."""
    observed, expected = _between(below, count), count * _between(shares, 1)
    chi2, df = chi_square.pearson(observed, expected), len(observed) - fitted - 1
    # Cohen's w, less the part that chance gives, so that it compares across sizes.
    effect = math.sqrt(max(chi2 - df, 0) / count)
    values = chi2, df, chi_square.p_value(df, chi2), effect, np.abs(below / count - shares).max()
    return dict(zip(TEST_COLUMNS, values, strict=True))


def _likelihood(count: int, log_density: float, fitted: int) -> dict[str, float]:
    return {"log_likelihood": count * log_density, "aic": 2 * (fitted - count * log_density)}


def _sums(state: ColumnLikelihood, slot: int) -> Sums:
    origin, least, greatest = state.values.marks[slot].astype(np.float64)
    count, shift, *powers = state.values.scaled[slot]
    unit, (m2, m3, m4) = unit_between(least, greatest), np.divide(powers, count)
    level = origin / unit + shift
    mean, std = level * unit, math.sqrt(m2) * unit
    if least <= 0:
        return Sums(least, mean, std, math.nan, math.nan, math.nan)
    if greatest - least < _NARROW * mean and 0 < m4 < math.inf:
        # The series of log(1 + d), for the values' relative distance d from their mean.
        d2, d3, d4 = m2 / level**2, m3 / level**3, m4 / level**4
        gap = d2 / 2 - d3 / 3 + d4 / 4
        return Sums(least, mean, std, math.log(mean) - gap, d2 - d3 + d4 * 11 / 12 - gap**2, gap)
    log_mean = state.logs.marks[slot, 0] + state.logs.scaled[slot, 1]
    log_variance = state.logs.scaled[slot, 2] / count
    return Sums(least, mean, std, log_mean, log_variance, math.log(mean) - log_mean)


class ColumnFit:
    """Every family, fitted to one column of one group. `cuts` is where to count its values."""

    def __init__(
        self, state: ColumnLikelihood, slot: int, families: Sequence[str], intervals: int | None
    ) -> None:
        self.count, self.rounding = int(state.values.scaled[slot, 0]), state.rounding
        self.models: dict[str, Family] = {}
        self.tested: dict[str, np.ndarray] = {}
        self.bars = self.cuts = np.empty(0)
        self.notes = dict.fromkeys(families, "has fewer than 2 distinct values")
        least, greatest = state.values.marks[slot, 1:]
        if least == greatest:
            return
        sums, shares = _sums(state, slot), _equal_shares(self.count, intervals)
        for name in families:
            self.notes[name] = self._fit(name, sums, shares)
        if self.models:
            self.bars = self._bars(sums, float(greatest))
            self.cuts = np.unique(np.concatenate([self.bars, *self.tested.values()]))

    def _fit(self, name: str, sums: Sums, shares: np.ndarray) -> str:
        if objection := FAMILIES[name].objection(sums):
            return objection
        uses_logs = name in ("lognormal", "gamma")
        spreads = [sums.std, *[sums.log_variance, sums.log_gap] * uses_logs]
        if not all(0 < spread < math.inf for spread in spreads):
            return "its spread does not fit in a float"
        model = self.models[name] = FAMILIES[name](sums)
        if np.spacing(abs(sums.mean)) > sums.std / math.sqrt(self.count):
            return "too far from zero, for its spread, to test"
        # A value stands for all that rounds to it, so a cut may fall only halfway between two.
        cuts = self.rounding.halfway(model.quantile(shares))
        cuts = cuts[_well_filled(self.count * model.cdf(cuts), self.count)]
        if len(cuts) <= model.fitted:
            return _TOO_FEW
        self.tested[name] = cuts
        return ""

    def _bars(self, sums: Sums, greatest: float) -> np.ndarray:
        """The edges of a histogram to draw."""
        reach, bars = 5 * sums.std, min(_BARS, math.ceil(2 * self.count**0.4))
        low, high = max(sums.least, sums.mean - reach), min(greatest, sums.mean + reach)
        if step := self.rounding.spacing:
            first, last = self.rounding.halfway(np.array([low - step / 2, high + step / 2]))
            steps = max(round((last - first) / step), 1)
            each = math.ceil(steps / bars)
            return np.unique(first + step * each * np.arange(math.ceil(steps / each) + 1))
        return np.unique(np.linspace(low, np.nextafter(high, math.inf), bars + 1))

    def below(self, cuts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The rows below some of our cuts, given the `counts` between all of them."""
        if counts.sum() != self.count:
            raise SourceChangedError.on_second_read()
        return counts.cumsum()[self.cuts.searchsorted(cuts)]

    def record(self, name: str, counts: np.ndarray) -> dict[str, Any]:
        record = {"count": self.count, "note": self.notes[name]}
        if model := self.models.get(name):
            record |= {"shape": model.shape, "loc": model.loc, "scale": model.scale}
            record |= _likelihood(self.count, model.log_density, model.fitted)
            if (cuts := self.tested.get(name)) is not None:
                below = self.below(cuts, counts)
                record |= _pearson_test(below, model.cdf(cuts), self.count, model.fitted)
        return record


def _well_filled(expected_below: np.ndarray, count: int) -> list[int]:
    """The cuts to keep, so that every interval expects enough rows."""
    kept, last, enough = [], 0.0, _LEAST_EXPECTED - 1e-3  # rounding must not lose a cut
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
        self.found: dict[str, Any] = {"count": self.count, "rank": 0}
        self.shells: Shells | None = None
        self.note = "has fewer than 2 complete rows"
        if self.count >= 2:
            self.mean, covariance = products.mean_filled()
            covariance *= (self.count - 1) / self.count
            self.covariance = unscaled(covariance, products.units)
            self.correlation = products.correlation()
            self.note = self._fit(products, covariance, intervals)

    def _fit(self, products: CrossProducts, covariance: np.ndarray, intervals: int | None) -> str:
        spread, values, axes = correlation_axes(covariance)
        spread = spread * products.units
        count, width = self.count, len(values)
        rank = self.found["rank"] = int(np.count_nonzero(values))
        if rank == width:
            log_det = np.log(values).sum() + 2 * np.log(spread).sum()
            log_density = -(log_det + width * (math.log(2 * math.pi) + 1)) / 2
            self.found |= _likelihood(count, log_density, width * (width + 3) // 2)
        self.shares = _equal_shares(count, intervals)
        if rank == 0 or count < rank + 2 or len(self.shares) < 2:
            return _TOO_FEW
        # Distances from the sample's own mean and covariance follow a beta law, at any size.
        cuts = (count - 1) * special.betaincinv(rank / 2, (count - rank - 1) / 2, self.shares)
        whitening = axes[:rank] / np.sqrt(values[:rank, None]) / np.where(spread > 0, spread, 1)
        shifts = products.expanded().means.diagonal() * products.units
        self.shells = Shells(Centres(products.columns, products.origins, shifts), whitening, cuts)
        return "" if rank == width else f"singular; tested in the {rank} dimensions that it spans"

    def record(self, counts: np.ndarray | None) -> dict[str, Any]:
        record = self.found | {"note": self.note}
        if counts is None:
            return record
        if counts.sum() != self.count:
            raise SourceChangedError.on_second_read()
        # Of all the fitted parameters, the distances feel only the overall scale.
        return record | _pearson_test(counts.cumsum()[:-1], self.shares, self.count, 1)


def confidence_limits(table: Any, confidence: float) -> dict[str, Any]:
    """Limits for the mean and the variance, from a table of moments."""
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

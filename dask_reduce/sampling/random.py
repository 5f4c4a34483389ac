"""Simple random sampling: with or without replacement, and weighted or not.

Keys for weighted draws, and for draws with replacement.

Each row is drawn at the events of a Poisson process whose rate is its weight, and an event's time
is its key. The first n events are n independent draws. Counting only each row's first event gives
successive draws without replacement.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dask.delayed import Delayed

from dask_reduce.core.arrays import numbers_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import NUMBERS, require
from dask_reduce.core.grouping import By
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.params import flag
from dask_reduce.engine.apply import same_kind
from dask_reduce.engine.dataset import Dataset, Mapped
from dask_reduce.engine.graph import call
from dask_reduce.engine.scan import summarize
from dask_reduce.engine.sources import read
from dask_reduce.errors import DataError, LimitError, ParameterError
from dask_reduce.sampling.allocation import Size, require_enough
from dask_reduce.sampling.bottom_k_out_of_core import (
    KeepBottomK,
    OutOfCoreBottomK,
    StratumCounts,
    first,
    one_stratum,
)
from dask_reduce.sampling.random_keys import KeyedRows, Order, RandomKeys
from dask_reduce.sampling.thresholds import (
    StratumIndex,
    StratumKeys,
    Thresholds,
    Window,
    likely_ranks,
)
from dask_reduce.summaries.summary import Groups

# The bits of floats that are not negative are ordered as their values, so they serve as keys.
_NEVER = int(np.float64(np.inf).view(np.uint64))
_NO_SIGN = 2**63 - 1
_DROPPED_BITS = 47  # leaves the exponent and five bits, so a bucket's weights differ by 3% at most
_MOST_DRAWS = 1 << 26
_MARGIN = 1 + 1e-9  # for rounding
_EQUAL = frozen(np.empty(0))


def as_time(key: Any) -> Any:
    return np.asarray(key, np.uint64).view(np.float64)


def rates_of(batch: Batch, name: str) -> np.ndarray:
    """A column of weights, with 0 for null."""

    def compute() -> np.ndarray:
        values, valid, finite = numbers_of(batch, name)
        rates = values.astype(np.float64, copy=False)
        if len(valid):  # many times faster than choosing, where nulls are scattered
            rates = (rates.view(np.int64) * valid).view(np.float64)
        if not finite:
            rates = np.where(rates == rates, rates, 0.0)
        extreme = rates.min()
        if extreme >= 0 and not finite:
            extreme = rates.max()
        if extreme < 0 or extreme == np.inf:
            raise DataError(
                f"The weights in {name!r} include {extreme:g}. "
                "They must be finite and not negative."
            )
        return frozen(rates)

    return batch.shared(name, "rates", compute)


@dataclass(frozen=True)
class ArrivalTimes:
    """The times at which each row is drawn."""

    keys: RandomKeys
    weights: str | None
    replace: bool

    @property
    def identity(self) -> tuple[str, ...]:
        return self.keys.columns

    @property
    def columns(self) -> tuple[str, ...]:
        return self.identity if self.weights is None else (*self.identity, self.weights)

    def keys_up_to(self, batch: Batch, limit: np.uint64) -> KeyedRows:
        words = self.keys.of_rows(batch)
        rates = _EQUAL if self.weights is None else rates_of(batch, self.weights)
        until, expected = float(as_time(limit)), 0.0
        if self.replace:
            total = float(rates.sum()) if len(rates) else batch.num_rows
            expected = until * total if total else 0.0
        if expected > _MOST_DRAWS:
            raise LimitError(
                f"About {expected:,.0f} draws would fall on {batch.num_rows:,} neighbouring rows, "
                f"but at most {_MOST_DRAWS:,} can. Ask for fewer, or draw several samples."
            )
        # A wait is longer than the uniform number that it comes from, which rules most rows out.
        possible = np.empty(len(words), np.bool_)
        _may_arrive(words, rates, until, possible)
        candidates = np.flatnonzero(possible)
        room = int(1.1 * expected) + 256 if self.replace else len(candidates)
        while True:
            rows, times = np.empty(room, np.int64), np.empty(room)
            count = _arrive(words, rates, candidates, until, self.replace, rows, times)
            if count <= room:
                return KeyedRows(times[:count].view(np.uint64), rows[:count])
            room = count

    def marks(self, batch: Batch) -> list[np.ndarray]:
        if self.weights is None or self.identity:
            return self.keys.marks(batch)
        return [rates_of(batch, self.weights).view(np.uint64)]


@kernel()
def _uniform(word: np.uint64) -> float:
    return (np.int64(word >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel()
def _may_arrive(words: np.ndarray, rates: np.ndarray, until: float, out: np.ndarray) -> None:
    for i in range(len(words)):
        out[i] = _uniform(words[i]) <= until * _MARGIN * (rates[i] if len(rates) else 1.0)


@kernel()
def _arrive(
    words: np.ndarray,
    rates: np.ndarray,
    candidates: np.ndarray,
    until: float,
    repeat: bool,
    rows: np.ndarray,
    times: np.ndarray,
) -> int:
    """Write the events up to a time, as far as there is room, and count them."""
    count = 0
    for row in candidates:
        rate, word, waited = rates[row] if len(rates) else 1.0, words[row], 0.0
        while waited + _uniform(word) <= until * _MARGIN * rate:
            waited -= math.log1p(-_uniform(word))
            if waited / rate > until:
                break
            if count < len(rows):
                rows[count], times[count] = row, waited / rate
            count += 1
            if not repeat:
                break
            word = mix(word)
    return count


@kernel()
def _histogram(bits: np.ndarray, counts: np.ndarray) -> None:
    """Count the positive floats by their first bits."""
    for word in bits:
        counts[np.uint64((word & _NO_SIGN) >> _DROPPED_BITS)] += word > 0


class WeightCounts(StratumCounts):
    """The rows in each partition, their total weight, and a histogram of the positive weights."""

    def __init__(self, weights: str) -> None:
        super().__init__(By())
        self.columns = [weights]
        self.total = 0.0
        self.buckets, self.histogram = np.empty(0, np.int64), np.empty(0, np.int64)

    def update(self, batch: Batch) -> None:
        self.strata.rows += batch.num_rows
        rates = rates_of(batch, self.columns[0])
        with np.errstate(over="ignore"):
            self.total += float(rates.sum())
        counts = np.zeros(1 << (63 - _DROPPED_BITS), np.int32)
        _histogram(rates.view(np.int64), counts)
        buckets = np.flatnonzero(counts > 0)
        self._include(buckets, counts[buckets])

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.total += other.total
        self._include(other.buckets, other.histogram)

    def _include(self, buckets: np.ndarray, counts: np.ndarray) -> None:
        self.buckets, places = np.unique(np.r_[self.buckets, buckets], return_inverse=True)
        self.histogram = np.bincount(places, np.r_[self.histogram, counts]).astype(np.int64)

    def span(self, fewest: float, most: float) -> tuple[int, int, float]:
        """Keys below which at most `fewest`, and at least `most`, rows are expected to have been
        drawn; and a bound on the rows expected between the two.
        """
        light, heavy = (as_time((self.buckets + end) << _DROPPED_BITS) for end in (0, 1))
        low, high = self._bracket(heavy, fewest)[0], self._bracket(light, most)[1]
        return low, high, self._drawn(heavy, high) - self._drawn(light, low)

    def _drawn(self, rates: np.ndarray, key: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.nansum(-np.expm1(-rates * as_time(key)) * self.histogram))

    def _bracket(self, rates: np.ndarray, rows: float) -> tuple[int, int]:
        low, high = 0, _NEVER
        while high - low > 1 << (_DROPPED_BITS - 3):
            middle = (low + high) // 2
            low, high = (middle, high) if self._drawn(rates, middle) < rows else (low, middle)
        return low, high


_LEAST_TOTAL, _MOST_TOTAL = 1e-290, 1e290  # beyond these, the times of the draws are not floats


def random_sample(
    data: Any,
    n: int | None = None,
    frac: float | None = None,
    replace: bool = False,
    weights: Any = None,
    *,
    random_state: int | None = None,
    key: Any = None,
    output_weight: str | None = None,
) -> Any:
    """Sample exactly `n` rows, in their order.

    The same seed gives the same rows whatever the partitioning, columns or scheduler, and a
    larger sample contains a smaller one. Takes one pass, after two over any `weights` and one
    over any `key`. Memory is a batch and the numbers of the rows drawn from it; the sample stays
    lazy.

    Parameters
    ----------
    data
        Anything that :func:`read` takes. The result is of the same kind.
    n, frac
        The sample's size, as a count or as a share of the rows. Give one.
    replace
        Whether a row may be drawn again. Its copies are then adjacent. At most 2**26 draws may
        fall on one batch, which has up to a million rows.
    weights
        A column. Each draw picks a row with a chance in proportion to it, among the rows that are
        left. Null counts as 0; a negative or infinite weight is an error.
    random_state, key
        As in :func:`stratified_sample`.
    output_weight
        A column to add, holding how many rows each stands for, so that weighted sums estimate the
        table's without bias. If it names the `weights` column, that is multiplied by it.

    Examples
    --------
    >>> import pandas as pd, dask_reduce as dr
    >>> frame = pd.DataFrame({"x": range(200), "odd": [0, 1] * 100})
    >>> len(dr.random_sample(frame, frac=0.03))
    6
    >>> int(dr.random_sample(frame, 500, replace=True, weights="odd")["odd"].sum())
    500
    """
    flag("replace", replace)
    if not (weights is None or isinstance(weights, (str, int, np.integer))):
        raise ParameterError("weights must be a column's name. Add the weights to the table first.")
    size, dataset = Size.of(n, frac, replace), read(data)
    keys = RandomKeys.of(dataset.schema, random_state, "sample", key)
    weight_column = None if weights is None else require(dataset.schema, weights, NUMBERS)[0]
    arrivals = ArrivalTimes(keys, weight_column, bool(replace))
    draw = functools.partial(_sample, dataset, size, arrivals, output_weight)
    if weight_column is not None:
        sample = draw(first(summarize(dataset, WeightCounts(weight_column), label="count")))
    elif keys.columns:
        sample = draw(one_stratum(dataset.starts()))
    else:
        order = Order(dataset)
        sample = order.checked(draw(one_stratum(order.starts())))
    return same_kind(data, sample)


def _sample(
    dataset: Dataset, size: Size, arrivals: ArrivalTimes, output_weight: str | None, counts: Delayed
) -> Mapped:
    replace = arrivals.replace
    most_rows = size.known(dataset.num_rows, replace)
    if arrivals.weights is None and not replace:
        bottom_k = OutOfCoreBottomK(
            dataset, KeepBottomK(By(), arrivals.keys, output_weight), counts
        )
        last = bottom_k.thresholds(functools.partial(_quota, size), most_rows)
    else:
        bottom_k = OutOfCoreBottomK(dataset, _KeepArrivals(arrivals, output_weight), counts)
        window, finish = (_window_with, _last_with) if replace else (_window_without, _last_without)
        found = bottom_k.search(call("allocate", window, arrivals, size, counts), most_rows)
        last = call("weigh", finish, found, size, counts)
    return bottom_k.sample(last, most_rows)


def _quota(size: Size, strata: Groups) -> np.ndarray:
    total = size.total(strata.rows[0])
    require_enough(total, strata.rows[0])
    return np.array([total])


def _count(size: Size, counts: StratumCounts) -> int:
    return size.total(counts.strata.rows[0])


def _rate(counts: StratumCounts) -> float:
    """How many draws are expected in a unit of time."""
    return counts.total if isinstance(counts, WeightCounts) else float(counts.strata.rows[0])


def _require_usable(counts: StratumCounts, count: int) -> None:
    if count and counts.strata.rows[0] == 0:
        require_enough(count, 0)
    if count and not _LEAST_TOTAL < _rate(counts) < _MOST_TOTAL:
        raise DataError(
            f"The weights in {counts.columns[0]!r} add up to {_rate(counts):g}, so no row can be "
            "drawn. Give positive weights of an ordinary size."
        )


def _window_with(arrivals: ArrivalTimes, size: Size, counts: StratumCounts) -> tuple[Window]:
    count = _count(size, counts)
    _require_usable(counts, count)
    quotas = np.array([count])
    fewest, most = likely_ranks(quotas, arrivals)
    low, high = (
        (np.maximum(rank, 0) / (_rate(counts) if count else np.inf)).view(np.uint64)
        for rank in (fewest, most)
    )
    return (
        Window(StratumIndex(counts.strata), arrivals, quotas, low, high, (most - fewest).sum()),
    )


def _last_with(found: Sequence[Thresholds], size: Size, counts: StratumCounts) -> Thresholds:
    weight = _rate(counts) / max(1, _count(size, counts))
    return dataclasses.replace(found[0], weights=np.array([weight]))


def _window_without(arrivals: ArrivalTimes, size: Size, counts: WeightCounts) -> tuple[Window]:
    """It looks for the first row that is left out, whose time the weights depend on."""
    count, positive = _count(size, counts), counts.histogram.sum()
    require_enough(count, counts.strata.rows[0])
    if count > positive:
        raise DataError(
            f"A sample of {count:,} rows was asked for, but only {positive:,} have a positive "
            f"weight in {arrivals.weights!r}. Ask for fewer, or draw with replacement."
        )
    _require_usable(counts, count)
    quotas = np.array([min(count + 1, positive)])
    fewest, most = likely_ranks(quotas, arrivals)
    *limits, inside = counts.span(fewest[0], most[0])
    low, high = (np.array([limit], np.uint64) for limit in limits)
    return (Window(StratumIndex(counts.strata), arrivals, quotas, low, high, inside),)


def _last_without(found: Sequence[Thresholds], size: Size, counts: WeightCounts) -> Thresholds:
    (last,) = found
    if _count(size, counts) == counts.histogram.sum():
        return dataclasses.replace(last, weights=np.array([np.inf]))
    return dataclasses.replace(last, positions=last.positions - 1, weights=as_time(last.keys))


class _KeepArrivals(KeepBottomK):
    """Its state's weight is that of a draw of rate 1 or, without replacement, when drawing ends."""

    def __init__(self, arrivals: ArrivalTimes, output_weight: str | None) -> None:
        multiplied = arrivals.weights if arrivals.weights == output_weight else None
        super().__init__(By(), arrivals, output_weight, multiplied)
        self.arrivals = arrivals

    def factors(self, batch: Batch, found: StratumKeys, last: Thresholds) -> np.ndarray:
        name = self.arrivals.weights
        rates = np.ones(len(found.rows)) if name is None else rates_of(batch, name)[found.rows]
        with np.errstate(over="ignore"):
            if self.arrivals.replace:
                return last.weights[0] / rates
            # Given the other rows' times, this is one over the row's chance of being drawn.
            return -1 / np.expm1(-rates * last.weights[0])

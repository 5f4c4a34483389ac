"""Keys for weighted draws, and for draws with replacement.

Each row is drawn at the events of a Poisson process whose rate is its weight, and an event's time
is its key. The first n events are n independent draws. Counting only each row's first event gives
successive draws without replacement.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_reduce.cases.drawing import Census
from dask_reduce.cases.keys import RandomKeys, Tickets
from dask_reduce.core.batch import Batch
from dask_reduce.core.groups import By
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.numbers import numbers_of
from dask_reduce.errors import DataError, LimitError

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
        if (bad := rates.min()) < 0 or (not finite and (bad := rates.max()) == np.inf):
            raise DataError(
                f"The weights in {name!r} include {bad:g}. They must be finite and not negative."
            )
        return frozen(rates)

    return batch.shared(name, "rates", compute)


@dataclass(frozen=True)
class Arrivals:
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

    def tickets(self, batch: Batch, limit: np.uint64) -> Tickets:
        words = self.keys.of_rows(batch)
        rates = _EQUAL if self.weights is None else rates_of(batch, self.weights)
        until, expected = float(as_time(limit)), 0.0
        if self.replace and (total := float(rates.sum()) if len(rates) else batch.num_rows):
            expected = until * total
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
                return Tickets(times[:count].view(np.uint64), rows[:count])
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


class WeightCensus(Census):
    """The rows in each partition, their total weight, and a histogram of the positive weights."""

    def __init__(self, weights: str) -> None:
        super().__init__(By())
        self.columns = [weights]
        self.total = 0.0
        self.buckets, self.counts = np.empty(0, np.int64), np.empty(0, np.int64)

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
        self._include(other.buckets, other.counts)

    def _include(self, buckets: np.ndarray, counts: np.ndarray) -> None:
        self.buckets, places = np.unique(np.r_[self.buckets, buckets], return_inverse=True)
        self.counts = np.bincount(places, np.r_[self.counts, counts]).astype(np.int64)

    def span(self, fewest: float, most: float) -> tuple[int, int, float]:
        """Keys below which at most `fewest`, and at least `most`, rows are expected to have been
        drawn; and a bound on the rows expected between the two.
        """
        light, heavy = (as_time((self.buckets + end) << _DROPPED_BITS) for end in (0, 1))
        low, high = self._bracket(heavy, fewest)[0], self._bracket(light, most)[1]
        return low, high, self._drawn(heavy, high) - self._drawn(light, low)

    def _drawn(self, rates: np.ndarray, key: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.nansum(-np.expm1(-rates * as_time(key)) * self.counts))

    def _bracket(self, rates: np.ndarray, rows: float) -> tuple[int, int]:
        low, high = 0, _NEVER
        while high - low > 1 << (_DROPPED_BITS - 3):
            middle = (low + high) // 2
            low, high = (middle, high) if self._drawn(rates, middle) < rows else (low, middle)
        return low, high

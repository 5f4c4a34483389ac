"""How often each value of a column occurs, in each group.

An estimate of the number of distinct values: HyperLogLog, with Ertl's estimator.
"""

import math
from typing import Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import value_bytes
from dask_reduce.core.dtypes import FLAT
from dask_reduce.core.grouping import Keys, Tally, unite
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import frozen, kernel, leading_zeros
from dask_reduce.summaries.summary import Cells, ColumnSummary, grown
from dask_reduce.summaries.weighted_points import EXACT_VALUES, Points

_SIEVE_BITS = 18
#: Distinct values are counted exactly while they take at most this much.
EXACT_BYTES = 1 << 25
#: Once counts are no longer exact, the values kept take at most this much, or number this many.
_INEXACT_BYTES, _LEAST_VALUES = 1 << 21, 512


class ColumnCounts:
    """Counts by value (rows of `counts`) and group (its columns). Nulls are counted apart.

    Past `EXACT_VALUES` distinct values, the rarest are forgotten by the Misra-Gries rule. A count
    then falls short by at most rows / EXACT_VALUES, and so any commoner value is still present.

    Long texts are also forgotten once they pass `EXACT_BYTES`, and then fewer are kept. A count
    then falls short by at most rows / `_LEAST_VALUES`.
    """

    def __init__(self) -> None:
        self.keys: Keys = ()
        self.counts = np.zeros((0, 0), np.int64)
        self.credit = np.zeros(0, np.int64)
        self.nulls = np.zeros(0, np.int64)
        self.exact = True
        #: The column has at least this many distinct values.
        self.least_distinct = 0

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + self.credit.nbytes + sum(key.nbytes for key in self.keys)

    def add(self, cells: Cells, slots: np.ndarray) -> None:
        if cells.words is None:
            tally, groups, charge = cells.tally, cells.groups.codes, 0
        else:
            rows, charge = _candidates(cells.array, cells.words)
            tally, groups = Tally.of([cells.array.take(rows)]), frozen(cells.groups.codes[rows])
            self.exact, self.least_distinct = False, EXACT_VALUES + 1
        null = tally.keys[0].is_null().to_numpy(zero_copy_only=False)
        credit = self._charged(np.where(null, 0, np.maximum(tally.counts - charge, 0)))
        kept = np.flatnonzero(credit > 0)
        if len(slots) == 1:
            counts = np.concatenate([tally.counts[kept], [tally.counts[null].sum()]])[:, None]
        else:
            # The last two rows of the table take the nulls and the forgotten values.
            row_of = np.where(null, len(kept), len(kept) + 1)
            row_of[kept] = np.arange(len(kept))
            counts = np.zeros((len(kept) + 2, len(slots)), np.int64)
            cross_count(tally.codes, row_of, groups, counts)
        keys = (tally.keys[0].take(kept),)
        self._include(keys, counts[: len(kept)], credit[kept], counts[len(kept)], slots)

    def merge(self, other: Self, slots: np.ndarray) -> None:
        self.exact &= other.exact
        self.least_distinct = max(self.least_distinct, other.least_distinct)
        if other.keys:
            slots = slots[: len(other.nulls)]
            self._include(other.keys, other.counts, other.credit, other.nulls, slots)

    def reserve(self, groups: int) -> None:
        self.nulls = grown(self.nulls, groups)
        self.counts = grown(self.counts.T, groups).T

    def _include(
        self,
        keys: Keys,
        counts: np.ndarray,
        credit: np.ndarray,
        nulls: np.ndarray,
        slots: np.ndarray,
    ) -> None:
        self.reserve(slots.max() + 1)
        self.keys, rows = unite(self.keys, keys)
        self.counts = grown(self.counts, len(self.keys[0]))
        self.credit = grown(self.credit, len(self.keys[0]))
        np.add.at(self.counts, (rows[:, None], slots), counts)
        np.add.at(self.credit, rows, credit)
        np.add.at(self.nulls, slots, nulls)
        self.credit = self._charged(self.credit, self._capacity())
        if not (kept := self.credit > 0).all():
            self.keys = (self.keys[0].filter(kept),)
            self.counts, self.credit = self.counts[kept], self.credit[kept]

    def _capacity(self) -> int:
        """How many of the values may be kept."""
        (values,), budget = self.keys, EXACT_BYTES if self.exact else _INEXACT_BYTES
        if values.nbytes <= budget:
            return EXACT_VALUES
        totals = value_bytes(values)[np.argsort(-self.credit, kind="stable")].cumsum()
        return int(np.clip(totals.searchsorted(_INEXACT_BYTES), _LEAST_VALUES, EXACT_VALUES))

    def _charged(self, credit: np.ndarray, capacity: int = EXACT_VALUES) -> np.ndarray:
        """`credit`, lowered until at most `capacity` entries are positive."""
        distinct = int(np.count_nonzero(credit))
        self.least_distinct = max(self.least_distinct, min(distinct, EXACT_VALUES + 1))
        if distinct <= capacity:
            return credit
        self.exact = False
        return credit - np.sort(credit)[-capacity - 1]


def _candidates(array: pa.Array, words: np.ndarray) -> tuple[np.ndarray, int]:
    """Rows that include all nulls and all values that outlast the charge; and that charge.

    Hashes only rule values out. One that two values share counts too many rows, never too few.
    """
    seen = Points.of(words.view(np.int64))
    charge = int(np.sort(seen.weights)[-EXACT_VALUES - 1])
    sieve = np.zeros(1 << _SIEVE_BITS, np.bool_)
    sieve[_top_bits(seen.values[seen.weights > charge].view(np.uint64))] = True
    kept = passed = sieve.take(_top_bits(words))
    if array.null_count:
        kept = array.is_null().to_numpy(zero_copy_only=False).copy()
        kept[~kept] = passed
    return np.flatnonzero(kept), charge


def _top_bits(words: np.ndarray) -> np.ndarray:
    return (words * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)


class Counts(ColumnSummary[ColumnCounts]):
    kinds = FLAT
    needs_columns = False

    def new_state(self, field: pa.Field) -> ColumnCounts:
        return ColumnCounts()


@kernel()
def cross_count(
    keys: np.ndarray, row_of: np.ndarray, groups: np.ndarray, counts: np.ndarray
) -> None:
    """Count each row at `counts[row_of[key], group]`."""
    for i in range(len(keys)):
        counts[np.uint64(row_of[np.uint32(keys[i])]), np.uint32(groups[i])] += 1


_BITS = 14  # 16 KiB, for a standard error of 0.8%
_BLOCK = 1024
_NEGATIVE_ZERO = np.uint64(1 << 63)


class Distinct:
    def __init__(self) -> None:
        self.registers = np.zeros(1 << _BITS, np.uint8)

    def add(self, words: np.ndarray) -> None:
        """Take in a 64-bit word for each value. The bits of -0.0 count as those of 0.0."""
        _observe(frozen(words.view(np.uint64)), np.empty(_BLOCK, np.uint64), self.registers)

    def merge(self, other: Self) -> None:
        np.maximum(self.registers, other.registers, out=self.registers)

    def estimate(self) -> int:
        size = len(self.registers)
        histogram = np.bincount(self.registers)
        if histogram[0] == size:
            return 0
        # Empty registers enter through a series, which removes the bias at small counts.
        empty = power = int(histogram[0]) / size
        for term in range(32):
            power *= power
            empty += power * 2.0**term
        total = size * empty + histogram[1:] @ 0.5 ** np.arange(1, len(histogram))
        return round(size * size / (2 * math.log(2)) / float(total))


@kernel()
def _observe(words: np.ndarray, hashes: np.ndarray, registers: np.ndarray) -> None:
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        for i in range(len(block)):
            hashes[i] = mix(np.uint64(0) if block[i] == _NEGATIVE_ZERO else block[i])
        for i in range(len(block)):
            register = hashes[i] & np.uint64(len(registers) - 1)
            rank = np.uint8(leading_zeros(hashes[i] | np.uint64(len(registers) - 1)) + 1)
            registers[register] = max(registers[register], rank)

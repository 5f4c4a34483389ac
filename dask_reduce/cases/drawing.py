"""Drawing exactly so many rows from each stratum, without holding the sample.

1. A `Census` counts each stratum's rows, and each partition's.
2. `Windows` finds each stratum's threshold: its k-th smallest key. Keys are uniform, so that key
   is near k / rows, and only the keys in a window there are kept.
3. `Draw` keeps the rows at or below their stratum's threshold.

The first two read only the columns that define the strata.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.columns import FLAT, NUMBERS, require
from dask_reduce.core.groups import By, Keys, unite
from dask_reduce.core.jit import kernel
from dask_reduce.errors import DataError, ParameterError, SourceChangedError
from dask_reduce.graph.dataset import Dataset, Mapped, running_total
from dask_reduce.graph.scanning import summarize, summarize_later
from dask_reduce.graph.steps import Edit, Select, Step
from dask_reduce.graph.tasks import call
from dask_reduce.summaries.base import Groups, Summary

_LARGEST_KEY = np.iinfo(np.uint64).max
# Half the window, in standard deviations. At 10, a miss has a chance below 1e-20. A key column
# may repeat its values, which makes the count below a given key vary more.
_WINDOW, _WINDOW_FOR_KEY_COLUMN = 10.0, 500.0
_ALL_CHECKED, _CHECKED_EVERY = 1 << 14, 61  # the first rows, and after them one in so many


class Census(Summary):
    """The rows in each stratum, and in each partition."""

    def __init__(self, by: By) -> None:
        self.columns = list(by.columns)
        self.strata = Groups(by)
        self._merged: list[int] = []

    def bind(self, schema: pa.Schema) -> None:
        require(schema, self.columns, FLAT)

    def update(self, batch: Batch) -> None:
        tally = self.strata.by.tally(batch)
        self.strata.add(tally.keys, tally.counts)

    def merge(self, other: Self) -> None:
        self.strata.add(other.strata.keys, other.strata.rows)
        self._merged += other.part_rows

    @property
    def part_rows(self) -> list[int]:
        return self._merged or [int(self.strata.rows.sum())]

    def starts(self) -> np.ndarray:
        return running_total(*self.part_rows)


@dataclass(frozen=True)
class Thresholds:
    """For each stratum, the last (key, position) that is drawn, and the weight of its rows."""

    strata: Keys
    keys: np.ndarray
    positions: np.ndarray
    weights: np.ndarray
    checksums: Sequence[int]


def _strata_of(by: By, known: Keys, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and each code's stratum."""
    tally = by.tally(batch)
    united, slots = unite(known, tally.keys)
    if united and (not known or len(united[0]) > len(known[0])):
        raise SourceChangedError.on_second_read()
    return tally.codes, slots.astype(np.int64)


def _checksum(strata: np.ndarray, codes: np.ndarray, keys: np.ndarray, start: int) -> int:
    """Of some rows' strata and keys: it changes if the rows come in another order."""
    step = 1 if start + len(keys) <= _ALL_CHECKED else _CHECKED_EVERY
    rows = np.arange(-start % step, len(keys), step)
    if step > 1 and start < _ALL_CHECKED:
        rows = np.union1d(rows, np.arange(_ALL_CHECKED - start))
    return int(
        (
            (keys[rows] >> np.uint64(48)).astype(np.int64)
            * (rows + start)
            % 65521
            * (strata[codes[rows]] + 1)
        ).sum()
    )


class Windows(Summary):
    """For each stratum, how many keys lie below its window, and the keys inside."""

    def __init__(self, strata: Groups, quotas: np.ndarray, keys: RandomKeys) -> None:
        self.strata, self.quotas, self.keys = strata, quotas, keys
        self.columns = [*strata.by.columns, *keys.columns]
        self.open = quotas > 0
        width = _WINDOW_FOR_KEY_COLUMN if keys.columns else _WINDOW
        margin, rows = width * np.sqrt(quotas), np.maximum(strata.rows, 1)
        self.low = np.where(self.open, _key_at((quotas - margin) / rows), np.uint64(1))
        self.high = np.where(self.open, _key_at((quotas + margin + width**2) / rows), np.uint64(0))
        self.below = np.zeros(len(quotas), np.int64)
        self.checksum = 0
        self.checksums: list[int] = []
        #: Runs of (strata, keys, positions).
        self.inside = [(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64))]

    @property
    def finished(self) -> bool:
        return not self.open.any()

    def update(self, batch: Batch) -> None:
        keys = self.keys.of_rows(batch)
        codes, slots = _strata_of(self.strata.by, self.strata.keys, batch)
        rows, below = _between(keys, codes, self.low[slots], self.high[slots])
        np.add.at(self.below, slots, below)
        self.checksum += _checksum(slots, codes, keys, batch.start)
        self._include([(slots[codes[rows]], keys[rows], rows + batch.start)])

    def merge(self, other: Self) -> None:
        self.below += other.below
        self.checksums += other.checksums or [other.checksum]
        self._include(other.inside)

    def _include(self, runs: Sequence[Any]) -> None:
        self.inside += runs
        if sum(len(run[0]) for run in self.inside) > 2 * self.quotas.sum() + (1 << 16):
            slots, keys, positions, firsts = self._sorted()
            needed = np.arange(len(slots)) - firsts[slots] < self.quotas[slots]
            self.inside = [(slots[needed], keys[needed], positions[needed])]

    def _sorted(self) -> tuple[np.ndarray, ...]:
        slots, keys, positions = map(np.concatenate, zip(*self.inside, strict=True))
        order = np.lexsort((positions, keys, slots))
        firsts = slots[order].searchsorted(np.arange(len(self.quotas) + 1))
        return slots[order], keys[order], positions[order], firsts

    def thresholds(self) -> Thresholds:
        _, keys, positions, firsts = self._sorted()
        chosen = firsts[:-1] + self.quotas - self.below - 1
        if np.any(self.open & ((chosen < firsts[:-1]) | (chosen >= firsts[1:]))):
            if not self.keys.columns:
                raise SourceChangedError.on_second_read()
            raise DataError(
                f"The values of key={list(self.keys.columns)} repeat too often to draw an exact "
                "sample. Give columns that tell the rows apart."
            )
        last_keys, last_positions = np.zeros_like(self.low), np.full_like(self.below, -1)
        last_keys[self.open] = keys[chosen[self.open]]
        last_positions[self.open] = positions[chosen[self.open]]
        weights = self.strata.rows / np.maximum(self.quotas, 1)
        checksums = [] if self.finished else self.checksums or [self.checksum]
        return Thresholds(self.strata.keys, last_keys, last_positions, weights, checksums)


def _key_at(share: np.ndarray) -> np.ndarray:
    keys = (np.clip(share, 0, np.nextafter(1, 0)) * 2.0**64).astype(np.uint64)
    return np.where(share >= 1, np.uint64(_LARGEST_KEY), keys)


@kernel()
def _between(
    keys: np.ndarray, codes: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose key is in their code's window, and for each code the count below it."""
    rows, below = np.empty(len(keys), np.uint32), np.zeros(len(low), np.int64)
    found = 0
    for i in range(len(keys)):
        code = np.uint32(codes[i])
        if keys[i] <= high[code]:
            inside = keys[i] >= low[code]
            rows[found] = i
            found += inside
            below[code] += not inside
    return rows[:found].astype(np.int64), below


class Draw(Step):
    """Keeps the rows up to their stratum's threshold. Its state is `Thresholds`."""

    keeps_rows = False

    def __init__(
        self, by: By, keys: RandomKeys, output_weight: str | None = None, weights: Any = None
    ) -> None:
        self.by, self.keys = by, keys
        self.output_weight = output_weight
        self.weights = None if weights is None else str(weights)
        self.writes = () if output_weight is None else (output_weight,)
        self.reads = [*dict.fromkeys([*by.columns, *keys.columns])]
        if self.weights is not None and self.weights not in self.reads:
            self.reads.append(self.weights)

    def output(self, schema: pa.Schema) -> pa.Schema:
        require(schema, self.weights, NUMBERS)
        if self.output_weight is None:
            if self.weights is not None:
                raise ParameterError("weights is used only with output_weight. Give that too.")
            return schema
        check_weight_column(schema, self.output_weight, self.weights)
        field = pa.field(self.output_weight, pa.float64())
        index = schema.get_field_index(self.output_weight)
        return schema.append(field) if index < 0 else schema.set(index, field)

    def edit(self, batch: Batch, last: Thresholds) -> Edit:
        keys = self.keys.of_rows(batch)
        codes, slots = _strata_of(self.by, last.strata, batch)
        rows, _ = _between(keys, codes, np.zeros(len(slots), np.uint64), last.keys[slots])
        strata = slots[codes[rows]]
        drawn = (keys[rows] < last.keys[strata]) | (rows + batch.start <= last.positions[strata])
        rows, strata = rows[drawn], strata[drawn]

        def weight(name: str) -> pa.Array:
            if self.weights is None:
                return pa.array(last.weights[strata])
            given = batch[self.weights].take(rows).cast(pa.float64(), safe=False)
            product = last.weights[strata] * given.to_numpy(zero_copy_only=False)
            return pa.array(product, from_pandas=True)

        return Edit(rows, weight, _checksum(slots, codes, keys, batch.start))

    def verify(self, part: int, checksum: int, last: Thresholds) -> bool:
        return not last.checksums or last.checksums[part] == checksum


def check_weight_column(schema: pa.Schema, output_weight: str, weights: str | None) -> None:
    if not isinstance(output_weight, str):
        raise ParameterError(f"output_weight must be a column's name, not {output_weight!r}.")
    if output_weight in schema.names and weights != output_weight:
        raise ParameterError(
            f"The input already has a column {output_weight!r}. Declare it as the weights "
            f"(weights={output_weight!r}), and the sample's weights will multiply it."
        )


class Drawing:
    """The graph of one sample. `census` spares the first pass, if it was taken already."""

    def __init__(self, dataset: Dataset, step: Draw, census: Census | None = None) -> None:
        step.output(dataset.schema)
        self.dataset, self.step = dataset, step
        self.census = census or call(
            "census", _first, summarize(dataset, Census(step.by), label="count")
        )
        self.starts = call("starts", Census.starts, self.census)

    def thresholds(self, allocate: Callable[[Groups], np.ndarray]) -> Delayed:
        """The thresholds that give each stratum the number of rows that `allocate` says."""
        step = self.step
        request = Request.whole(dict.fromkeys([*step.by.columns, *step.keys.columns]))
        empty = call("allocate", functools.partial(_windows, allocate, step.keys), self.census)
        numbered = Mapped(self.dataset, Select(request.columns), self.starts)
        return call("threshold", _thresholds, summarize_later(numbered, request, empty, "rank"))

    def sample(self, thresholds: Delayed, most_rows: int | None = None) -> Mapped:
        return Mapped(self.dataset, self.step, self.starts, thresholds, most_rows)


def _first(summaries: Sequence[Summary]) -> Summary:
    return summaries[0]


def _windows(
    allocate: Callable[[Groups], np.ndarray], keys: RandomKeys, census: Census
) -> tuple[Windows]:
    return (Windows(census.strata, allocate(census.strata), keys),)


def _thresholds(filled: Sequence[Windows]) -> Thresholds:
    return filled[0].thresholds()

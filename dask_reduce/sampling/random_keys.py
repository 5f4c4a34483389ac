"""Each row's random key. A sample is the rows with the smallest keys.

Noticing that rows chosen by their position came in another order when they were fetched.
"""

import functools
import hashlib
import secrets
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import FLAT, kind_of, require
from dask_reduce.core.grouping import canonical
from dask_reduce.core.hashing import hash_in, key_words, mix
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.params import whole_number
from dask_reduce.engine.dataset import Dataset, Mapped, running_total
from dask_reduce.engine.graph import call
from dask_reduce.engine.runtime import client_of_task
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError

LAST_KEY = np.uint64(2**64 - 1)
#: Below this share of a batch, it is cheaper to pick rows out before working on them.
FEW_ROWS = 0.2


def key_at(share: Any) -> np.ndarray:
    """The key that this share of all keys lies below."""
    keys = (np.clip(share, 0, np.nextafter(1, 0)) * 2.0**64).astype(np.uint64)
    return np.where(share >= 1, LAST_KEY, keys)


def seed_of(random_state: Any) -> int:
    """The user's seed, or a fresh one."""
    if random_state is None:
        return secrets.randbits(52)
    return whole_number("random_state", random_state)


class KeyedRows(NamedTuple):
    """Random keys of a batch's rows. A row that may be drawn again has several."""

    keys: np.ndarray
    #: The row that holds each key, ascending; None if each row holds one.
    rows: np.ndarray | None = None


class KeySource(Protocol):
    """Gives each row its random keys: uniform hashes, or arrival times for weighted samples."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @property
    def identity(self) -> tuple[str, ...]:
        """The user's `key`. Rows that are equal on it have the same random key."""

    def keys_up_to(self, batch: Batch, limit: np.uint64) -> KeyedRows:
        """Every key of the batch that is at most `limit`, and perhaps others."""

    def marks(self, batch: Batch) -> list[np.ndarray]:
        """What `columns` add to the keys, as arrays of a word for each row."""


@dataclass(frozen=True)
class RandomKeys:
    """A hash of the seed, the purpose, and the row's position or its values in `columns`."""

    salt: tuple[np.uint64, np.uint64]
    columns: tuple[str, ...]
    null_is_value: bool = False

    @classmethod
    def of(
        cls,
        schema: pa.Schema,
        random_state: Any,
        purpose: str,
        key: Any = None,
        null_is_value: bool = False,
    ) -> Self:
        digest = hashlib.sha256(f"{seed_of(random_state)}/{purpose}".encode()).digest()
        first, second = np.frombuffer(digest, "<u8")[:2]
        return cls((first, second), tuple(require(schema, key, FLAT)), null_is_value)

    @property
    def identity(self) -> tuple[str, ...]:
        return self.columns

    def keys_up_to(self, batch: Batch, limit: np.uint64) -> KeyedRows:
        keys = self.of_rows(batch)
        if limit > FEW_ROWS * 2.0**64:
            return KeyedRows(keys)
        rows = np.flatnonzero(keys <= limit)
        return KeyedRows(keys[rows], rows)

    def marks(self, batch: Batch) -> list[np.ndarray]:
        return [self._words(name, canonical(batch.stored(name))) for name in self.columns]

    def of_rows(self, batch: Batch) -> np.ndarray:
        keys = np.empty(batch.num_rows, np.uint64)
        if not self.columns:
            _hash_positions(batch.start, *self.salt, keys)
            return keys
        keys[:] = self.salt[0]
        for words in self.marks(batch):
            _hash_words(words, self.salt[1], keys)
        return keys

    def _words(self, name: str, values: pa.Array) -> np.ndarray:
        if not values.null_count:
            return key_words(values)
        if not self.null_is_value:
            raise DataError(f"The key column {name!r} has nulls. Every row needs a key.")
        words = np.full(len(values), self.salt[0])
        words[values.is_valid().to_numpy(zero_copy_only=False)] = key_words(values.drop_null())
        return frozen(words)


@kernel()
def _hash_positions(start: int, first: np.uint64, second: np.uint64, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        keys[i] = mix(mix(np.uint64(start + i) + first) ^ second)


@kernel()
def _hash_words(words: np.ndarray, salt: np.uint64, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        keys[i] = mix(mix(keys[i] ^ words[i]) ^ salt)


_ALL_CHECKED, _CHECKED_EVERY = 1 << 14, 61  # the first rows, and after them one in so many
_WITNESSES = 4
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # so that a small mark cannot stand in for a position


def checksum(batch: Batch, start: int, marks: Callable[[Batch], Iterable[np.ndarray]]) -> int:
    """Of the `marks` of some rows, and their positions from `start` on. Those of batches add up."""
    dense = min(max(_ALL_CHECKED - start, 0), batch.num_rows)
    sparse = dense + -(start + dense) % _CHECKED_EVERY
    rows = np.concatenate([np.arange(dense), np.arange(sparse, batch.num_rows, _CHECKED_EVERY)])
    terms = (rows + start).view(np.uint64) * _SPREAD
    for words in marks(batch.take(rows)) if len(rows) else ():
        hash_in(terms, frozen(words))
    return int((terms >> np.uint64(32)).sum())


class _Reading(NamedTuple):
    starts: np.ndarray
    checksums: Sequence[int]


class Order:
    """The order of a dataset's rows: where each partition starts, and a check on later reads.

    Where the order is not sure to stay, the pass that counts the rows also notes how a few columns
    are arranged. With `lasting`, later computations are held to what the first one noted.
    """

    def __init__(self, dataset: Dataset, lasting: bool = False) -> None:
        names = [] if dataset.steady else _witnesses(dataset.schema)
        self._keys = RandomKeys.of(dataset.schema, 0, "order", names, null_is_value=True)
        self._dataset = dataset
        self._reading = self._read(dataset, lasting) if names else None

    def _read(self, dataset: Dataset, lasting: bool) -> Delayed:
        names = self._keys.columns
        batches = dataset.batches(Request(names, len(names), ordered=True))
        joined = functools.partial(_first_reading, uuid.uuid4().hex, {}) if lasting else _reading
        return batches.run("count", _noted, self._keys).gather("order", joined)

    def starts(self) -> np.ndarray | Delayed:
        if self._reading is None:
            return self._dataset.starts()
        return call("starts", getattr, self._reading, "starts")

    def checked(self, sample: Mapped) -> Mapped:
        """A step on the dataset, made to raise if the rows come in another order."""
        if self._reading is None:
            return sample
        step = _Checked(sample.step, self._keys)
        state = call("order", _pair, self._reading, sample.state)
        return Mapped(sample.parent, step, sample.part_starts, state, sample.most_rows)


def _witnesses(schema: pa.Schema) -> list[str]:
    """Columns of as many types as there are, since neighbours of one type are often all coarse."""
    seen: Counter[pa.DataType] = Counter()
    turns = {}
    for field in schema:
        if kind_of(field) in FLAT:
            turns[field.name] = seen[field.type]
            seen[field.type] += 1
    return sorted(turns, key=turns.__getitem__)[:_WITNESSES]


def _noted(keys: RandomKeys, batches: Iterable[Batch]) -> tuple[int, int]:
    count = total = 0
    for batch in batches:
        count, total = count + batch.num_rows, total + checksum(batch, count, keys.marks)
    return count, total


def _reading(*parts: tuple[int, int]) -> _Reading:
    counts, checksums = zip(*parts, strict=True)
    return _Reading(running_total(*counts), checksums)


def _first_reading(name: str, memory: dict[str, Any], *parts: tuple[int, int]) -> _Reading:
    """A cluster gives each computation its own copy of `memory`, so its scheduler remembers."""
    if client := client_of_task():
        first = client.get_metadata([name], None)
        if first is None:
            first = parts
            client.set_metadata([name], parts)
        return _reading(*first)
    return memory.setdefault(name, _reading(*parts))


def _pair(reading: _Reading, state: Any) -> tuple[_Reading, Any]:
    return reading, state


class _Checked(Step):
    """Another step, which drops rows. Its state is a `_Reading`, then that step's state."""

    keeps_rows = False

    def __init__(self, step: Step, keys: RandomKeys) -> None:
        self.step, self.keys = step, keys
        self.reads, self.writes = [*dict.fromkeys([*step.reads, *keys.columns])], step.writes

    def output(self, schema: pa.Schema) -> pa.Schema:
        return self.step.output(schema)

    def edit(self, batch: Batch, state: tuple[_Reading, Any]) -> Edit:
        starts, edit = state[0].starts, self.step.edit(batch, state[1])
        start = batch.start - int(starts[starts.searchsorted(batch.start, "right") - 1])
        return edit._replace(checksum=edit.checksum + checksum(batch, start, self.keys.marks))

    def verify(self, part: int, checksum: int, state: tuple[_Reading, Any]) -> bool:
        return self.step.verify(part, checksum - state[0].checksums[part], state[1])

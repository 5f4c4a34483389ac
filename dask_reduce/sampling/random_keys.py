"""Each row's random key. A sample is the rows with the smallest keys.

`RandomKeys` hashes a row's position, or its values in the user's `key` columns, to a uniform 64-bit
integer. Seeded samples depend on every detail of the hash, so it must never change.
"""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import FLAT, require_columns
from dask_reduce.core.grouping import canonicalize
from dask_reduce.core.hashing import key_words, mix
from dask_reduce.core.jit import as_readonly, kernel
from dask_reduce.core.params import check_integer
from dask_reduce.errors import DataError

LAST_KEY = np.uint64(2**64 - 1)
#: Below this fraction of a batch, it is cheaper to select the rows before working on them.
FEW_ROWS = 0.2


def key_at(share: Any) -> np.ndarray:
    """The key below which the fraction `share` of all uniform keys lies."""
    keys = (np.clip(share, 0, np.nextafter(1, 0)) * 2.0**64).astype(np.uint64)
    return np.where(share >= 1, LAST_KEY, keys)


def resolve_seed(random_state: Any) -> int:
    """The user's seed, or a fresh one."""
    if random_state is None:
        return secrets.randbits(52)
    return check_integer("random_state", random_state)


class KeyedRows(NamedTuple):
    """Random keys of a batch's rows. A row that may be drawn again has several."""

    keys: np.ndarray
    #: The row that holds each key, ascending; None if each row holds one.
    rows: np.ndarray | None = None


class KeySource(Protocol):
    """Gives each row its random keys: uniform hashes, or arrival times for weighted samples."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the keys are computed from."""

    @property
    def identity(self) -> tuple[str, ...]:
        """The user's `key` columns. Rows that are equal on them have the same random key."""

    def keys_up_to(self, batch: Batch, limit: np.uint64) -> KeyedRows:
        """Every key of the batch that is at most `limit`, and perhaps others."""

    def column_words(self, batch: Batch) -> list[np.ndarray]:
        """Arrays of a 64-bit word per row, which capture what `columns` contribute to the keys."""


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
        """The keys for a seed. Different `purpose` strings give independent keys."""
        digest = hashlib.sha256(f"{resolve_seed(random_state)}/{purpose}".encode()).digest()
        first, second = np.frombuffer(digest, "<u8")[:2]
        return cls((first, second), tuple(require_columns(schema, key, FLAT)), null_is_value)

    @property
    def identity(self) -> tuple[str, ...]:
        return self.columns

    def keys_up_to(self, batch: Batch, limit: np.uint64) -> KeyedRows:
        keys = self.of_rows(batch)
        if limit > FEW_ROWS * 2.0**64:
            return KeyedRows(keys)
        rows = np.flatnonzero(keys <= limit)
        return KeyedRows(keys[rows], rows)

    def column_words(self, batch: Batch) -> list[np.ndarray]:
        return [self._words(name, canonicalize(batch.stored(name))) for name in self.columns]

    def of_rows(self, batch: Batch) -> np.ndarray:
        """The key of each row of a batch."""
        keys = np.empty(batch.num_rows, np.uint64)
        if not self.columns:
            _hash_positions(batch.start, *self.salt, keys)
            return keys
        keys[:] = self.salt[0]
        for words in self.column_words(batch):
            _hash_words(words, self.salt[1], keys)
        return keys

    def _words(self, name: str, values: pa.Array) -> np.ndarray:
        """A 64-bit word for each value of a key column."""
        if not values.null_count:
            return key_words(values)
        if not self.null_is_value:
            raise DataError(f"The key column {name!r} has nulls. Every row needs a key.")
        words = np.full(len(values), self.salt[0])
        words[values.is_valid().to_numpy(zero_copy_only=False)] = key_words(values.drop_null())
        return as_readonly(words)


@kernel()
def _hash_positions(start: int, first: np.uint64, second: np.uint64, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        keys[i] = mix(mix(np.uint64(start + i) + first) ^ second)


@kernel()
def _hash_words(words: np.ndarray, salt: np.uint64, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        keys[i] = mix(mix(keys[i] ^ words[i]) ^ salt)

"""Each row's random key. A sample is the rows with the smallest keys."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch
from dask_reduce.core.checks import whole_number
from dask_reduce.core.columns import FLAT, require
from dask_reduce.core.groups import canonical
from dask_reduce.core.hashing import hash_in, mix, words_of
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.errors import DataError


def seed_of(random_state: Any) -> int:
    """The user's seed, or a fresh one."""
    if random_state is None:
        return secrets.randbits(52)
    return whole_number("random_state", random_state)


@dataclass(frozen=True)
class RandomKeys:
    """A hash of the seed, the purpose, and the row's position or its values in `columns`."""

    salt: tuple[np.uint64, np.uint64]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, schema: pa.Schema, random_state: Any, purpose: str, key: Any = None) -> Self:
        digest = hashlib.sha256(f"{seed_of(random_state)}/{purpose}".encode()).digest()
        first, second = np.frombuffer(digest, "<u8")[:2]
        return cls((first, second), tuple(require(schema, key, FLAT)))

    def of_rows(self, batch: Batch) -> np.ndarray:
        keys = np.empty(batch.num_rows, np.uint64)
        if not self.columns:
            _hash_positions(batch.start, *self.salt, keys)
            return keys
        keys[:] = self.salt[0]
        for name in self.columns:
            values = canonical(batch.stored(name))
            if values.null_count:
                raise DataError(f"The key column {name!r} has nulls. Every row needs a key.")
            hash_in(keys, words_of(values))
            hash_in(keys, frozen(np.full_like(keys, self.salt[1])))
        return keys


@kernel()
def _hash_positions(start: int, first: np.uint64, second: np.uint64, keys: np.ndarray) -> None:
    for i in range(len(keys)):
        keys[i] = mix(mix(np.uint64(start + i) + first) ^ second)

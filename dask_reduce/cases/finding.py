"""The keys of a batch that lie within limits, which differ from stratum to stratum."""

from typing import NamedTuple

import numpy as np

from dask_reduce.cases.keys import FEW_ROWS, Luck
from dask_reduce.cases.order import checksum
from dask_reduce.core.batch import Batch
from dask_reduce.core.groups import Lookup, unite
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.errors import SourceChangedError
from dask_reduce.summaries.base import Groups

_FEW_STRATA = 2048


class Found(NamedTuple):
    """Some keys of a batch, with the stratum and the row of each."""

    slots: np.ndarray
    keys: np.ndarray
    rows: np.ndarray


class Strata:
    """The groups of a census, and which of them each row is in."""

    def __init__(self, groups: Groups) -> None:
        self.by, self.keys, self.rows = groups.by, groups.keys, groups.rows
        self._lookup = Lookup(groups.keys) if len(groups) > _FEW_STRATA else None

    def of_rows(self, batch: Batch, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """A code for each of the `rows`, or else for every row; and each code's stratum."""
        count = batch.num_rows if rows is None else len(rows)
        if count == 0 or not self.by.columns:
            return frozen(np.zeros(count, np.int32)), np.zeros(1, np.int64)
        if rows is not None and count < FEW_ROWS * batch.num_rows:
            return self._of_rows(batch.take(rows))
        codes, slots = batch.shared(None, self, lambda: self._of_rows(batch))
        return codes if rows is None else frozen(codes[rows]), slots

    def _of_rows(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        if self._lookup:
            if (codes := self._lookup.slots(self.by.arrays(batch))) is None:
                raise SourceChangedError.on_second_read()
            return frozen(codes), np.arange(len(self.rows))
        codes, keys = self.by.codes(batch)
        slots = unite(self.keys, keys)[1]
        unknown = slots >= len(self.rows)
        if unknown.any() and unknown.take(codes).any():
            raise SourceChangedError.on_second_read()
        return codes, np.where(unknown, 0, slots).astype(np.int64)


def keys_between(
    batch: Batch, strata: Strata, luck: Luck, low: np.ndarray, high: np.ndarray
) -> tuple[Found, np.ndarray]:
    """The keys within their stratum's limits, and each stratum's count below them."""
    keys, rows = luck.tickets(batch, high.max())
    codes, slots = strata.of_rows(batch, rows)
    places, below = np.empty(len(keys), np.int64), np.zeros(len(low), np.int64)
    inside = places[: _between(keys, codes, slots, low[slots], high[slots], places, below)]
    found = Found(
        slots.take(codes[inside]), keys[inside], inside.copy() if rows is None else rows[inside]
    )
    return found, below


def checksum_of(batch: Batch, strata: Strata, luck: Luck) -> int:
    """It changes if the rows that are chosen by their values come in another order."""

    def marks(some: Batch) -> list[np.ndarray]:
        codes, slots = strata.of_rows(some, None)
        return [slots.take(codes).view(np.uint64), *luck.marks(some)]

    return checksum(batch, batch.start, marks)


@kernel()
def _between(
    keys: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    places: np.ndarray,
    below: np.ndarray,
) -> int:
    """Write the places of the keys in their code's window, and count them; add up those below."""
    found = kept = 0
    for i in range(len(keys)):
        places[np.uint64(found)] = i
        found += keys[i] <= high[np.uint32(codes[i])]
    for i in range(found):
        place = np.uint64(places[i])
        code = np.uint32(codes[place])
        inside = keys[place] >= low[code]
        places[np.uint64(kept)] = place
        kept += inside
        if not inside:
            below[np.uint64(slots[code])] += 1
    return kept

"""The keys of a batch that lie within limits, which differ from stratum to stratum."""

from typing import NamedTuple

import numpy as np

from dask_reduce.cases.keys import Luck
from dask_reduce.cases.order import checked_rows, placed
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

    def of_rows(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each row's code, and each code's stratum."""
        return batch.shared(None, self, lambda: self._of_rows(batch))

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
) -> tuple[Found, np.ndarray, int]:
    """The keys within their stratum's limits, each stratum's count below them, and a checksum."""
    codes, slots = strata.of_rows(batch)
    keys, marks, rows = luck.tickets(batch, high.max())
    held = codes if rows is None else frozen(codes[rows])
    inside, below = _between(keys, held, slots, low[slots], high[slots], len(low))
    found = Found(slots[held[inside]], keys[inside], inside if rows is None else rows[inside])
    by_position = not (strata.by.columns or luck.columns)
    return found, below, 0 if by_position else _checksum(slots, codes, marks, batch.start)


def _checksum(strata: np.ndarray, codes: np.ndarray, marks: np.ndarray, start: int) -> int:
    """Of some rows' strata and marks: it changes if the rows come in another order."""
    rows = checked_rows(start, len(marks))
    return int((placed(marks[rows], rows + start) * (strata[codes[rows]] + 1)).sum())


@kernel()
def _between(
    keys: np.ndarray,
    codes: np.ndarray,
    slots: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    strata: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Which keys are in their code's window, and for each stratum the count below it."""
    rows, below = np.empty(len(keys), np.uint32), np.zeros(strata, np.int64)
    found = 0
    for i in range(len(keys)):
        rows[found] = i
        found += keys[i] <= high[np.uint32(codes[i])]
    kept = 0
    for row in rows[:found]:
        code = np.uint32(codes[row])
        inside = keys[row] >= low[code]
        rows[kept] = row
        kept += inside
        if not inside:
            below[slots[code]] += 1
    return rows[:kept].astype(np.int64), below

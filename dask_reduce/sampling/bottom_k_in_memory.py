"""Bottom-k samples that are held in memory: the k rows with the smallest random keys.

The bottom k of two merged samples are the bottom k of all their rows, so one pass is enough and
the partitioning changes nothing. `bottom_k_out_of_core` draws samples that are too large to hold.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import dask
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.base.target import MAX_CLASSES, encode_classes, labelled_rows
from dask_reduce.core.batch import TEXT_AND_BYTES, Batch, Request, row_bytes, wide_bytes
from dask_reduce.core.dtypes import require, subset
from dask_reduce.core.grouping import By
from dask_reduce.core.hashing import words_of
from dask_reduce.engine.dataset import Dataset, Mapped, concatenate
from dask_reduce.engine.scan import summarize_later
from dask_reduce.engine.step import Select
from dask_reduce.sampling.random_keys import LAST_KEY, RandomKeys
from dask_reduce.summaries.summary import Groups, Summary

# A batch offers so many times its expected part of a sample, and so many rows more.
_SURPLUS, _SPARE_ROWS = 2, 32
#: A budget of bytes leaves a sample at least this many rows.
_LEAST_ROWS = 256
#: The usual budget for a sample that keeps its text.
SAMPLE_BYTES = 1 << 25
_LONGEST_UNHASHED = 64  # bytes
#: A balanced sample keeps at least this many rows of a class, so that each has a neighbour.
_LEAST_OF_CLASS = 2
#: Classes are cut to one size if the largest has more than this many times the rows of a small one.
_MOST_IMBALANCE = 2
#: The smallest classes do not set that size if they have at most this share of the minority rows.
_STRAY_SHARE = 0.1

#: Rows, and the key of each.
_Run = tuple[np.ndarray, pa.Table]


class BottomK(Summary):
    """The `size` rows with the smallest keys, among those that have a `target`.

    It can share a read with other summaries, of a dataset that is `numbered`. Each partition then
    holds up to `size` rows until it is merged; `drawn` holds far fewer.

    It ends early, with the row at which its text and other wide columns pass `most_bytes`.
    For a method that only asks whether texts are equal, `hashed` keeps long ones as their hashes,
    except in the target.
    """

    def __init__(
        self,
        columns: Sequence[str],
        size: int,
        keys: RandomKeys,
        target: str | None = None,
        most_bytes: float = math.inf,
        hashed: bool = False,
    ) -> None:
        self.columns = list(dict.fromkeys([*columns, *([] if target is None else [target])]))
        self.size, self.keys, self.target = size, keys, target
        self.most_bytes, self.hashed = most_bytes, hashed
        #: How many rows it was drawn from.
        self.rows = 0
        self._runs: list[_Run] = []
        #: No larger key is in the sample.
        self._limit = LAST_KEY
        #: The share of the sample that a batch offers for each of its rows.
        self._share = 1.0
        #: No row with a key up to this one was held back.
        self._complete = LAST_KEY
        self._alone = False

    def __deepcopy__(self, memo: Any) -> Self:
        return copy.copy(self)  # no attribute is changed in place, and a schema is slow to copy

    def bind(self, schema: pa.Schema) -> None:
        self.schema = subset(schema, require(schema, self.columns))

    def drawn(
        self, dataset: Dataset, held: int | None = None, starts: np.ndarray | None = None
    ) -> "BottomK":
        """This sample of a dataset, now, in a read of its own.

        It takes a second read only if the sample lies in under half of the table, as when the
        other files have no target. `held` is how many columns are needed at once; by default all.
        The partitions' `starts`, if they are known, may spare a read.
        """
        self.bind(dataset.schema)
        if starts is None:
            (starts,) = dask.compute(dataset.starts())
        placed = Mapped(dataset, Select(self.columns), starts)
        request = Request(tuple(self.columns), held or len(self.columns))

        def read(share: float, limit: np.uint64) -> BottomK:
            empty = copy.copy(self)
            empty._share, empty._limit, empty._alone = share, limit, True
            (found,) = summarize_later(placed, request, (empty,), "sample").compute()
            found._trim()
            return found

        found = read(_SURPLUS / max(1, starts[-1]), LAST_KEY)
        return found if found._limit <= found._complete else read(1.0, found._limit)

    def update(self, batch: Batch) -> None:
        keys, rows = self.keys.of_rows(batch), labelled_rows(batch, self.target)
        eligible = keys if rows is None else keys[rows]
        self.rows += len(eligible)
        share = self._share * batch.num_rows
        offered = math.ceil(share * self.size) + _SPARE_ROWS
        if offered < self.size:
            limit = _kth(eligible, offered, LAST_KEY)
            self._complete = min(self._complete, limit)
        else:
            limit = self._limit = _kth(eligible, self.size, self._limit)
        chosen = np.flatnonzero(eligible <= min(limit, self._limit))
        chosen = chosen if rows is None else rows[chosen]
        if len(chosen):
            runs = [(keys[chosen], self._table_of(batch, chosen))]
            if share < 1:
                least = math.ceil(share * _LEAST_ROWS) + _SPARE_ROWS
                limit = _last_within(runs, share * self.most_bytes, least)
                runs, self._complete = _up_to(runs, limit), min(self._complete, limit)
            self._include(runs)

    def _table_of(self, batch: Batch, rows: np.ndarray) -> pa.Table:
        taken, columns = batch.take(rows), {}
        for name in self.columns:
            columns[name] = self.as_kept(name, taken[name])
            if self._alone:
                batch.release(name)
        return pa.table(columns)

    def as_kept(self, name: str, values: pa.Array) -> pa.Array:
        """Values of a column, in the form that the sample has them."""
        is_text = self.schema.field(name).type in TEXT_AND_BYTES
        return (
            _hash_long_text(values) if self.hashed and is_text and name != self.target else values
        )

    def merge(self, other: Self) -> None:
        self.rows += other.rows
        self._complete = min(self._complete, other._complete)
        self._include(other._runs)

    def result(self) -> pa.Table:
        """The rows, in the table's order."""
        self._trim()
        return concatenate(self.schema, *(table for _, table in self._runs))

    def _include(self, runs: Sequence[_Run]) -> None:
        self._runs = [*self._runs, *runs]
        rows = sum(len(keys) for keys, _ in self._runs)
        if rows > 2 * self.size or _exceed(self._runs, _SURPLUS * self.most_bytes):
            self._trim()

    def _trim(self) -> None:
        if self._runs:
            limit = _kth(np.concatenate([k for k, _ in self._runs]), self.size, self._limit)
            self._limit = min(limit, _last_within(self._runs, self.most_bytes, _LEAST_ROWS))
            self._runs = _up_to(self._runs, self._limit)


class BalancedBottomK(BottomK):
    """A bottom-k sample of each class. A rare class has as many rows as a common one, or all.

    It takes its columns, total size, keys and target from `plain`, and is filled by `summarize`.
    """

    def __init__(self, plain: BottomK) -> None:
        super().__init__(plain.columns, plain.size, plain.keys, plain.target, hashed=plain.hashed)
        # The rows without a target are one more group.
        self.groups = Groups(By((str(self.target),)), MAX_CLASSES + 1)

    def __deepcopy__(self, memo: Any) -> Self:
        twin = copy.copy(self)
        twin.groups = copy.deepcopy(self.groups, memo)
        return twin

    def update(self, batch: Batch) -> None:
        tally, keys = self.groups.by.tally(batch), self.keys.of_rows(batch)
        self.groups.add(tally.keys, tally.counts)
        self.rows, quota = int(self._class_sizes().sum()), self._quota()
        order = tally.order if len(tally.order) else np.arange(batch.num_rows)
        labelled = tally.keys[0].is_valid().to_pylist()
        chosen = np.zeros(batch.num_rows, np.bool_)
        for rows, wanted in zip(np.split(order, tally.bounds[1:-1]), labelled, strict=False):
            best = rows[keys[rows].argpartition(quota)[:quota]] if len(rows) > quota else rows
            chosen[best] = wanted
        if len(rows := np.flatnonzero(chosen)):
            self._include([(keys[rows], self._table_of(batch, rows))])

    def merge(self, other: Self) -> None:
        self.groups.add(other.groups.keys, other.groups.rows)
        super().merge(other)

    def result(self) -> pa.Table:
        """The rows, in the table's order. Classes far larger than the others are cut down."""
        quota = self._quota()
        sizes = np.minimum(self._class_sizes(), quota)
        if len(minority := sizes[:-1].cumsum()):
            small = sizes[minority.searchsorted(_STRAY_SHARE * minority[-1], "right")]
            if sizes[-1] > _MOST_IMBALANCE * small:
                quota = max(small, _LEAST_OF_CLASS)
        return self._bottom(quota)[1]

    def _class_sizes(self) -> np.ndarray:
        """The rows seen of each class, ascending."""
        if not len(self.groups):
            return np.empty(0, np.int64)
        labelled = self.groups.keys[0].is_valid().to_numpy(zero_copy_only=False)
        return np.sort(self.groups.rows[labelled])

    def _quota(self) -> int:
        """The most rows of one class. It only falls, so a dropped row is never needed later."""
        sizes = self._class_sizes()
        shares = (self.size - sizes.cumsum() + sizes) // np.arange(len(sizes), 0, -1)
        full = shares[shares < sizes]
        return max(int(full[0]), _LEAST_OF_CLASS) if len(full) else self.size

    def _trim(self) -> None:
        self._runs = [self._bottom(self._quota())]

    def _bottom(self, quota: int) -> _Run:
        keys = np.concatenate([keys for keys, _ in self._runs])
        table = concatenate(self.schema, *(table for _, table in self._runs))
        kept = np.flatnonzero(ranks_within(encode_classes(table[self.target])[0], keys) < quota)
        return keys[kept], table.take(kept)


def ranks_within(strata: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's rank, from 0, among the keys of its stratum. Equal keys rank in row order."""
    order = np.lexsort((keys, strata))
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - strata[order].searchsorted(strata[order])
    return ranks


def _hash_long_text(array: pa.Array) -> pa.Array:
    """Long texts as their 64-bit hashes, padded so that none equals a text that was kept."""
    long = pc.greater(pc.binary_length(array), _LONGEST_UNHASHED)
    if not long.true_count:
        return array
    hashes = pc.ascii_lpad(pa.array(words_of(array)).cast(pa.string()), _LONGEST_UNHASHED + 1)
    return pc.if_else(long, hashes.cast(array.type), array)


def _up_to(runs: Sequence[_Run], limit: np.uint64) -> list[_Run]:
    kept = [(keys, table, np.flatnonzero(keys <= limit)) for keys, table in runs]
    return [
        (keys, table) if len(rows) == len(keys) else (keys[rows], table.take(rows))
        for keys, table, rows in kept
        if len(rows)
    ]


def _exceed(runs: Sequence[_Run], most_bytes: float) -> bool:
    return most_bytes < math.inf and sum(wide_bytes(table) for _, table in runs) > most_bytes


def _last_within(runs: Sequence[_Run], most_bytes: float, least: int) -> np.uint64:
    """The key at which the rows, by ascending key, pass `most_bytes` and number `least`."""
    if not _exceed(runs, most_bytes):
        return LAST_KEY
    keys = np.concatenate([keys for keys, _ in runs])
    order = keys.argsort()
    totals = np.concatenate([row_bytes(table) for _, table in runs])[order].cumsum()
    last = max(int(totals.searchsorted(most_bytes, "right")), least - 1)
    return keys[order[last]] if last < len(keys) else LAST_KEY


def _kth(keys: np.ndarray, count: int, limit: np.uint64) -> np.uint64:
    """The largest of the `count` smallest keys, or `limit` if that is less or there are fewer."""
    if np.count_nonzero(keys <= limit) < count:
        return limit
    return np.partition(keys, count - 1)[count - 1]


def numbered(dataset: Dataset) -> Dataset:
    """The same rows, in batches that know their position. Unknown row counts take a read."""
    return Mapped(dataset, Select(dataset.schema.names), dataset.starts())


def bounded_sample(
    dataset: Dataset,
    columns: Sequence[str],
    size: int,
    random_state: Any,
    target: str | None = None,
    starts: np.ndarray | None = None,
    most_bytes: float = math.inf,
    hashed: bool = False,
) -> BottomK:
    """A `BottomK` by position, `drawn` now."""
    keys = RandomKeys.of(dataset.schema, random_state, "bounded")
    return BottomK(columns, size, keys, target, most_bytes, hashed).drawn(
        dataset, held=2, starts=starts
    )

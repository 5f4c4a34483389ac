"""The table under study, and how its rows are dealt into buckets that fit in memory."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import MAX_CELLS, Batch, Request, one_chunk
from dask_reduce.core.grouping import By, canonical
from dask_reduce.core.hashing import hash_in, words_of
from dask_reduce.core.jit import frozen
from dask_reduce.core.params import require_rows
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.partitions import Partition, column_codes, encode
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import Partitioned, call
from dask_reduce.engine.shuffle import deal
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK
from dask_reduce.sampling.random_keys import RandomKeys

#: How many ways of dealing the rows one graph takes on. Each puts a copy of them on disk.
ROUTES_A_GRAPH = 8
#: A shuffle holds several copies of what passes through it, so its batches and buckets are smaller.
_SHARE = 8
_LEAST_SAMPLE = 64
_SAMPLE_ROWS = 1 << 17
_CELLS_A_TASK = 1 << 20  # values to code


@dataclass(frozen=True)
class Pivot:
    """Columns to deal rows by. It is skewed if one of its groups would overfill a bucket."""

    columns: tuple[int, ...]
    skewed: bool


@dataclass(frozen=True)
class Coding:
    """What a task needs to compare rows."""

    width: int
    nulls_equal: bool

    def of(self, table: pa.Table) -> np.ndarray:
        return encode(table, self.width, self.nulls_equal)


class Relation:
    """Some columns of a dataset. In its tables, the i-th of them is named str(i)."""

    def __init__(
        self, dataset: Dataset, names: Sequence[str], nulls_equal: bool, bucket_rows: int | None
    ) -> None:
        self.dataset, self.names = dataset, names
        self.width = len(names)
        self.coding = Coding(self.width, nulls_equal)
        self.rows = dataset.num_rows or int(dask.compute(dataset.starts())[0][-1])
        require_rows(self.rows)
        # A table somewhat larger than a bucket is still better off without a shuffle.
        self.fits = self.rows <= (bucket_rows or MAX_CELLS // self.width)
        self.bucket_rows = bucket_rows or MAX_CELLS // _SHARE // self.width
        self.buckets = math.ceil(self.rows / self.bucket_rows)

    def batches(self, names: Sequence[str], dataset: Dataset | None = None) -> Partitioned:
        held = len(names) * (1 if self.fits else _SHARE)
        return (self.dataset if dataset is None else dataset).batches(Request(tuple(names), held))

    def tables(
        self, columns: Iterable[int] | None = None, dataset: Dataset | None = None
    ) -> Partitioned:
        """For each partition, an iterator of tables with its rows."""
        chosen = range(self.width) if columns is None else columns
        names = {str(i): self.names[i] for i in chosen}
        return self.batches([*names.values()], dataset).map(_tables, names)

    def on_all_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(codes, *args)` in one task: the case of a single bucket."""
        return self._in_one_task(self.dataset, self.rows, function, *args)

    def _in_one_task(
        self, dataset: Dataset, rows: int, function: Callable[..., Any], *args: Any
    ) -> Any:
        parts = self.tables(dataset=dataset).run("read", list)
        step, nulls_equal = max(_CELLS_A_TASK // rows, 1), self.coding.nulls_equal
        strips = [
            parts.gather("code", _coded, range(self.width)[i : i + step], nulls_equal)
            for i in range(0, self.width, step)
        ]
        return call("search", _on_codes, function, args, *strips).compute()

    @functools.cached_property
    def sample(self) -> np.ndarray:
        """The codes of some random rows. They guide the work, and never decide a result."""
        size = min(self.rows, max(_LEAST_SAMPLE, min(self.bucket_rows, _SAMPLE_ROWS)))
        drawing = OutOfCoreBottomK(
            self.dataset, KeepBottomK(By(), RandomKeys.of(self.dataset.schema, 0, "guide"))
        )
        thresholds = drawing.thresholds(functools.partial(_one_quota, size))
        return self._in_one_task(drawing.sample(thresholds), size, np.asarray)

    def pivots(self, sets: np.ndarray) -> dict[Pivot, np.ndarray]:
        """A few pivots, each with the numbers of the sets that it serves, most useful first.

        Rows that agree on a set agree on any part of it, so a set needs only as many of its
        columns as will spread the rows evenly.
        """
        largest = functools.cache(self._largest_group)
        order = sorted(range(self.width), key=lambda column: largest((column,)))
        flags = bitsets.to_flags(sets, self.width)
        waiting, chosen = np.ones(len(sets), np.bool_), {}
        for first in np.lexsort(bitsets.prefix_keys(sets, np.array(order))):
            if not waiting[first]:
                continue
            columns = [column for column in order if flags[first, column]]
            prefixes = (tuple(columns[:size]) for size in range(1, len(columns) + 1))
            even = next((p for p in prefixes if largest(p) <= self.bucket_rows / 2), None)
            pivot = Pivot(even or tuple(columns), skewed=even is None)
            served = waiting & self.serves(pivot, sets)
            chosen[pivot] = np.flatnonzero(served)
            waiting &= ~served
        return chosen

    def serves(self, pivot: Pivot, sets: np.ndarray) -> np.ndarray:
        (own,) = bitsets.from_members([pivot.columns], self.width)
        return (sets == own).all(axis=1) if pivot.skewed else bitsets.containing(sets, own)

    def _largest_group(self, columns: tuple[int, ...]) -> float:
        starts = Partition.of(self.sample, columns).starts
        return np.diff(starts).max(initial=0) * self.rows / self.sample.shape[1]


def _one_quota(size: int, strata: Any) -> np.ndarray:
    return np.array([size])


def _tables(names: dict[str, str], batches: Iterable[Batch]) -> Iterator[pa.Table]:
    for batch in batches:
        yield pa.table({number: canonical(batch.pop(name)) for number, name in names.items()})


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _coded(columns: range, nulls_equal: bool, *parts: Sequence[pa.Table]) -> list[np.ndarray]:
    table = joined([table.select(columns) for part in parts for table in part])
    return [column_codes(column, nulls_equal) for column in table.columns]


def _on_codes(function: Callable[..., Any], args: Sequence[Any], *strips: list[np.ndarray]) -> Any:
    return function(np.stack([codes for strip in strips for codes in strip], dtype=np.int32), *args)


def dealt(
    by: Sequence[int], coding: Coding, buckets: int, tables: Iterable[pa.Table]
) -> Iterator[tuple[int, pa.Table]]:
    """Each table's rows for each bucket. The hash only routes them."""
    for table in tables:
        hashes = np.zeros(table.num_rows, np.uint64)
        for column in by:
            values = one_chunk(table.column(str(column)))
            # A null that equals nothing may go anywhere, and so makes no bucket heavy.
            if coding.nulls_equal:
                words = np.zeros(len(values), np.uint64)
            else:
                words = np.arange(len(values), dtype=np.uint64)
            words[values.is_valid().to_numpy(zero_copy_only=False)] = words_of(values.drop_null())
            hash_in(hashes, frozen(words))
        yield from deal(table, (hashes % np.uint64(buckets)).astype(np.int32))

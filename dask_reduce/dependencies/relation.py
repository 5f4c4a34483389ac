"""The table that is searched, and its hash partitioning into buckets that fit in memory."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import MAX_CELLS, Batch, ReadRequest, one_chunk
from dask_reduce.core.grouping import GroupBy, canonicalize
from dask_reduce.core.hashing import hash_combine, words_of
from dask_reduce.core.jit import as_readonly
from dask_reduce.core.params import require_rows
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.partitions import Partition, column_codes, encode
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.graph import Partitioned, call
from dask_reduce.engine.shuffle import split_by_bucket
from dask_reduce.sampling.bottom_k_out_of_core import KeepBottomK, OutOfCoreBottomK
from dask_reduce.sampling.random_keys import RandomKeys

#: The number of shuffles in one graph. Each puts a copy of the rows on disk.
SHUFFLES_PER_GRAPH = 8
#: A shuffle holds several copies of its rows, so its batches and buckets are this many times
#: smaller.
_SHUFFLE_OVERHEAD = 8
_MIN_SAMPLE_ROWS = 64
_MAX_SAMPLE_ROWS = 1 << 17
_CELLS_PER_TASK = 1 << 20  # values to encode


@dataclass(frozen=True)
class Pivot:
    """Columns to shuffle rows by. A pivot is skewed if one of its groups overfills a bucket."""

    columns: tuple[int, ...]
    skewed: bool


@dataclass(frozen=True)
class RowEncoder:
    """The settings that a task needs to dictionary-encode a table of the relation."""

    width: int
    nulls_equal: bool

    def encode(self, table: pa.Table) -> np.ndarray:
        return encode(table, self.width, self.nulls_equal)


class Relation:
    """Some columns of a dataset. In its tables, the i-th of them is named str(i)."""

    def __init__(
        self, dataset: Dataset, names: Sequence[str], nulls_equal: bool, bucket_rows: int | None
    ) -> None:
        self.dataset, self.names = dataset, names
        self.width = len(names)
        self.encoder = RowEncoder(self.width, nulls_equal)
        self.rows = dataset.num_rows or int(dask.compute(dataset.starts())[0][-1])
        require_rows(self.rows)
        # A table somewhat larger than a bucket is still better off without a shuffle.
        self.fits = self.rows <= (bucket_rows or MAX_CELLS // self.width)
        self.bucket_rows = bucket_rows or MAX_CELLS // _SHUFFLE_OVERHEAD // self.width
        self.buckets = math.ceil(self.rows / self.bucket_rows)

    def batches(self, names: Sequence[str], dataset: Dataset | None = None) -> Partitioned:
        held = len(names) * (1 if self.fits else _SHUFFLE_OVERHEAD)
        return (self.dataset if dataset is None else dataset).batches(
            ReadRequest(tuple(names), held)
        )

    def tables(
        self, columns: Iterable[int] | None = None, dataset: Dataset | None = None
    ) -> Partitioned:
        """For each partition, an iterator of tables with its rows."""
        chosen = range(self.width) if columns is None else columns
        names = {str(i): self.names[i] for i in chosen}
        return self.batches([*names.values()], dataset).map(_tables, names)

    def on_all_rows(self, function: Callable[..., Any], *args: Any) -> Any:
        """Compute `function(codes, *args)` on the encoded table, in one task."""
        return self._in_one_task(self.dataset, self.rows, function, *args)

    def _in_one_task(
        self, dataset: Dataset, rows: int, function: Callable[..., Any], *args: Any
    ) -> Any:
        parts = self.tables(dataset=dataset).run("read", list)
        step, nulls_equal = max(_CELLS_PER_TASK // rows, 1), self.encoder.nulls_equal
        strips = [
            parts.gather("code", _encode_columns, range(self.width)[i : i + step], nulls_equal)
            for i in range(0, self.width, step)
        ]
        return call("search", _call_on_codes, function, args, *strips).compute()

    @functools.cached_property
    def sample(self) -> np.ndarray:
        """The codes of a random sample. It guides the search, and never decides a result."""
        size = min(self.rows, max(_MIN_SAMPLE_ROWS, min(self.bucket_rows, _MAX_SAMPLE_ROWS)))
        drawing = OutOfCoreBottomK(
            self.dataset, KeepBottomK(GroupBy(), RandomKeys.of(self.dataset.schema, 0, "guide"))
        )
        thresholds = drawing.thresholds(functools.partial(_one_quota, size))
        return self._in_one_task(drawing.sample(thresholds), size, np.asarray)

    def pivots(self, sets: np.ndarray) -> dict[Pivot, np.ndarray]:
        """A few pivots, most useful first, each with the indices of the column sets that it serves.

        Rows that agree on a set agree on any subset, so a pivot needs only enough of a set's
        columns to spread the rows evenly.
        """
        largest = functools.cache(self._largest_group)
        order = sorted(range(self.width), key=lambda column: largest((column,)))
        flags = bitsets.to_flags(sets, self.width)
        unserved, chosen = np.ones(len(sets), np.bool_), {}
        for first in np.lexsort(bitsets.prefix_keys(sets, np.array(order))):
            if not unserved[first]:
                continue
            columns = [column for column in order if flags[first, column]]
            prefixes = (tuple(columns[:size]) for size in range(1, len(columns) + 1))
            even = next((p for p in prefixes if largest(p) <= self.bucket_rows / 2), None)
            pivot = Pivot(even or tuple(columns), skewed=even is None)
            served = unserved & self.serves(pivot, sets)
            chosen[pivot] = np.flatnonzero(served)
            unserved &= ~served
        return chosen

    def serves(self, pivot: Pivot, sets: np.ndarray) -> np.ndarray:
        """A mask of the column sets that can be checked after a shuffle by `pivot`."""
        (own,) = bitsets.from_members([pivot.columns], self.width)
        return (sets == own).all(axis=1) if pivot.skewed else bitsets.containing(sets, own)

    def _largest_group(self, columns: tuple[int, ...]) -> float:
        """The estimated size of the largest group of rows that agree on `columns`."""
        starts = Partition.of(self.sample, columns).starts
        return np.diff(starts).max(initial=0) * self.rows / self.sample.shape[1]


def _one_quota(size: int, strata: Any) -> np.ndarray:
    return np.array([size])


def _tables(names: dict[str, str], batches: Iterable[Batch]) -> Iterator[pa.Table]:
    for batch in batches:
        yield pa.table({number: canonicalize(batch.pop(name)) for number, name in names.items()})


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _encode_columns(
    columns: range, nulls_equal: bool, *parts: Sequence[pa.Table]
) -> list[np.ndarray]:
    table = joined([table.select(columns) for part in parts for table in part])
    return [column_codes(column, nulls_equal) for column in table.columns]


def _call_on_codes(
    function: Callable[..., Any], args: Sequence[Any], *strips: list[np.ndarray]
) -> Any:
    return function(np.stack([codes for strip in strips for codes in strip], dtype=np.int32), *args)


def hash_partition(
    by: Sequence[int], encoder: RowEncoder, buckets: int, tables: Iterable[pa.Table]
) -> Iterator[tuple[int, pa.Table]]:
    """Hash-partition tables by the columns `by`, yielding (bucket, rows).

    The hash only routes the rows, so a collision changes no result.
    """
    for table in tables:
        hashes = np.zeros(table.num_rows, np.uint64)
        for column in by:
            values = one_chunk(table.column(str(column)))
            # A null that equals nothing may go to any bucket, so such nulls are spread out.
            if encoder.nulls_equal:
                words = np.zeros(len(values), np.uint64)
            else:
                words = np.arange(len(values), dtype=np.uint64)
            words[values.is_valid().to_numpy(zero_copy_only=False)] = words_of(values.drop_null())
            hash_combine(hashes, as_readonly(words))
        yield from split_by_bucket(table, (hashes % np.uint64(buckets)).astype(np.int32))

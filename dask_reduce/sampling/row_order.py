"""Detecting that a dataset's rows came in a different order on a later pass.

A sample that is chosen by row position is only valid if every pass sees the same order, which a
Dask frame does not guarantee. `RowOrder` records a checksum of each partition while it counts the
rows, and makes the sampling step raise if a later pass gives another checksum.
"""

import functools
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.dtypes import FLAT, kind_of
from dask_reduce.core.hashing import hash_combine
from dask_reduce.core.jit import as_readonly
from dask_reduce.engine.dataset import Dataset, Mapped, running_total
from dask_reduce.engine.graph import call
from dask_reduce.engine.runtime import client_of_task
from dask_reduce.engine.step import Edit, Step
from dask_reduce.sampling.random_keys import RandomKeys

#: A checksum covers this many leading rows, and then one row in `_CHECKED_EVERY`.
_LEADING_ROWS, _CHECKED_EVERY = 1 << 14, 61
_MAX_CHECKSUM_COLUMNS = 4
#: Spreads positions over 64 bits, so that a small change of value cannot cancel one of position.
_POSITION_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def checksum(
    batch: Batch, start: int, column_words: Callable[[Batch], Iterable[np.ndarray]]
) -> int:
    """An order-sensitive checksum of a batch whose first row has position `start`.

    It hashes the positions of some rows with their `column_words`. The checksums of consecutive
    batches add up to a total that does not depend on the batch sizes.
    """
    dense = min(max(_LEADING_ROWS - start, 0), batch.num_rows)
    sparse = dense + -(start + dense) % _CHECKED_EVERY
    rows = np.concatenate([np.arange(dense), np.arange(sparse, batch.num_rows, _CHECKED_EVERY)])
    terms = (rows + start).view(np.uint64) * _POSITION_MULTIPLIER
    for words in column_words(batch.take(rows)) if len(rows) else ():
        hash_combine(terms, as_readonly(words))
    return int((terms >> np.uint64(32)).sum())


class _PartitionLayout(NamedTuple):
    """Each partition's row offset and checksum, as one pass saw them."""

    starts: np.ndarray
    checksums: Sequence[int]


class RowOrder:
    """The row offsets of a dataset's partitions, and a check that later passes see the same order.

    If the dataset does not guarantee its order, the pass that counts the rows also checksums a few
    columns. With `lasting`, later computations are checked against the first computation.
    """

    def __init__(self, dataset: Dataset, lasting: bool = False) -> None:
        names = [] if dataset.stable_order else _checksum_columns(dataset.schema)
        self._keys = RandomKeys.of(dataset.schema, 0, "order", names, null_is_value=True)
        self._dataset = dataset
        self._layout = self._read(dataset, lasting) if names else None

    def _read(self, dataset: Dataset, lasting: bool) -> Delayed:
        names = self._keys.columns
        batches = dataset.batches(ReadRequest(names, len(names), ordered=True))
        joined = functools.partial(_first_layout, uuid.uuid4().hex, {}) if lasting else _layout_of
        return batches.run("count", _count_and_checksum, self._keys).gather("order", joined)

    def starts(self) -> np.ndarray | Delayed:
        if self._layout is None:
            return self._dataset.starts()
        return call("starts", getattr, self._layout, "starts")

    def checked(self, sample: Mapped) -> Mapped:
        """The same sample, made to raise if the rows come in a different order."""
        if self._layout is None:
            return sample
        step = _OrderChecked(sample.step, self._keys)
        state = call("order", _pair, self._layout, sample.state)
        return Mapped(sample.parent, step, sample.part_starts, state, sample.max_rows)


def _checksum_columns(schema: pa.Schema) -> list[str]:
    """A few columns to checksum, of as many different types as possible.

    Adjacent columns of one type often all have few distinct values, and so reveal little.
    """
    type_counts: Counter[pa.DataType] = Counter()
    rank_in_type = {}
    for field in schema:
        if kind_of(field) in FLAT:
            rank_in_type[field.name] = type_counts[field.type]
            type_counts[field.type] += 1
    return sorted(rank_in_type, key=rank_in_type.__getitem__)[:_MAX_CHECKSUM_COLUMNS]


def _count_and_checksum(keys: RandomKeys, batches: Iterable[Batch]) -> tuple[int, int]:
    count = total = 0
    for batch in batches:
        count, total = count + batch.num_rows, total + checksum(batch, count, keys.column_words)
    return count, total


def _layout_of(*parts: tuple[int, int]) -> _PartitionLayout:
    counts, checksums = zip(*parts, strict=True)
    return _PartitionLayout(running_total(*counts), checksums)


def _first_layout(name: str, memory: dict[str, Any], *parts: tuple[int, int]) -> _PartitionLayout:
    """The layout that the first computation saw.

    On a cluster each computation gets its own copy of `memory`, so the scheduler stores the layout.
    """
    if client := client_of_task():
        first = client.get_metadata([name], None)
        if first is None:
            first = parts
            client.set_metadata([name], parts)
        return _layout_of(*first)
    return memory.setdefault(name, _layout_of(*parts))


def _pair(layout: _PartitionLayout, state: Any) -> tuple[_PartitionLayout, Any]:
    return layout, state


class _OrderChecked(Step):
    """Adds the order check to a step that drops rows.

    Its state is a pair: a `_PartitionLayout`, and the state of the wrapped step.
    """

    keeps_rows = False

    def __init__(self, step: Step, keys: RandomKeys) -> None:
        self.step, self.keys = step, keys
        self.reads, self.writes = [*dict.fromkeys([*step.reads, *keys.columns])], step.writes

    def output(self, schema: pa.Schema) -> pa.Schema:
        return self.step.output(schema)

    def edit(self, batch: Batch, state: tuple[_PartitionLayout, Any]) -> Edit:
        starts, edit = state[0].starts, self.step.edit(batch, state[1])
        start = batch.start - int(starts[starts.searchsorted(batch.start, "right") - 1])
        return edit._replace(
            checksum=edit.checksum + checksum(batch, start, self.keys.column_words)
        )

    def verify(self, part: int, checksum: int, state: tuple[_PartitionLayout, Any]) -> bool:
        return self.step.verify(part, checksum - state[0].checksums[part], state[1])

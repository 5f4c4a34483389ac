"""Noticing that rows chosen by their position came in another order when they were fetched."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.cases.keys import RandomKeys
from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.columns import FLAT, kind_of
from dask_reduce.graph.dataset import Dataset, Mapped, running_total
from dask_reduce.graph.steps import Edit, Step
from dask_reduce.graph.tasks import Graph, call

_ALL_CHECKED, _CHECKED_EVERY = 1 << 14, 61  # the first rows, and after them one in so many
_WITNESSES = 4


def checked_rows(start: int, count: int) -> np.ndarray:
    """Which of `count` rows, from position `start` on, go into a checksum."""
    dense = min(max(_ALL_CHECKED - start, 0), count)
    sparse = dense + -(start + dense) % _CHECKED_EVERY
    return np.concatenate([np.arange(dense), np.arange(sparse, count, _CHECKED_EVERY)])


def placed(marks: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each row's term of a checksum, which changes if another row's mark takes its place."""
    return (marks >> np.uint64(48)).astype(np.int64) * positions % 65521


class _Reading(NamedTuple):
    starts: np.ndarray
    checksums: Sequence[int]


class Order:
    """The order of a dataset's rows: where each partition starts, and a check on later reads.

    Where the order is not sure to stay, the pass that counts the rows also notes how a few columns
    are arranged. With `lasting`, later computations are held to what the first one noted, as far
    as they run in this process.
    """

    def __init__(self, dataset: Dataset, lasting: bool = False) -> None:
        names = [] if dataset.steady else _witnesses(dataset.schema)
        marks = RandomKeys.of(dataset.schema, 0, "order", names)
        self._marks = dataclasses.replace(marks, null_is_value=True)
        self._dataset, self._reading = dataset, self._read(dataset, lasting) if names else None

    def _read(self, dataset: Dataset, lasting: bool) -> Delayed:
        graph, names = Graph(), self._marks.columns
        readers = dataset.readers(graph, Request(names, len(names), ordered=True))
        parts = [graph.add("count", _noted, self._marks, reader) for reader in readers]
        joined = functools.partial(_first_reading, {}) if lasting else _reading
        return graph.delayed(graph.add("order", joined, *parts))

    def starts(self) -> np.ndarray | Delayed:
        if self._reading is None:
            return self._dataset.starts()
        return call("starts", getattr, self._reading, "starts")

    def checked(self, sample: Mapped) -> Mapped:
        """A step on the dataset, made to raise if the rows come in another order."""
        if self._reading is None:
            return sample
        step = _Checked(sample.step, self._marks)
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


def _checksum(marks: RandomKeys, batch: Batch, start: int) -> int:
    """`start` is the batch's position in its partition."""
    rows = checked_rows(start, batch.num_rows)
    return int(placed(marks.of_rows(batch.take(rows)), rows + start).sum())


def _noted(marks: RandomKeys, batches: Iterable[Batch]) -> tuple[int, int]:
    count = checksum = 0
    for batch in batches:
        count, checksum = count + batch.num_rows, checksum + _checksum(marks, batch, count)
    return count, checksum


def _reading(*parts: tuple[int, int]) -> _Reading:
    counts, checksums = zip(*parts, strict=True)
    return _Reading(running_total(*counts), checksums)


def _first_reading(memory: dict[None, _Reading], *parts: tuple[int, int]) -> _Reading:
    return memory.setdefault(None, _reading(*parts))


def _pair(reading: _Reading, state: Any) -> tuple[_Reading, Any]:
    return reading, state


class _Checked(Step):
    """Another step, which drops rows. Its state is a `_Reading`, then that step's state."""

    keeps_rows = False

    def __init__(self, step: Step, marks: RandomKeys) -> None:
        self.step, self.marks = step, marks
        self.reads, self.writes = [*dict.fromkeys([*step.reads, *marks.columns])], step.writes

    def output(self, schema: pa.Schema) -> pa.Schema:
        return self.step.output(schema)

    def edit(self, batch: Batch, state: tuple[_Reading, Any]) -> Edit:
        starts, edit = state[0].starts, self.step.edit(batch, state[1])
        start = batch.start - int(starts[starts.searchsorted(batch.start, "right") - 1])
        return edit._replace(checksum=edit.checksum + _checksum(self.marks, batch, start))

    def verify(self, part: int, checksum: int, state: tuple[_Reading, Any]) -> bool:
        return self.step.verify(part, checksum - state[0].checksums[part], state[1])

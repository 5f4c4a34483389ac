"""Bringing rows together by bucket, with Dask's own shuffle.

Dealing a table's rows out to tasks that each need a whole, small table.

Bringing tables to numbered buckets, straight from task to task.
"""

import operator
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef

from dask_reduce._compat.dask_dataframe import set_index_tasks
from dask_reduce.core.batch import Batch, Request
from dask_reduce.engine.dask_frames import frame_from_tasks
from dask_reduce.engine.dataset import Dataset, concatenate
from dask_reduce.engine.graph import Graph, temporary_directory
from dask_reduce.io.layout import Origin
from dask_reduce.io.temporary import using_temporary_disk

#: The shuffle copies each input several times, in threads that keep the memory. So they are small.
_SLICES = 6
_BUFFERED_BYTES = 1 << 24


def shuffle(
    graph: Graph, senders: Sequence[Task], buckets: int, slices: int = _SLICES
) -> list[Task]:
    """Route tables to numbered buckets.

    Each sender gives (bucket, table) pairs. Each task returned gives one bucket's rows, or None
    if it has none, and is meant to be nested in the task that uses them. Small senders
    are better off in one of `slices`: Dask joins neighbouring inputs, and slices wait for that.
    """
    packed = [graph.add("send", _packed, sender) for sender in senders]
    parts = [
        graph.add("slice", _slice, whole, i, slices) for whole in packed for i in range(slices)
    ]
    frame = frame_from_tasks(graph, parts, _packed(()), Origin())
    # Explicit divisions give each bucket a partition of its own, which hashing would not.
    graph.tasks, keys = set_index_tasks(frame, "bucket", list(range(buckets + 1)), _SpillFile)
    return [Task(None, _unpacked, TaskRef(key)) for key in keys]


class _SpillFile:
    """Stands in for partd in Dask's shuffle on threads.

    partd holds 2 GB before it spills, keeps its folder until Python exits, and reads a file that it
    cannot open as no rows. This file has no name, so the system frees it however the process ends.
    """

    def __init__(self) -> None:
        self._parent, self._lock = temporary_directory(), threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_BUFFERED_BYTES, dir=self._parent)  # noqa: SIM115
        self._extents: dict[int, list[tuple[int, int]]] = {}
        weakref.finalize(self, _close, self._file)

    def append(self, frames: Mapping[int, pd.DataFrame], fsync: bool) -> None:
        for bucket, frame in frames.items():
            data = pickle.dumps(frame, pickle.HIGHEST_PROTOCOL)
            with self._lock, using_temporary_disk(self._parent):
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._extents.setdefault(bucket, []).append((start, len(data)))

    def get(self, bucket: int) -> pd.DataFrame:
        frames = [pickle.loads(self._read(*extent)) for extent in self._extents.get(bucket, ())]
        return pd.concat(frames) if frames else pd.DataFrame()

    def _read(self, start: int, size: int) -> bytes:
        with self._lock, using_temporary_disk(self._parent):
            self._file.seek(start)
            return self._file.read(size)

    def drop(self) -> None:
        """Dask calls this after an error. Other tasks may still be using the file."""


def _close(file: Any) -> None:
    with suppress(OSError):  # a full disk fails the last flush too
        file.close()


def _packed(routed: Iterable[tuple[int, pa.Table]]) -> pd.DataFrame:
    """Rows travel as compressed Arrow streams, so pandas changes no type or value."""
    buckets, streams = [], []
    for bucket, table in routed:
        sink, options = (
            pa.BufferOutputStream(),
            pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False),
        )
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        buckets.append(bucket)
        streams.append(sink.getvalue().to_pybytes())
    pa.default_memory_pool().release_unused()  # a worker counts it against its limit otherwise
    return pd.DataFrame(
        {"bucket": np.array(buckets, np.int64), "rows": pd.Series(streams, dtype=object)}
    )


def _slice(frame: pd.DataFrame, i: int, slices: int) -> pd.DataFrame:
    return frame.iloc[i::slices]


def _unpacked(frame: pd.DataFrame) -> pa.Table | None:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    tables = [pa.ipc.open_stream(stream, options=options).read_all() for stream in frame["rows"]]
    return pa.concat_tables(tables, promote_options="permissive") if tables else None


#: Each receiver has an input from each bundle of partitions, so the graph stays small.
_BUNDLES = 8


def fan_out(
    dataset: Dataset, number: str, receivers: Sequence[Callable[[pa.Table], Any]]
) -> Delayed:
    """What each receiver makes of the rows that have its index in column `number`, in one read."""
    graph, schema = Graph(), dataset.schema
    readers = dataset.readers(graph, Request.whole(schema.names))
    dealt = [graph.add("read", _dealt, schema, number, len(receivers), r) for r in readers]
    if (size := -(-len(dealt) // _BUNDLES)) > 1:
        runs = (dealt[i : i + size] for i in range(0, len(dealt), size))
        dealt = [graph.add("bundle", _bundled, schema, *run) for run in runs]
    results = []
    for index, receiver in enumerate(receivers):
        tables = [graph.add("pick", operator.itemgetter(index), hands) for hands in dealt]
        results.append(graph.add("train", _received, receiver, schema, *tables))
    return graph.delayed(graph.add("finish", _listed, *results))


def _dealt(schema: pa.Schema, number: str, count: int, batches: Iterable[Batch]) -> list[pa.Table]:
    hands = [[schema.empty_table()] * count]
    for batch in batches:
        table, numbers = batch.to_arrow(schema.names), batch[number].to_numpy()
        order = np.argsort(numbers, kind="stable")
        ends = numbers[order].searchsorted(np.arange(1, count))
        hands.append([table.take(rows) for rows in np.split(order, ends)])
    return _bundled(schema, *hands)


def _bundled(schema: pa.Schema, *hands: Sequence[pa.Table]) -> list[pa.Table]:
    return [concatenate(schema, *tables) for tables in zip(*hands, strict=True)]


def _received(receiver: Callable[[pa.Table], Any], schema: pa.Schema, *tables: pa.Table) -> Any:
    return receiver(concatenate(schema, *tables))


def _listed(*results: Any) -> list[Any]:
    return list(results)


def gathered(graph: Graph, senders: Sequence[Task], buckets: int, label: str) -> list[Task]:
    """As `shuffle`, for tables that all fit in memory at once."""
    sent = [graph.add(label, list, sender) for sender in senders]
    return [Task(None, _joined, bucket, *sent) for bucket in range(buckets)]


def _joined(bucket: int, *sent: Sequence[tuple[int, pa.Table]]) -> pa.Table | None:
    tables = [table for pairs in sent for number, table in pairs if number == bucket]
    return pa.concat_tables(tables, promote_options="permissive") if tables else None

"""Bringing rows together by bucket, with Dask's own shuffle."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.task_spec import Task, TaskRef

from dask_reduce.graph.dask_frames import frame_from_tasks
from dask_reduce.graph.tasks import Graph
from dask_reduce.io.layout import Origin

#: The shuffle copies each input several times, in threads that keep the memory. So they are small.
_SLICES = 6
_BUFFERED_BYTES = 1 << 27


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
    shuffled = frame.set_index("bucket", divisions=list(range(buckets + 1))).optimize()
    graph.tasks = dict(shuffled.__dask_graph__())
    for key, task in graph.tasks.items():
        if str(key[0]).startswith("zpartd-"):
            graph.tasks[key] = Task(
                key, _spilling_early, Task(None, *task) if type(task) is tuple else task
            )
    return [Task(None, _unpacked, TaskRef(key)) for key in shuffled.__dask_keys__()]


def _spilling_early(store: Any) -> Any:
    """Without a cluster, Dask's shuffle would hold 2 GB before it wrote any to disk."""
    store.partd.available_memory = _BUFFERED_BYTES
    return store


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

"""Bringing tables to numbered buckets, straight from task to task."""

from collections.abc import Sequence

import pyarrow as pa
from dask.task_spec import Task

from dask_reduce.graph.tasks import Graph


def gathered(graph: Graph, senders: Sequence[Task], buckets: int, label: str) -> list[Task]:
    """As `shuffle`, for tables that all fit in memory at once."""
    sent = [graph.add(label, list, sender) for sender in senders]
    return [Task(None, _joined, bucket, *sent) for bucket in range(buckets)]


def _joined(bucket: int, *sent: Sequence[tuple[int, pa.Table]]) -> pa.Table | None:
    tables = [table for pairs in sent for number, table in pairs if number == bucket]
    return pa.concat_tables(tables, promote_options="permissive") if tables else None

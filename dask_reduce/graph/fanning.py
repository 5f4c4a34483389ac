"""Dealing a table's rows out to tasks that each need a whole, small table."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dask_reduce.core.batch import Batch, Request
from dask_reduce.graph.dataset import Dataset, concatenate
from dask_reduce.graph.tasks import Graph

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

"""The start of a dataset, without reading the rest."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch, Request
from dask_reduce.graph.dataset import Dataset, collect, concatenate
from dask_reduce.graph.tasks import Graph


def first_rows(dataset: Dataset, rows: int) -> pa.Table:
    graph, schema = Graph(), dataset.schema
    table = schema.empty_table()
    for reader in dataset.readers(graph, Request.whole(schema.names)):
        if table.num_rows == rows:
            break
        more = graph.add("read", _first, schema, reader, rows - table.num_rows)
        table = concatenate(schema, table, graph.delayed(more).compute())
    return table


def _first(schema: pa.Schema, batches: Iterable[Batch], rows: int) -> pa.Table:
    table = schema.empty_table()
    for batch in batches:
        wanted = np.arange(min(rows - table.num_rows, batch.num_rows))
        table = concatenate(schema, table, collect(schema, [batch.take(wanted)]))
        if table.num_rows == rows:
            break
    return table

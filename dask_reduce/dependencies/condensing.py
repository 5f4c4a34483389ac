"""One dependency, measured on the distinct rows and their counts.

A few columns mostly have few distinct rows, and those need no shuffle, however large the table is.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.groups import Tally, canonical
from dask_reduce.dependencies.hitting import Candidates
from dask_reduce.dependencies.measuring import COUNT, Measured, measure, measure_table
from dask_reduce.dependencies.relation import Coding, Relation, joined
from dask_reduce.graph.tasks import Graph

_GLANCE = 1 << 14  # rows
_NEARLY_ALL = 0.9

#: Rows with their counts, in the order that they first occur; or None if there are too many.
Condensed = list[pa.Table] | None


def measure_one(relation: Relation, candidate: Candidates, examples: int) -> Measured:
    """As `measure`, for a candidate that has all the columns of the relation."""
    graph, coding, rows = Graph(), relation.coding, relation.rows
    gather = functools.partial(_gathered, coding, rows if relation.fits else relation.bucket_rows)
    parts = [
        graph.add("count", _of_batches, gather, coding, relation.names, reader)
        for reader in relation.readers(graph, relation.names)
    ]
    condensed = graph.tree("merge", gather, parts, graph.add("start", list))
    measured = graph.add("measure", _measured, condensed, coding, candidate, rows, examples)
    return graph.delayed(measured).compute() or measure(relation, candidate, rows, examples)


def _measured(
    rows: Condensed, coding: Coding, candidate: Candidates, allowed: int, examples: int
) -> Measured | None:
    return measure_table(joined(rows), coding, candidate, allowed, examples) if rows else None


def _of_batches(
    gather: functools.partial[Condensed],
    coding: Coding,
    names: Sequence[str],
    batches: Iterable[Batch],
) -> Condensed:
    rows: Condensed = []
    for batch in batches:
        if (rows := gather(rows, [_condensed(coding, [*map(batch.pop, names)])])) is None:
            break
    return rows


def _gathered(coding: Coding, most: int, *parts: Condensed) -> Condensed:
    if any(part is None for part in parts):
        return None
    tables = [table for part in parts for table in part or ()]
    if sum(map(len, tables)) <= most:
        return tables
    *columns, counts = map(one_chunk, joined(tables).columns)
    table = _condensed(coding, columns, counts.to_numpy())
    return [table] if len(table) <= most else None


def _condensed(
    coding: Coding, columns: Sequence[pa.Array], counts: np.ndarray | None = None
) -> pa.Table:
    """Equal rows as one, unless the first rows show that few are equal."""
    size = len(columns[0])
    if not coding.nulls_equal:
        columns = [*map(canonical, columns)]
    unequal_nulls = not coding.nulls_equal and any(column.null_count for column in columns)
    if (
        unequal_nulls
        or len(Tally.of([c[:_GLANCE] for c in columns]).counts) > _NEARLY_ALL * _GLANCE
    ):
        counts = np.ones(size, np.int64) if counts is None else counts
    else:
        tally = Tally.of(columns)
        firsts = np.full(len(tally.counts), size)
        np.minimum.at(firsts, tally.codes, np.arange(size))
        order = firsts.argsort()
        totals = tally.counts if counts is None else np.bincount(tally.codes, counts)
        columns, counts = [key.take(order) for key in tally.keys], totals[order].astype(np.int64)
    return pa.table({str(i): canonical(c) for i, c in enumerate(columns)} | {COUNT: counts})

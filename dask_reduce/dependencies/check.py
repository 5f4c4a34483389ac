"""Exact error and redundancy of given dependencies, on a table of any size.

One dependency, measured on the distinct rows and their counts.

A few columns mostly have few distinct rows, and those need no shuffle, however large the table is.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.grouping import Tally, canonical
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.hitting_sets import Candidates
from dask_reduce.dependencies.partitions import Partition, Path, measures
from dask_reduce.dependencies.relation import ROUTES_A_GRAPH, Coding, Pivot, Relation, dealt, joined
from dask_reduce.engine.graph import broadcast, call
from dask_reduce.engine.shuffle import shuffle_each

#: Columns of condensed rows: how many rows each stands for, and how many rarer ones it replaced.
COUNT, _RARER = "rows", "rarer"
_UNWEIGHTED = np.empty(0, np.int64)


class Measured(NamedTuple):
    #: For each candidate: the fewest rows to remove for it to hold, or else a lower bound above
    #: those allowed; and the rows whose left side occurs more than once.
    counts: np.ndarray
    #: If asked for, condensed rows that violate the first candidate.
    examples: Sequence[pa.Table] = ()


def measure(
    relation: Relation, candidates: Candidates, allowed: int, examples: int = 0
) -> Measured:
    """Only a table that does not fit gives `examples`."""
    counts = np.zeros((len(candidates.rhs), 2), np.int64)
    shown: list[pa.Table] = []
    if not len(counts):
        return Measured(counts)
    if relation.fits:
        return Measured(relation.on_all_rows(measure_codes, candidates, allowed))
    jobs = []
    for pivot, served in relation.pivots(candidates.lhs).items():
        if pivot.skewed:  # a job for each candidate
            jobs += [(pivot, one) for one in served[:, None]]
        else:
            jobs.append((pivot, served))
    for skewed in (False, True):
        alike = [job for job in jobs if job[0].skewed == skewed]
        for start in range(0, len(alike), ROUTES_A_GRAPH):
            some = alike[start : start + ROUTES_A_GRAPH]
            results = _run(relation, [(p, candidates.where(c)) for p, c in some], allowed, examples)
            for (_, chosen), result in zip(some, results, strict=True):
                counts[chosen] = result.counts
                shown += result.examples
    return Measured(counts, shown)


def measure_codes(
    codes: np.ndarray,
    candidates: Candidates,
    allowed: int,
    kept: int | None = None,
    weights: np.ndarray = _UNWEIGHTED,
) -> np.ndarray:
    """`Measured.counts` of rows that are in memory."""
    path = Path.of(codes, bitsets.sizes(candidates.lhs).max())
    path = path._replace(kept=kept or path.kept)
    order = path.visiting_order(candidates.lhs)
    counts = np.empty((len(order), 2), np.int64)
    counts[order] = measures(path, *candidates.where(order), weights, allowed)
    return counts


def _run(
    relation: Relation, jobs: Sequence[tuple[Pivot, Candidates]], allowed: int, examples: int
) -> Sequence[Measured]:
    """One graph for several pivots, which are all skewed or all not.

    A skewed one has a single candidate X -> A. Its rows are first dealt by X and A, counted, and
    cut down to each X's two commonest; only those are then dealt by X.
    """
    coding, each, skewed = relation.coding, relation.buckets, jobs[0][0].skewed
    senders = []
    for pivot, (lhs, rhs) in jobs:
        used = sorted({*bitsets.members(np.bitwise_or.reduce(lhs)), *rhs.tolist()})
        tables = relation.tables(used)
        if skewed:
            tables = tables.map(map, functools.partial(_counted, coding))
        senders.append(tables.map(dealt, used if skewed else pivot.columns, coding, each))
    buckets = shuffle_each(senders, each)
    if skewed:
        senders = [
            own.map(_commonest, pivot.columns, coding).map(dealt, pivot.columns, coding, each)
            for (pivot, _), own in zip(jobs, buckets, strict=True)
        ]
        buckets = shuffle_each(senders, each)
    totals = []
    for (_, candidates), own in zip(jobs, buckets, strict=True):
        shared = broadcast(candidates)
        parts = own.run("measure", measure_table, coding, shared, allowed, examples)
        totals.append(parts.tree_merge(functools.partial(added, most=examples), shared))
    return call("finish", _listed, *totals).compute()


def _listed(*results: Measured) -> Sequence[Measured]:
    return results


def added(candidates: Candidates, *parts: Measured, most: int = 0) -> Measured:
    """The total over sets of rows, with at most `most` examples."""
    counts = sum((part.counts for part in parts), np.zeros((len(candidates.rhs), 2), np.int64))
    return Measured(counts, [table for part in parts for table in part.examples][:most])


def _column(table: pa.Table, name: str, default: int) -> np.ndarray:
    if name in table.column_names:
        return np.array(table.column(name), np.int64)
    return np.full(table.num_rows, default, np.int64)


def measure_table(
    coding: Coding, candidates: Candidates, allowed: int, examples: int, table: pa.Table | None
) -> Measured:
    if table is None:
        return added(candidates)
    weights = _column(table, COUNT, 1) if COUNT in table.column_names else _UNWEIGHTED
    codes = coding.of(table)
    counts = measure_codes(codes, candidates, allowed, weights=weights)
    counts += _column(table, _RARER, 0).sum()
    if not examples or not counts[0, 0]:
        return Measured(counts)
    lhs = bitsets.members(candidates.lhs[0])
    firsts, values = Partition.of(codes, lhs).labels(table.num_rows), codes[candidates.rhs[0]]
    broken, shown = np.zeros((2, table.num_rows), np.bool_)
    broken[firsts[values != values[firsts]]] = True
    shown[np.flatnonzero(broken)[:examples]] = True
    (top,) = _commonest(lhs, coding, table.filter(shown[firsts]))
    groups = Partition.of(coding.of(top), lhs)
    pairs = groups.rows[: 2 * examples].reshape(-1, 2)
    return Measured(counts, [top.take(pair).drop_columns(_RARER) for pair in pairs])


def _counted(coding: Coding, table: pa.Table) -> pa.Table:
    """Each distinct row once, with its count."""
    columns = [name for name in table.column_names if name.isdigit()]
    firsts = Partition.of(coding.of(table), map(int, columns)).labels(table.num_rows)
    counts = np.zeros(table.num_rows, np.int64)
    np.add.at(counts, firsts, _column(table, COUNT, 1))
    return table.select(columns).append_column(COUNT, [counts]).filter(counts > 0)


def _commonest(lhs: Sequence[int], coding: Coding, table: pa.Table | None) -> Iterator[pa.Table]:
    """The two commonest distinct rows of each group, the commoner first."""
    if table is None:
        return
    table = _counted(coding, table)
    firsts = Partition.of(coding.of(table), lhs).labels(table.num_rows)
    counts = _column(table, COUNT, 1)
    order = np.lexsort((-counts, firsts))
    places = np.arange(len(order)) - firsts[order].searchsorted(firsts[order])
    rarer = np.zeros(len(order), np.int64)
    np.add.at(rarer, (np.arange(len(order)) - places)[places > 1], counts[order][places > 1])
    yield table.take(order[places <= 1]).append_column(_RARER, [rarer[places <= 1]])


_GLANCE = 1 << 14  # rows
_NEARLY_ALL = 0.9

#: Rows with their counts, in the order that they first occur; or None if there are too many.
Condensed = list[pa.Table] | None


def measure_one(relation: Relation, candidate: Candidates, examples: int) -> Measured:
    """As `measure`, for a candidate that has all the columns of the relation."""
    coding, rows = relation.coding, relation.rows
    gather = functools.partial(_gathered, coding, rows if relation.fits else relation.bucket_rows)
    names = relation.names
    parts = relation.batches(names).run("count", _of_batches, gather, coding, names)
    condensed = parts.tree_merge(gather, broadcast([]))
    measured = call("measure", _measured, condensed, coding, candidate, rows, examples)
    return measured.compute() or measure(relation, candidate, rows, examples)


def _measured(
    rows: Condensed, coding: Coding, candidate: Candidates, allowed: int, examples: int
) -> Measured | None:
    return measure_table(coding, candidate, allowed, examples, joined(rows)) if rows else None


def _of_batches(
    gather: functools.partial[Condensed],
    coding: Coding,
    names: Sequence[str],
    batches: Iterable[Batch],
) -> Condensed:
    rows: Condensed = []
    for batch in batches:
        rows = gather(rows, [_condensed(coding, [*map(batch.pop, names)])])
        if rows is None:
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

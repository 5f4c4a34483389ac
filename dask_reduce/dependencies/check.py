"""The exact g3 error and redundancy of given dependencies, on a table of any size.

`measure` takes many dependencies, and shuffles a table that does not fit in memory. `measure_one`
first tries to reduce the table to its distinct rows and their counts. A few columns usually have
few distinct rows, and then no shuffle is needed, however large the table is.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.grouping import Tally, canonicalize
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.hitting_sets import Candidates
from dask_reduce.dependencies.partitions import Partition, PartitionStack, measures
from dask_reduce.dependencies.relation import (
    SHUFFLES_PER_GRAPH,
    Pivot,
    Relation,
    RowEncoder,
    hash_partition,
    joined,
)
from dask_reduce.engine.graph import broadcast, call
from dask_reduce.engine.shuffle import shuffle_each

#: Extra columns of deduplicated rows: the number of rows that each represents, and the number of
#: rows with rarer right sides that were dropped from its group.
_COUNT, _RARER = "rows", "rarer"
_UNWEIGHTED = np.empty(0, np.int64)


class Measurement(NamedTuple):
    #: Two counts per candidate. The first is the fewest rows to remove for it to hold, or a lower
    #: bound once that exceeds the allowed number. The second is the redundancy: the rows whose left
    #: side occurs more than once.
    counts: np.ndarray
    #: Pairs of deduplicated rows that violate the first candidate, if they were requested.
    examples: Sequence[pa.Table] = ()


def measure(
    relation: Relation, candidates: Candidates, allowed: int, examples: int = 0
) -> Measurement:
    """Measure each candidate, counting its removals exactly up to `allowed`.

    Only a table that does not fit in memory gives `examples`.
    """
    counts = np.zeros((len(candidates.rhs), 2), np.int64)
    violating: list[pa.Table] = []
    if not len(counts):
        return Measurement(counts)
    if relation.fits:
        return Measurement(relation.on_all_rows(measure_codes, candidates, allowed))
    jobs = []
    for pivot, served in relation.pivots(candidates.lhs).items():
        if pivot.skewed:  # a job for each candidate
            jobs += [(pivot, one) for one in served[:, None]]
        else:
            jobs.append((pivot, served))
    for skewed in (False, True):
        same_kind = [job for job in jobs if job[0].skewed == skewed]
        for start in range(0, len(same_kind), SHUFFLES_PER_GRAPH):
            group = same_kind[start : start + SHUFFLES_PER_GRAPH]
            results = _measure_shuffled(
                relation, [(p, candidates.where(c)) for p, c in group], allowed, examples
            )
            for (_, chosen), result in zip(group, results, strict=True):
                counts[chosen] = result.counts
                violating += result.examples
    return Measurement(counts, violating)


def measure_codes(
    codes: np.ndarray,
    candidates: Candidates,
    allowed: int,
    max_rows: int | None = None,
    weights: np.ndarray = _UNWEIGHTED,
) -> np.ndarray:
    """The `Measurement.counts` of rows in memory. `max_rows` is that of `PartitionStack`."""
    stack = PartitionStack.of(codes, bitsets.sizes(candidates.lhs).max())
    stack = stack._replace(max_rows=max_rows or stack.max_rows)
    order = stack.visiting_order(candidates.lhs)
    counts = np.empty((len(order), 2), np.int64)
    counts[order] = measures(stack, *candidates.where(order), weights, allowed)
    return counts


def _measure_shuffled(
    relation: Relation, jobs: Sequence[tuple[Pivot, Candidates]], allowed: int, examples: int
) -> Sequence[Measurement]:
    """Measure several pivots in one graph. Either all of them are skewed, or none is.

    A skewed pivot has a single candidate X -> A. Its rows are first shuffled by X and A, counted,
    and reduced to the two most frequent of each X. Only those rows are then shuffled by X.
    """
    encoder, n_buckets, skewed = relation.encoder, relation.buckets, jobs[0][0].skewed
    senders = []
    for pivot, (lhs, rhs) in jobs:
        used = sorted({*bitsets.members(np.bitwise_or.reduce(lhs)), *rhs.tolist()})
        tables = relation.tables(used)
        if skewed:
            tables = tables.map(map, functools.partial(_distinct_with_counts, encoder))
        senders.append(
            tables.map(hash_partition, used if skewed else pivot.columns, encoder, n_buckets)
        )
    buckets = shuffle_each(senders, n_buckets)
    if skewed:
        senders = [
            job_buckets.map(_two_most_frequent, pivot.columns, encoder).map(
                hash_partition, pivot.columns, encoder, n_buckets
            )
            for (pivot, _), job_buckets in zip(jobs, buckets, strict=True)
        ]
        buckets = shuffle_each(senders, n_buckets)
    totals = []
    for (_, candidates), job_buckets in zip(jobs, buckets, strict=True):
        shared = broadcast(candidates)
        parts = job_buckets.run("measure", measure_table, encoder, shared, allowed, examples)
        totals.append(
            parts.tree_merge(functools.partial(sum_measured, max_examples=examples), shared)
        )
    return call("finish", _as_tuple, *totals).compute()


def _as_tuple(*results: Measurement) -> Sequence[Measurement]:
    return results


def sum_measured(candidates: Candidates, *parts: Measurement, max_examples: int = 0) -> Measurement:
    """Sum the measurements of disjoint sets of rows, keeping at most `max_examples` examples."""
    counts = sum((part.counts for part in parts), np.zeros((len(candidates.rhs), 2), np.int64))
    return Measurement(counts, [table for part in parts for table in part.examples][:max_examples])


def _counts_column(table: pa.Table, name: str, default: int) -> np.ndarray:
    if name in table.column_names:
        return np.array(table.column(name), np.int64)
    return np.full(table.num_rows, default, np.int64)


def measure_table(
    encoder: RowEncoder, candidates: Candidates, allowed: int, examples: int, table: pa.Table | None
) -> Measurement:
    """Measure the candidates on one bucket, which is None if it is empty."""
    if table is None:
        return sum_measured(candidates)
    weights = _counts_column(table, _COUNT, 1) if _COUNT in table.column_names else _UNWEIGHTED
    codes = encoder.encode(table)
    counts = measure_codes(codes, candidates, allowed, weights=weights)
    counts += _counts_column(table, _RARER, 0).sum()
    if not examples or not counts[0, 0]:
        return Measurement(counts)
    lhs = bitsets.members(candidates.lhs[0])
    group_of_row, values = Partition.of(codes, lhs).labels(table.num_rows), codes[candidates.rhs[0]]
    violated, shown = np.zeros((2, table.num_rows), np.bool_)
    violated[group_of_row[values != values[group_of_row]]] = True
    shown[np.flatnonzero(violated)[:examples]] = True
    (top,) = _two_most_frequent(lhs, encoder, table.filter(shown[group_of_row]))
    groups = Partition.of(encoder.encode(top), lhs)
    pairs = groups.rows[: 2 * examples].reshape(-1, 2)
    return Measurement(counts, [top.take(pair).drop_columns(_RARER) for pair in pairs])


def _distinct_with_counts(encoder: RowEncoder, table: pa.Table) -> pa.Table:
    """Each distinct row once, with its count."""
    columns = [name for name in table.column_names if name.isdigit()]
    firsts = Partition.of(encoder.encode(table), map(int, columns)).labels(table.num_rows)
    counts = np.zeros(table.num_rows, np.int64)
    np.add.at(counts, firsts, _counts_column(table, _COUNT, 1))
    return table.select(columns).append_column(_COUNT, [counts]).filter(counts > 0)


def _two_most_frequent(
    lhs: Sequence[int], encoder: RowEncoder, table: pa.Table | None
) -> Iterator[pa.Table]:
    """The two most frequent distinct rows of each `lhs` group, the more frequent first."""
    if table is None:
        return
    table = _distinct_with_counts(encoder, table)
    group_of_row = Partition.of(encoder.encode(table), lhs).labels(table.num_rows)
    counts = _counts_column(table, _COUNT, 1)
    order = np.lexsort((-counts, group_of_row))
    ranks = np.arange(len(order)) - group_of_row[order].searchsorted(group_of_row[order])
    rarer = np.zeros(len(order), np.int64)
    np.add.at(rarer, (np.arange(len(order)) - ranks)[ranks > 1], counts[order][ranks > 1])
    yield table.take(order[ranks <= 1]).append_column(_RARER, [rarer[ranks <= 1]])


_PROBE_ROWS = 1 << 14  # rows
_MAX_DISTINCT_SHARE = 0.9

#: Distinct rows with their counts, in order of first occurrence, or None if there are too many.
_Deduplicated = list[pa.Table] | None


def measure_one(relation: Relation, candidate: Candidates, examples: int) -> Measurement:
    """As `measure`, for a candidate that has all the columns of the relation."""
    encoder, rows = relation.encoder, relation.rows
    gather = functools.partial(
        _merge_deduplicated, encoder, rows if relation.fits else relation.bucket_rows
    )
    names = relation.names
    parts = relation.batches(names).run("count", _deduplicate_batches, gather, encoder, names)
    deduplicated = parts.tree_merge(gather, broadcast([]))
    measured = call(
        "measure", _measure_deduplicated, deduplicated, encoder, candidate, rows, examples
    )
    return measured.compute() or measure(relation, candidate, rows, examples)


def _measure_deduplicated(
    rows: _Deduplicated, encoder: RowEncoder, candidate: Candidates, allowed: int, examples: int
) -> Measurement | None:
    return measure_table(encoder, candidate, allowed, examples, joined(rows)) if rows else None


def _deduplicate_batches(
    gather: functools.partial[_Deduplicated],
    encoder: RowEncoder,
    names: Sequence[str],
    batches: Iterable[Batch],
) -> _Deduplicated:
    rows: _Deduplicated = []
    for batch in batches:
        rows = gather(rows, [_deduplicate(encoder, [*map(batch.pop, names)])])
        if rows is None:
            break
    return rows


def _merge_deduplicated(encoder: RowEncoder, max_rows: int, *parts: _Deduplicated) -> _Deduplicated:
    """Concatenate deduplicated parts. Returns None if more than `max_rows` rows remain."""
    if any(part is None for part in parts):
        return None
    tables = [table for part in parts for table in part or ()]
    if sum(map(len, tables)) <= max_rows:
        return tables
    *columns, counts = map(one_chunk, joined(tables).columns)
    table = _deduplicate(encoder, columns, counts.to_numpy())
    return [table] if len(table) <= max_rows else None


def _deduplicate(
    encoder: RowEncoder, columns: Sequence[pa.Array], counts: np.ndarray | None = None
) -> pa.Table:
    """Replace equal rows by one with a count, unless the first rows are nearly all distinct."""
    size = len(columns[0])
    if not encoder.nulls_equal:
        columns = [*map(canonicalize, columns)]
    unequal_nulls = not encoder.nulls_equal and any(column.null_count for column in columns)
    if (
        unequal_nulls
        or len(Tally.of([c[:_PROBE_ROWS] for c in columns]).counts)
        > _MAX_DISTINCT_SHARE * _PROBE_ROWS
    ):
        counts = np.ones(size, np.int64) if counts is None else counts
    else:
        tally = Tally.of(columns)
        firsts = np.full(len(tally.counts), size)
        np.minimum.at(firsts, tally.codes, np.arange(size))
        order = firsts.argsort()
        totals = tally.counts if counts is None else np.bincount(tally.codes, counts)
        columns, counts = [key.take(order) for key in tally.keys], totals[order].astype(np.int64)
    return pa.table({str(i): canonicalize(c) for i, c in enumerate(columns)} | {_COUNT: counts})

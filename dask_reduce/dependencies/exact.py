"""Every minimal exact dependency, from agree sets: the sets of columns on which two rows agree.

`exact_dependencies` proposes candidates from the known agree sets, validates them, and adds the
agree sets of the violations, until all candidates hold. A table that does not fit in memory is
shuffled by a few pivot columns, so that all pairs of rows that agree on the pivot share a bucket.
Each bucket then finishes the search for every left side that contains the pivot.

`depminer` instead compares all pairs of rows, and keeps each intermediate result.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.hitting_sets import Candidates, NegativeCover, SearchLimits
from dask_reduce.dependencies.partitions import (
    Partition,
    PartitionStack,
    all_agree_sets,
    descend,
    neighbour_agree_sets,
    violations,
)
from dask_reduce.dependencies.relation import (
    SHUFFLES_PER_GRAPH,
    Pivot,
    Relation,
    RowEncoder,
    hash_partition,
)
from dask_reduce.engine.graph import broadcast, concat_partitioned
from dask_reduce.engine.shuffle import shuffle_each
from dask_reduce.errors import LimitError

_ALL_PAIRS_UP_TO = 1024  # rows
#: With more agree sets than this, minimizing them is slower than validating candidates.
_MAX_AGREE_SETS = 1 << 17
_PAIRS_PER_ROUND = 1 << 15
_MAX_DEPMINER_ROWS = 5000
#: The sequential test of `surely_more_than` stops when its evidence leaves this range.
_MIN_EVIDENCE, _MAX_EVIDENCE = 1e-3, 1e12
_STAKE = 0.25
_MAX_ORDERS = 200


def exact_dependencies(relation: Relation, limits: SearchLimits) -> Candidates:
    """The minimal dependencies, and the minimal keys."""
    cover = NegativeCover(relation.width, limits.max_lhs, keys_only=limits.keys_only)
    nothing = cover.agree_sets()
    if relation.fits:
        cover.add(relation.on_all_rows(_search_in_memory, (), nothing, limits))
        return _unrefuted_candidates(cover, limits)
    sample = relation.sample
    try:
        cover.add(_search_in_memory(sample, (), nothing, limits))
        candidates = _unrefuted_candidates(cover, limits)
    except LimitError as error:
        raise LimitError(
            f"{error} That was on a sample of {sample.shape[1]:,} rows, and all rows may have "
            f"fewer dependencies. If they fit in memory, set bucket_rows={relation.rows}."
        ) from None
    finished: list[Pivot] = []
    while True:
        unchecked = bitsets.distinct(candidates.lhs)
        for pivot in finished:
            unchecked = unchecked[~relation.serves(pivot, unchecked)]
        if not len(unchecked):
            return candidates
        pivots = list(itertools.islice(relation.pivots(unchecked), SHUFFLES_PER_GRAPH))
        cover.add(_search_pivots(relation, pivots, cover.agree_sets(), limits))
        finished += pivots
        candidates = _unrefuted_candidates(cover, limits)


def _search_in_memory(
    codes: np.ndarray, given: tuple[int, ...], known: np.ndarray, limits: SearchLimits
) -> np.ndarray:
    """Finish the search on rows in memory, for the left sides that contain the columns `given`.

    Returns agree sets that, together with `known`, refute every such dependency that is false here.
    """
    width, size = codes.shape
    cover = NegativeCover(width, limits.max_lhs, given, keys_only=limits.keys_only)
    cover.add(known)
    # Duplicate rows add only the agree set of all columns, so one copy of each is enough.
    distinct = Partition.of(codes, range(width)).labels(size) == np.arange(size)
    if not distinct.all():
        codes = np.ascontiguousarray(codes[:, distinct])
        cover.add(cover.all_columns[None])
    if codes.shape[1] <= _ALL_PAIRS_UP_TO:
        all_sets = bitsets.distinct(all_agree_sets(codes))
        if len(all_sets) <= _MAX_AGREE_SETS:
            return np.concatenate([cover.agree_sets(), all_sets])

    if not given:  # a bucket starts from the agree sets of a sample instead
        if not limits.keys_only and surely_more_than(codes, limits.max_lhs, limits.max_candidates):
            raise limits.exceeded()
        cover.add(neighbour_agree_sets(codes))
    stack = PartitionStack.of(codes, min(limits.max_lhs, width), given)
    valid = dict.fromkeys(cover.differences, known[:0])
    pending, limit = list(valid), limits.max_candidates
    while pending:
        unvalidated = {}
        for rhs in pending:
            proposed = cover.left_sides(rhs, limit + 1)
            # A candidate that is proposed again was not refuted, so it needs no second validation.
            unvalidated[rhs], valid[rhs] = bitsets.without(proposed, valid[rhs]), proposed
            if sum(map(len, valid.values())) > limit:
                raise limits.exceeded()
        candidates = Candidates.of(unvalidated, width)
        candidates = candidates.where(stack.visiting_order(candidates.lhs))
        tries = 1 + _PAIRS_PER_ROUND // max(len(candidates.rhs), 1)
        pending = cover.add(violations(stack, *candidates, tries))
    return cover.agree_sets()


def _unrefuted_candidates(cover: NegativeCover, limits: SearchLimits) -> Candidates:
    """Every minimal dependency and key that no known agree set refutes."""
    by_rhs, remaining = {}, limits.max_dependencies + 1
    for rhs in cover.differences:
        by_rhs[rhs] = cover.left_sides(rhs, remaining)
        remaining -= len(by_rhs[rhs])
        if remaining <= 0:
            raise limits.exceeded()
    return Candidates.of(by_rhs, cover.width)


def surely_more_than(codes: np.ndarray, max_lhs: int, limit: int) -> bool:
    """A fast randomized test for more than `limit` minimal dependencies. False proves nothing.

    The rows must be distinct. A random order of the columns starts with a given set of k columns
    with probability 1 / C(width, k). So counting each minimal dependency whose left side is a
    prefix of the order C(width, k) times gives an estimate whose mean is at most the true number.
    The evidence is a test martingale that bets on a mean above the limit. If the mean is not above
    it, the evidence reaches `_MAX_EVIDENCE` with probability at most 1 / `_MAX_EVIDENCE` (Ville's
    inequality).
    """
    columns = np.flatnonzero(codes.any(axis=1))
    width, longest = len(columns), min(max_lhs, len(columns))
    # A column's minimal left sides form an antichain, so the middle binomial bounds their number.
    if width * math.comb(width, min(longest, width // 2)) <= limit:
        return False
    stack, rng, evidence = PartitionStack.of(codes, longest), np.random.default_rng(0), 1.0
    for _ in range(_MAX_ORDERS):
        estimate = _estimate_count(stack._replace(order=rng.permutation(columns)), longest)
        evidence *= 1 - _STAKE + _STAKE * min(estimate, limit << 64) / limit
        if not _MIN_EVIDENCE < evidence < _MAX_EVIDENCE:
            break
    return evidence >= _MAX_EVIDENCE


def _estimate_count(stack: PartitionStack, longest: int) -> int:
    """Count the minimal dependencies whose left side is a prefix, by inverse probability."""
    order, total = stack.order, 0
    size = descend(stack, bitsets.from_members([order[:longest]], len(stack.codes))[0])
    determined = _determined(stack, order[:size], order[size:])
    while size:
        shorter = _determined(stack, order[: size - 1], np.append(determined, order[size - 1]))
        minimal = np.setdiff1d(determined, shorter)
        for left_out in reversed(range(size - 1)):  # this order reuses most partitions
            if len(minimal):
                rest = np.delete(order[:size], left_out)
                minimal = np.setdiff1d(minimal, _determined(stack, rest, minimal))
        total += len(minimal) * math.comb(len(order), size)
        size, determined = size - 1, shorter
    return total


def _determined(stack: PartitionStack, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Those of the columns `rhs` that `lhs` determines."""
    width = len(stack.codes)
    agreed = violations(
        stack, bitsets.from_members([lhs], width).repeat(len(rhs), axis=0), rhs.astype(np.int32), 1
    )
    return rhs[bitsets.to_flags(agreed, width)[:, rhs].all(axis=0)]


def _search_pivots(
    relation: Relation, pivots: Sequence[Pivot], known: np.ndarray, limits: SearchLimits
) -> np.ndarray:
    """Shuffle the table by each pivot, search every bucket, and merge the agree sets found."""
    encoder, n_buckets, senders = relation.encoder, relation.buckets, []
    for pivot in pivots:
        tables = relation.tables()
        if pivot.skewed:
            tables = tables.map(_witness_rows, pivot.columns, encoder)
        senders.append(tables.map(hash_partition, pivot.columns, encoder, n_buckets))
    shared_known = broadcast(known)
    results = [
        buckets.run("search", _search_bucket, encoder, pivot.columns, shared_known, limits)
        for pivot, buckets in zip(pivots, shuffle_each(senders, n_buckets), strict=True)
    ]
    merge = functools.partial(_merge_agree_sets, relation.width)
    return concat_partitioned(results).tree_merge(merge, shared_known).compute()


def _search_bucket(
    encoder: RowEncoder,
    given: tuple[int, ...],
    known: np.ndarray,
    limits: SearchLimits,
    table: pa.Table | None,
) -> np.ndarray:
    return (
        known[:0]
        if table is None
        else _search_in_memory(encoder.encode(table), given, known, limits)
    )


def _merge_agree_sets(width: int, *agree_sets: np.ndarray) -> np.ndarray:
    """Merge agree sets, keeping only those that are maximal for some right side."""
    cover = NegativeCover(width, width)
    cover.add(np.concatenate(agree_sets))
    return cover.agree_sets()


def _witness_rows(
    columns: tuple[int, ...], encoder: RowEncoder, tables: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """Reduce each table to enough rows to decide the left side `columns`, even with huge groups.

    Each group keeps its first two rows and, for each column, one row that differs there from the
    first. A singleton is kept, since its value may occur in another partition.
    """
    for table in tables:
        codes, numbers = encoder.encode(table), np.arange(table.num_rows)
        groups = Partition.of(codes, columns)
        firsts = groups.labels(table.num_rows)
        kept = firsts == numbers
        kept[groups.rows[groups.starts[:-1] + 1]] = True
        for values in codes:
            differing = np.flatnonzero(values != values[firsts])
            one_of_group = numbers.copy()
            one_of_group[firsts[differing]] = differing
            kept[one_of_group[firsts[differing]]] = True
        yield table.filter(kept)


@dataclass(frozen=True, repr=False)
class DepMinerSteps:
    """Dep-Miner's intermediate results. Rows are positions, and column sets tuples of names."""

    #: For each column, its groups of equal rows, without the groups of one.
    stripped_partitions: dict[Any, list[tuple[int, ...]]]
    #: Those groups that no other group, of any column, contains.
    maximal_classes: list[tuple[int, ...]]
    #: For each pair of rows, the set of columns on which they agree, without repeats.
    agree_sets: list[tuple[Any, ...]]
    #: For each column, the largest agree sets without it.
    maximal_sets: dict[Any, list[tuple[Any, ...]]]

    def __repr__(self) -> str:
        classes, sets = len(self.maximal_classes), len(self.agree_sets)
        return f"DepMinerSteps({classes:,} maximal classes, {sets:,} agree sets)"


def depminer(
    relation: Relation, labels: Sequence[Any], limits: SearchLimits
) -> tuple[Candidates, DepMinerSteps]:
    """Run Dep-Miner. Returns the minimal dependencies and keys, and the intermediate results."""
    if relation.rows > _MAX_DEPMINER_ROWS:
        raise LimitError(
            f"algorithm='depminer' compares every two rows, and takes at most "
            f"{_MAX_DEPMINER_ROWS:,}; this table has {relation.rows:,}. Use the default algorithm."
        )
    codes = relation.on_all_rows(np.asarray)
    # Rows that share no maximal class agree on nothing, so all pairs give the same agree sets.
    agree_sets = bitsets.distinct(all_agree_sets(codes))
    cover = NegativeCover(relation.width, limits.max_lhs, compared=len(agree_sets))
    cover.add(agree_sets)
    dependencies = _unrefuted_candidates(cover, limits)

    def named(sets: np.ndarray) -> list[tuple[Any, ...]]:
        return [tuple(labels[i] for i in one) for one in sorted(map(bitsets.members, sets))]

    partitions = [_groups(Partition.of(codes, [column])) for column in range(relation.width)]
    return dependencies, DepMinerSteps(
        dict(zip(labels, partitions, strict=True)),
        _maximal_classes(codes, partitions),
        named(agree_sets),
        {label: named(cover.maximal_sets(i)) for i, label in enumerate(labels)},
    )


def _groups(partition: Partition) -> list[tuple[int, ...]]:
    groups = np.split(partition.rows, partition.starts[1:])[:-1]
    return sorted(tuple(group.tolist()) for group in groups)


def _maximal_classes(
    codes: np.ndarray, partitions: Sequence[Sequence[tuple[int, ...]]]
) -> list[tuple[int, ...]]:
    maximal = []
    for group in sorted({group for partition in partitions for group in partition}):
        shared = codes[(codes[:, group] == codes[:, group[:1]]).all(axis=1)]
        if (shared == shared[:, group[:1]]).sum(axis=1).max() == len(group):
            maximal.append(group)
    return maximal

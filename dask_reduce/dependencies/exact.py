"""Every minimal exact dependency, from the sets of columns on which two rows agree.

The default search proposes candidates, validates them, and feeds the violations back. On a table
that does not fit in memory, rows are dealt by a pivot, so all pairs that agree on it share a
bucket. Each bucket then finishes the search for every left side that contains the pivot.
Dep-Miner instead compares all pairs of rows, and shows each intermediate result.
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
from dask_reduce.dependencies.hitting_sets import Bounds, Candidates, Refutations
from dask_reduce.dependencies.partitions import (
    Partition,
    Path,
    all_agree_sets,
    descend,
    neighbour_agree_sets,
    violations,
)
from dask_reduce.dependencies.relation import ROUTES_A_GRAPH, Coding, Pivot, Relation, dealt
from dask_reduce.engine.graph import broadcast, concatenated
from dask_reduce.engine.shuffle import shuffle_each
from dask_reduce.errors import LimitError

_CERTAIN = 1e12
_HOPELESS = 1e-3
_STAKE = 0.25
_MOST_ORDERS = 200


def surely_more_than(codes: np.ndarray, max_lhs: int, most: int) -> bool:
    """Whether some distinct rows have more than `most` minimal dependencies. False is no proof.

    A random order of the columns starts with any one set of k columns with chance 1 / C(width, k).
    So the minimal dependencies whose left side is one of its prefixes, each counted C(width, k)
    times, average at most the number of all. The evidence is the wealth from betting that they
    average more than the limit. If they do not, it reaches `_CERTAIN` with a chance of at most
    1 / `_CERTAIN` (Ville's inequality).
    """
    columns = np.flatnonzero(codes.any(axis=1))
    width, longest = len(columns), min(max_lhs, len(columns))
    # No left side of a column contains another, so there are no more than sets of the middle size.
    if width * math.comb(width, min(longest, width // 2)) <= most:
        return False
    path, random, evidence = Path.of(codes, longest), np.random.default_rng(0), 1.0
    for _ in range(_MOST_ORDERS):
        counted = _counted(path._replace(order=random.permutation(columns)), longest)
        evidence *= 1 - _STAKE + _STAKE * min(counted, most << 64) / most
        if not _HOPELESS < evidence < _CERTAIN:
            break
    return evidence >= _CERTAIN


def _counted(path: Path, longest: int) -> int:
    """The minimal dependencies with a prefix of `path.order` on the left, over their chance."""
    order, total = path.order, 0
    size = descend(path, bitsets.from_members([order[:longest]], len(path.codes))[0])
    determined = _determined(path, order[:size], order[size:])
    while size:
        shorter = _determined(path, order[: size - 1], np.append(determined, order[size - 1]))
        minimal = np.setdiff1d(determined, shorter)
        for left_out in reversed(range(size - 1)):  # in this order, most of the path is kept
            if len(minimal):
                rest = np.delete(order[:size], left_out)
                minimal = np.setdiff1d(minimal, _determined(path, rest, minimal))
        total += len(minimal) * math.comb(len(order), size)
        size, determined = size - 1, shorter
    return total


def _determined(path: Path, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Those of the columns `rhs` that `lhs` determines."""
    width = len(path.codes)
    agreed = violations(
        path, bitsets.from_members([lhs], width).repeat(len(rhs), axis=0), rhs.astype(np.int32), 1
    )
    return rhs[bitsets.to_flags(agreed, width)[:, rhs].all(axis=0)]


_ALL_PAIRS_UP_TO = 1024  # rows
_FEW_AGREE_SETS = 1 << 17  # more than this are slower to sift than candidates are to validate
_PAIRS_A_ROUND = 1 << 15


def complete(
    codes: np.ndarray, given: tuple[int, ...], known: np.ndarray, bounds: Bounds
) -> np.ndarray:
    """Agree sets that, with `known`, refute all that is false here of left sides with `given`."""
    width, size = codes.shape
    refutations = Refutations(width, bounds.max_lhs, given, keys_only=bounds.keys_only)
    refutations.add(known)
    # One of each set of equal rows is enough, once it is noted that there are such rows.
    distinct = Partition.of(codes, range(width)).labels(size) == np.arange(size)
    if not distinct.all():
        codes = np.ascontiguousarray(codes[:, distinct])
        refutations.add(refutations.everything[None])
    if codes.shape[1] <= _ALL_PAIRS_UP_TO:
        every = bitsets.distinct(all_agree_sets(codes))
        if len(every) <= _FEW_AGREE_SETS:
            return np.concatenate([refutations.agree_sets(), every])

    if not given:  # a bucket starts from what a sample has shown instead
        if not bounds.keys_only and surely_more_than(codes, bounds.max_lhs, bounds.max_candidates):
            raise bounds.exceeded()
        refutations.add(neighbour_agree_sets(codes))
    path = Path.of(codes, min(bounds.max_lhs, width), given)
    valid = dict.fromkeys(refutations.differences, known[:0])
    unsettled, most = list(valid), bounds.max_candidates
    while unsettled:
        fresh = {}
        for rhs in unsettled:
            proposed = refutations.left_sides(rhs, most + 1)
            # What was proposed before, and is again, has passed.
            fresh[rhs], valid[rhs] = bitsets.without(proposed, valid[rhs]), proposed
            if sum(map(len, valid.values())) > most:
                raise bounds.exceeded()
        candidates = Candidates.of(fresh, width)
        candidates = candidates.where(path.visiting_order(candidates.lhs))
        tries = 1 + _PAIRS_A_ROUND // max(len(candidates.rhs), 1)
        unsettled = refutations.add(violations(path, *candidates, tries))
    return refutations.agree_sets()


def unrefuted(refutations: Refutations, bounds: Bounds) -> Candidates:
    """Every minimal dependency and key that nothing refutes."""
    found, room = {}, bounds.max_dependencies + 1
    for rhs in refutations.differences:
        found[rhs] = refutations.left_sides(rhs, room)
        room -= len(found[rhs])
        if room <= 0:
            raise bounds.exceeded()
    return Candidates.of(found, refutations.width)


def exact_dependencies(relation: Relation, bounds: Bounds) -> Candidates:
    """The minimal dependencies, and the minimal keys."""
    refutations = Refutations(relation.width, bounds.max_lhs, keys_only=bounds.keys_only)
    nothing = refutations.agree_sets()
    if relation.fits:
        refutations.add(relation.on_all_rows(complete, (), nothing, bounds))
        return unrefuted(refutations, bounds)
    sample = relation.sample
    try:
        refutations.add(complete(sample, (), nothing, bounds))
        candidates = unrefuted(refutations, bounds)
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
        pivots = list(itertools.islice(relation.pivots(unchecked), ROUTES_A_GRAPH))
        refutations.add(_round(relation, pivots, refutations.agree_sets(), bounds))
        finished += pivots
        candidates = unrefuted(refutations, bounds)


def _round(
    relation: Relation, pivots: Sequence[Pivot], known: np.ndarray, bounds: Bounds
) -> np.ndarray:
    coding, each, senders = relation.coding, relation.buckets, []
    for pivot in pivots:
        tables = relation.tables()
        if pivot.skewed:
            tables = tables.map(_witnesses, pivot.columns, coding)
        senders.append(tables.map(dealt, pivot.columns, coding, each))
    start = broadcast(known)
    found = [
        buckets.run("search", _search, coding, pivot.columns, start, bounds)
        for pivot, buckets in zip(pivots, shuffle_each(senders, each), strict=True)
    ]
    merge = functools.partial(_strongest, relation.width)
    return concatenated(found).tree_merge(merge, start).compute()


def _search(
    coding: Coding,
    given: tuple[int, ...],
    known: np.ndarray,
    bounds: Bounds,
    table: pa.Table | None,
) -> np.ndarray:
    return known[:0] if table is None else complete(coding.of(table), given, known, bounds)


def _strongest(width: int, *agree_sets: np.ndarray) -> np.ndarray:
    refutations = Refutations(width, width)
    refutations.add(np.concatenate(agree_sets))
    return refutations.agree_sets()


def _witnesses(
    columns: tuple[int, ...], coding: Coding, tables: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """Enough rows to judge exactly this left side, however large its groups are.

    Of each group these are the first two rows and, for each column, one that differs there from
    the first. A lone row stays, since its value may occur in another partition.
    """
    for table in tables:
        codes, numbers = coding.of(table), np.arange(table.num_rows)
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


_DEPMINER_ROWS = 5000


@dataclass(frozen=True, repr=False)
class DepMinerSteps:
    """Rows are known by their position in the table, and column sets are tuples of names."""

    #: For each column, its groups of equal rows, without the groups of one.
    stripped_partitions: dict[Any, list[tuple[int, ...]]]
    #: Those groups that no other group, of any column, contains.
    maximal_classes: list[tuple[int, ...]]
    #: Each set of columns on which exactly some two rows agree.
    agree_sets: list[tuple[Any, ...]]
    #: For each column, the largest agree sets without it.
    maximal_sets: dict[Any, list[tuple[Any, ...]]]

    def __repr__(self) -> str:
        classes, sets = len(self.maximal_classes), len(self.agree_sets)
        return f"DepMinerSteps({classes:,} maximal classes, {sets:,} agree sets)"


def depminer(
    relation: Relation, labels: Sequence[Any], bounds: Bounds
) -> tuple[Candidates, DepMinerSteps]:
    if relation.rows > _DEPMINER_ROWS:
        raise LimitError(
            f"algorithm='depminer' compares every two rows, and takes at most {_DEPMINER_ROWS:,}; "
            f"this table has {relation.rows:,}. Use the default algorithm."
        )
    codes = relation.on_all_rows(np.asarray)
    # Rows that share no maximal class agree on nothing, so all pairs give the same agree sets.
    agree_sets = bitsets.distinct(all_agree_sets(codes))
    refutations = Refutations(relation.width, bounds.max_lhs, compared=len(agree_sets))
    refutations.add(agree_sets)
    found = unrefuted(refutations, bounds)

    def named(sets: np.ndarray) -> list[tuple[Any, ...]]:
        return [tuple(labels[i] for i in one) for one in sorted(map(bitsets.members, sets))]

    partitions = [_groups(Partition.of(codes, [column])) for column in range(relation.width)]
    return found, DepMinerSteps(
        dict(zip(labels, partitions, strict=True)),
        _maximal_classes(codes, partitions),
        named(agree_sets),
        {label: named(refutations.maximal_sets(i)) for i, label in enumerate(labels)},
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

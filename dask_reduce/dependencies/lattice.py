"""The search within rows that fit in memory: propose, validate, feed the violations back.

Telling that a table has too many dependencies, without listing them.

A random order of the columns starts with any one set of k columns with chance 1 / C(width, k). So
the minimal dependencies whose left side is one of its prefixes, each counted C(width, k) times,
average at most the number of all. The evidence is the wealth from betting that they average more
than the limit. If they do not, it reaches `_CERTAIN` with a chance of at most 1 / `_CERTAIN`
(Ville's inequality).

Every minimal exact dependency, on a table of any size.

Once rows are dealt by a pivot, all pairs that agree on it share a bucket. So each bucket can finish
the search for every left side that contains the pivot, and no pivot is needed twice.

Dependencies that hold after removing a few rows. No pair refutes one, so go level by level.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.check import removals, removals_in
from dask_reduce.dependencies.hitting_sets import Candidates, Refutations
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
    """Whether some distinct rows have more than `most` minimal dependencies. False is no proof."""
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
#: Candidates can outnumber the dependencies for a while, so a small limit does not apply to them.
_LEAST_CANDIDATES = 100_000


@dataclass(frozen=True)
class Bounds:
    """How far a search may go."""

    max_lhs: int
    max_dependencies: int
    #: Whether an exact search looks for keys alone.
    keys_only: bool = False

    @property
    def max_candidates(self) -> int:
        return max(self.max_dependencies, _LEAST_CANDIDATES)

    def exceeded(self) -> LimitError:
        return LimitError(
            f"The search outgrew max_dependencies={self.max_dependencies:,}, so it was "
            "stopped. Set a smaller max_lhs, choose fewer columns, or raise max_dependencies."
        )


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


def allowed_removals(max_error: float, rows: int) -> int:
    """0.29 of 100 rows is 29, although the product of the floats is a little less."""
    return math.floor(max_error * rows * (1 + 1e-12))


def approximate_dependencies(
    relation: Relation, max_error: float, bounds: Bounds
) -> tuple[Candidates, np.ndarray]:
    """The minimal dependencies within `max_error`, and how many rows each must lose."""
    allowed = allowed_removals(max_error, relation.rows)
    if relation.fits:
        return relation.on_all_rows(_in_memory, allowed, bounds)
    lost_by = functools.partial(removals, relation, allowed)
    return _by_levels(lost_by, relation.width, allowed, bounds)


def _in_memory(codes: np.ndarray, allowed: int, bounds: Bounds) -> tuple[Candidates, np.ndarray]:
    return _by_levels(functools.partial(removals_in, codes, allowed), len(codes), allowed, bounds)


def _by_levels(
    lost_by: Callable[[Candidates], np.ndarray], width: int, allowed: int, bounds: Bounds
) -> tuple[Candidates, np.ndarray]:
    #: For each left side of this level, the right sides that no subset of it determines.
    level: dict[tuple[int, ...], set[int]] = {(): set(range(width))}
    found = []
    while level:
        pairs = [(lhs, rhs) for lhs, open_ in level.items() for rhs in open_]
        left = bitsets.from_members(list(level), width).repeat([*map(len, level.values())], axis=0)
        candidates = Candidates(left, np.array([rhs for _, rhs in pairs], np.int32))
        lost = lost_by(candidates)
        found.append((*candidates.where(lost <= allowed), lost[lost <= allowed]))
        if sum(len(rhs) for _, rhs, _ in found) > bounds.max_dependencies:
            raise bounds.exceeded()
        for lhs, rhs in itertools.compress(pairs, lost <= allowed):
            level[lhs].remove(rhs)
        level = _next_level(level, width, bounds) if len(pairs[0][0]) < bounds.max_lhs else {}
    lhs_sets, rhs_columns, lost = map(np.concatenate, zip(*found, strict=True))
    return Candidates(lhs_sets, rhs_columns), lost


def _next_level(
    level: dict[tuple[int, ...], set[int]], width: int, bounds: Bounds
) -> dict[tuple[int, ...], set[int]]:
    larger, count = {}, 0
    for lhs in filter(level.get, level):
        for column in range(lhs[-1] + 1 if lhs else 0, width):
            subsets = itertools.combinations((*lhs, column), len(lhs))
            open_ = set.intersection(*(level.get(subset, set()) for subset in subsets)) - {column}
            if open_:
                larger[(*lhs, column)] = open_
                count += len(open_)
        if count > bounds.max_candidates:
            raise bounds.exceeded()
    return larger

"""Approximate dependencies, which hold after removing a few rows.

No pair of rows refutes one, so the search walks the lattice of left sides level by level.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.check import Measured, added, measure, measure_codes, measure_table
from dask_reduce.dependencies.hitting_sets import Bounds, Candidates
from dask_reduce.dependencies.relation import Coding, Relation
from dask_reduce.engine.graph import broadcast

#: The first look at a candidate takes this many rows for each that may go, and each later look
#: as many times more.
_FIRST_LOOK = 4
_LEAST_LOOK = 1000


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


def removals(relation: Relation, allowed: int, candidates: Candidates) -> np.ndarray:
    """The fewest rows to remove for each to hold: exact, or else a lower bound above `allowed`."""
    least = np.zeros(len(candidates.rhs), np.int64)
    if not relation.fits and len(least):
        # Whatever must go from the partitions, each on its own, must go from the whole.
        shared = broadcast(candidates)
        parts = relation.tables().run("bound", _apart, relation.coding, shared, allowed)
        least = parts.tree_merge(added, shared).compute().counts[:, 0]
    open_ = least <= allowed
    least[open_] = measure(relation, candidates.where(open_), allowed).counts[:, 0]
    return least


def removals_in(codes: np.ndarray, allowed: int, candidates: Candidates) -> np.ndarray:
    """`removals` of rows that are in memory. Most candidates fail on a few of their groups."""
    least, kept = np.zeros(len(candidates.rhs), np.int64), _FIRST_LOOK * allowed + _LEAST_LOOK
    while (open_ := least <= allowed).any():
        whole = 2 * kept > codes.shape[1]
        least[open_] = measure_codes(
            codes, candidates.where(open_), allowed, None if whole else kept
        )[:, 0]
        if whole:
            break
        kept *= _FIRST_LOOK
    return least


def _apart(
    coding: Coding, candidates: Candidates, allowed: int, tables: Iterable[pa.Table]
) -> Measured:
    return added(candidates, *(measure_table(coding, candidates, allowed, 0, t) for t in tables))

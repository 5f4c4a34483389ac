"""Approximate dependencies, which hold after a few rows are removed (the g3 error).

No single pair of rows refutes one, so the search walks the lattice of left sides level by level.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.check import (
    Measurement,
    measure,
    measure_codes,
    measure_table,
    sum_measured,
)
from dask_reduce.dependencies.hitting_sets import Candidates, SearchLimits
from dask_reduce.dependencies.relation import Relation, RowEncoder
from dask_reduce.engine.graph import broadcast

#: A candidate is first tested on this many rows per allowed removal, plus `_MIN_PROBE_ROWS`. Each
#: later test takes this many times more rows.
_PROBE_FACTOR = 4
_MIN_PROBE_ROWS = 1000


def allowed_removals(max_error: float, rows: int) -> int:
    """The number of rows that `max_error` allows to remove.

    0.29 of 100 rows is 29, although the product of the floats is a little less.
    """
    return math.floor(max_error * rows * (1 + 1e-12))


def approximate_dependencies(
    relation: Relation, max_error: float, limits: SearchLimits
) -> tuple[Candidates, np.ndarray]:
    """The minimal dependencies within `max_error`, and the rows to remove for each to hold."""
    allowed = allowed_removals(max_error, relation.rows)
    if relation.fits:
        return relation.on_all_rows(_search_in_memory, allowed, limits)
    count_removals = functools.partial(removals, relation, allowed)
    return _search_levels(count_removals, relation.width, allowed, limits)


def _search_in_memory(
    codes: np.ndarray, allowed: int, limits: SearchLimits
) -> tuple[Candidates, np.ndarray]:
    return _search_levels(
        functools.partial(_removals_in_memory, codes, allowed), len(codes), allowed, limits
    )


def _search_levels(
    count_removals: Callable[[Candidates], np.ndarray],
    width: int,
    allowed: int,
    limits: SearchLimits,
) -> tuple[Candidates, np.ndarray]:
    """The level-wise search. `count_removals` counts the rows to remove for each candidate."""
    #: For each left side of this level, the right sides that no subset of it determines.
    level: dict[tuple[int, ...], set[int]] = {(): set(range(width))}
    holding = []
    while level:
        pairs = [(lhs, rhs) for lhs, undecided in level.items() for rhs in undecided]
        left = bitsets.from_members(list(level), width).repeat([*map(len, level.values())], axis=0)
        candidates = Candidates(left, np.array([rhs for _, rhs in pairs], np.int32))
        removed = count_removals(candidates)
        holding.append((*candidates.where(removed <= allowed), removed[removed <= allowed]))
        if sum(len(rhs) for _, rhs, _ in holding) > limits.max_dependencies:
            raise limits.exceeded()
        for lhs, rhs in itertools.compress(pairs, removed <= allowed):
            level[lhs].remove(rhs)
        level = _next_level(level, width, limits) if len(pairs[0][0]) < limits.max_lhs else {}
    lhs_sets, rhs_columns, removed = map(np.concatenate, zip(*holding, strict=True))
    return Candidates(lhs_sets, rhs_columns), removed


def _next_level(
    level: dict[tuple[int, ...], set[int]], width: int, limits: SearchLimits
) -> dict[tuple[int, ...], set[int]]:
    """The next larger left sides, each with the right sides that no subset of it determines."""
    larger, count = {}, 0
    for lhs in filter(level.get, level):
        for column in range(lhs[-1] + 1 if lhs else 0, width):
            subsets = itertools.combinations((*lhs, column), len(lhs))
            undecided = set.intersection(*(level.get(subset, set()) for subset in subsets)) - {
                column
            }
            if undecided:
                larger[(*lhs, column)] = undecided
                count += len(undecided)
        if count > limits.max_candidates:
            raise limits.exceeded()
    return larger


def removals(relation: Relation, allowed: int, candidates: Candidates) -> np.ndarray:
    """The fewest rows to remove for each to hold: exact, or else a lower bound above `allowed`."""
    lower_bounds = np.zeros(len(candidates.rhs), np.int64)
    if not relation.fits and len(lower_bounds):
        # The removals within each partition add up to a lower bound for the whole table.
        shared = broadcast(candidates)
        parts = relation.tables().run(
            "bound", _measure_separately, relation.encoder, shared, allowed
        )
        lower_bounds = parts.tree_merge(sum_measured, shared).compute().counts[:, 0]
    undecided = lower_bounds <= allowed
    lower_bounds[undecided] = measure(relation, candidates.where(undecided), allowed).counts[:, 0]
    return lower_bounds


def _removals_in_memory(codes: np.ndarray, allowed: int, candidates: Candidates) -> np.ndarray:
    """As `removals`, for rows in memory. Most candidates are rejected on a few of their groups."""
    lower_bounds, max_rows = (
        np.zeros(len(candidates.rhs), np.int64),
        _PROBE_FACTOR * allowed + _MIN_PROBE_ROWS,
    )
    while (undecided := lower_bounds <= allowed).any():
        whole = 2 * max_rows > codes.shape[1]
        lower_bounds[undecided] = measure_codes(
            codes, candidates.where(undecided), allowed, None if whole else max_rows
        )[:, 0]
        if whole:
            break
        max_rows *= _PROBE_FACTOR
    return lower_bounds


def _measure_separately(
    encoder: RowEncoder, candidates: Candidates, allowed: int, tables: Iterable[pa.Table]
) -> Measurement:
    """The sum of the measurements of each table on its own."""
    return sum_measured(
        candidates, *(measure_table(encoder, candidates, allowed, 0, t) for t in tables)
    )

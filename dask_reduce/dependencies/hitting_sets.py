"""From agree sets to minimal left sides, by enumerating minimal hitting sets.

Two rows that differ on A refute X -> A unless they also differ somewhere in X. So the minimal left
sides of A are the minimal hitting sets of those pairs' difference sets. `NegativeCover` holds the
difference sets, and `Candidates` holds dependencies.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import count_ones, kernel, trailing_zeros
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.bitsets import bit
from dask_reduce.errors import LimitError

#: A set is tested for minimality against this many smaller sets. A superset that is missed costs
#: time, but changes no result.
_MAX_COMPARISONS = 4096
_EDGES_TRIED = 128


#: Candidates can outnumber the dependencies for a while, so a small limit does not apply to them.
_MIN_CANDIDATE_LIMIT = 100_000


@dataclass(frozen=True)
class SearchLimits:
    max_lhs: int
    max_dependencies: int
    #: Whether an exact search looks for keys alone.
    keys_only: bool = False

    @property
    def max_candidates(self) -> int:
        return max(self.max_dependencies, _MIN_CANDIDATE_LIMIT)

    def exceeded(self) -> LimitError:
        """The error to raise when the search finds too many dependencies."""
        return LimitError(
            f"The search outgrew max_dependencies={self.max_dependencies:,}, so it was "
            "stopped. Set a smaller max_lhs, choose fewer columns, or raise max_dependencies."
        )


class Candidates(NamedTuple):
    """Dependencies as arrays: a bitset for each left side, and a column index for each right side.

    The right side `width`, one past the last column, means that the left side is a key.
    """

    lhs: np.ndarray
    rhs: np.ndarray

    @classmethod
    def of(cls, by_rhs: dict[int, np.ndarray], width: int) -> "Candidates":
        lhs = np.concatenate([bitsets.from_members([], width), *by_rhs.values()])
        rhs = np.repeat(np.array([*by_rhs], np.int32), [len(sets) for sets in by_rhs.values()])
        return cls(lhs, rhs)

    def where(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(self.lhs[chosen], self.rhs[chosen])


class NegativeCover:
    """The known non-dependencies: for each right side, the minimal difference sets of row pairs.

    Only pairs that agree on the columns `given` are kept, and every left side contains `given`.
    With `keys_only`, the only right side is `width`, which means a key.
    """

    def __init__(
        self,
        width: int,
        max_lhs: int,
        given: tuple[int, ...] = (),
        compared: int = _MAX_COMPARISONS,
        keys_only: bool = False,
    ) -> None:
        self.width, self.compared = width, compared
        self.max_added = min(max_lhs, width) - len(given)
        self.given, self.all_columns = bitsets.from_members([given, range(width)], width)
        none = bitsets.from_members([], width)
        right_sides = [width] if keys_only else range(width + 1)
        self.differences = {rhs: none for rhs in right_sides if rhs not in given}

    def add(self, agree_sets: np.ndarray) -> list[int]:
        """Take in more agree sets, and return the right sides whose left sides may have changed."""
        agree_sets = bitsets.distinct(agree_sets[bitsets.containing(agree_sets, self.given)])
        new = self.all_columns & ~agree_sets
        new = new[np.argsort(bitsets.sizes(new), kind="stable")]
        changed = []
        for rhs, known in self.differences.items():
            minimal, grew = _merge_minimal(known, new, rhs, rhs == self.width, self.compared)
            if grew:
                self.differences[rhs] = minimal
                changed.append(rhs)
        return changed

    def maximal_sets(self, rhs: int) -> np.ndarray:
        """The largest agree sets that lack `rhs`."""
        (own,) = bitsets.from_members([[rhs] if rhs < self.width else []], self.width)
        return self.all_columns & ~(self.differences[rhs] | own)

    def agree_sets(self) -> np.ndarray:
        """A small set of agree sets from which this cover can be rebuilt."""
        return bitsets.distinct(np.concatenate([*map(self.maximal_sets, self.differences)]))

    def left_sides(self, rhs: int, limit: int) -> np.ndarray:
        """The minimal left sides of `rhs` that are not refuted, up to `limit` of them."""
        return _hitting_sets(self.differences[rhs], self.width, self.max_added, limit) | self.given


@kernel()
def _merge_minimal(
    known: np.ndarray, new: np.ndarray, rhs: int, is_key: bool, compared: int
) -> tuple[np.ndarray, bool]:
    """Merge difference sets, and keep the minimal ones. Also returns whether a new set was kept.

    Only the sets of `new` that contain `rhs` are used, with `rhs` removed. Both inputs, and the
    result, are sorted by size.
    """
    words = known.shape[1]
    kept, current = np.empty((len(known) + len(new), words), np.uint64), np.empty(words, np.uint64)
    count = i = j = last_hit = 0
    grew = False
    while True:
        while j < len(new) and not (is_key or new[j, rhs >> 6] & bit(rhs)):
            j += 1
        if i == len(known) and j == len(new):
            return kept[:count].copy(), grew
        is_new = i == len(known)
        if i < len(known) and j < len(new):
            excess = 0 if is_key else -1
            for word in range(words):
                excess += count_ones(new[j, word]) - count_ones(known[i, word])
            is_new = excess < 0
        for word in range(words):
            current[word] = new[j, word] if is_new else known[i, word]
        current[rhs >> 6] &= ~bit(rhs)
        i, j = i + (not is_new), j + is_new
        covered = False
        if count and (is_new or grew):
            for k in range(-1, min(count, compared)):
                other = last_hit if k < 0 else k
                outside = kept[other, 0] & ~current[0]
                if outside == 0:
                    for word in range(1, words):
                        outside |= kept[other, word] & ~current[word]
                    if outside == 0:
                        covered, last_hit = True, other
                        break
        if not covered:
            for word in range(words):
                kept[count, word] = current[word]
            count += 1
            grew |= is_new


@kernel()
def _hitting_sets(edges: np.ndarray, width: int, max_size: int, limit: int) -> np.ndarray:
    """Up to `limit` minimal hitting sets of `edges`, each of at most `max_size` columns.

    This is Murakami and Uno's MMCS, a depth-first search in which every chosen column keeps a
    critical edge: one that no other chosen column hits.
    """
    words, edge_words = edges.shape[1], (len(edges) + 63) >> 6
    results = np.zeros((16, words), np.uint64)
    if len(edges) == 0 or max_size <= 0:
        return results[: int(len(edges) == 0 and max_size >= 0)]
    max_depth = min(max_size, len(edges))
    # These are bitsets of edges. At depth d, row d * (d - 1) / 2 + i of `critical` holds the edges
    # that only the i-th chosen column hits.
    hits = np.zeros((width, edge_words), np.uint64)
    uncovered = np.zeros((max_depth + 1, edge_words), np.uint64)
    critical = np.empty((max_depth * (max_depth + 1) // 2, edge_words), np.uint64)
    for edge in range(len(edges)):
        uncovered[0, edge >> 6] |= bit(edge)
        for column in range(width):
            if edges[edge, column >> 6] & bit(column):
                hits[column, edge >> 6] |= bit(edge)
    allowed = np.full((max_depth + 1, words), ~np.uint64(0))
    to_try, chosen = np.zeros((max_depth + 1, words), np.uint64), np.empty(max_depth, np.int64)
    _branch(edges, uncovered[0], allowed[0], to_try[0])
    depth = count = 0
    while count < limit:
        column = -1
        for word in range(words):
            if to_try[depth, word]:
                column = 64 * word + trailing_zeros(to_try[depth, word])
                to_try[depth, word] ^= bit(column)
                break
        if column < 0:
            if depth == 0:
                break
            depth -= 1
            continue
        above, below = depth * (depth - 1) // 2, depth * (depth + 1) // 2
        left = np.uint64(1)
        for i in range(depth):
            left = np.uint64(0)
            for edge_word in range(edge_words):
                rest = critical[above + i, edge_word] & ~hits[column, edge_word]
                critical[below + i, edge_word] = rest
                left |= rest
            if left == 0:
                break
        if left == 0:  # an earlier column would lose its last critical edge
            continue
        left = np.uint64(0)
        for edge_word in range(edge_words):
            critical[below + depth, edge_word] = (
                uncovered[depth, edge_word] & hits[column, edge_word]
            )
            uncovered[depth + 1, edge_word] = uncovered[depth, edge_word] & ~hits[column, edge_word]
            left |= uncovered[depth + 1, edge_word]
        chosen[depth] = column
        for word in range(words):
            allowed[depth + 1, word] = allowed[depth, word]
        allowed[depth, column >> 6] |= bit(column)
        if left == 0:
            if count == len(results):
                results = np.concatenate((results, np.zeros_like(results)))
            for i in range(depth + 1):
                results[count, chosen[i] >> 6] |= bit(chosen[i])
            count += 1
        elif depth + 1 < max_depth:
            depth += 1
            _branch(edges, uncovered[depth], allowed[depth], to_try[depth])
    return results[:count].copy()


@kernel()
def _branch(
    edges: np.ndarray, uncovered: np.ndarray, allowed: np.ndarray, to_try: np.ndarray
) -> None:
    """Choose an uncovered edge with few allowed columns, and move those columns to `to_try`."""
    best, fewest, tried = 0, 1 << 30, 0
    for edge_word in range(len(uncovered)):
        rest = uncovered[edge_word]
        while rest and fewest > 1 and tried < _EDGES_TRIED:
            edge = 64 * edge_word + trailing_zeros(rest)
            rest ^= bit(edge)
            choices = 0
            for word in range(len(allowed)):
                choices += count_ones(edges[edge, word] & allowed[word])
            if choices < fewest:
                best, fewest = edge, choices
            tried += 1
    for word in range(len(allowed)):
        to_try[word] = edges[best, word] & allowed[word]
        allowed[word] &= ~to_try[word]

"""From agree sets to minimal left sides.

Two rows that differ on A refute X -> A unless they also differ somewhere in X. So the minimal left
sides of A are the minimal sets that meet every such pair's set of differing columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_reduce.core.jit import count_ones, kernel, trailing_zeros
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.bitsets import bit
from dask_reduce.errors import LimitError

#: A set is tested against this many smaller ones. One that escapes costs time, not correctness.
_COMPARED = 4096
_EDGES_TRIED = 128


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


class Candidates(NamedTuple):
    """Dependencies as arrays. The right side `width`, one past the last column, means a key."""

    lhs: np.ndarray
    rhs: np.ndarray

    @classmethod
    def of(cls, by_rhs: dict[int, np.ndarray], width: int) -> "Candidates":
        lhs = np.concatenate([bitsets.from_members([], width), *by_rhs.values()])
        rhs = np.repeat(np.array([*by_rhs], np.int32), [len(sets) for sets in by_rhs.values()])
        return cls(lhs, rhs)

    def where(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(self.lhs[chosen], self.rhs[chosen])


class Refutations:
    """For each right side, the minimal sets of other columns on which a pair of rows differs.

    Only pairs that agree on `given` are kept, and every left side contains `given`.
    With `keys_only`, the only right side is `width`, which stands for a key.
    """

    def __init__(
        self,
        width: int,
        max_lhs: int,
        given: tuple[int, ...] = (),
        compared: int = _COMPARED,
        keys_only: bool = False,
    ) -> None:
        self.width, self.compared = width, compared
        self.room = min(max_lhs, width) - len(given)
        self.given, self.everything = bitsets.from_members([given, range(width)], width)
        none = bitsets.from_members([], width)
        right_sides = [width] if keys_only else range(width + 1)
        self.differences = {rhs: none for rhs in right_sides if rhs not in given}

    def add(self, agree_sets: np.ndarray) -> list[int]:
        """Take in more agree sets, and return the right sides whose left sides may have changed."""
        agree_sets = bitsets.distinct(agree_sets[bitsets.containing(agree_sets, self.given)])
        new = self.everything & ~agree_sets
        new = new[np.argsort(bitsets.sizes(new), kind="stable")]
        changed = []
        for rhs, known in self.differences.items():
            minimal, grew = _minimal(known, new, rhs, rhs == self.width, self.compared)
            if grew:
                self.differences[rhs] = minimal
                changed.append(rhs)
        return changed

    def maximal_sets(self, rhs: int) -> np.ndarray:
        """The largest agree sets that lack `rhs`."""
        (own,) = bitsets.from_members([[rhs] if rhs < self.width else []], self.width)
        return self.everything & ~(self.differences[rhs] | own)

    def agree_sets(self) -> np.ndarray:
        """Enough agree sets to make the same refutations again."""
        return bitsets.distinct(np.concatenate([*map(self.maximal_sets, self.differences)]))

    def left_sides(self, rhs: int, most: int) -> np.ndarray:
        """The minimal left sides that nothing refutes, or `most` of them if there are more."""
        return _hitting_sets(self.differences[rhs], self.width, self.room, most) | self.given


@kernel()
def _minimal(
    known: np.ndarray, new: np.ndarray, rhs: int, is_key: bool, compared: int
) -> tuple[np.ndarray, bool]:
    """The sets with no subset among `known` and, less `rhs`, those of `new` that hold it.

    Both inputs, and the result, are in order of size.
    """
    words = known.shape[1]
    kept, one = np.empty((len(known) + len(new), words), np.uint64), np.empty(words, np.uint64)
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
            one[word] = new[j, word] if is_new else known[i, word]
        one[rhs >> 6] &= ~bit(rhs)
        i, j = i + (not is_new), j + is_new
        covered = False
        if count and (is_new or grew):
            for k in range(-1, min(count, compared)):
                other = last_hit if k < 0 else k
                outside = kept[other, 0] & ~one[0]
                if outside == 0:
                    for word in range(1, words):
                        outside |= kept[other, word] & ~one[word]
                    if outside == 0:
                        covered, last_hit = True, other
                        break
        if not covered:
            for word in range(words):
                kept[count, word] = one[word]
            count += 1
            grew |= is_new


@kernel()
def _hitting_sets(edges: np.ndarray, width: int, largest: int, most: int) -> np.ndarray:
    """Murakami and Uno's MMCS: a depth-first search that keeps each chosen column necessary."""
    words, spans = edges.shape[1], (len(edges) + 63) >> 6
    found = np.zeros((16, words), np.uint64)
    if len(edges) == 0 or largest <= 0:
        return found[: int(len(edges) == 0 and largest >= 0)]
    deepest = min(largest, len(edges))
    # These are sets of edges. At depth d, row d * (d - 1) / 2 + i of `critical` holds the edges
    # that only the i-th chosen column meets.
    meets = np.zeros((width, spans), np.uint64)
    unmet = np.zeros((deepest + 1, spans), np.uint64)
    critical = np.empty((deepest * (deepest + 1) // 2, spans), np.uint64)
    for edge in range(len(edges)):
        unmet[0, edge >> 6] |= bit(edge)
        for column in range(width):
            if edges[edge, column >> 6] & bit(column):
                meets[column, edge >> 6] |= bit(edge)
    allowed = np.full((deepest + 1, words), ~np.uint64(0))
    to_try, chosen = np.zeros((deepest + 1, words), np.uint64), np.empty(deepest, np.int64)
    _branch(edges, unmet[0], allowed[0], to_try[0])
    depth = count = 0
    while count < most:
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
            for span in range(spans):
                rest = critical[above + i, span] & ~meets[column, span]
                critical[below + i, span] = rest
                left |= rest
            if left == 0:
                break
        if left == 0:  # the column would make an earlier one needless, here and deeper down
            continue
        left = np.uint64(0)
        for span in range(spans):
            critical[below + depth, span] = unmet[depth, span] & meets[column, span]
            unmet[depth + 1, span] = unmet[depth, span] & ~meets[column, span]
            left |= unmet[depth + 1, span]
        chosen[depth] = column
        for word in range(words):
            allowed[depth + 1, word] = allowed[depth, word]
        allowed[depth, column >> 6] |= bit(column)
        if left == 0:
            if count == len(found):
                found = np.concatenate((found, np.zeros_like(found)))
            for i in range(depth + 1):
                found[count, chosen[i] >> 6] |= bit(chosen[i])
            count += 1
        elif depth + 1 < deepest:
            depth += 1
            _branch(edges, unmet[depth], allowed[depth], to_try[depth])
    return found[:count].copy()


@kernel()
def _branch(edges: np.ndarray, unmet: np.ndarray, allowed: np.ndarray, to_try: np.ndarray) -> None:
    """Move the allowed columns of an unmet edge that has few of them into `to_try`."""
    best, fewest, tried = 0, 1 << 30, 0
    for span in range(len(unmet)):
        rest = unmet[span]
        while rest and fewest > 1 and tried < _EDGES_TRIED:
            edge = 64 * span + trailing_zeros(rest)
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

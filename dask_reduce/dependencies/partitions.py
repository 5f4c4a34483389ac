"""Stripped partitions: the groups of rows that agree on some columns, without the lone rows.

A lone row is dropped for good, so these are used only on rows whose groups are complete.

Agree sets of rows that sorting makes neighbours. They agree on much, and so refute much.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dask_reduce.core.batch import one_chunk
from dask_reduce.core.grouping import Tally
from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import equal_sixteen, kernel
from dask_reduce.dependencies import bitsets
from dask_reduce.dependencies.bitsets import bit


def encode(table: pa.Table, width: int, nulls_equal: bool) -> np.ndarray:
    """Exact codes, by (column, row). Column i is named str(i)."""
    codes = np.zeros((width, table.num_rows), np.int32)
    for name in filter(str.isdigit, table.column_names if table.num_rows else ()):
        codes[int(name)] = column_codes(table.column(name), nulls_equal)
    return codes


def column_codes(column: pa.ChunkedArray, nulls_equal: bool) -> np.ndarray:
    values = one_chunk(column)
    codes = Tally.of([values]).codes
    if nulls_equal or not values.null_count:
        return codes
    apart = np.arange(len(codes), 2 * len(codes), dtype=np.int32)
    return np.where(values.is_null().to_numpy(zero_copy_only=False), apart, codes)


class Path(NamedTuple):
    """The partitions by ever more columns, kept so that the next set can share its first ones.

    At depth d, group g is `rows[d, starts[d, g]:starts[d, g + 1]]`, for g below `groups[d]`.
    """

    codes: np.ndarray
    order: np.ndarray
    columns: np.ndarray
    rows: np.ndarray
    starts: np.ndarray
    groups: np.ndarray
    #: Working space: a zero for each code, and two entries for each row.
    slots: np.ndarray
    spare: np.ndarray
    #: Groups that start beyond this many rows are forgotten. Such a path can only refute.
    kept: int

    @classmethod
    def of(cls, codes: np.ndarray, deepest: int, first: Iterable[int] = ()) -> "Path":
        """Columns are taken in the order `first`, then the one with the most values on."""
        size = codes.shape[1]
        highest = codes.max(axis=1, initial=0)
        spread = np.minimum(highest, size).astype(np.int64)
        spread[list(first)] = size + 1
        rows = np.empty((deepest + 1, size + 2), np.uint32)
        starts = np.empty((deepest + 1, size // 2 + 2), np.uint32)
        groups = np.zeros(deepest + 1, np.int64)
        rows[0, :size], starts[0, :2], groups[0] = np.arange(size), (0, size), size > 1
        order, columns = np.argsort(-spread, kind="stable"), np.full(deepest + 1, -1)
        slots, spare = np.zeros(highest.max() + 1, np.uint32), np.empty((2, size + 1), np.uint32)
        return cls(codes, order, columns, rows, starts, groups, slots, spare, size)

    def visiting_order(self, sets: np.ndarray) -> np.ndarray:
        return np.lexsort(bitsets.prefix_keys(sets, self.order))


class Partition(NamedTuple):
    rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, columns: Iterable[int]) -> "Partition":
        columns = list(columns)
        (one,) = bitsets.from_members([columns], len(codes))
        path = Path.of(codes, len(columns))
        depth = descend(path, one)
        starts = path.starts[depth, : path.groups[depth] + 1].astype(np.int64)
        return cls(path.rows[depth, : starts[-1]].astype(np.int64), starts)

    def labels(self, size: int) -> np.ndarray:
        """For each of `size` rows, the first row of its group."""
        labels = np.arange(size)
        labels[self.rows] = np.repeat(self.rows[self.starts[:-1]], np.diff(self.starts))
        return labels


@kernel()
def descend(path: Path, columns: np.ndarray) -> int:
    """Bring the path to a set of columns, and return the depth at which its partition is."""
    depth = 0
    for column in path.order:
        if path.groups[depth] == 0:
            break
        if columns[column >> 6] & bit(column):
            if path.columns[depth] != column:
                path.columns[depth], path.columns[depth + 1] = column, -1
                groups = _refine(path, depth, column)
                while groups > 1 and path.starts[depth + 1, groups - 1] > path.kept:
                    groups -= 1
                path.groups[depth + 1] = groups
            depth += 1
    return depth


@kernel()
def _refine(path: Path, depth: int, column: int) -> np.int64:
    """Split each group at one depth by one more column, into the next depth.

    Whether a value repeats is unpredictable, so no step branches on it.
    """
    codes, slots, (gathered, seen) = path.codes[column], path.slots, (path.spare[0], path.spare[1])
    rows, starts = path.rows[depth], path.starts[depth]
    new_rows, new_starts = path.rows[depth + 1], path.starts[depth + 1]
    one, two = np.uint64(1), np.uint64(2)
    groups = filled = np.uint64(0)
    discard = np.uint64(len(rows) - 2)  # lone rows are written past the real ones
    for group in range(path.groups[depth]):
        start, stop = np.uint64(starts[group]), np.uint64(starts[group + 1])
        if stop - start == two:
            first, second = rows[start], rows[start + one]
            new_starts[groups], new_rows[filled], new_rows[filled + one] = filled, first, second
            same = np.uint64(codes[first] == codes[second])
            groups, filled = groups + same, filled + same + same
            continue
        values = np.uint64(0)
        for i in range(start, stop):
            code = np.uint32(codes[rows[i]])
            gathered[i] = seen[values] = code
            values += np.uint64(slots[code] == 0)
            slots[code] += 1
        if values < stop - start:
            # A slot held its code's count, and now gets the next free place of its group.
            for i in range(values):
                count = np.uint64(slots[seen[i]])
                repeats = np.uint64(count > one)
                slots[seen[i]] = discard - repeats * (discard - filled)
                new_starts[groups] = filled
                groups, filled = groups + repeats, filled + repeats * count
            for i in range(start, stop):
                place = slots[gathered[i]]
                new_rows[place], slots[gathered[i]] = rows[i], place + 1
        for i in range(values):
            slots[seen[i]] = 0
    new_starts[groups] = filled
    return np.int64(groups)


def all_agree_sets(codes: np.ndarray) -> np.ndarray:
    """For every two rows, the columns on which they agree."""
    agreed = np.zeros((len(codes) // 64 + 1, math.comb(codes.shape[1], 2)), np.uint64)
    _mark_agreements(codes, agreed)
    return np.ascontiguousarray(agreed.T)


@kernel()
def _mark_agreements(codes: np.ndarray, agreed: np.ndarray) -> None:
    width, size = codes.shape
    done = 0
    for row in range(size):
        for column in range(width):
            out, others, flag = agreed[column >> 6, done : done + row], codes[column], bit(column)
            mine = others[row]
            for other in range(row):
                out[other] |= flag if others[other] == mine else np.uint64(0)
        done += row


def violations(path: Path, lhs: np.ndarray, rhs: np.ndarray, tries: int) -> np.ndarray:
    """Agree sets that refute each false candidate: one, and up to `tries` from its groups."""
    found = np.zeros((len(lhs) * (tries + 1), lhs.shape[1]), np.uint64)
    return found[: _find_violations(path, lhs, rhs, tries, found)]


@kernel()
def _find_violations(
    path: Path, lhs: np.ndarray, rhs: np.ndarray, tries: int, found: np.ndarray
) -> int:
    codes, width, count = path.codes, len(path.codes), 0
    for candidate in range(len(lhs)):
        depth = descend(path, lhs[candidate])
        rows, starts, groups = path.rows[depth], path.starts[depth], path.groups[depth]
        is_key, values = rhs[candidate] == width, codes[min(rhs[candidate], width - 1)]
        end = np.int64(starts[groups]) if groups else 0
        # Look at every neighbouring pair until one violates; from there on, only at a few.
        place, step, group = 1, 1, 0
        refuted = False
        while place < end:
            while starts[group + 1] <= place:
                group += 1
            place += starts[group] == place
            first, second = rows[place - 1], rows[place]
            if is_key or values[first] != values[second]:
                for column in range(width):
                    if codes[column, first] == codes[column, second]:
                        found[count, column >> 6] |= bit(column)
                count += 1
                if not refuted:
                    refuted, step = True, (end - place) // tries + 1
            place += step
    return count


@kernel()
def measures(
    path: Path, lhs: np.ndarray, rhs: np.ndarray, weights: np.ndarray, allowed: int
) -> np.ndarray:
    """For each candidate: the least weight to remove for it to hold, counted only until that
    passes `allowed`; and the weight of the rows whose left side occurs more than once.

    With no `weights`, each row weighs 1.
    """
    result, totals = np.zeros((len(lhs), 2), np.int64), np.zeros(len(path.slots), np.int64)
    weighted, repeated = len(weights) > 0, 0
    for weight in weights:
        repeated += weight if weight > 1 else 0
    for candidate in range(len(lhs)):
        depth = descend(path, lhs[candidate])
        rows, starts, values = path.rows[depth], path.starts[depth], path.codes[rhs[candidate]]
        groups, removed = path.groups[depth], 0
        for group in range(groups):
            start = stop = np.uint64(starts[group])
            end, commonest = np.uint64(starts[group + 1]), 0
            while stop < end and removed - commonest <= allowed:
                code, weight = np.uint32(values[rows[stop]]), weights[rows[stop]] if weighted else 1
                totals[code] += weight
                commonest, removed = max(commonest, totals[code]), removed + weight
                stop += np.uint64(1)
            removed -= commonest
            for i in range(start, stop):
                totals[np.uint32(values[rows[i]])] = 0
            if removed > allowed:
                break
        shared = np.int64(starts[groups]) if groups else 0
        for i in range(shared if weighted else 0):
            shared -= weights[rows[i]] > 1
        result[candidate, 0], result[candidate, 1] = removed, shared + repeated
    return result


_REMEMBERED = 1 << 16


def neighbour_agree_sets(codes: np.ndarray) -> np.ndarray:
    """Mostly distinct agree sets, from a sort with each column first and the rest shuffled."""
    width, size = codes.shape
    by_row = np.zeros((size, -(-width // 16) * 16), np.int32)
    by_row[:, :width] = codes.T
    bits = np.array([int(highest).bit_length() for highest in codes.max(axis=1)])
    recent = np.full((_REMEMBERED, width // 64 + 1), ~np.uint64(0))
    found, random, varying = [recent[:0]], np.random.default_rng(0), np.flatnonzero(bits)
    for first in varying:
        order = np.r_[first, random.permutation(varying[varying != first])]
        keys = _packed(codes, order, bits, size.bit_length())
        keys.sort()
        found.append(_agreements(by_row, keys, size.bit_length(), width, recent))
    return np.concatenate(found)


@kernel()
def _packed(codes: np.ndarray, order: np.ndarray, bits: np.ndarray, row_bits: int) -> np.ndarray:
    """For each row, as many of its codes as fit in a word above its number."""
    keys, free = np.arange(codes.shape[1]), 63
    for column in order:
        if bits[column] <= free - row_bits:
            free -= bits[column]
            values = codes[column]
            for row in range(len(keys)):
                keys[row] |= np.int64(values[row]) << free
    return keys


@kernel()
def _agreements(
    by_row: np.ndarray, keys: np.ndarray, row_bits: int, width: int, recent: np.ndarray
) -> np.ndarray:
    words, mask, padded = recent.shape[1], (1 << row_bits) - 1, by_row.shape[1]
    found, count, flat = np.empty((len(keys), words), np.uint64), 0, by_row.ravel()
    for i in range(1, len(keys)):
        first = np.uint64((keys[i - 1] & mask) * padded)
        second = np.uint64((keys[i] & mask) * padded)
        hashed = np.uint64(0)
        for word in range(words):
            agreed = np.uint64(0)
            for start in range(64 * word, min(64 * word + 64, padded), 16):
                agreed |= equal_sixteen(
                    flat, first + np.uint64(start), second + np.uint64(start)
                ) << np.uint64(start & 63)
            if word == words - 1:
                agreed &= (np.uint64(1) << np.uint64(width & 63)) - np.uint64(1)
            found[count, word], hashed = agreed, mix(hashed ^ agreed)
        slot, is_new = hashed & np.uint64(len(recent) - 1), False
        for word in range(words):
            is_new |= recent[slot, word] != found[count, word]
            recent[slot, word] = found[count, word]
        count += is_new
    return found[:count].copy()

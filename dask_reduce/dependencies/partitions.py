"""Stripped partitions, and the kernels that compute agree sets and errors from them.

A stripped partition is the groups of rows that agree on some columns, without the singletons. A
dropped singleton never returns, so every group must be complete within the rows given.
`PartitionStack` refines a partition one column at a time. `violations` and `measures` test
candidates on it, and `neighbour_agree_sets` samples pairs of rows that are likely to refute many.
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
    """Dictionary-encode a table as int32 codes by (column, row). Column i is named str(i)."""
    codes = np.zeros((width, table.num_rows), np.int32)
    for name in filter(str.isdigit, table.column_names if table.num_rows else ()):
        codes[int(name)] = column_codes(table.column(name), nulls_equal)
    return codes


def column_codes(column: pa.ChunkedArray, nulls_equal: bool) -> np.ndarray:
    """A code for each value. Unless `nulls_equal`, each null gets a code of its own."""
    values = one_chunk(column)
    codes = Tally.of([values]).codes
    if nulls_equal or not values.null_count:
        return codes
    apart = np.arange(len(codes), 2 * len(codes), dtype=np.int32)
    return np.where(values.is_null().to_numpy(zero_copy_only=False), apart, codes)


class PartitionStack(NamedTuple):
    """The stripped partitions of each prefix of a column set, for the next set to reuse.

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
    scratch: np.ndarray
    #: Groups that start beyond this many rows are dropped. A truncated stack can refute a
    #: dependency, but cannot confirm one.
    max_rows: int

    @classmethod
    def of(cls, codes: np.ndarray, max_depth: int, first: Iterable[int] = ()) -> "PartitionStack":
        """An empty stack. It refines by the columns `first`, then by descending cardinality."""
        size = codes.shape[1]
        highest = codes.max(axis=1, initial=0)
        cardinality = np.minimum(highest, size).astype(np.int64)
        cardinality[list(first)] = size + 1
        rows = np.empty((max_depth + 1, size + 2), np.uint32)
        starts = np.empty((max_depth + 1, size // 2 + 2), np.uint32)
        groups = np.zeros(max_depth + 1, np.int64)
        rows[0, :size], starts[0, :2], groups[0] = np.arange(size), (0, size), size > 1
        order, columns = np.argsort(-cardinality, kind="stable"), np.full(max_depth + 1, -1)
        slots, scratch = np.zeros(highest.max() + 1, np.uint32), np.empty((2, size + 1), np.uint32)
        return cls(codes, order, columns, rows, starts, groups, slots, scratch, size)

    def visiting_order(self, sets: np.ndarray) -> np.ndarray:
        """An order of column sets in which neighbours share as many partitions as possible."""
        return np.lexsort(bitsets.prefix_keys(sets, self.order))


class Partition(NamedTuple):
    """One stripped partition. Group g is `rows[starts[g]:starts[g + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, columns: Iterable[int]) -> "Partition":
        columns = list(columns)
        (one,) = bitsets.from_members([columns], len(codes))
        stack = PartitionStack.of(codes, len(columns))
        depth = descend(stack, one)
        starts = stack.starts[depth, : stack.groups[depth] + 1].astype(np.int64)
        return cls(stack.rows[depth, : starts[-1]].astype(np.int64), starts)

    def labels(self, size: int) -> np.ndarray:
        """For each of `size` rows, the first row of its group."""
        labels = np.arange(size)
        labels[self.rows] = np.repeat(self.rows[self.starts[:-1]], np.diff(self.starts))
        return labels


@kernel()
def descend(stack: PartitionStack, columns: np.ndarray) -> int:
    """Refine the stack to a bitset of columns, and return the depth of that set's partition."""
    depth = 0
    for column in stack.order:
        if stack.groups[depth] == 0:
            break
        if columns[column >> 6] & bit(column):
            if stack.columns[depth] != column:
                stack.columns[depth], stack.columns[depth + 1] = column, -1
                groups = _refine(stack, depth, column)
                while groups > 1 and stack.starts[depth + 1, groups - 1] > stack.max_rows:
                    groups -= 1
                stack.groups[depth + 1] = groups
            depth += 1
    return depth


@kernel()
def _refine(stack: PartitionStack, depth: int, column: int) -> np.int64:
    """Split each group at one depth by one more column, into the next depth.

    Whether a value repeats is unpredictable, so no step branches on it.
    """
    codes, slots, (gathered, seen) = (
        stack.codes[column],
        stack.slots,
        (stack.scratch[0], stack.scratch[1]),
    )
    rows, starts = stack.rows[depth], stack.starts[depth]
    new_rows, new_starts = stack.rows[depth + 1], stack.starts[depth + 1]
    one, two = np.uint64(1), np.uint64(2)
    groups = filled = np.uint64(0)
    discard = np.uint64(len(rows) - 2)  # singletons are written past the real rows
    for group in range(stack.groups[depth]):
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
            # Each slot changes from its code's count to the next free position of its group.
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


def violations(stack: PartitionStack, lhs: np.ndarray, rhs: np.ndarray, tries: int) -> np.ndarray:
    """Agree sets that refute the false candidates: at least one each, and about `tries` at most."""
    agree_sets = np.zeros((len(lhs) * (tries + 1), lhs.shape[1]), np.uint64)
    return agree_sets[: _find_violations(stack, lhs, rhs, tries, agree_sets)]


@kernel()
def _find_violations(
    stack: PartitionStack, lhs: np.ndarray, rhs: np.ndarray, tries: int, agree_sets: np.ndarray
) -> int:
    codes, width, count = stack.codes, len(stack.codes), 0
    for candidate in range(len(lhs)):
        depth = descend(stack, lhs[candidate])
        rows, starts, groups = stack.rows[depth], stack.starts[depth], stack.groups[depth]
        is_key, values = rhs[candidate] == width, codes[min(rhs[candidate], width - 1)]
        end = np.int64(starts[groups]) if groups else 0
        # Test every adjacent pair until one violates the candidate, and then only a few more.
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
                        agree_sets[count, column >> 6] |= bit(column)
                count += 1
                if not refuted:
                    refuted, step = True, (end - place) // tries + 1
            place += step
    return count


@kernel()
def measures(
    stack: PartitionStack, lhs: np.ndarray, rhs: np.ndarray, weights: np.ndarray, allowed: int
) -> np.ndarray:
    """Two numbers for each candidate: its g3 removals, and its redundancy.

    The removals are the least weight to remove for it to hold, counted only until they exceed
    `allowed`. The redundancy is the weight of the rows whose left side occurs more than once. With
    empty `weights`, each row weighs 1.
    """
    result, totals = np.zeros((len(lhs), 2), np.int64), np.zeros(len(stack.slots), np.int64)
    weighted, repeated = len(weights) > 0, 0
    for weight in weights:
        repeated += weight if weight > 1 else 0
    for candidate in range(len(lhs)):
        depth = descend(stack, lhs[candidate])
        rows, starts, values = stack.rows[depth], stack.starts[depth], stack.codes[rhs[candidate]]
        groups, removed = stack.groups[depth], 0
        for group in range(groups):
            start = stop = np.uint64(starts[group])
            end, majority = np.uint64(starts[group + 1]), 0
            while stop < end and removed - majority <= allowed:
                code, weight = np.uint32(values[rows[stop]]), weights[rows[stop]] if weighted else 1
                totals[code] += weight
                majority, removed = max(majority, totals[code]), removed + weight
                stop += np.uint64(1)
            removed -= majority
            for i in range(start, stop):
                totals[np.uint32(values[rows[i]])] = 0
            if removed > allowed:
                break
        shared = np.int64(starts[groups]) if groups else 0
        for i in range(shared if weighted else 0):
            shared -= weights[rows[i]] > 1
        result[candidate, 0], result[candidate, 1] = removed, shared + repeated
    return result


_RECENT_SETS = 1 << 16


def neighbour_agree_sets(codes: np.ndarray) -> np.ndarray:
    """The agree sets of rows that are adjacent after sorting (the sorted neighbourhood method).

    There is one sort per column, with that column first and the others in random order. Such rows
    agree on many columns, and so refute many candidates. Most repeated sets are dropped.
    """
    width, size = codes.shape
    by_row = np.zeros((size, -(-width // 16) * 16), np.int32)
    by_row[:, :width] = codes.T
    bits = np.array([int(highest).bit_length() for highest in codes.max(axis=1)])
    recent = np.full((_RECENT_SETS, width // 64 + 1), ~np.uint64(0))
    agree_sets, rng, varying = [recent[:0]], np.random.default_rng(0), np.flatnonzero(bits)
    for first in varying:
        order = np.r_[first, rng.permutation(varying[varying != first])]
        keys = _sort_keys(codes, order, bits, size.bit_length())
        keys.sort()
        agree_sets.append(_adjacent_agree_sets(by_row, keys, size.bit_length(), width, recent))
    return np.concatenate(agree_sets)


@kernel()
def _sort_keys(codes: np.ndarray, order: np.ndarray, bits: np.ndarray, row_bits: int) -> np.ndarray:
    """A sort key for each row: as many of its codes as fit in a word, above its row number."""
    keys, free = np.arange(codes.shape[1]), 63
    for column in order:
        if bits[column] <= free - row_bits:
            free -= bits[column]
            values = codes[column]
            for row in range(len(keys)):
                keys[row] |= np.int64(values[row]) << free
    return keys


@kernel()
def _adjacent_agree_sets(
    by_row: np.ndarray, keys: np.ndarray, row_bits: int, width: int, recent: np.ndarray
) -> np.ndarray:
    """The agree sets of adjacent rows, except those found in the hash table `recent`."""
    words, mask, padded = recent.shape[1], (1 << row_bits) - 1, by_row.shape[1]
    agree_sets, count, flat = np.empty((len(keys), words), np.uint64), 0, by_row.ravel()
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
            agree_sets[count, word], hashed = agreed, mix(hashed ^ agreed)
        slot, is_new = hashed & np.uint64(len(recent) - 1), False
        for word in range(words):
            is_new |= recent[slot, word] != agree_sets[count, word]
            recent[slot, word] = agree_sets[count, word]
        count += is_new
    return agree_sets[:count].copy()

"""Column sets as bitsets. Each is a row of 64-bit words, so a million sets are one array."""

from collections.abc import Iterable, Sequence

import numpy as np

from dask_reduce.core.grouping import factorize_rows
from dask_reduce.core.jit import kernel


def from_flags(flags: np.ndarray) -> np.ndarray:
    """Bitsets from a boolean matrix by (set, column)."""
    padded = np.zeros((len(flags), 64 * (flags.shape[1] // 64 + 1)), np.bool_)
    padded[:, : flags.shape[1]] = flags
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint64)


def to_flags(sets: np.ndarray, width: int) -> np.ndarray:
    """The boolean matrix by (set, column) of some bitsets."""
    octets = np.ascontiguousarray(sets).view(np.uint8)
    return np.unpackbits(octets, axis=-1, count=width, bitorder="little").view(np.bool_)


def from_members(sets: Sequence[Iterable[int]], width: int) -> np.ndarray:
    """Bitsets from lists of column indices."""
    flags = np.zeros((len(sets), width), np.bool_)
    for row, members in zip(flags, sets, strict=True):
        row[list(members)] = True
    return from_flags(flags)


def members(bitset: np.ndarray) -> tuple[int, ...]:
    """The column indices in one bitset."""
    return tuple(np.flatnonzero(to_flags(bitset, 64 * len(bitset))).tolist())


def sizes(sets: np.ndarray) -> np.ndarray:
    return np.bitwise_count(sets).sum(axis=1, dtype=np.int32)


def containing(sets: np.ndarray, subset: np.ndarray) -> np.ndarray:
    """A mask of the sets that contain `subset`."""
    return ((sets & subset) == subset).all(axis=1)


def distinct(sets: np.ndarray) -> np.ndarray:
    return sets[factorize_rows(sets)[1]]


def without(sets: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The distinct `sets` that are not among `others`, in their order."""
    _, firsts = factorize_rows(np.concatenate([others, sets]))
    return sets[firsts[firsts.searchsorted(len(others)) :] - len(others)]


@kernel()
def bit(column: int) -> np.uint64:
    """A column's bit, within word `column >> 6`."""
    return np.uint64(1) << np.uint64(column & 63)


@kernel()
def prefix_keys(sets: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Keys for `np.lexsort` that make sets adjacent if they share a prefix in column `order`."""
    words = sets.shape[1]
    keys = np.full((words, len(sets)), ~np.uint64(0))
    for i in range(len(sets)):
        for rank in range(len(order)):
            if sets[i, order[rank] >> 6] & bit(order[rank]):
                keys[words - 1 - (rank >> 6), i] ^= bit(63 - (rank & 63))
    return keys

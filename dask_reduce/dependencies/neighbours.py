"""Agree sets of rows that sorting makes neighbours. They agree on much, and so refute much."""

import numpy as np

from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import equal_sixteen, kernel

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
        first, second = (
            np.uint64((keys[i - 1] & mask) * padded),
            np.uint64((keys[i] & mask) * padded),
        )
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

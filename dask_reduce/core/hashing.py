"""64-bit hashes of values. Samples depend on them, so they must never change."""

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import is_bytes, is_text
from dask_reduce.core.jit import frozen, kernel
from dask_reduce.core.numbers import on_axis
from dask_reduce.core.unaligned import load_big_endian


@kernel()
def mix(word: np.uint64) -> np.uint64:
    """The SplitMix64 output function: one-to-one, so distinct words never collide."""
    word = word + np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel()
def _fold_bytes(ends: np.ndarray, data: np.ndarray, words: np.ndarray) -> None:
    for i in range(len(words)):
        start, end = ends[i], ends[i + 1]
        state = np.uint64(end - start)
        while start < end:
            size, word = 8 if end - start > 8 else end - start, np.uint64(0)
            if start + 8 <= len(data):
                word = np.uint64(load_big_endian(data, start)) >> np.uint64(64 - 8 * size)
            else:
                for j in range(start, start + size):
                    word = (word << np.uint64(8)) | np.uint64(data[j])
            state, start = mix(state) ^ word, start + 8
        words[i] = state


def number_words(values: np.ndarray) -> np.ndarray:
    """A word for each number. Adding 0.0 makes -0.0 the same as 0.0."""
    return frozen((values + 0.0 if values.dtype.kind == "f" else values).view(np.uint64))


def words_of(array: pa.Array) -> np.ndarray:
    """A word for each value of an array without nulls: the same whatever its width or encoding."""
    if pa.types.is_dictionary(array.type):
        return frozen(words_of(array.dictionary)[array.indices.to_numpy()])
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.large_string())
    if len(array) == 0 or not (is_text(array.type) or is_bytes(array.type)):
        return number_words(on_axis(array)[0])
    array = array.cast(pa.large_binary())
    _, ends, data = array.buffers()
    ends = np.frombuffer(ends, np.int64)[array.offset : array.offset + len(array) + 1]
    words = np.empty(len(array), np.uint64)
    _fold_bytes(frozen(ends), frozen(np.frombuffer(data or b"", np.uint8)), words)
    return frozen(words)


@kernel()
def hash_in(hashes: np.ndarray, words: np.ndarray) -> None:
    """Fold one more column's words into each row's hash."""
    for i in range(len(hashes)):
        hashes[i] = mix(hashes[i] ^ np.uint64(words[i]))

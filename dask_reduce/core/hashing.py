"""Stable 64-bit hashes of values. Seeded samples depend on them, so they must never change.

`words_of` turns each value into a *word*, a uint64: the bits of a number, or a hash of text. Words
are not uniformly distributed until `mix` or `hash_combine` has scrambled them.
"""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from dask_reduce.core.arrays import buffer_of, is_infinite, uuid_text, values_and_mask
from dask_reduce.core.dtypes import NANOSECONDS, is_bytes, is_text, is_uuid, tick_nanoseconds
from dask_reduce.core.jit import as_readonly, kernel, load_big_endian


@kernel()
def mix(word: np.uint64) -> np.uint64:
    """The SplitMix64 output function: one-to-one, so distinct words never collide."""
    word = word + np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel()
def _hash_bytes(offsets: np.ndarray, data: np.ndarray, words: np.ndarray) -> None:
    """Hash each byte string `data[offsets[i] : offsets[i + 1]]`, eight bytes at a time."""
    for i in range(len(words)):
        start, end = offsets[i], offsets[i + 1]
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
    """The bits of each 64-bit number as a word. Adding 0.0 makes -0.0 the same as 0.0."""
    return as_readonly((values + 0.0 if values.dtype.kind == "f" else values).view(np.uint64))


def words_of(array: pa.Array) -> np.ndarray:
    """A word for each value of an array without nulls, independent of bit width and encoding."""
    if pa.types.is_dictionary(array.type):
        return as_readonly(words_of(array.dictionary)[array.indices.to_numpy()])
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.large_string())
    elif is_uuid(array.type):
        array = uuid_text(array)
    if len(array) == 0 or not (is_text(array.type) or is_bytes(array.type)):
        return number_words(values_and_mask(array)[0])
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    words = np.empty(len(array), np.uint64)
    _hash_bytes(as_readonly(offsets), as_readonly(np.frombuffer(data or b"", np.uint8)), words)
    return as_readonly(words)


def key_words(array: pa.Array) -> np.ndarray:
    """As `words_of`, but equal values get the same word even if their types differ.

    A key column's type changes when a file with floats or a finer time unit is added to the table.
    So a whole number gets the word of an integer, any other number that of a float64, and a time
    that of its microseconds. A date gets the word of its text, as in folder names and CSV files.
    """
    type_, types = array.type, pa.types
    if types.is_floating(type_):
        return as_readonly(_float_words(values_and_mask(array)[0]))
    if types.is_decimal(type_):
        return as_readonly(_decimal_words(array))
    if types.is_date(type_):
        days = array.dictionary_encode()
        return as_readonly(words_of(days.dictionary.cast(pa.string()))[days.indices.to_numpy()])
    if not types.is_temporal(type_):
        return words_of(array)
    ticks, microsecond = values_and_mask(array)[0], NANOSECONDS["us"]
    if tick_nanoseconds(type_) >= microsecond:
        words = ticks * (tick_nanoseconds(type_) // microsecond)
    else:
        words = np.where(ticks % microsecond, ticks, ticks // microsecond)
    return number_words(np.where(is_infinite(ticks, type_), ticks, words))


def _float_words(values: np.ndarray) -> np.ndarray:
    whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    magnitudes = np.where(whole, np.abs(values), 0).astype(np.uint64)
    return np.where(whole, np.where(values < 0, -magnitudes, magnitudes), values.view(np.uint64))


def _decimal_words(array: pa.Array) -> np.ndarray:
    words, slow_rows = np.empty(len(array), np.uint64), np.arange(len(array))
    if len(array) and pa.types.is_decimal128(array.type) and 0 <= array.type.scale <= 18:
        low, high = buffer_of(array, np.int64, 2).reshape(-1, 2).T
        units, fraction = np.divmod(low, 10**array.type.scale)
        nearest = _float_words(values_and_mask(array)[0].astype(np.float64))
        words = np.where(fraction, nearest, units.view(np.uint64))
        slow_rows = np.flatnonzero(high != low >> 63)  # the values that take more than 64 bits
    words[slow_rows] = [_decimal_word(value) for value in array.take(slow_rows).to_pylist()]
    return words


def _decimal_word(value: Decimal) -> int:
    whole, nearest = int(value), float(value)
    if whole == value and -(2**63) <= whole < 2**64:
        return whole % 2**64
    if whole == value != Decimal(nearest):  # long identifiers differ in digits that a float lacks
        return int(words_of(pa.array([str(whole)]))[0])
    return int(_float_words(np.array([nearest]))[0])


@kernel()
def hash_combine(hashes: np.ndarray, words: np.ndarray) -> None:
    """Combine one more column's words into each row's hash, in place."""
    for i in range(len(hashes)):
        hashes[i] = mix(hashes[i] ^ np.uint64(words[i]))

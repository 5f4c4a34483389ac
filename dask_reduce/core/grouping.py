"""Group-by within a batch, and the matching of groups between batches.

Read `GroupBy` first. To *factorize* rows is to give each an integer *code* for its distinct value,
as `pandas.factorize` does. Codes are local to a batch, so `union_keys` and `GroupLookup` match
groups by their key values. Null is a key like any other, and NaN counts as null.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.arrays import ALL_VALID, stored_numbers, uuid_text, validity_mask
from dask_reduce.core.batch import Batch, one_chunk
from dask_reduce.core.dtypes import is_bytes, is_text, is_uuid
from dask_reduce.core.hashing import hash_combine, words_of
from dask_reduce.core.jit import as_readonly, kernel

#: Distinct combinations of values: one array for each column, one element for each group.
GroupKeys = tuple[pa.Array, ...]

#: Integers that span less than this are coded by subtracting their minimum, without hashing.
_NARROW_RANGE = 1 << 12
#: Arrays up to this length use Arrow's hash table, which resizes but needs no JIT compilation.
_MAX_ARROW_ROWS = 1 << 12
#: 2**64 over the golden ratio, the multiplier of Fibonacci hashing.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class GroupBy:
    """The columns to group rows by. With no columns, all rows form one group."""

    columns: tuple[str, ...] = ()

    def arrays(self, batch: Batch) -> list[pa.Array]:
        return [batch.stored(name) for name in self.columns]

    def tally(self, batch: Batch) -> "Tally":
        """The groups in a batch. They are computed once, and cached in the batch."""
        return batch.shared(None, self, lambda: self._tally(batch))

    def codes(self, batch: Batch) -> tuple[np.ndarray, GroupKeys]:
        """Each row's code, and each code's key. Cheaper than `tally`, but codes may be unused."""
        if not self.columns:
            return self.tally(batch).codes, ()
        codes, keys = _factorize(self.arrays(batch))
        return as_readonly(codes), keys

    def _tally(self, batch: Batch) -> "Tally":
        if self.columns:
            return Tally.of(self.arrays(batch))
        return Tally(
            (), as_readonly(np.zeros(batch.num_rows, np.int32)), np.array([batch.num_rows])
        )


@dataclass(frozen=True)
class Tally:
    """The non-empty groups of some rows: their keys, each row's code, and each group's size."""

    keys: GroupKeys
    codes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[pa.Array]) -> Self:
        """Group rows by their values in `arrays`."""
        codes, keys = _factorize(arrays)
        counts = count_codes(as_readonly(codes), len(keys[0]), 0)
        if not counts.all():
            used = counts > 0
            keys = tuple(key.filter(used) for key in keys)
            codes, counts = (np.cumsum(used, dtype=np.int32) - 1).take(codes), counts[used]
        return cls(keys, as_readonly(codes), counts)

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """Where each group starts and ends in `order`."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @functools.cached_property
    def order(self) -> np.ndarray:
        """Row positions, stably sorted by group. Empty if there is at most one group."""
        if len(self.counts) <= 1:
            return np.empty(0, np.uint32)
        order = np.empty(len(self.codes), np.uint32)
        _order_by_code(self.codes, self.bounds.copy(), order)
        return order


def canonicalize(array: pa.Array) -> pa.Array:
    """The array in a form in which equal values have equal bytes.

    Dictionaries are decoded, NaN becomes null, -0.0 becomes 0.0, text and UUIDs become
    `large_string`, and bytes become `large_binary`.
    """
    if is_uuid(array.type):
        return uuid_text(array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_floating(array.type):
        array = pc.add(array.cast(pa.float64()), 0.0)
        return pc.if_else(pc.is_nan(array), None, array)
    if is_text(array.type):
        return array.cast(pa.large_string())
    return array.cast(pa.large_binary()) if is_bytes(array.type) else array


def has_repeated_values(array: pa.Array | pa.ChunkedArray) -> bool:
    """Whether the values occur more than about twice each, estimated from a sample."""
    size = min(len(array), 4 * math.isqrt(len(array)))
    sample = array.take(_sample_indices(len(array), size)).drop_null()
    # If each value occurs twice, a sample of 4 sqrt(n) of the n rows has 8 duplicates on average.
    return (len(sample) - len(sample.unique())) * size >= 8 * len(sample)


@functools.lru_cache(8)
def _sample_indices(rows: int, size: int) -> pa.Array:
    return pa.array(np.sort(np.random.default_rng(0).choice(rows, size, replace=False)))


def union_keys(known: GroupKeys, new: GroupKeys) -> tuple[GroupKeys, np.ndarray]:
    """The union of two sets of keys, with `known` first, and the index in it of each of `new`."""
    if not new:
        return (), np.zeros(1, np.int32)
    if not known:
        known = tuple(key[:0] for key in new)
    joined = [_concatenate(a, b) for a, b in zip(known, new, strict=True)]
    codes, keys = _factorize(joined, in_order=True)
    return keys, codes[len(known[0]) :]


class GroupLookup:
    """Maps rows to their groups among a fixed set of keys, which is factorized only once."""

    def __init__(self, known: GroupKeys) -> None:
        codes, values = _hash_encode(known[0])
        self.values, self.pairs = [values], []
        for key in known[1:]:
            next_codes, values = _hash_encode(key)
            codes, pairs = _hash_encode(pa.array(codes.astype(np.int64) * len(values) + next_codes))
            self.values.append(values)
            self.pairs.append(pairs)

    def slots(self, arrays: Sequence[pa.Array]) -> np.ndarray | None:
        """Each row's index among the known keys, or None if any row has an unknown key."""
        slots = _indices_in(arrays[0], self.values[0])
        for array, values, pairs in zip(arrays[1:], self.values[1:], self.pairs, strict=True):
            if slots is None or (next_codes := _indices_in(array, values)) is None:
                return None
            slots = _indices_in(pa.array(slots.astype(np.int64) * len(values) + next_codes), pairs)
        return slots


def _indices_in(array: pa.Array, known: pa.Array) -> np.ndarray | None:
    """Each value's index in `known`, or None if any value is not in it."""
    if pa.types.is_dictionary(array.type):
        codes, values = _encode(array)
        indices = pc.index_in(values.cast(known.type), known).fill_null(-1).to_numpy().take(codes)
    else:
        both = _concatenate(known, canonicalize(array))
        indices = _hash_encode(both)[0][len(known) :]
    return indices if indices.min() >= 0 and indices.max() < len(known) else None


def sort_order(keys: GroupKeys) -> np.ndarray:
    """The indices that sort the keys in ascending order, with nulls last."""
    if not keys:
        return np.zeros(1, np.int64)
    table = pa.table(list(keys), names=[str(i) for i in range(len(keys))])
    order = pc.sort_indices(table, [(name, "ascending") for name in table.column_names])
    return order.to_numpy().astype(np.int64)


def _concatenate(first: pa.Array, second: pa.Array) -> pa.Array:
    if first.type == second.type:
        return pa.concat_arrays([first, second])
    # An untyped column's type is inferred anew in each partition.
    tables = [pa.table({"": first}), pa.table({"": second})]
    return one_chunk(pa.concat_tables(tables, promote_options="permissive").column(0))


def _factorize(arrays: Sequence[pa.Array], in_order: bool = False) -> tuple[np.ndarray, GroupKeys]:
    """Each row's code, and each code's key. `in_order` numbers the keys by first appearance."""
    encode = _hash_encode if in_order else _encode
    codes, values = encode(arrays[0])
    keys: GroupKeys = (values,)
    for array in arrays[1:]:
        next_codes, values = encode(array)
        codes, pairs = encode(pa.array(codes.astype(np.int64) * len(values) + next_codes))
        left, right = np.divmod(pairs.to_numpy(), max(1, len(values)))
        keys = (*(key.take(left) for key in keys), values.take(right))
    return codes, keys


def _encode(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Factorize one column, without hashing where possible. Some codes may be unused."""
    if pa.types.is_dictionary(array.type):
        values, indices = canonicalize(array.dictionary), array.indices.cast(pa.int32())
        if indices.null_count:
            indices = indices.fill_null(len(values))
            values = pa.concat_arrays([values, pa.nulls(1, values.type)])
        return indices.to_numpy(), values
    if len(array) and not array.null_count:
        if pa.types.is_boolean(array.type):
            return array.cast(pa.int32()).to_numpy(), pa.array([False, True])
        if pa.types.is_integer(array.type) and array.type != pa.uint64():
            numbers = array.to_numpy()
            low, high = int(numbers.min()), int(numbers.max())
            if high - low < _NARROW_RANGE:
                codes = numbers.astype(np.int32)  # any overflow cancels in the subtraction
                if low:
                    codes -= np.int64(low).astype(np.int32)
                return codes, pa.array(np.arange(high - low + 1) + low, array.type)
    return _hash_encode(array)


def _hash_encode(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Factorize one column by hashing. Codes are numbered by first appearance."""
    array = canonicalize(array)
    if array.null_count == len(array):
        return np.zeros(len(array), np.int32), array[:1]
    if len(array) > _MAX_ARROW_ROWS and (numbers := stored_numbers(array)) is not None:
        words = numbers.view(np.int64) if numbers.itemsize == 8 else numbers.astype(np.int64)
        codes, firsts = factorize_words(words, validity_mask(array))
        return codes, array.take(firsts)
    if len(array) > _MAX_ARROW_ROWS and is_text(array.type) and not has_repeated_values(array):
        codes, firsts = factorize_words(words_of(array), validity_mask(array))
        duplicates = np.flatnonzero(firsts.take(codes) != np.arange(len(codes), dtype=np.int32))
        originals = firsts.take(codes.take(duplicates))
        if array.take(duplicates).equals(array.take(originals)):  # no hash collision
            return codes, array.take(firsts) if len(duplicates) else array
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def factorize_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `factorize_words`, for the rows of a matrix of 64-bit words."""
    if matrix.shape[1] == 1:
        return factorize_words(matrix[:, 0])
    hashes = np.zeros(len(matrix), np.uint64)
    for column in matrix.T:
        hash_combine(hashes, as_readonly(column))
    codes, firsts = factorize_words(hashes)
    if len(firsts) == len(matrix) or np.array_equal(matrix, matrix.take(firsts[codes], axis=0)):
        return codes, firsts
    # Two different rows have the same hash.
    return factorize_words(np.unique(matrix, axis=0, return_inverse=True)[1].ravel())


def factorize_words(
    words: np.ndarray, valid: np.ndarray = ALL_VALID
) -> tuple[np.ndarray, np.ndarray]:
    """Factorize 64-bit integers: each row's code, and the first row that has each code.

    Codes are numbered from 0 by first appearance. The rows that are not `valid` share one code.
    """
    if not len(words):
        return np.empty(0, np.int32), np.empty(0, np.int32)
    words = as_readonly(words).view(np.int64)
    bits, span = len(words).bit_length() + 1, int(words.max()) - int(words.min())
    factor, shift = _GOLDEN_RATIO, 64 - bits
    if span < 1 << bits:  # the low bits are a perfect hash, and keep close values close in memory
        bits, factor, shift = span.bit_length(), 1, 0
    table, uniques = np.zeros(1 << bits, np.uint32), np.empty(len(words) + 1, np.int64)
    codes, firsts = np.empty(len(words), np.int32), np.empty(len(words), np.int32)
    used = _factorize_by_probing(
        words, valid, np.uint64(factor), np.uint64(shift), table, uniques, codes, firsts
    )
    return codes, firsts[:used]


@kernel()
def _factorize_by_probing(
    words: np.ndarray,
    valid: np.ndarray,
    factor: np.uint64,
    shift: np.uint64,
    table: np.ndarray,
    uniques: np.ndarray,
    codes: np.ndarray,
    firsts: np.ndarray,
) -> np.uint64:
    """Fill `codes` and `firsts` by linear probing, and return the number of distinct values.

    An entry of `table` is a code plus 1, or 0 if it is empty. `uniques[entry]` is that code's word.
    """
    mask, one = np.uint64(len(table) - 1), np.uint64(1)
    used = null_entry = np.uint64(0)
    for i in range(len(words)):
        if len(valid) and not valid[i]:
            if not null_entry:
                firsts[used] = i
                null_entry = used = used + one
            codes[i] = null_entry - one
            continue
        word = np.uint64(words[i])
        slot = ((word ^ word >> shift if shift else word) * factor) >> shift & mask
        while table[slot] and uniques[table[slot]] != words[i]:
            slot = (slot + one) & mask
        if not table[slot]:
            firsts[used] = i
            table[slot] = used = used + one
            uniques[used] = words[i]
        codes[i] = table[slot] - one
    return used


def count_codes(codes: np.ndarray, size: int, first: int) -> np.ndarray:
    """How often each of the integers `first` to `first + size - 1` occurs. Bounds are unchecked."""
    # With few distinct codes, an increment often stalls on the previous store to the same counter.
    # Four interleaved tables avoid that.
    if size >= 1024:
        counts = np.zeros(size, np.int64)
        _count_interleaved(codes, first, counts, counts, counts, counts)
        return counts
    tables = np.zeros((4, size), np.int64)
    _count_interleaved(codes, first, *tables)
    return tables.sum(axis=0)


@kernel()
def _count_interleaved(
    codes: np.ndarray, first: int, a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> None:
    for quarter in range(len(codes) // 4):
        i = np.uint64(4 * quarter)
        a[np.uint64(codes[i] - first)] += 1
        b[np.uint64(codes[i + np.uint64(1)] - first)] += 1
        c[np.uint64(codes[i + np.uint64(2)] - first)] += 1
        d[np.uint64(codes[i + np.uint64(3)] - first)] += 1
    for rest in range(len(codes) // 4 * 4, len(codes)):
        a[codes[rest] - first] += 1


@kernel()
def _order_by_code(codes: np.ndarray, cursors: np.ndarray, order: np.ndarray) -> None:
    """Counting sort. `cursors` has each code's start in `order`, and is overwritten."""
    for i in range(len(codes)):
        code = np.uint32(codes[i])
        order[cursors[code]] = i
        cursors[code] += 1

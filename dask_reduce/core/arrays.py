"""Arrow columns as NumPy numbers.

Each ordered column has an *axis*: int64 or uint64 for integers and times, so that they compare
exactly, and float64 for everything else.

UUID columns keep their type on the way through, and are analysed as their text.

Scaling by powers of two, which is exact, so that squares neither overflow nor underflow.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import infinity
from dask_reduce.core.jit import REORDER, frozen, kernel

#: Every integer up to this size is a float64.
EXACT_IN_FLOAT = 2**53
ALL_VALID = frozen(np.empty(0, np.bool_))


@functools.lru_cache(256)
def axis_of(type_: pa.DataType) -> np.dtype:
    if pa.types.is_uint64(type_):
        return np.dtype(np.uint64)
    whole_decimal = pa.types.is_decimal(type_) and type_.scale == 0 and type_.precision <= 18
    if pa.types.is_integer(type_) or pa.types.is_temporal(type_) or whole_decimal:
        return np.dtype(np.int64)
    return np.dtype(np.float64)


def _storage(type_: pa.DataType) -> pa.DataType:
    return pa.int32() if type_.bit_width == 32 else pa.int64()


@functools.lru_cache(256)
def _buffer_dtype(type_: pa.DataType) -> np.dtype | None:
    """How NumPy sees the values' buffer, if it can."""
    if pa.types.is_temporal(type_):
        type_ = _storage(type_)
    is_number = pa.types.is_integer(type_) or pa.types.is_floating(type_)
    return np.dtype(type_.to_pandas_dtype()) if is_number else None


def buffer_of(array: pa.Array, dtype: Any, words: int = 1) -> np.ndarray:
    """The memory of an array of fixed width, nulls included, as `words` numbers for each row."""
    stop = array.offset + len(array)
    return np.frombuffer(array.buffers()[1], dtype, words * stop)[words * array.offset :]


def valid_rows(array: pa.Array) -> np.ndarray:
    """Which rows of a flat array are not null; empty if all of them are."""
    if not array.null_count:
        return ALL_VALID
    start, stop = array.offset, array.offset + len(array)
    bits = np.frombuffer(array.buffers()[0], np.uint8)[start // 8 : (stop + 7) // 8]
    return frozen(np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)].view(np.bool_))


def stored_numbers(array: pa.Array) -> np.ndarray | None:
    """The numbers in an array's own memory, if it has such: of a decimal, without the point."""
    if (dtype := _buffer_dtype(type_ := array.type)) is not None:
        return buffer_of(array, dtype)
    if pa.types.is_decimal128(type_) and type_.precision <= 18:
        return buffer_of(array, np.int64, 2)[::2]
    return None


def on_axis(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which are not null. The mask is empty if all are; nulls hold anything."""
    axis = axis_of(type_ := array.type)
    if len(array) == 0:
        return frozen(np.empty(0, axis)), ALL_VALID
    if axis.kind == "f" and pa.types.is_decimal(type_):
        return frozen(_nearest_floats(array)), valid_rows(array)
    if (values := stored_numbers(array)) is None:
        return on_axis(array.cast(pa.from_numpy_dtype(axis)))
    if values.dtype != axis:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            values = values.astype(axis)
    return frozen(values), valid_rows(array)


def _nearest_floats(decimals: pa.Array) -> np.ndarray:
    """Arrow's own cast makes 0.35000000000000003 of 0.35. Its cast from text is exact, but slow."""
    type_ = decimals.type
    if not pa.types.is_decimal128(type_) or not 0 <= type_.scale <= type_.precision:
        return on_axis(decimals.cast(pa.large_string()))[0]
    power = 10**type_.scale
    if 10**type_.precision <= EXACT_IN_FLOAT:
        return buffer_of(decimals, np.int64, 2)[::2] / float(power)
    values = np.empty(len(decimals))
    rest = float(power - int(float(power)))
    _divide(frozen(buffer_of(decimals, np.uint32, 4)), float(power), rest, values)
    if len(unsure := np.flatnonzero(np.isnan(values))):
        values[unsure] = on_axis(decimals.take(unsure).cast(pa.large_string()))[0]
    return values


@kernel()
def _divide(limbs: np.ndarray, power: float, power_rest: float, out: np.ndarray) -> None:
    """128-bit integers over `power + power_rest`, rounded once. NaN if too near a tie to tell.

    Sums and the product keep their rounding errors (Dekker), which gives about 100 bits.
    """
    splitter = 2.0**27 + 1
    power_high = power * splitter - (power * splitter - power)
    power_low = power - power_high
    for i in range(len(out)):
        whole, rest = np.float64(np.int32(limbs[4 * i + 3])), 0.0
        for j in range(2, -1, -1):
            above, limb = whole * 2.0**32, np.float64(limbs[4 * i + j])
            whole = above + limb
            rest = rest * 2.0**32 + (limb - (whole - above))
        quotient = whole / power
        high = quotient * splitter - (quotient * splitter - quotient)
        low, product = quotient - high, quotient * power
        error = high * power_high - product + high * power_low + low * power_high + low * power_low
        more = (whole - product - error + rest - quotient * power_rest) / power
        nearest = quotient + more * (1 + 1e-9)
        out[i] = nearest if nearest == quotient + more * (1 - 1e-9) else np.nan


def numbers_of(batch: Batch, name: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """`on_axis` of a column, and whether all those values are finite. Computed once a batch."""

    def compute() -> tuple[np.ndarray, np.ndarray, bool]:
        values, valid = on_axis(batch.stored(name))
        return values, valid, all_finite(values)

    return batch.shared(name, "numbers", compute)


def as_times(values: Sequence[int | None], type_: pa.DataType) -> pa.Array:
    """Positions on a time column's axis, as that column's type."""
    return pa.array(values, _storage(type_)).view(type_)


def present(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Which rows are neither null nor NaN; empty if all of them are."""
    if all_finite(values):
        return valid
    return valid & (values == values) if len(valid) else values == values


def is_infinite(values: np.ndarray, type_: pa.DataType) -> np.ndarray:
    """Which positions on a column's axis are infinite numbers, dates or timestamps."""
    end = infinity(type_)
    return np.isinf(values) if end is None else (values >= end) | (values <= -end)


def has_infinite_times(values: np.ndarray, type_: pa.DataType) -> bool:
    """A quicker test than `is_infinite`, for dates and timestamps only."""
    end = infinity(type_)
    return end is not None and len(values) > 0 and (values.max() >= end or values.min() <= -end)


def without_infinite_times(values: np.ndarray, valid: np.ndarray, type_: pa.DataType) -> np.ndarray:
    """`valid`, less the rows whose date or timestamp is infinite."""
    if not has_infinite_times(values, type_):
        return valid
    return frozen(~is_infinite(values, type_) & (valid if len(valid) else True))


def cast_times(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Dates or timestamps in another unit. Infinity is the largest count of ticks in each."""
    ticks, end = on_axis(array)[0], infinity(wanted)
    if not (end and has_infinite_times(ticks, array.type)):
        return array.cast(wanted)
    infinite = pc.and_(is_infinite(ticks, array.type), array.is_valid())
    ends = as_times([-end, end], wanted).take((ticks > 0).view(np.int8))
    return pc.if_else(infinite, ends, pc.if_else(infinite, None, array).cast(wanted))


def all_finite(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or _zero_if_finite(values) == 0


@kernel(REORDER)
def _zero_if_finite(values: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i] * 0.0
    return total


def between(low: Any, high: Any, share: float) -> float | Fraction:
    """The point `share` of the way from `low` to `high`: exact for integers, NumPy's for floats."""
    if isinstance(low, (int, np.integer)):
        return int(low) + (int(high) - int(low)) * Fraction(share)
    low, high = float(low), float(high)
    span = high - low
    if math.isinf(span):
        return low * (1 - share) + high * share
    return low + span * share if share < 0.5 else high - span * (1 - share)


def plain_numbers(values: Sequence[Any]) -> np.ndarray:
    """Values as float64, or as objects if that would change one. None is missing."""
    values = [np.nan if value is None else value for value in values]
    fits = all(
        isinstance(value, float) or (isinstance(value, int) and abs(value) <= EXACT_IN_FLOAT)
        for value in values
    )
    return np.fromiter(values, np.float64 if fits else object, len(values))


#: The two hexadecimal digits of each byte.
_DIGITS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_LENGTH = 36


def uuid_text(array: pa.Array) -> pa.Array:
    """Each UUID as 8-4-4-4-12 lower-case hexadecimal digits. Arrow has no such cast."""
    stored, rows = array.storage, len(array)
    if stored.null_count == rows:
        return pa.nulls(rows, pa.large_string())
    digits = _DIGITS.take(buffer_of(stored, np.uint8, 16)).view(np.uint8).reshape(rows, 32)
    text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    ends = np.arange(rows + 1, dtype=np.int64) * _LENGTH
    valid = stored.is_valid().buffers()[1] if stored.null_count else None
    buffers = [valid, pa.py_buffer(ends), pa.py_buffer(np.ascontiguousarray(text))]
    return pa.Array.from_buffers(pa.large_string(), rows, buffers)


#: Between these magnitudes, even the fourth power of a difference of two floats fits a float.
SMALLEST, LARGEST = 2.0**-150, 2.0**150
_LEAST_NORMAL = 2.0**-1022
#: Without its other bits, a float is the greatest power of two that it reaches.
_EXPONENT = 0x7FF << 52


@kernel()
def unit_between(low: Any, high: Any) -> float:
    """What to divide values from `low` to `high` by. It is 1 for ordinary data."""
    size = max(abs(np.float64(low)), abs(np.float64(high)))
    if size == 0 or SMALLEST <= size <= LARGEST:
        return 1.0
    return np.int64(np.float64(max(size, _LEAST_NORMAL)).view(np.int64) & _EXPONENT).view(
        np.float64
    )


def units_of(sizes: Any) -> np.ndarray:
    """`unit_between` for values of up to each of these magnitudes."""
    ordinary = (sizes == 0) | ((sizes >= SMALLEST) & (sizes <= LARGEST))
    return np.where(ordinary, 1.0, np.maximum(np.ldexp(0.5, np.frexp(sizes)[1]), _LEAST_NORMAL))


def conversion(sizes: Any, units: np.ndarray) -> np.ndarray:
    """The factors from the units of `sizes` to larger `units`. Zeros have no unit to convert."""
    return np.where(sizes == 0, units, units_of(sizes)) / units

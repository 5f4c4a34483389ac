"""Arrow columns as NumPy numbers.

Each ordered column has an *axis*: int64 or uint64 for integers and times, so that they compare
exactly, and float64 for everything else.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import REORDER, frozen, kernel

#: Every integer up to this size is a float64.
EXACT_IN_FLOAT = 2**53
ALL_VALID = frozen(np.empty(0, np.bool_))


def axis_of(type_: pa.DataType) -> np.dtype:
    if pa.types.is_uint64(type_):
        return np.dtype(np.uint64)
    whole_decimal = pa.types.is_decimal(type_) and type_.scale == 0 and type_.precision <= 18
    if pa.types.is_integer(type_) or pa.types.is_temporal(type_) or whole_decimal:
        return np.dtype(np.int64)
    return np.dtype(np.float64)


def _storage(type_: pa.DataType) -> pa.DataType:
    return pa.int32() if type_.bit_width == 32 else pa.int64()


def on_axis(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which are not null. The mask is empty if all are; nulls hold anything."""
    axis = axis_of(array.type)
    if len(array) == 0:
        return frozen(np.empty(0, axis)), ALL_VALID
    if pa.types.is_temporal(array.type):
        array = array.view(_storage(array.type))
    elif pa.types.is_decimal128(array.type) and array.type.precision <= 18 and array.type.scale > 0:
        # Arrow's own cast makes 0.35000000000000003 of 0.35.
        units = array.view(pa.decimal128(array.type.precision, 0)).cast(pa.int64())
        array = pc.divide(units.cast(pa.float64(), safe=False), 10.0**array.type.scale)
    if array.type != (wanted := pa.from_numpy_dtype(axis)):
        array = array.cast(wanted)
    validity, data = array.buffers()
    start, stop = array.offset, array.offset + len(array)
    values = frozen(np.frombuffer(data, axis, stop)[start:])
    if not array.null_count:
        return values, ALL_VALID
    bits = np.frombuffer(validity, np.uint8)[start // 8 : (stop + 7) // 8]
    valid = np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)]
    return values, frozen(valid.view(np.bool_))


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

"""Convert a user's literal, or a Hive partition value, to a column's type without rounding.

Arrow's implicit casts compare a decimal with 0.35 as floats, and reject many values whose meaning
is clear. Here a literal that lies between two values of the type is bracketed by both, so that a
comparison with it stays exact. Read `floor_and_ceiling` first.
"""

import datetime
import math
import re
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dask_reduce.core.arrays import as_times, values_and_mask
from dask_reduce.core.dtypes import (
    NANOSECONDS,
    infinity_ticks,
    is_bytes,
    is_text,
    is_uuid,
    tick_nanoseconds,
)

_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
#: Decimal exponents are clamped to this, which is beyond every type. 1e999999999 would fill memory.
_MAX_EXPONENT = 400
_PARSE_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def compared_type(type_: pa.DataType) -> pa.DataType:
    """The type in which a column's values are compared: one for which Arrow has the kernels."""
    if pa.types.is_dictionary(type_):
        return compared_type(type_.value_type)
    if is_uuid(type_):
        return pa.large_string()
    if pa.types.is_fixed_size_binary(type_):
        return pa.large_binary()
    return pa.float64() if pa.types.is_float16(type_) else type_


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, NaT or any other representation of null."""
    if isinstance(value, pa.Scalar):
        return not value.is_valid or (
            pa.types.is_floating(value.type) and is_missing(value.as_py())
        )
    return pd.isna(value) is True


def floor_and_ceiling(value: Any, type_: pa.DataType) -> tuple[pa.Scalar | None, pa.Scalar | None]:
    """The floor and the ceiling of `value` among the values that the type can represent.

    Both are of the `compared_type`, and either is None if the type has no such value. They are
    equal if the type represents `value` exactly. Raises `ValueError` if `value` is of the wrong
    kind, such as a word for a numeric column.
    """
    type_, types = getattr(type_, "value_type", type_), pa.types
    value = _from_arrow(value) if isinstance(value, pa.Scalar) else value
    try:
        if types.is_floating(type_):
            return _float_neighbours(value, type_)
        if types.is_integer(type_) or types.is_decimal(type_):
            return _fixed_point_neighbours(value, type_)
        if types.is_temporal(type_):
            return _time_neighbours(value, type_)
        scalar = pa.scalar(_category_value(value, type_), compared_type(type_))
    except _PARSE_ERRORS as error:
        raise _wrong_kind(value, type_) from error
    return scalar, scalar


def ticks_of(value: Any, type_: pa.DataType) -> Fraction:
    """A finite time as an exact number of the type's ticks. Other values raise `ValueError`."""
    try:
        value = _from_arrow(value) if isinstance(value, pa.Scalar) else value
        return Fraction(_nanoseconds(value, type_), tick_nanoseconds(type_))
    except _PARSE_ERRORS as error:
        raise _wrong_kind(value, type_) from error


def exact_scalar(value: Any, type_: pa.DataType) -> pa.Scalar | None:
    """`value` in the `compared_type`, or None if no value of the type equals it."""
    if is_missing(value):
        return pa.scalar(None, compared_type(type_))
    below, above = floor_and_ceiling(value, type_)
    return below if below is not None and above is not None and below.equals(above) else None


def representable_values(values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    """Those of `values` that the type represents exactly, as an array of its `compared_type`."""
    compared, kinds = compared_type(type_), set(map(type, values))
    integers = pa.types.is_integer(compared) and kinds <= {int, np.int64}
    if integers or (is_text(getattr(type_, "value_type", type_)) and kinds == {str}):
        with suppress(OverflowError, pa.ArrowInvalid):  # Arrow converts a long list far faster
            return pa.array(values, compared)
    scalars = (exact_scalar(value, type_) for value in values)
    return pa.array((scalar for scalar in scalars if scalar is not None), compared)


def array_of(values: Iterable[Any], type_: pa.DataType) -> pa.Array:
    """The values as an array of the type. Raises `ValueError` unless each is representable."""
    scalars = []
    for value in values:
        if (scalar := exact_scalar(value, type_)) is None:
            raise ValueError(f"{value!r} is not a value of type {type_}")
        scalars.append(scalar)
    array = pa.array(scalars, compared_type(type_))
    if is_uuid(type_):
        texts = array.to_pylist()
        return pa.array([None if text is None else uuid.UUID(text).bytes for text in texts], type_)
    if pa.types.is_dictionary(type_):
        return array.cast(type_.value_type).dictionary_encode().cast(type_)
    return array.cast(type_)


def _wrong_kind(value: Any, type_: pa.DataType) -> ValueError:
    message = f"{value!r} is not a value of type {type_}"
    if getattr(type_, "tz", None):
        message += ", such as '2024-12-31 23:59:00+01:00'"
    elif pa.types.is_timestamp(type_) or pa.types.is_date(type_):
        message += ", such as '2024-12-31' with no zone"
    return ValueError(message)


def _from_arrow(scalar: pa.Scalar) -> Any:
    """An Arrow scalar as a Python value.

    `as_py` alone would give 0.3499999940395355 for a float32 of 0.35, and fail on infinite dates.
    """
    if pa.types.is_float32(scalar.type):
        return np.float32(scalar.as_py())
    if end := infinity_ticks(scalar.type):
        ticks = int(values_and_mask(pa.repeat(scalar, 1))[0][0])
        if abs(ticks) >= end:
            return math.copysign(math.inf, ticks)
    return scalar.as_py()


def _exact_number(value: Any) -> Fraction | float:
    """A number exactly as it is written, so 0.35 is 35/100. Only infinities stay floats."""
    if isinstance(value, Fraction):
        return value
    if isinstance(value, (int, np.integer, np.bool_)) and not isinstance(value, np.timedelta64):
        return Fraction(int(value))
    if not isinstance(value, (str, float, np.floating, Decimal)):
        raise TypeError("not a number")
    number = Decimal(str(value))
    if number.is_infinite():
        return float(number)
    if number and abs(number.adjusted()) > _MAX_EXPONENT:
        exponent = _MAX_EXPONENT if number.adjusted() > 0 else -_MAX_EXPONENT
        number = Decimal(f"1e{exponent}").copy_sign(number)
    return Fraction(number)


def _integer_neighbours(position: Fraction | float, low: int, high: int) -> list[int | None]:
    """The floor and the ceiling of `position` among the integers from `low` to `high`."""
    return [
        None if position < low else math.floor(min(position, high)),
        None if position > high else math.ceil(max(position, low)),
    ]


def _fixed_point_neighbours(value: Any, type_: pa.DataType) -> Any:
    if pa.types.is_decimal(type_):
        largest, position = (
            10**type_.precision - 1,
            _exact_number(value) * Fraction(10) ** type_.scale,
        )
        return tuple(
            None if n is None else pa.scalar(Decimal(f"{n}e{-type_.scale}"), type_)
            for n in _integer_neighbours(position, -largest, largest)
        )
    # A large float prints with its last digits rounded, but is one exact integer.
    whole = isinstance(value, (float, np.floating)) and float(value).is_integer()
    limits = np.iinfo(type_.to_pandas_dtype())
    bounds = _integer_neighbours(
        _exact_number(int(value) if whole else value), limits.min, limits.max
    )
    return tuple(None if n is None else pa.scalar(n, type_) for n in bounds)


def _float_neighbours(value: Any, type_: pa.DataType) -> Any:
    """0.1 means the nearest float, as in NumPy and SQL. An integer is never rounded."""
    number = _exact_number(float(value) if isinstance(value, np.floating) else value)
    kind = type_.to_pandas_dtype()
    largest = float(np.finfo(kind).max)
    if isinstance(number, float):
        below = above = number
    elif abs(number) > largest:
        below, above = (largest, math.inf) if number > 0 else (-math.inf, -largest)
    else:
        nearest = kind(float(number))
        below = above = float(nearest) + 0.0
        if (isinstance(value, Rational) or nearest == 0) and number != below:
            other = np.nextafter(nearest, kind(math.inf if number > below else -math.inf))
            below, above = sorted([below, float(other)])
    return tuple(pa.scalar(end, compared_type(type_)) for end in (below, above))


def _time_neighbours(value: Any, type_: pa.DataType) -> Any:
    largest = 2 ** (type_.bit_width - 1) - 1
    bounds: list[int | None]
    if infinity_ticks(type_) and _INFINITY.fullmatch(str(value)):
        bounds = [int(math.copysign(1, float(value))) * largest] * 2
    else:
        position = ticks_of(value, type_)
        if (
            infinity_ticks(type_) and abs(position) > largest
        ):  # between the last finite time and infinity
            position = Fraction(2 * largest - 1, 2) * (1 if position > 0 else -1)
        bounds = _integer_neighbours(position, -largest, largest)
    return tuple(None if n is None else as_times([n], type_)[0] for n in bounds)


def _nanoseconds(value: Any, type_: pa.DataType) -> int:
    """A time of day, a duration or an instant (since 1970) in nanoseconds.

    An instant without a zone is read in the column's zone.
    """
    if pa.types.is_time(type_) and isinstance(value, (str, datetime.time)):
        clock = _parse_iso(f"1970-01-01 {value}")
        if clock.tz is not None or clock.date() != datetime.date(1970, 1, 1):
            raise ValueError("not a time of day")
        return clock.value
    if pa.types.is_duration(type_) and isinstance(value, (str, datetime.timedelta, np.timedelta64)):
        if isinstance(value, str) and not re.search("[:a-zA-Z]", value):
            raise ValueError("no unit")
        time = pd.Timedelta(value)
    elif infinity_ticks(type_) and isinstance(value, (str, datetime.date, np.datetime64)):
        time = _parse_iso(value) if isinstance(value, str) else pd.Timestamp(value)
        zone = getattr(type_, "tz", None)
        if time.tz is None:
            time = time.tz_localize(zone)
        elif not zone:
            raise ValueError("the column has no zone")
    else:
        raise TypeError("not a time")
    if time is pd.NaT:
        raise ValueError("not a time")
    return int(time.asm8.view(np.int64)) * NANOSECONDS[time.unit]


def _parse_iso(text: str) -> pd.Timestamp:
    """Parse a timestamp. Only ISO 8601 is accepted, since a date like 01/02/2024 is ambiguous."""
    if not re.match("[0-9]{4}", text):
        raise ValueError("not ISO 8601")
    with suppress(ValueError):  # far faster, for a lake with thousands of date folders
        return pd.Timestamp(datetime.date.fromisoformat(text))
    return pd.to_datetime(re.sub(" ?UTC$", "Z", text), format="ISO8601")


def _category_value(value: Any, type_: pa.DataType) -> Any:
    """A literal for a boolean, UUID, text or binary column, in a form that `pa.scalar` takes."""
    if pa.types.is_boolean(type_):
        return _BOOLEANS[value.lower() if isinstance(value, str) else str(_exact_number(value))]
    if is_uuid(type_):
        return str(uuid.UUID(bytes=value) if isinstance(value, bytes) else uuid.UUID(str(value)))
    if is_text(type_) and isinstance(value, (uuid.UUID, pd.Interval, pd.Period)):
        return str(value)  # the categories that `pd.cut` makes are read as their labels
    if is_bytes(type_) and isinstance(value, uuid.UUID):
        return value.bytes
    return value

"""Names and values in standard SQL, where they can only ever be names and values."""

import datetime
import decimal
import math
from typing import Any

import numpy as np

from dask_reduce.errors import DataError


def name(label: Any) -> str:
    return _quoted(str(label), '"')


def literal(value: Any) -> str:
    value = value.item() if isinstance(value, (np.number, np.bool_)) else value
    if value is None or value != value:
        return "NULL"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # Without an exponent it would be read as a decimal, and rounded a second time.
        text = repr(value)
        if math.isinf(value):
            return f"CAST('{text.replace('inf', 'Infinity')}' AS DOUBLE PRECISION)"
        return text if "e" in text else f"{text}e0"
    if isinstance(value, (int, decimal.Decimal)):
        return format(decimal.Decimal(value), "f")
    if isinstance(value, datetime.datetime):
        if getattr(value, "nanosecond", 0) and value.tzinfo is None:
            return f"CAST('{value.isoformat(' ')}' AS TIMESTAMP(9))"
        zone = " WITH TIME ZONE" * (value.tzinfo is not None)
        return f"TIMESTAMP{zone} '{value.isoformat(' ')}'"
    if isinstance(value, datetime.date):
        return f"DATE '{value.isoformat()}'"
    if isinstance(value, datetime.time):
        return f"TIME '{value.isoformat()}'"
    if isinstance(value, datetime.timedelta):
        microseconds = value // datetime.timedelta(microseconds=1)
        return f"INTERVAL '{decimal.Decimal(microseconds).scaleb(-6):f}' SECOND"
    if isinstance(value, str):
        return _quoted(value, "'")
    raise DataError(f"SQL has no standard way to write {value!r}.")


def _quoted(text: str, quote: str) -> str:
    if "\0" in text:
        raise DataError(f"SQL cannot hold the null character in {text!r}.")
    return quote + text.replace(quote, 2 * quote) + quote

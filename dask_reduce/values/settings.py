"""A binner's arguments that may differ from column to column."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.core.columns import Kind, kind_of, require
from dask_reduce.core.literals import ticks_of
from dask_reduce.errors import ParameterError

MAX_SPECIAL = 100


def for_each(value: Any, schema: pa.Schema, names: Sequence[str], default: Any) -> dict[str, Any]:
    """One value for all columns, or a mapping, which leaves the others with `default`."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    given = dict(zip(require(schema, list(value)), value.values(), strict=True))
    return {name: given.get(name, default) for name in names}


def named_by(value: Any, columns: Any) -> Any:
    """`columns`; or without any, the keys of a `value` that is a mapping."""
    return list(value) if columns is None and isinstance(value, Mapping) else columns


def listed(values: Any) -> list[Any]:
    if values is None:
        return []
    # An iterator would be empty the second time, so it is left to be refused as a value.
    several = isinstance(values, Iterable) and not isinstance(values, (str, Iterator))
    return list(values) if several else [values]


def is_number(value: Any) -> bool:
    return isinstance(value, (Real, Decimal)) and not isinstance(value, np.timedelta64)


def positions(argument: str, values: Any, field: pa.Field) -> list[Any]:
    """A user's values, on a column's axis."""
    timed = kind_of(field) is Kind.TIME
    for value in listed(values):
        if is_number(value) == timed or not (timed or math.isfinite(value)):
            raise ParameterError(
                f"{argument} for column {field.name!r} must be "
                f"{'times' if timed else 'finite numbers'}, not {value!r}."
            )
    if timed:
        try:
            return [ticks_of(value, field.type) for value in listed(values)]
        except ValueError as error:
            raise ParameterError(f"In {argument} for column {field.name!r}, {error}.") from error
    return [int(value) if isinstance(value, Integral) else float(value) for value in listed(values)]


def special_values(special: Any, schema: pa.Schema, names: Sequence[str]) -> dict[str, tuple]:
    """Each column's. Of a list for all columns, each takes the numbers or the times."""
    chosen, found = for_each(special, schema, names, None), {}
    kinds = {kind_of(schema.field(name)) is Kind.TIME for name in names}
    for name, values in chosen.items():
        timed = kind_of(field := schema.field(name)) is Kind.TIME
        if len(kinds) > 1 and not isinstance(special, Mapping):
            values = [value for value in listed(values) if is_number(value) != timed]
        given = positions("special", values, field)
        given = [int(tick) for tick in given if tick == int(tick)] if timed else given
        if len(given) > MAX_SPECIAL:
            raise ParameterError(f"A column may have {MAX_SPECIAL} special values, not more.")
        found[name] = tuple(dict.fromkeys(given))
    return found

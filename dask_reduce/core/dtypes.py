"""Kinds of column, and turning the names that a user gives into columns of a schema.

The types of time columns: their units, which can be compared, and how a plan names them.
"""

import difflib
import enum
import os
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from dask_reduce.errors import ColumnError, DataError, InputTypeError, ParameterError

#: Field metadata: the column's type is known only once its rows are read.
UNTYPED = b"dask_reduce.untyped"
#: Field metadata: the user knows the column by an integer, of which its name is the text.
NUMBERED = b"dask_reduce.numbered"
#: Field metadata: the error to give if the column is used, since its files disagree on its type.
CONFLICT = b"dask_reduce.conflict"


class Kind(enum.Enum):
    """What can be done with a column."""

    NUMBER = "number"
    TIME = "time"
    CATEGORY = "category"
    OTHER = "other"


NUMBERS = (Kind.NUMBER,)
ORDERED = (Kind.NUMBER, Kind.TIME)
FLAT = (Kind.NUMBER, Kind.TIME, Kind.CATEGORY)


def is_text(type_: pa.DataType) -> bool:
    return pa.types.is_string(type_) or pa.types.is_large_string(type_)


def is_bytes(type_: pa.DataType) -> bool:
    types = pa.types
    return (
        types.is_binary(type_) or types.is_large_binary(type_) or types.is_fixed_size_binary(type_)
    )


def is_uuid(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.UuidType)


def is_untyped(field: pa.Field) -> bool:
    return UNTYPED in (field.metadata or ())


def conflict_of(field: pa.Field) -> str | None:
    """Why the column cannot be read, if its files disagree on its type."""
    message = (field.metadata or {}).get(CONFLICT)
    return message and os.fsdecode(message)


def kind_of(field: pa.Field) -> Kind:
    """Raises for a column with a type conflict, so that no choice by kind passes it over."""
    type_, types = field.type, pa.types
    if types.is_floating(type_) or types.is_integer(type_) or types.is_decimal(type_):
        return Kind.NUMBER
    if types.is_temporal(type_) and not types.is_interval(type_):
        return Kind.TIME
    if types.is_null(type_):
        if conflict := conflict_of(field):
            raise DataError(conflict)
        return Kind.OTHER if is_untyped(field) else Kind.CATEGORY
    if is_text(type_) or is_bytes(type_) or types.is_boolean(type_) or types.is_dictionary(type_):
        return Kind.CATEGORY
    return Kind.CATEGORY if is_uuid(type_) else Kind.OTHER


def label_of(field: pa.Field) -> Any:
    """What the user calls the column."""
    return int(field.name) if NUMBERED in (field.metadata or ()) else field.name


def as_names(columns: Any) -> list[str]:
    """One label or several, as a list of names."""
    if columns is None:
        return []
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return [str(label) for label in columns] if several else [str(columns)]


def unknown_column(name: str, known: Iterable[str]) -> ColumnError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), folded, n=1)
    if nearest:
        return ColumnError(f"There is no column {name!r}. Did you mean {folded[nearest[0]]!r}?")
    shown = ", ".join(map(repr, list(folded.values())[:10])) + (", ..." * (len(folded) > 10))
    return ColumnError(f"There is no column {name!r}. The columns are {shown or 'none'}.")


def require(schema: pa.Schema, columns: Any, kinds: Collection[Kind] = tuple(Kind)) -> list[str]:
    """The names of `columns`, each checked to exist and to be of one of `kinds`."""
    names = as_names(columns)
    seen = set()
    for name in names:
        if schema.get_field_index(name) < 0:
            raise unknown_column(name, schema.names)
        if name in seen:
            raise ParameterError(f"Column {name!r} is named twice. Name it once.")
        seen.add(name)
        field = schema.field(name)
        # Flags count as 0 and 1, and a column of nulls as anything, when asked for by name.
        adapts = pa.types.is_boolean(field.type) or pa.types.is_null(field.type)
        if kind_of(field) not in kinds and not adapts:
            wanted = " or ".join(kind.value for kind in kinds)
            raise InputTypeError(
                f"Column {name!r} holds {field.type}, but a {wanted} column is needed here."
            )
    return names


def choose(
    schema: pa.Schema, columns: Any, kinds: Collection[Kind], without: Collection[str] = ()
) -> list[str]:
    """The named columns, or by default all of the right kinds; in both cases not `without`."""
    if columns is None:
        names = [field.name for field in schema if kind_of(field) in kinds]
    else:
        names = require(schema, columns, kinds)
    return [name for name in names if name not in without]


def subset(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    return pa.schema([schema.field(name) for name in names])


def unused_name(schema: pa.Schema, stem: str) -> str:
    """A name for a working column that hides none of the user's."""
    return stem if schema.get_field_index(stem) < 0 else unused_name(schema, f"_{stem}")


#: In nanoseconds.
DAY = 86_400 * 10**9
NANOSECONDS = {"D": DAY, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def unit(type_: pa.DataType) -> str:
    return "D" if pa.types.is_date32(type_) else getattr(type_, "unit", "ms")


def tick(type_: pa.DataType) -> int:
    """One step on a time column's axis, in nanoseconds."""
    return NANOSECONDS[unit(type_)]


def infinity(type_: pa.DataType) -> int | None:
    """The ticks that stand for `infinity`, as DuckDB writes it. Their negative is `-infinity`."""
    dated = pa.types.is_date(type_) or pa.types.is_timestamp(type_)
    return 2 ** (type_.bit_width - 1) - 1 if dated else None


def family(type_: pa.DataType | None) -> str:
    """Ordered columns of one family can be compared."""
    if type_ is None or not pa.types.is_temporal(type_):
        return "numbers"
    if pa.types.is_duration(type_) or pa.types.is_time(type_):
        return "durations" if pa.types.is_duration(type_) else "times of day"
    return "times with a zone" if getattr(type_, "tz", None) else "times without a zone"


def saved_type(type_: pa.DataType) -> list[Any]:
    """Arrow's alias for the type, and the zone, which no alias holds."""
    zone = getattr(type_, "tz", None)
    return [str(pa.timestamp(type_.unit) if zone else type_), zone]


def loaded_type(saved: list[Any]) -> pa.DataType:
    type_, zone = pa.type_for_alias(saved[0]), saved[1]
    if not pa.types.is_temporal(type_):
        raise ValueError(f"{type_} is not a time")
    return pa.timestamp(type_.unit, zone) if zone else type_

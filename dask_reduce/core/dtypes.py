"""Kinds of column, and turning the names that a user gives into columns of a schema.

Also the units of time columns, the names that plans give to types, and whether a column's type
is still compatible with the type that it had in the fit.
"""

import difflib
import enum
import functools
import os
import re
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


#: The types that `named_type` can rebuild, apart from timestamps with a zone.
_NAMED_TYPES = {
    "null": pa.null(),
    "bool": pa.bool_(),
    **{f"int{bits}": pa.from_numpy_dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": pa.from_numpy_dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "halffloat": pa.float16(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "large_string": pa.large_string(),
    "string_view": pa.string_view(),
    "binary": pa.binary(),
    "large_binary": pa.large_binary(),
    "binary_view": pa.binary_view(),
    "date32[day]": pa.date32(),
    "date64[ms]": pa.date64(),
    **{f"time32[{step}]": pa.time32(step) for step in ("s", "ms")},
    **{f"time64[{step}]": pa.time64(step) for step in ("us", "ns")},
    **{f"timestamp[{step}]": pa.timestamp(step) for step in ("s", "ms", "us", "ns")},
    **{f"duration[{step}]": pa.duration(step) for step in ("s", "ms", "us", "ns")},
    "month_day_nano_interval": pa.month_day_nano_interval(),
}
_NAMES = {(type_.id, unit(type_)): name for name, type_ in _NAMED_TYPES.items()}
_CONTAINERS = {
    pa.ListType: "list",
    pa.LargeListType: "large_list",
    pa.ListViewType: "list_view",
    pa.LargeListViewType: "large_list_view",
    pa.StructType: "struct",
}


def type_name(type_: pa.DataType) -> str:
    """The name of a type in plans and result tables.

    Saved plans hold these names, so they must not change when Arrow prints a type differently.
    """
    if pa.types.is_timestamp(type_) and type_.tz:
        return f"timestamp[{type_.unit}, tz={type_.tz}]"
    if name := _NAMES.get((type_.id, unit(type_))):
        return name
    if pa.types.is_decimal(type_):
        return f"decimal{type_.bit_width}({type_.precision}, {type_.scale})"
    if pa.types.is_fixed_size_binary(type_):
        return f"fixed_size_binary[{type_.byte_width}]"
    if is_uuid(type_):
        return "extension<arrow.uuid>"
    if pa.types.is_dictionary(type_):
        values, indices = type_name(type_.value_type), type_name(type_.index_type)
        return f"dictionary<values={values}, indices={indices}, ordered={type_.ordered:d}>"
    if pa.types.is_map(type_):
        return _map_name(type_)
    if pa.types.is_fixed_size_list(type_):
        return f"fixed_size_list<{_children(type_)}>[{type_.list_size}]"
    if container := _CONTAINERS.get(type(type_)):
        return f"{container}<{_children(type_)}>"
    return str(type_)  # unions and other extension types, whose names are only shown to people


def _children(type_: pa.DataType) -> str:
    return ", ".join(
        f"{child.name}: {type_name(child.type)}{'' if child.nullable else ' not null'}"
        for child in map(type_.field, range(type_.num_fields))
    )


def _map_name(type_: pa.MapType) -> str:
    def label(field: pa.Field, usual: str) -> str:
        return "" if field.name == usual else f" ('{field.name}')"

    key = type_name(type_.key_type) + label(type_.key_field, "key")
    value = type_name(type_.item_type) + label(type_.item_field, "value")
    order = ", keys_sorted" if type_.keys_sorted else ""
    return f"map<{key}, {value}{order}{label(type_.field(0), 'entries')}>"


def named_type(name: str) -> pa.DataType:
    """The inverse of `type_name`, for times and for types without parameters."""
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.*)\]", name):
        return pa.timestamp(*zoned.groups())
    if name not in _NAMED_TYPES:
        raise ValueError(f"{name!r} is not the name of a simple type")
    return _NAMED_TYPES[name]


def saved_type(type_: pa.DataType) -> list[Any]:
    """A time type as plans hold it beside cuts and thresholds: a name, and the zone apart."""
    zone = getattr(type_, "tz", None)
    return [type_name(pa.timestamp(type_.unit) if zone else type_), zone]


def loaded_type(saved: list[Any]) -> pa.DataType:
    type_, zone = named_type(saved[0]), saved[1]
    if not pa.types.is_temporal(type_):
        raise ValueError(f"{type_} is not a time")
    return pa.timestamp(type_.unit, zone) if zone else type_


#: The first pattern that matches the start of a `type_name` gives the type's family.
_FAMILIES = {
    r"u?int\d|halffloat|float|double|decimal|bool": "numbers",
    r"(large_|fixed_size_)?(string|binary)|extension<arrow.uuid>": "text",
    r"timestamp.*tz=": "times with a zone",
    r"timestamp|date": "times without a zone",
    r"time": "times of day",
    r"duration": "durations",
    r"(large_|fixed_size_)?list|struct|map": "nested values",
}


def family(type_: pa.DataType | str) -> str:
    """The family of a type or a `type_name`. Values of one family can be compared.

    It is empty for the null type, which may stand for anything, and for unusual types.
    """
    return _family_of_name(type_ if isinstance(type_, str) else type_name(type_))


@functools.lru_cache(1024)
def _family_of_name(name: str) -> str:
    values = name.removeprefix("dictionary<values=")
    return next((found for pattern, found in _FAMILIES.items() if re.match(pattern, values)), "")


def require_same_family(name: str, type_: pa.DataType, fitted: pa.DataType | str) -> None:
    """Refuse a column whose type is of another family than its type in the fit, `fitted`."""
    before, now = family(fitted), family(type_)
    if before and now and before != now:
        raise changed_type(name, type_, before)


def changed_type(name: str, type_: pa.DataType, fitted: pa.DataType | str) -> InputTypeError:
    return InputTypeError(
        f"Column {name!r} holds {type_}, but held {fitted} in fit. Convert it, or fit again."
    )

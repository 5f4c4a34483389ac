"""One schema for many files: the union of their columns, with types widened without loss."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field

import pyarrow as pa

from dask_reduce.core.columns import CONFLICT, conflict_of, is_text, is_uuid
from dask_reduce.core.frames import plain_type
from dask_reduce.core.numbers import cast_times
from dask_reduce.core.times import infinity
from dask_reduce.core.uuids import uuid_text
from dask_reduce.errors import DataError, first_line


@dataclass(frozen=True)
class Unified:
    schema: pa.Schema
    #: For each column, the file that gave it its type.
    sources: Mapping[str, str]
    #: Columns that no file has, each with the int96 column that it gives in nanoseconds.
    twins: Mapping[str, str] = dataclass_field(default_factory=dict)

    def conform(self, array: pa.Array, name: str, path: str) -> pa.Array:
        """A file's column in the common type. Text may stay dictionary-encoded."""
        wanted = self.schema.field(name).type
        if array.type == wanted:
            return array
        if conflict := conflict_of(self.schema.field(name)):
            raise DataError(conflict)
        try:
            if is_uuid(array.type) and is_text(wanted):
                array = uuid_text(array)
            if pa.types.is_dictionary(array.type) and is_text(wanted):
                values = array.dictionary.cast(wanted)
                return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)
            if array.null_count == len(array):
                return pa.nulls(len(array), wanted)
            if infinity(wanted) and infinity(array.type):
                return cast_times(array, wanted)
            return array.cast(wanted)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {array.type} in {path}, and does not fit the {wanted} that "
                f"{self.sources[name]} calls for ({first_line(error)}). Rewrite one of them."
            ) from error


def with_zone(type_: pa.DataType, zone: str | None) -> pa.DataType:
    """The type with each of its timestamps, at any depth, given `zone` if it has none.

    A `zone` of None takes the zones away.
    """
    return _with_times(type_, lambda t: t if zone and t.tz else pa.timestamp(t.unit, zone))


def in_nanoseconds(type_: pa.DataType) -> pa.DataType:
    """The type with each of its timestamps, at any depth, in nanoseconds."""
    return _with_times(type_, lambda t: pa.timestamp("ns", t.tz))


def _with_times(type_: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_with_times(field.type, change))

    if pa.types.is_timestamp(type_):
        return change(type_)
    if pa.types.is_fixed_size_list(type_):
        return pa.list_(inner(type_.value_field), type_.list_size)
    if pa.types.is_struct(type_):
        return pa.struct(map(inner, type_))
    if pa.types.is_map(type_):
        return pa.map_(inner(type_.key_field), inner(type_.item_field), type_.keys_sorted)
    if pa.types.is_large_list(type_):
        return pa.large_list(inner(type_.value_field))
    return pa.list_(inner(type_.value_field)) if pa.types.is_list(type_) else type_


def unify(
    paths: Sequence[str],
    schemas: Sequence[pa.Schema],
    empty: Sequence[set[str]] = (),
    defer_conflicts: bool = False,
) -> Unified:
    """`empty` lists, for each file, the columns whose type need not count as they hold no value.

    With `defer_conflicts`, a column that no one type can hold is an error only once it is used.
    """
    conflicts: dict[str, str] = {}
    types: dict[str, pa.DataType] = {}
    sources: dict[str, str] = {}
    fallbacks: dict[str, pa.DataType] = {}
    spellings: dict[str, str] = {}
    previous = None
    for i, (path, schema) in enumerate(zip(paths, schemas, strict=True)):
        if previous is not None and not empty and schema.equals(previous):
            continue
        previous = schema
        for name, type_ in zip(schema.names, map(plain_type, schema.types), strict=True):
            other = spellings.setdefault(name.casefold(), name)
            if other != name and name not in types and other not in schema.names:
                raise DataError(
                    f"Column {other!r} in {sources[other]} is spelled {name!r} in {path}. "
                    "Rewrite one of them."
                )
            if empty and name in empty[i]:
                fallbacks.setdefault(name, type_)
                type_ = pa.null()
            known = types.get(name, pa.null())
            wider = known if known == type_ else _widened(known, type_)
            if wider is None:
                conflicts.setdefault(
                    name,
                    f"Column {name!r} is {known} in {sources[name]} but {type_} in {path}, and "
                    "no type holds both without loss. Rewrite one of them, or read only the "
                    "other columns.",
                )
                if not defer_conflicts:
                    raise DataError(conflicts[name])
            elif name not in types or wider != known:
                types[name], sources[name] = wider, path
    types |= {name: type_ for name, type_ in fallbacks.items() if types[name] == pa.null()}
    fields = (
        pa.field(name, pa.null(), metadata={CONFLICT: os.fsencode(conflicts[name])})
        if name in conflicts
        else pa.field(name, type_)
        for name, type_ in types.items()
    )
    return Unified(pa.schema(fields), sources)


def repairs(unified: Unified, schemas: Sequence[pa.Schema]) -> tuple[str, ...]:
    """What it took to give the files one schema, in words."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return ()
    conflicts = {f.name: conflict for f in unified.schema if (conflict := conflict_of(f))}
    seen = Counter((field.name, plain_type(field.type)) for schema in schemas for field in schema)
    present, made = Counter[str](), [*conflicts.values()]
    for (name, type_), files in seen.items():
        present[name] += files
        if type_ != (wanted := unified.schema.field(name).type) and name not in conflicts:
            made.append(f"{name!r} is {type_} in {files:,} of the files, and is read as {wanted}.")
    return (
        *made,
        *(
            f"{name!r} is absent from {len(schemas) - files:,} of the files, and is null there."
            for name, files in present.items()
            if files < len(schemas)
        ),
    )


def _widened(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if pa.types.is_null(first) or pa.types.is_null(second):
        return second if pa.types.is_null(first) else first
    pair = [t.value_type if pa.types.is_dictionary(t) else t for t in (first, second)]
    if any(map(is_uuid, pair)) and any(map(is_text, pair)):
        return pa.large_string()
    decimal, floating = (
        [bool(re.search(rf"(^|: ){name}", str(t))) for t in pair]
        for name in ("decimal", "(halffloat|float|double)")
    )
    if sum(decimal) == 1 and any(floating):
        return None  # Arrow would round the decimals
    if all(pa.types.is_timestamp(t) and t.tz for t in pair) and first.tz != second.tz:
        pair = [pa.timestamp(t.unit, "UTC") for t in pair]
    if any(map(pa.types.is_integer, pair)) and any(map(pa.types.is_floating, pair)):
        return pa.float64()
    try:
        schemas = [pa.schema({"": type_}) for type_ in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None

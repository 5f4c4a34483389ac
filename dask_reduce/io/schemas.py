"""One schema for many files: the union of their columns, with types widened without loss."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dask_reduce.core.columns import is_text
from dask_reduce.core.frames import plain_type
from dask_reduce.errors import DataError, first_line


@dataclass(frozen=True)
class Unified:
    schema: pa.Schema
    #: For each column, the file that gave it its type.
    sources: Mapping[str, str]

    def conform(self, array: pa.Array, name: str, path: str) -> pa.Array:
        """A file's column in the common type. Text may stay dictionary-encoded."""
        wanted = self.schema.field(name).type
        if array.type == wanted:
            return array
        try:
            if pa.types.is_dictionary(array.type) and is_text(wanted):
                values = array.dictionary.cast(wanted)
                return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)
            if array.null_count == len(array):
                return pa.nulls(len(array), wanted)
            return array.cast(wanted)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {array.type} in {path}, and does not fit the {wanted} that "
                f"{self.sources[name]} calls for ({first_line(error)}). Rewrite one of them."
            ) from error


def unify(
    paths: Sequence[str], schemas: Sequence[pa.Schema], empty: Sequence[set[str]] = ()
) -> Unified:
    """`empty` lists, for each file, the columns whose type need not count as they hold no value."""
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
                raise DataError(
                    f"Column {name!r} is {known} in {sources[name]} but {type_} in {path}, and "
                    "no type holds both without loss. Rewrite one of them."
                )
            if name not in types or wider != known:
                types[name], sources[name] = wider, path
    types |= {name: type_ for name, type_ in fallbacks.items() if types[name] == pa.null()}
    return Unified(pa.schema(types), sources)


def repairs(unified: Unified, schemas: Sequence[pa.Schema]) -> tuple[str, ...]:
    """What it took to give the files one schema, in words."""
    if all(schema.equals(schemas[0]) for schema in schemas):
        return ()
    seen = Counter((field.name, plain_type(field.type)) for schema in schemas for field in schema)
    present, made = Counter[str](), []
    for (name, type_), files in seen.items():
        present[name] += files
        if type_ != (wanted := unified.schema.field(name).type):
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

"""Carrying metadata over from Parquet files to a copy of them. Start at `InputMetadata`.

The metadata of pandas, GeoParquet and Spark is merged across files and adjusted to the copy's
columns. Any other key is kept if all files agree on it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import leaf_columns, variant_columns
from dask_reduce.core.dtypes import type_name
from dask_reduce.core.frames import canonical_type
from dask_reduce.errors import DataError
from dask_reduce.io.footers import SPARK_SCHEMA, UNNAMED_INDEX, open_parquet
from dask_reduce.io.listing import File
from dask_reduce.io.schema import in_nanoseconds, unify, with_zone
from dask_reduce.io.stores import map_requests

#: The logical types that Arrow writes back as it read them.
_WRITABLE_TYPES = re.compile("None|Null|String|Int|Decimal|Date|Time|Timestamp|JSON|UUID|Float16")
_UTC_TIME = "Time with a zone"
#: Metadata keys that describe how one file was written. They are never copied.
_PER_FILE_KEYS = re.compile(
    rb"ARROW:schema|dask_reduce\.(file|widths)|content_defined_chunking|duckdb\..*bloom_filter"
)
#: Metadata keys that describe all columns. They are copied only if no column changes.
_WHOLE_SCHEMA_KEYS = re.compile(rb"(parquet\.)?avro\.schema|iceberg\.schema|huggingface|r")
#: Spark's names for the types of hive keys and weights.
_SPARK_TYPES = {"int64": "long", "double": "double", "string": "string", "date32[day]": "date"}


@dataclass(frozen=True)
class _FileMetadata:
    """The schema, metadata and logical types of one input file."""

    path: str
    schema: pa.Schema
    metadata: Mapping[bytes, bytes]
    #: Pairs of a column and a logical type that it holds, at any depth.
    logical_types: frozenset[tuple[str, str]]

    @classmethod
    def read(cls, file: File) -> "_FileMetadata":
        def inspect(source: object) -> "_FileMetadata":
            parquet = open_parquet(source)
            schema = parquet.schema_arrow
            metadata = (schema.metadata or {}) | (parquet.metadata.metadata or {})
            types = frozenset(_logical_types(parquet, schema))
            return cls(file.path, schema.remove_metadata(), metadata, types)

        return file.inspect(inspect)


def _logical_types(parquet: pq.ParquetFile, schema: pa.Schema) -> Iterator[tuple[str, str]]:
    for name, leaf in zip(leaf_columns(parquet), parquet.schema, strict=True):
        logical = json.loads(leaf.logical_type.to_json())
        is_utc = logical["Type"] == "Time" and logical["isAdjustedToUTC"]
        yield name, _UTC_TIME if is_utc else logical["Type"]
    for name in variant_columns(parquet, schema):
        yield name, "Variant"


class InputMetadata:
    """The footers of the input files, from which the metadata of their copy is derived."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = map_requests(files[0].fs, _FileMetadata.read, files)
        self._fields: dict[str, list[pa.Field]] = {}
        for file in self._files:
            for field in file.schema:
                self._fields.setdefault(field.name, []).append(field)

    def require_writable(self, names: Collection[str]) -> None:
        """Raise `DataError` if Arrow cannot write back the logical type of one of these columns."""
        types = self._logical_types(names)
        # Arrow's writer marks either all times of day in a file as UTC, or none.
        has_local_times = any(type_ == "Time" for _, type_ in types)
        refused = {}
        for name, type_ in types:
            if type_ == _UTC_TIME:
                if has_local_times:
                    refused[name] = f"{type_}, beside one without"
            elif not _WRITABLE_TYPES.fullmatch(type_):
                refused[name] = type_
        if refused:
            listed = ", ".join(f"{name!r} ({type_})" for name, type_ in refused.items())
            raise DataError(
                f"A copy would change the meaning of {listed}, since Arrow cannot write that "
                "Parquet type. Exclude each such column and keep the original, or first convert "
                "it to text or numbers."
            )

    def has_utc_times(self, names: Collection[str]) -> bool:
        """Whether the times of day in these columns have a zone, as DuckDB's TIMETZ does."""
        return any(type_ == _UTC_TIME for _, type_ in self._logical_types(names))

    def _logical_types(self, names: Collection[str]) -> list[tuple[str, str]]:
        wanted = set(names)
        return sorted({pair for f in self._files for pair in f.logical_types if pair[0] in wanted})

    def unread_indexes(self, read: pa.Schema) -> list[pa.Field]:
        """Return the levels of pandas' unnamed index that are missing from the schema `read`."""
        names = [n for n in filter(UNNAMED_INDEX.fullmatch, self._fields) if n not in read.names]
        schemas = [pa.schema(f for f in file.schema if f.name in names) for file in self._files]
        return list(unify([file.path for file in self._files], schemas).schema)

    def with_indexes(self, names: Sequence[str], indexes: Sequence[str]) -> list[str]:
        """Return `names` with each index level inserted at its position in the files."""
        result, stored = list(names), list(self._fields)
        for index in indexes:
            later = set(stored[stored.index(index) :])
            result.insert(next((i for i, n in enumerate(result) if n in later), len(result)), index)
        return result

    def described(self, schema: pa.Schema, written: Collection[str]) -> pa.Schema:
        """Return `schema` with all the input's metadata that is still valid for it.

        `written` names the columns whose values were changed.
        """
        fields = [self._field(field, field.name in written) for field in schema]
        same = {
            f.name
            for f in schema
            if any(_has_stored_type(o, f) for o in self._fields.get(f.name, ()))
        }
        metadata = {
            key: value
            for key, value in self._files[0].metadata.items()
            if all(file.metadata.get(key) == value for file in self._files)
            and not _PER_FILE_KEYS.fullmatch(key)
            and (
                same == {*schema.names} == {*self._fields} or not _WHOLE_SCHEMA_KEYS.fullmatch(key)
            )
        }
        for key, merge in (
            (b"pandas", _merge_pandas),
            (b"geo", _merge_geo),
            (SPARK_SCHEMA, _merge_spark),
        ):
            try:
                parsed = [
                    (json.loads(file.metadata[key]), _unchanged_columns(file.schema, schema))
                    for file in self._files
                    if key in file.metadata
                ]
                merged = merge(parsed, schema) if parsed else None
            except DataError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError):
                continue  # the key holds something else, and is treated as any unknown key
            metadata.pop(key, None)
            if merged:
                metadata[key] = json.dumps(merged).encode()
        return pa.schema(fields, metadata)

    def _field(self, field: pa.Field, written: bool) -> pa.Field:
        """Return `field` with the nullability and the metadata on which the input files agree."""
        stored = self._fields.get(field.name, [])
        unchanged = [other for other in stored if _has_stored_type(other, field)]
        if not unchanged:
            return pa.field(field.name, field.type)
        agreed = {
            key: value
            for key, value in (unchanged[0].metadata or {}).items()
            if all((other.metadata or {}).get(key) == value for other in unchanged)
        }
        nullable = written or len(stored) < len(self._files) or any(f.nullable for f in stored)
        return pa.field(field.name, field.type, nullable, agreed or None)


def _has_stored_type(stored: pa.Field, field: pa.Field) -> bool:
    """Whether a column has its stored type, ignoring the zone and unit given to int96 times."""
    type_ = canonical_type(stored.type)
    zoned = with_zone(type_, "UTC")
    return field.type in (type_, zoned, in_nanoseconds(zoned))


def _unchanged_columns(stored: pa.Schema, schema: pa.Schema) -> set[str]:
    fields = {field.name: field for field in schema}
    return {f.name for f in stored if f.name in fields and _has_stored_type(f, fields[f.name])}


#: For each file that has a metadata key: the parsed value, and the columns whose type is unchanged.
_ParsedMetadata = Sequence[tuple[Any, set[str]]]


def _merge_pandas(parsed: _ParsedMetadata, schema: pa.Schema) -> dict[str, Any]:
    """Merge pandas' metadata. An index level is kept only if every file has it."""
    names, entries, labels = set(schema.names), dict[str, Any](), dict[str, Any]()
    for metadata, unchanged in parsed:
        for entry in metadata["columns"]:
            name = entry.get("field_name", entry["name"])
            labels[name] = entry["name"]
            if name in unchanged:
                entries.setdefault(name, entry)
    # The reader makes a column of a named range, and of an unnamed one beside a stored index.
    indexes = [
        [
            level if isinstance(level, str) else str(level["name"] or "__index_level_0__")
            for level in metadata["index_columns"]
        ]
        for metadata, _ in parsed
    ]
    levels: list[Any] = [
        name for name in indexes[0] if name in names and all(name in i for i in indexes)
    ]
    for name in levels:
        untyped = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
        entries.setdefault(name, {"name": labels.get(name, name), "field_name": name} | untyped)
    first = parsed[0][0]
    if not levels and all(d["index_columns"] == first["index_columns"] for d, _ in parsed):
        levels = [i for i in first["index_columns"] if isinstance(i, dict) and not i["name"]]
    merged = first | {"index_columns": levels, "columns": list(entries.values())}
    if not names <= {*labels, *entries}:
        # The labels of the other columns may be numbers or tuples, which an added name is not.
        merged["column_indexes"] = []
    return merged


def _merge_geo(parsed: _ParsedMetadata, schema: pa.Schema) -> dict[str, Any] | None:
    """Merge GeoParquet metadata. A bounding box is kept only if all files have the same one."""
    columns: dict[str, Any] = {}
    for metadata, unchanged in parsed:
        for name in filter(unchanged.__contains__, metadata["columns"]):
            new = metadata["columns"][name]
            old = columns.get(name, new)
            if any(old.get(k, "") != new.get(k, "") for k in ("crs", "encoding", "edges", "epoch")):
                raise DataError(
                    f"The files give the geometries of {name!r} different coordinate systems or "
                    "encodings. Copy them apart, or exclude the column."
                )
            columns[name] = {key: value for key, value in old.items() if new.get(key) == value}
            kinds = [old.get("geometry_types"), new.get("geometry_types")]
            if kinds[0] != kinds[1]:  # an empty list means any kind
                union = sorted({*kinds[0], *kinds[1]}) if all(kinds) else []
                columns[name]["geometry_types"] = union
    for column in columns.values():
        with suppress(KeyError):
            if column["covering"]["bbox"]["xmin"][0] not in schema.names:
                del column["covering"]
    if not columns:
        return None
    first = parsed[0][0]
    primary = first["primary_column"] if first["primary_column"] in columns else next(iter(columns))
    return first | {"primary_column": primary, "columns": columns}


def _merge_spark(parsed: _ParsedMetadata, schema: pa.Schema) -> dict[str, Any] | None:
    """Merge Spark's schemas, or return None if some column's Spark type is unknown.

    Spark reads only the columns that this metadata lists, so an incomplete list would hide data.
    """
    known = {f["name"]: f for d, unchanged in parsed for f in d["fields"] if f["name"] in unchanged}
    for field in schema:
        if field.name not in known:
            if not (type_ := _SPARK_TYPES.get(type_name(field.type))):
                return None
            known[field.name] = {
                "name": field.name,
                "type": type_,
                "nullable": True,
                "metadata": {},
            }
    return parsed[0][0] | {"fields": [known[name] for name in schema.names]}

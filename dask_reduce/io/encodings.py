"""Choosing each column's Parquet encoding, by writing a sample of its rows in each.

BYTE_STREAM_SPLIT would make random floats up to a tenth smaller. It is not used, since the
vectorized reader of Spark 3 fails on it. Spark reads the delta encodings from version 3.3 on.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce.core.dtypes import ORDERED, is_text, kind_of
from dask_reduce.core.grouping import has_repeated_values

#: Arrow's default of 20,000 rows a page restarts the compression too often. Pages still end at 1
#: MB.
COMMON_OPTIONS = {
    "compression": "zstd",
    "max_rows_per_page": 1 << 20,
    "store_decimal_as_integer": True,
}
_DICTIONARY, _PLAIN = "RLE_DICTIONARY", "PLAIN"
#: A table with fewer rows is dictionary-encoded without a look at its values.
_MIN_PROBED_ROWS = 1 << 11
#: With fewer rows, a quick trial would take a large share of the time of writing.
_MIN_TRIED_ROWS = 1 << 14
#: The most rows in a quick trial and in a thorough one, and the most bytes of one column in either.
_QUICK_ROWS, _THOROUGH_ROWS, _TRIAL_BYTES = 1 << 12, 1 << 17, 4 << 20
#: A delta encoding is slower to read, so a quick trial takes it only below this share of the size.
_CLEARLY_SMALLER = 0.8
#: Arrow's default Zstandard level, and those of a thorough trial. A higher level is not always
#: smaller.
_QUICK_LEVEL, _MIDDLE_LEVEL, _HIGH_LEVEL = 1, 3, 9


def quick_options(table: pa.Table) -> dict[str, Any]:
    """Return writer options that cost little time to find, to write and to read.

    A column gets a dictionary if its values repeat, and a delta encoding if that is clearly
    smaller.
    """
    if table.num_rows < _MIN_PROBED_ROWS:
        return {"use_dictionary": True}
    chosen = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        if not _is_nested(field.type):
            may_be_plain = kind_of(field) in ORDERED or is_text(field.type)
            is_plain = may_be_plain and not has_repeated_values(column)
            chosen[field.name] = _PLAIN if is_plain else _DICTIONARY
    if table.num_rows < _MIN_TRIED_ROWS:
        return _writer_options(table.schema, chosen)
    deltas = {name: delta for name in chosen if (delta := _delta_encoding(table[name].type))}
    rows = min(_QUICK_ROWS, table.num_rows // 16)
    # A sample has a larger share of distinct values than the table, so dictionaries are not
    # counted.
    usual = _trial_sizes(table, rows, {n: chosen[n] for n in deltas}, _QUICK_LEVEL, data_only=True)
    for name, size in _trial_sizes(table, rows, deltas, _QUICK_LEVEL).items():
        if size < _CLEARLY_SMALLER * usual[name]:
            chosen[name] = deltas[name]
    return _writer_options(table.schema, chosen)


def smallest_options(table: pa.Table) -> dict[str, Any]:
    """Return writer options with the encoding and the level that make each column smallest."""
    chosen: dict[str, str] = {}
    least: dict[str, int] = {}
    for encodings in _candidates(table.schema):
        for name, size in _trial_sizes(table, _THOROUGH_ROWS, encodings, _MIDDLE_LEVEL).items():
            if name not in least or size < least[name]:
                chosen[name], least[name] = encodings[name], size
    levels = dict.fromkeys(_nested_leaves(table.schema), _HIGH_LEVEL)
    for name, size in _trial_sizes(table, _THOROUGH_ROWS, chosen, _HIGH_LEVEL).items():
        levels[name] = _HIGH_LEVEL if size < least[name] else _MIDDLE_LEVEL
    return _writer_options(table.schema, chosen) | {"compression_level": levels}


def _candidates(schema: pa.Schema) -> Iterator[dict[str, str]]:
    """Yield each encoding with the columns that can take it."""
    types = {field.name: field.type for field in schema if not _is_nested(field.type)}
    yield dict.fromkeys(types, _DICTIONARY)
    yield {name: _PLAIN for name, type_ in types.items() if not pa.types.is_dictionary(type_)}
    yield {name: delta for name, type_ in types.items() if (delta := _delta_encoding(type_))}


def _delta_encoding(type_: pa.DataType) -> str | None:
    """The delta encoding that a type can take, if any."""
    types = pa.types
    is_small_decimal = types.is_decimal(type_) and type_.precision <= 18  # stored as an integer
    if (
        is_small_decimal
        or types.is_integer(type_)
        or types.is_timestamp(type_)
        or types.is_date(type_)
    ):
        return "DELTA_BINARY_PACKED"
    return "DELTA_BYTE_ARRAY" if types.is_string(type_) or types.is_large_string(type_) else None


def _trial_sizes(
    table: pa.Table, rows: int, encodings: Mapping[str, str], level: int, data_only: bool = False
) -> dict[str, int]:
    """The compressed bytes of each column in `encodings`, for at most its first `rows` rows.

    Columns with equally long samples share one write, since a write has a large fixed cost.
    """
    by_rows: dict[int, list[str]] = {}
    for name in encodings:
        fitting = _TRIAL_BYTES * table.num_rows // max(table[name].nbytes, 1) + 1
        by_rows.setdefault(min(rows, fitting), []).append(name)
    sizes = {}
    for count, names in by_rows.items():
        sample, footers = table.select(names)[:count], list[pq.FileMetaData]()
        options = _writer_options(sample.schema, {name: encodings[name] for name in names})
        pq.write_table(
            sample,
            pa.MockOutputStream(),
            compression_level=level,
            store_schema=False,
            metadata_collector=footers,
            **COMMON_OPTIONS | options,
        )
        for i, name in enumerate(names):
            chunk = footers[0].row_group(0).column(i)
            sizes[name] = chunk.total_compressed_size
            if data_only and chunk.has_dictionary_page:
                sizes[name] -= max(chunk.data_page_offset - chunk.dictionary_page_offset, 0)
    return sizes


def _writer_options(schema: pa.Schema, encodings: Mapping[str, str]) -> dict[str, Any]:
    """Arrow's options for these encodings of the flat columns. Nested columns get a dictionary."""
    # A flat column "a.b" and the field "b" of a struct "a" have one path, and so one encoding.
    encodings = {**encodings, **dict.fromkeys(_nested_leaves(schema), _DICTIONARY)}
    return {
        "use_dictionary": [name for name, each in encodings.items() if each == _DICTIONARY],
        "column_encoding": {name: each for name, each in encodings.items() if each != _DICTIONARY},
    }


def _is_nested(type_: pa.DataType) -> bool:
    return getattr(type_, "storage_type", type_).num_fields > 0


def _nested_leaves(schema: pa.Schema) -> list[str]:
    """Return the names by which Arrow's writer knows the leaves of nested columns."""
    if not (nested := [field for field in schema if _is_nested(field.type)]):
        return []
    pq.write_metadata(pa.schema(nested), sink := pa.BufferOutputStream())
    return [leaf.path for leaf in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]

"""How each column of a Parquet file is encoded."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce.core.columns import ORDERED, is_text, kind_of
from dask_reduce.core.groups import repeats

_LEAST_PROBED = 1 << 11
_TRIAL_ROWS, _TRIAL_BYTES = 100_000, 4 << 20
#: Spark reads these from version 3.3 on. Before 2026 it could not read BYTE_STREAM_SPLIT.
_FOR_WHOLE_NUMBERS, _FOR_TEXT = "DELTA_BINARY_PACKED", "DELTA_BYTE_ARRAY"
_HIGH_LEVEL = 9


def quick_options(table: pa.Table) -> dict[str, Any]:
    """A dictionary for the columns whose values repeat. For others it costs both time and space."""
    if table.num_rows < _LEAST_PROBED or any(map(_is_nested, table.schema.types)):
        return {"use_dictionary": True}
    names = [
        field.name
        for field, column in zip(table.schema, table.columns, strict=True)
        if not (kind_of(field) in ORDERED or is_text(field.type)) or repeats(column)
    ]
    return {"use_dictionary": names}


def smallest_options(table: pa.Table) -> dict[str, Any]:
    """The encoding that makes each column's first rows smallest; a dictionary if nested."""
    nested = pa.schema(field for field in table.schema if _is_nested(field.type))
    best = {
        field.name: _smallest(table[field.name])
        for field in table.schema
        if not _is_nested(field.type)
    }
    best |= dict.fromkeys(_leaf_paths(nested))
    return {
        "use_dictionary": [name for name, encoding in best.items() if encoding is None],
        "column_encoding": {name: encoding for name, encoding in best.items() if encoding},
        "compression_level": _HIGH_LEVEL,
    }


def _is_nested(type_: pa.DataType) -> bool:
    return getattr(type_, "storage_type", type_).num_fields > 0


def _leaf_paths(schema: pa.Schema) -> list[str]:
    """The names by which Arrow's writer knows the leaves of nested columns."""
    pq.write_metadata(schema, sink := pa.BufferOutputStream())
    return [leaf.path for leaf in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]


def _smallest(column: pa.ChunkedArray) -> str | None:
    """None stands for a dictionary."""
    type_, encodings = column.type, [None, "PLAIN"]
    if pa.types.is_integer(type_) or pa.types.is_timestamp(type_) or pa.types.is_date(type_):
        encodings.append(_FOR_WHOLE_NUMBERS)
    elif pa.types.is_string(type_) or pa.types.is_large_string(type_):
        encodings.append(_FOR_TEXT)
    elif pa.types.is_dictionary(type_):
        return None
    rows = min(_TRIAL_ROWS, _TRIAL_BYTES * len(column) // max(column.nbytes, 1) + 1)
    trial = pa.table({"values": column[:rows]})

    def size(encoding: str | None) -> int:
        options = {"use_dictionary": encoding is None, "column_encoding": encoding}
        pq.write_table(trial, sink := pa.MockOutputStream(), compression="zstd", **options)
        return sink.size()

    return min(encodings, key=size)

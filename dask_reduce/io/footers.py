"""What a Parquet file's footer tells without decoding its rows: columns, row groups and widths.

A footer gives only the size of the encoded pages. Dictionary and prefix encoding store a repeated
text once, so a page of a few kilobytes can decode to gigabytes. `widths_of` bounds the decoded
size by the longest text in the dictionary page.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import first_rows_of_leaf, leaf_columns
from dask_reduce.core.batch import WIDE_BYTES, rows_within, value_bytes
from dask_reduce.core.frames import require_distinct
from dask_reduce.io.listing import File

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"

_TIMESTAMP = pa.timestamp("us").id
_FIXED_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_DICTIONARY = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_PREFIXES = "DELTA_BYTE_ARRAY"
#: For each column, so many row groups are probed, and none more once they pass so many bytes.
_MOST_PROBES, _MOST_PROBED_BYTES = 8, 1 << 20
#: A probe would slow a small file down, so it is spared if the worst case is so many batches.
_UNPROBED_BATCHES = 4
_PROBED_ROWS = 32
#: Text is repetitive if its dictionary makes it this many times smaller.
_SHRINKS = 8
_PROBE_BUFFER_BYTES = 1 << 16


def open_parquet(source: object, unit: str = "us", **options: Any) -> pq.ParquetFile:
    """`unit` is that of int96 times. Nanoseconds cannot hold the years that Spark writes."""
    return pq.ParquetFile(
        source,
        coerce_int96_timestamp_unit=unit,
        pre_buffer=False,
        page_checksum_verification=True,
        **options,
    )


def _footer(source: object) -> tuple[pa.Schema, pq.FileMetaData]:
    parquet = open_parquet(source)
    return parquet.schema_arrow, parquet.metadata


def range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas stores an index of evenly spaced integers only in its own metadata."""
    if b'"range"' not in (schema.metadata or {}).get(b"pandas", b""):
        return {}
    indexes = [i for i in schema.pandas_metadata["index_columns"] if isinstance(i, dict)]
    named = {
        str(i["name"] or "__index_level_0__"): range(i["start"], i["stop"], i["step"])
        for i in indexes
    }
    return {n: span for n, span in named.items() if len(span) == rows and n not in schema.names}


@dataclass(frozen=True)
class Footer:
    schema: pa.Schema
    group_rows: list[int]
    #: The columns that hold int96 timestamps, at any depth.
    int96: frozenset[str]
    #: Whether Spark, whose times are whole microseconds, wrote the file.
    by_spark: bool

    @classmethod
    def of(cls, file: File) -> "Footer":
        schema, metadata = file.inspect(_footer)
        for name in range_indexes(schema, metadata.num_rows):
            schema = schema.append(pa.field(name, pa.int64()))
        by_spark = SPARK_SCHEMA in (schema.metadata or ()) and "parquet-mr" in metadata.created_by
        schema = schema.remove_metadata()
        require_distinct(schema.names, file.path)
        for name in filter(UNNAMED_INDEX.fullmatch, schema.names):
            if pa.types.is_integer(schema.field(name).type):  # pandas' row numbers are not data
                schema = schema.remove(schema.get_field_index(name))
        rows = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        return cls(schema, rows, _int96_columns(schema, metadata), by_spark)


def _int96_columns(schema: pa.Schema, metadata: pq.FileMetaData) -> frozenset[str]:
    if not any(type_.id == _TIMESTAMP or type_.num_fields for type_ in schema.types):
        return frozenset()
    leaves = map(metadata.schema.column, range(metadata.num_columns))
    paths = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    nested = (field.name for field in schema if field.type.num_fields)
    holders = (name for name in nested if any(path.startswith(f"{name}.") for path in paths))
    return frozenset(holders).union(set(paths).intersection(schema.names))


def empty_columns(file: File) -> set[str]:
    """The columns that the footer's statistics show to hold only nulls."""
    schema, metadata = file.inspect(_footer)
    if metadata.num_rows == 0:
        return set(schema.names)
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    return {
        metadata.schema.column(i).path
        for i in range(metadata.num_columns)
        if all(
            (known := group.column(i).statistics) and known.null_count == group.num_rows
            for group in groups
        )
    }


@dataclass
class Width:
    """A column's decoded bytes for each row, in the row group where they are most."""

    #: What the footer shows.
    stored: float = 0.0
    #: If every row held the longest repeated text. The true mean is at most twice this.
    most: float = 0.0


def widths_of(
    parquet: pq.ParquetFile,
    groups: Sequence[int],
    names: Sequence[str],
    reopen: Callable[..., pq.ParquetFile],
) -> dict[str, Width]:
    """The widths of some columns in some row groups. `reopen` takes `ParquetFile`'s options."""
    widths: dict[str, Width] = defaultdict(Width)
    if not names:
        return widths
    metadata, wanted = parquet.metadata, set(names)
    stored_groups = [metadata.row_group(group) for group in groups]
    rows = np.array([group.num_rows for group in stored_groups])
    for leaf, name in enumerate(leaf_columns(parquet)):
        if name not in wanted:
            continue
        chunks, width = [group.column(leaf) for group in stored_groups], widths[name]
        values = np.array([chunk.num_values for chunk in chunks])
        if (physical := chunks[0].physical_type) != "BYTE_ARRAY":
            size = _FIXED_BYTES.get(physical) or metadata.schema.column(leaf).length
            stored = most = size * (values / rows).max()
        else:
            sizes = np.array([chunk.total_uncompressed_size for chunk in chunks], np.float64)
            stored, longest = (sizes / rows).max(), 0
            # No text is longer than its chunk, which is proof enough for a small file.
            if values.sum() > rows_within(sizes.max() * len(names), _UNPROBED_BATCHES):
                probed = _probed(sizes, rows)
                longest = max(_longest(reopen, groups[i], leaf, chunks[i]) for i in probed)
            most = max(stored, longest * (values / rows).max())
        width.stored += stored
        width.most += most
    return widths


def is_repetitive(chunks: Sequence[pq.ColumnChunkMetaData], width: Width) -> bool:
    """Whether text is stored in a few bits a row, or in a small share of its decoded size.

    Arrow must be able to read it as a dictionary, which rules out delta-encoded pages.
    """
    if any("DELTA" in encoding for chunk in chunks for encoding in chunk.encodings):
        return False
    stored = sum(chunk.total_uncompressed_size for chunk in chunks)
    rows = sum(chunk.num_values for chunk in chunks)
    return stored < 3 * rows or stored < min(rows * width.most / _SHRINKS, WIDE_BYTES / _SHRINKS)


def _probed(sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which chunks to look into. Those with the fewest bytes a row can hide most, so go first."""
    order = np.argsort(sizes / rows, kind="stable")
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_PROBES)).astype(int)]
    return order[: sizes[order].cumsum().searchsorted(_MOST_PROBED_BYTES) + 1]


def _longest(
    reopen: Callable[..., pq.ParquetFile], group: int, leaf: int, chunk: pq.ColumnChunkMetaData
) -> int:
    """The longest text in a chunk's dictionary or, if that tells little, in its first rows."""
    has_dictionary = not _DICTIONARY.isdisjoint(chunk.encodings)
    if not has_dictionary and _PREFIXES not in chunk.encodings:
        return 0
    # Pages this large hold more than indices, so the writer gave its dictionary up as too varied.
    dictionary_bytes = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    has_dictionary &= chunk.total_compressed_size - dictionary_bytes < 4 * chunk.num_values
    encoded = [leaf] if has_dictionary else None
    parquet = reopen(read_dictionary=encoded, buffer_size=_PROBE_BUFFER_BYTES)
    if (first := first_rows_of_leaf(parquet, group, leaf, _PROBED_ROWS)) is None:
        return chunk.total_uncompressed_size
    values = _leaf_of(first)
    if has_dictionary:
        # The first value brings the whole dictionary. Arrow gives none for an extension type.
        if not (isinstance(values, pa.DictionaryArray) and len(values.dictionary)):
            return chunk.total_uncompressed_size
        values = values.dictionary
    return int(value_bytes(values).max(initial=0))


def _leaf_of(array: pa.Array) -> pa.Array:
    """The innermost values of a column of which one leaf was read."""
    if isinstance(array, pa.ExtensionArray):
        return _leaf_of(array.storage)
    if isinstance(array, pa.StructArray):
        return _leaf_of(array.field(0))
    return _leaf_of(array.values) if array.type.num_fields else array

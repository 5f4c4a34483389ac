"""An output folder that appears whole or not at all, and replaces only what we wrote.

How each column of a Parquet file is encoded.
"""

import json
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import abandon
from dask_reduce.core.batch import WIDE_BYTES, rows_per_batch, wide_bytes
from dask_reduce.core.dtypes import ORDERED, is_text, kind_of
from dask_reduce.core.grouping import repeats
from dask_reduce.errors import DataError, OutputError, ReduceError, first_line
from dask_reduce.io.commit import store
from dask_reduce.io.commit.store import STAGED, is_guard
from dask_reduce.io.stores import PathLike, Place, Url, name_of
from dask_reduce.io.temporary import temporary_folder

_LEAST_PROBED = 1 << 11
_TRIAL_ROWS, _TRIAL_BYTES = 100_000, 4 << 20
#: Spark reads these from version 3.3 on. Before 2026 it could not read BYTE_STREAM_SPLIT.
_INTEGER_ENCODING, _TEXT_ENCODING = "DELTA_BINARY_PACKED", "DELTA_BYTE_ARRAY"
_HIGH_LEVEL = 9
_MARK = b"dask_reduce.file"


@dataclass(frozen=True)
class PartStyle:
    #: Whether the part's folder is a subfolder of the output.
    nested: bool = False
    #: Whether to spend time on finding each column's smallest encoding.
    smallest: bool = False
    #: The schema with the metadata to store, if there is any.
    schema: pa.Schema | None = None
    #: Whether times of day are marked as UTC.
    utc_times: bool = False


def write_part(
    path: Place, tables: Iterable[pa.Table], style: PartStyle, temporary: str | None
) -> int:
    """Stage the file that is to be `path`, unless there are no tables, and return its row count.

    A file for a store is first written below the folder `temporary`.
    """
    with writing(path):
        if isinstance(path, Path):
            return _write_file(path, tables, style)
        # A stream that fails halfway is published when it is closed; an upload is not.
        with temporary_folder(temporary) as folder:
            rows = _write_file(Path(folder, path.name), tables, style)
            if (file := Path(folder, path.name + STAGED)).exists():
                path.ask(lambda: path.fs.put_file(str(file), path.location + STAGED))
            return rows


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Name `path` in whatever goes wrong inside."""
    try:
        yield
    except ReduceError:
        raise
    except OSError as error:
        raise OutputError(f"{name_of(path)} cannot be written ({first_line(error)}).") from error


def part_sizes(folder: Place) -> list[int]:
    if isinstance(folder, Path):
        return [part.stat().st_size for part in folder.glob(f"*{STAGED}")]
    with writing(folder):
        return [size for name, size in folder.sizes().items() if name.endswith(STAGED)]


def _write_file(path: Path, tables: Iterable[pa.Table], style: PartStyle) -> int:
    attempt = path.with_name(f".{uuid.uuid4().hex}")  # a retried task must not share a name
    writer, rows = None, 0
    try:
        for table in _row_groups(tables):
            if writer is None:
                encodings = smallest_options(table) if style.smallest else quick_options(table)
                writer = pq.ParquetWriter(
                    attempt,
                    style.schema or table.schema,
                    compression="zstd",
                    write_page_checksum=True,
                    write_time_adjusted_to_utc=style.utc_times,
                    **encodings,
                )
            writer.write_table(
                table if table.schema == writer.schema else table.cast(writer.schema)
            )
            rows += table.num_rows
        if writer:
            writer.add_key_value_metadata({_MARK: _mark(path, rows, nested=style.nested)})
            writer.close()
            attempt.replace(path.with_name(path.name + STAGED))
    except (ReduceError, OSError):
        raise
    except pa.ArrowException as error:
        raise DataError(f"The data cannot be stored as Parquet ({first_line(error)}).") from error
    finally:
        if writer:
            abandon(writer)
    return rows


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    rows = size = 0
    for table in tables:
        waiting.append(table)
        rows, size = rows + table.num_rows, size + wide_bytes(table)
        if rows >= rows_per_batch(table.num_columns) // 4 or size >= WIDE_BYTES // 2:
            yield pa.concat_tables(waiting, promote_options="permissive")
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_tables(waiting, promote_options="permissive")


def _mark(path: Path, rows: int, **more: bool) -> bytes:
    # Other tools copy a footer's metadata along, so the mark names the file that it is for.
    return json.dumps({"name": path.name, "rows": rows, **more}).encode()


def is_our_part(path: Place, nested: bool = False) -> bool:
    """Whether we wrote this file: into a subfolder of an output if `nested`, or else at its top."""
    if isinstance(path, Url):
        return store.is_part(path.name) or is_guard(path.name)
    with suppress(OSError, pa.ArrowException):
        footer = pq.read_metadata(path)
        mark = (footer.metadata or {}).get(_MARK)
        if mark == _mark(path, footer.num_rows):  # the mark of 0.3.0, which lacks `nested`
            return path.parent.name != "data" or nested == (path.parents[1] / "plan.json").exists()
        return mark == _mark(path, footer.num_rows, nested=nested)
    return False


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
        encodings.append(_INTEGER_ENCODING)
    elif pa.types.is_string(type_) or pa.types.is_large_string(type_):
        encodings.append(_TEXT_ENCODING)
    elif pa.types.is_dictionary(type_):
        return None
    rows = min(_TRIAL_ROWS, _TRIAL_BYTES * len(column) // max(column.nbytes, 1) + 1)
    trial = pa.table({"values": column[:rows]})

    def size(encoding: str | None) -> int:
        options = {"use_dictionary": encoding is None, "column_encoding": encoding}
        pq.write_table(trial, sink := pa.MockOutputStream(), compression="zstd", **options)
        return sink.size()

    return min(encodings, key=size)

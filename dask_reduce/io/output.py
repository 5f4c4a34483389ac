"""An output folder that appears whole or not at all, and replaces only what we wrote.

How each column of a Parquet file is encoded.
"""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import abandon
from dask_reduce.core.batch import WIDE_BYTES, rows_per_batch, wide_bytes
from dask_reduce.core.dtypes import ORDERED, is_text, kind_of
from dask_reduce.core.grouping import repeats
from dask_reduce.errors import DataError, OutputError, OutputExistsError, ReduceError, first_line
from dask_reduce.io.commit import local, store
from dask_reduce.io.commit.store import STAGED, is_fixture, is_guard, is_litter
from dask_reduce.io.stores import PathLike, Place, Url, name_of, place_of, url_of
from dask_reduce.io.tables import refuse_output_in_table, with_parents
from dask_reduce.io.temporary import temporary_folder

_LEAST_PROBED = 1 << 11
_TRIAL_ROWS, _TRIAL_BYTES = 100_000, 4 << 20
#: Spark reads these from version 3.3 on. Before 2026 it could not read BYTE_STREAM_SPLIT.
_INTEGER_ENCODING, _TEXT_ENCODING = "DELTA_BINARY_PACKED", "DELTA_BYTE_ARRAY"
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


_MARK = b"dask_reduce.file"
#: The tables and the other files of each kind of output that has subfolders.
_LAYOUTS = (
    (("data",), ("plan.json", "plan.models.json", "report.html")),
    (("train", "test"), ()),
)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Name `path` in whatever goes wrong inside."""
    try:
        yield
    except ReduceError:
        raise
    except OSError as error:
        raise OutputError(f"{name_of(path)} cannot be written ({first_line(error)}).") from error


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


def part_sizes(folder: Place) -> list[int]:
    if isinstance(folder, Path):
        return [part.stat().st_size for part in folder.glob(f"*{STAGED}")]
    with writing(folder):
        return [size for name, size in folder.sizes().items() if name.endswith(STAGED)]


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


def _is_our_part(path: Place, nested: bool = False) -> bool:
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


def is_our_subfolder(entry: Place) -> bool:
    """Whether this holds only parts that were written as a subfolder of an output."""
    return entry.is_dir() and all(_is_litter(e) or _is_our_part(e, True) for e in entry.iterdir())


def _is_litter(entry: Place) -> bool:
    return is_litter(entry.name) and entry.is_file()


def _contents(folder: Place) -> list[Any]:
    """The entries that would be lost if `folder` were replaced."""
    if isinstance(folder, Path) and not folder.is_dir():
        return []
    entries: list[Any] = sorted(folder.iterdir(), key=str)
    return [
        entry
        for entry in entries
        if not (is_fixture(entry.name) or local.is_working_folder(entry.name))
        and not _is_litter(entry)
    ]


def _refuse_output_in_output(folder: Place) -> None:
    inner = folder
    for above in with_parents([url_of(folder, None).parent], set()):
        parent = Path(above.location) if above.is_local else above
        with suppress(PermissionError):  # rights may end at `folder`
            if (parent / store.LOG).is_dir() or (
                isinstance(parent, Path) and _is_local_output(parent, inner.name)
            ):
                raise OutputError(
                    f"{folder} is inside the earlier output {parent}, and would be read as part "
                    "of it. Write to another folder."
                )
        inner = parent


def _is_local_output(folder: Path, entered: str) -> bool:
    """Whether this is a table of ours, or holds just what a job wrote and the entry `entered`."""

    def has_part(table: Path, nested: bool) -> bool:
        return any(_is_our_part(part, nested) for part in islice(table.glob("part-*.parquet"), 3))

    if has_part(folder, False) or has_part(folder, True):
        return True
    return any(
        all(has_part(folder / table, True) for table in tables)
        and {entry.name for entry in _contents(folder)} <= {entered, *tables, *files}
        for tables, files in _LAYOUTS
    )


class Output:
    """A folder to write, checked when this is made and again just before it is replaced.

    `is_ours` tells whether an entry at the top of the folder is one that this kind of job writes.
    Without it, the folder is one table, whose parts lie at its top.
    """

    def __init__(
        self,
        path: PathLike,
        overwrite: bool,
        inputs: Iterable[str],
        is_ours: Callable[[Any], bool] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.overwrite, self.is_ours = overwrite, is_ours or _is_our_part
        with writing(path):
            self.folder = folder = place_of(path, storage_options)
            if isinstance(folder, Url):
                if folder.is_web:
                    raise OutputError(f"{folder} can only be read. Write to a URL such as s3://.")
                # Arrow's datasets name their files without the protocol.
                names = (re.sub("^s3a://", "s3://", s) for s in inputs)
                urls = (s if "://" in s else folder.fs.unstrip_protocol(s) for s in names)
                self._refuse_inputs(map(PurePath, urls))
                self._run = store.Run(folder, is_table=is_ours is None)
            else:
                if folder == Path.cwd():
                    raise OutputError(
                        "The output replaces its folder, so it cannot be the current one."
                    )
                names = (os.path.expanduser(s.removeprefix("file://")) for s in inputs)
                self._refuse_inputs(Path(s).resolve() for s in names if "://" not in s)
                local.recover(folder)
            refuse_output_in_table(url_of(folder, None))
            self._check()
            _refuse_output_in_output(folder)

    def _refuse_inputs(self, sources: Iterable[PurePath]) -> None:
        folder = PurePath(str(self.folder))
        for source in sources:
            if source.is_relative_to(folder):
                raise OutputExistsError(f"{self.folder} holds the input. Write to another folder.")
            if folder.is_relative_to(source):
                raise OutputError(
                    f"{self.folder} is inside the input, and would be read as part of it. "
                    "Write to another folder."
                )

    def _check(self) -> bool:
        """Whether the folder holds anything, all of which may be replaced."""
        folder = self.folder
        with suppress(PermissionError):  # a store may grant rights only below `folder/`
            if folder.is_file():
                raise OutputExistsError(f"{folder} is a file. The output must be a folder.")
        entries = _contents(folder)
        logged = isinstance(folder, Url) and folder / store.LOG in entries
        if logged:
            entries.remove(folder / store.LOG)
        unfinished = logged and not self._run.replaces
        if entries and not (self.overwrite or unfinished):
            raise OutputExistsError(
                f"{folder} already exists. Write to another folder, or ask to overwrite it."
            )

        def is_replaceable(entry: Place) -> bool:
            if isinstance(entry, Path):
                return not (entry.is_symlink() or entry.is_mount()) and self.is_ours(entry)
            return logged and self.is_ours(entry)

        stranger = next((entry.name for entry in entries if not is_replaceable(entry)), None)
        if isinstance(folder, Url) and entries and not stranger:
            stranger = store.first_stray(folder, folder.sizes())
        if stranger:
            raise OutputExistsError(
                f"{folder} holds {stranger}, which this kind of job did not write, so it is "
                "not replaced. Write to another folder."
            )
        return bool(entries)

    @contextmanager
    def staged(self) -> Iterator[Place]:
        """A hidden folder to fill. It becomes the output only if all goes well."""
        folder = self.folder
        with ExitStack() as stack:
            with writing(folder):
                staging: Any = stack.enter_context(
                    local.staged(folder) if isinstance(folder, Path) else self._run.staged()
                )
            yield staging
            with writing(folder):
                if isinstance(folder, Path):
                    local.swap(staging, folder, self._check)
                else:
                    self._check()
                stack.close()
